"""The CUDA routes on a real GPU. scripts/gpu runs these, and fails where there is none."""

import gc
import time
from itertools import islice

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.engine.cuda import open_gpu
from shardwin.engine.transfer import map_tensors
from tests.cases import CASES, RESIDENT, ROLLING, dataset, make_corpora, same, strided_tensors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("store"))


def consume(loader, manner, device="cuda"):
    """Copies of the batches as a kernel saw them. Nothing waits for the GPU until all are queued."""
    ballast = torch.ones(4096, 4096, device=device)
    streams = [torch.cuda.Stream(device) for _ in range(3)] if manner == "changing streams" else [None]
    torch.cuda.synchronize(device)
    seen, batches = [], iter(loader)
    while True:
        with torch.cuda.stream(streams[len(seen) % len(streams)]):
            if (batch := next(batches, None)) is None:
                break
            if manner in ("slow kernels", "changing streams"):
                torch.mm(ballast, ballast)
            time.sleep(0.003 * (manner == "slow python"))
            seen.append(batch if manner == "keeping" else map_tensors(torch.clone, batch))
            del batch
    torch.cuda.synchronize(device)
    assert seen[0][0].is_cuda
    return map_tensors(torch.Tensor.cpu, seen)


MANNERS = ["fast", "slow kernels", "slow python", "keeping", "changing streams"]


@pytest.mark.parametrize("buffer", ["device", "host"])
@pytest.mark.parametrize(
    ("source", "memory"), [("store", ROLLING), ("store", RESIDENT), ("arrays", RESIDENT)]
)
@pytest.mark.parametrize("case", CASES)
def test_both_routes_give_the_batches_of_the_cpu(corpora, case, source, memory, buffer):
    cpu = dataset(case, corpora[source], memory)
    with dataset(case, corpora[source], memory, device="cuda", buffer=buffer) as gpu:
        for manner in MANNERS:
            assert same(consume(gpu, manner), list(cpu)), manner


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "pin_memory": True}])
def test_the_prefetcher_gives_the_batches_of_its_loader(corpora, options):
    loaders = [DataLoader(dataset("plain", corpora["store"], ROLLING), None, **options) for _ in range(2)]
    for manner in MANNERS:
        assert same(consume(sw.Prefetcher(loaders[0], "cuda"), manner), list(loaders[1])), manner


@pytest.mark.parametrize("pinned", [False, True])
def test_the_prefetcher_lays_tensors_out_as_torch_does(pinned):
    tensors = strided_tensors()
    if pinned:
        tensors = [torch.arange(120.0).pin_memory().as_strided(t.shape, t.stride()) for t in tensors]
    (moved,) = sw.Prefetcher([tensors], "cuda")
    assert [t.stride() for t in moved] == [t.cuda().stride() for t in tensors]
    assert same([t.cpu() for t in moved], tensors)


def test_a_prefetched_packed_sequence_feeds_a_recurrent_net():
    packed = pack_sequence([torch.randn(n, 3) for n in (2, 4, 3)], enforce_sorted=False)
    net = torch.nn.GRU(3, 5).cuda()
    (moved,) = sw.Prefetcher([packed], "cuda")
    torch.testing.assert_close(net(moved)[1], net(packed.to("cuda"))[1])


def test_new_prefetchers_strand_no_memory():
    reserved = []
    for _ in range(10):
        assert all(x.is_cuda for x in sw.Prefetcher([torch.zeros(2**24)], "cuda"))
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1] + 2**26


@pytest.mark.parametrize("buffer", ["device", "host"])
def test_the_report_does_not_blame_the_loader_for_a_busy_gpu(corpora, buffer):
    ballast = torch.ones(8192, 8192, device="cuda")
    with dataset("plain", corpora["store"], ROLLING, device="cuda", buffer=buffer) as data:
        # The first pass loads the kernels, and the second leaves the third a busy stream and cached memory.
        for _ in range(3):
            for _ in data:
                torch.mm(ballast, ballast)
        assert data.report()["bound"] == "nothing"
    torch.cuda.synchronize()


