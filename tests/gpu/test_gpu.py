"""The CUDA routes on a real GPU. scripts/gpu runs these, and fails where there is none."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.device.transfer import map_tensors
from tests.cases import CASES, RESIDENT, ROLLING, dataset, make_corpora, same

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


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_rows_route_never_synchronises(corpora):
    batches = iter(dataset("plain", corpora["store"], RESIDENT, device="cuda", buffer="device"))
    next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(next(batches)[0].is_cuda for _ in range(10))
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