@pytest.mark.parametrize("buffer", ["device", "host"])
def test_a_cuda_graph_can_be_captured_in_mid_pass(corpora, buffer):
    """As docs/gpu.md has it."""
    graph, seen = None, []
    for x, *_ in dataset("plain", corpora["store"], ROLLING, device="cuda", buffer=buffer, drop_last=True):
        if graph is None:
            graph, fixed = torch.cuda.CUDAGraph(), x * 2
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                out = fixed * 2
        fixed.copy_(x)
        graph.replay()
        seen.append(out.clone())
    expected = [x * 2 for x, *_ in dataset("plain", corpora["store"], ROLLING, drop_last=True)]
    assert same([x.cpu() for x in seen], expected)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("case", ["plain", "once", "revisits", "several"])
def test_the_rows_route_never_synchronises(corpora, case):
    batches = iter(dataset(case, corpora["store"], RESIDENT, device="cuda", buffer="device"))
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(next(batches)[0].is_cuda for _ in range(8))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("buffer", ["device", "host"])
def test_the_last_gpu_and_its_generator(corpora, buffer):
    def noise(batch, generator):
        return batch[0] + torch.rand(batch[0].shape, generator=generator, device=batch[0].device), batch[1]

    device = torch.device("cuda", torch.cuda.device_count() - 1)
    first, second = (
        dataset("plain", corpora["store"], ROLLING, device=device, buffer=buffer, transform=noise)
        for _ in "ab"
    )
    assert next(iter(first))[0].device == device
    assert same(consume(first, "fast", device), consume(second, "slow kernels", device))


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_survive_later_epochs_behind_a_prefetcher(corpora, persistent):
    """A worker aborts if it destroys a CUDA object of its parent's, so each collects garbage as it starts."""
    options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": persistent}
    options["worker_init_fn"] = lambda _: gc.collect()
    ours, theirs = (dataset("plain", corpora["store"], RESIDENT).loader(**options) for _ in range(2))
    prefetcher = sw.Prefetcher(ours, "cuda")
    gc.disable()
    try:
        for _ in range(3):
            assert same(consume(prefetcher, "fast"), list(theirs))
    finally:
        gc.enable()


@pytest.mark.parametrize("buffer", ["device", "host", "prefetcher"])
def test_no_event_outlives_its_pass(corpora, buffer):
    def events():
        return sum(type(each) is torch.cuda.Event for each in gc.get_objects())

    options = {} if buffer == "prefetcher" else {"device": "cuda", "buffer": buffer}
    data = dataset("once", corpora["store"], ROLLING, **options)
    gc.collect()
    gc.disable()
    try:
        before = events()
        consume(data if options else sw.Prefetcher(data, "cuda"), "slow kernels")
        assert events() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("buffer", ["device", "host"])
def test_batches_can_be_changed_in_place_before_one_backward(corpora, buffer):
    def gradient(device, **options):
        weight = torch.ones((), requires_grad=True, device=device)
        data = dataset("plain", corpora["store"], RESIDENT, 4, device=device, **options)
        sum((weight * x.add_(1)).mean() for x, *_ in islice(data, 40)).backward()
        return weight.grad.item()

    assert gradient("cuda", buffer=buffer) == pytest.approx(gradient("cpu"), rel=1e-4)


def test_the_callers_streams_are_never_ours():
    gpu = open_gpu(torch.device("cuda"))
    ours = {gpu.side_stream(purpose).cuda_stream for purpose in ("rows", "batches")}
    assert len(ours) == 2 and not ours & {torch.cuda.Stream().cuda_stream for _ in range(100)}


def test_a_gpu_that_is_absent_is_refused_at_construction(corpora):
    with pytest.raises(sw.ShardwinError, match="lower index"):
        dataset("plain", corpora["store"], ROLLING, device=f"cuda:{torch.cuda.device_count()}")
