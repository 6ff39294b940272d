"""The CUDA routes on a model of streams. tests/gpu has the same comparisons for a real GPU."""

import logging
import threading
from collections import namedtuple
from contextlib import nullcontext
from functools import cache
from itertools import cycle, islice

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.engine import cuda
from shardwin.engine.gpu_buffer import DeviceBuffer
from shardwin.engine.transfer import CudaTransfer, map_tensors
from tests.cases import CASES, RESIDENT, ROLLING, dataset, make_corpora, same, strided_tensors
from tests.engine.stream_model import Model
from tests.stores import positions

pytestmark = pytest.mark.usefixtures("whole_visits")

SCHEDULES = ["lazy", "side", "caller", 1, 2]


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("store"))


def consume(model, loader, streams=1, keep=False, epochs=1):
    """Queue a kernel that reads each batch, as a training step would, and never wait for it."""
    turns = cycle([model.new_stream(side=False) for _ in range(streams)])
    seen, kept = [], []
    for _ in range(epochs):
        batches = iter(loader)
        while True:
            with model.on(next(turns)):
                if (batch := next(batches, None)) is None:
                    break
                seen.append(map_tensors(model.fetch, batch))
                kept.append(batch if keep else None)
                del batch
    model.finish()
    assert not keep or same(kept, seen)
    return seen


@cache
def on_the_cpu(case, corpus, memory, epochs=1, batch_size=16):
    cpu = dataset(case, corpus, memory, batch_size)
    assert case != "plain" or cpu._pipeline.planner.layout().resident == (memory == RESIDENT)
    return [batch for _ in range(epochs) for batch in cpu]


def route_agrees(monkeypatch, corpora, schedule, buffer, streams=1, case="once"):
    model = Model(schedule).install(monkeypatch)
    data = dataset(case, corpora["store"], ROLLING, device="cuda", buffer=buffer)
    try:
        return same(consume(model, data, streams), on_the_cpu(case, corpora["store"], ROLLING))
    except IndexError:  # A gather ran before its indices had arrived.
        return False


@pytest.mark.parametrize("buffer", ["device", "host"])
@pytest.mark.parametrize(
    ("source", "memory"), [("store", ROLLING), ("store", RESIDENT), ("arrays", RESIDENT)]
)
@pytest.mark.parametrize("case", CASES)
def test_both_routes_give_the_batches_of_the_cpu(monkeypatch, corpora, case, source, memory, buffer):
    epochs, batch_size = (2, 48) if memory == RESIDENT else (1, 16)
    expected = on_the_cpu(case, corpora[source], memory, epochs, batch_size)
    for schedule, streams, keep in (("lazy", 1, True), ("side", 3, False), (1, 2, False)):
        model = Model(schedule).install(monkeypatch)
        data = dataset(case, corpora[source], memory, batch_size, device="cuda", buffer=buffer)
        assert same(consume(model, data, streams, keep, epochs), expected), schedule


@pytest.mark.parametrize("buffer", ["device", "host"])
def test_single_windows_and_abandoned_passes(monkeypatch, corpora, buffer):
    model = Model("side").install(monkeypatch)
    expected = list(dataset("plain", corpora["store"], ROLLING, None))
    data = dataset("plain", corpora["store"], ROLLING, None, device="cuda", buffer=buffer)
    peeked = [map_tensors(model.fetch, batch) for batch in islice(data, 40)]
    assert same(consume(model, data), expected) and same(peeked, expected[:40])


@pytest.mark.parametrize("buffer", ["device", "host"])
@pytest.mark.parametrize("case", ["plain", "once"])
def test_with_all_waits_no_schedule_does_harm(monkeypatch, corpora, buffer, case):
    assert all(route_agrees(monkeypatch, corpora, schedule, buffer, 3, case) for schedule in SCHEDULES)


@pytest.mark.parametrize(
    ("owner", "wait", "buffer"),
    [
        (DeviceBuffer, "_await_stage", "device"),
        (DeviceBuffer, "_await_gathers", "device"),
        (DeviceBuffer, "arrive", "device"),
        (DeviceBuffer, "_hand_over", "device"),
        (CudaTransfer, "_await_copy", "host"),
        (Model, "share", "host"),
    ],
)
def test_each_wait_of_the_routes_is_needed(monkeypatch, corpora, owner, wait, buffer):
    monkeypatch.setattr(owner, wait, lambda *args: None)
    assert not all(route_agrees(monkeypatch, corpora, schedule, buffer, 3) for schedule in SCHEDULES)


def freed_buffer_is_left_alone(monkeypatch, corpora, streams):
    """Close in mid-pass, and put the buffer's memory to other use at once."""
    model = Model("lazy").install(monkeypatch)
    expected = on_the_cpu("once", corpora["store"], ROLLING)[:6]
    data = dataset("once", corpora["store"], ROLLING, device="cuda", buffer="device")
    batches, other = iter(data), model.new_stream(side=False)
    seen = [map_tensors(model.fetch, next(batches))]
    with model.on(other) if streams > 1 else nullcontext():
        seen += [map_tensors(model.fetch, batch) for batch in islice(batches, 5)]
    size = max(len(block.bytes) for block in model.blocks.values() if block.stream is not None)
    batches.close()
    data.close()
    reused = model.empty((size - 8,), torch.uint8)
    model.launch(torch.Tensor.zero_, reused)
    model.default.run_to(model.default.queued)
    model.finish()
    return same(seen, expected) and not reused.any()


@pytest.mark.parametrize(("owner", "wait", "streams"), [(DeviceBuffer, "settle", 1), (Model, "share", 2)])
def test_each_wait_before_the_buffer_is_freed_is_needed(monkeypatch, corpora, owner, wait, streams):
    assert freed_buffer_is_left_alone(monkeypatch, corpora, streams)
    monkeypatch.setattr(owner, wait, lambda *args: None)
    assert not all(freed_buffer_is_left_alone(monkeypatch, corpora, streams) for _ in range(20))


Pair = namedtuple("Pair", "x y")


def foreign_batches(model, kind):
    """A loader that writes its one pinned tensor again and again, or that makes batches on the GPU."""
    reused = model.pinned((50,), torch.int64)
    for number in range(12):
        x = torch.full((50,), number) if kind == "pageable" else reused.fill_(number)
        if kind == "device":
            x = model.empty((50,), torch.int64)
            model.launch(lambda out, number=number: out.fill_(number), x)
        yield {"pair": Pair(x, [torch.arange(6).view(2, 3).T + number]), "name": str(number)}


def prefetcher_agrees(monkeypatch, schedule, kind):
    model = Model(schedule).install(monkeypatch)
    seen = consume(model, sw.Prefetcher(foreign_batches(model, kind), "cuda"), streams=2)
    assert [(type(batch["pair"]), batch["name"]) for batch in seen] == [(Pair, str(n)) for n in range(12)]
    return same(seen, [(torch.full((50,), n), torch.arange(6).view(2, 3).T + n) for n in range(12)])


@pytest.mark.parametrize(
    ("kind", "wait"), [("pageable", "_await_copy"), ("pinned", "_await_lent"), ("device", "_await_source")]
)
def test_each_wait_of_the_prefetcher_is_needed(monkeypatch, kind, wait):
    assert all(prefetcher_agrees(monkeypatch, schedule, kind) for schedule in SCHEDULES)
    monkeypatch.setattr(CudaTransfer, wait, lambda *args: None)
    assert not all(prefetcher_agrees(monkeypatch, schedule, kind) for schedule in SCHEDULES)


@pytest.mark.parametrize("pinned", [False, True])
def test_the_prefetcher_keeps_memory_formats(monkeypatch, pinned):
    model = Model().install(monkeypatch)
    tensors = strided_tensors()
    if pinned:
        whole = [model.pinned((120,), torch.float32).copy_(torch.arange(120)) for _ in tensors]
        tensors = [w.as_strided(t.shape, t.stride()) for w, t in zip(whole, tensors, strict=True)]
    (moved,) = sw.Prefetcher([tensors], "cuda")
    model.finish()
    assert same(moved, tensors) and all(map(model.holds, moved))
    assert [t.stride() for t in moved] == [t.to(torch.float64).stride() for t in tensors]


@pytest.mark.parametrize("lengths", [(3, 2), (2, 4, 3)])
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host(monkeypatch, lengths):
    packed = pack_sequence([torch.arange(n) + n for n in lengths], enforce_sorted=len(lengths) == 2)
    assert next(iter(sw.Prefetcher([packed], "meta"))).data.is_meta
    model = Model().install(monkeypatch)
    (moved,) = sw.Prefetcher([packed], "cuda")
    model.finish()
    assert same(moved, packed) and moved.batch_sizes is packed.batch_sizes
    assert all(model.holds(t) for t in (moved.data, *moved[2:]) if t is not None)


def test_later_passes_and_prefetchers_reuse_the_memory_of_the_first(monkeypatch):
    model = Model("side").install(monkeypatch)
    kept = sw.Prefetcher([torch.zeros(99)], "cuda")
    taken = []
    for loader in (kept, kept, sw.Prefetcher(kept.loader, "cuda")):
        consume(model, loader)
        taken.append(model.allocated)
    assert taken[0] == taken[1] == taken[2] > 0


def test_the_default_order_reads_straight_into_pinned_memory(monkeypatch, corpora):
    model = Model().install(monkeypatch)
    sent = []
    send = CudaTransfer.send

    def noting(transfer, batch, **options):
        sent.append(model.is_pinned(batch["x"]))
        return send(transfer, batch, **options)

    monkeypatch.setattr(CudaTransfer, "send", noting)
    data = dataset("plain", corpora["store"], ROLLING, device="cuda")
    assert consume(model, data) and sent and all(sent)
    assert data._pipeline.planner.layout().direct


def test_copies_that_lag_do_not_pile_up_pinned_memory(monkeypatch):
    def pinned_blocks():
        model = Model("lazy").install(monkeypatch)
        consume(model, sw.Prefetcher((torch.zeros(99) for _ in range(40)), "cuda"))
        return sum(block.stream is None for block in model.blocks.values())

    assert pinned_blocks() <= 3
    monkeypatch.setattr(CudaTransfer, "_await_previous", lambda *args: None)
    assert pinned_blocks() == 40


def test_the_training_thread_never_waits_for_the_gpu_within_a_pass(monkeypatch, corpora):
    for buffer in ("device", "host"):
        model = Model("lazy").install(monkeypatch)
        data = dataset("plain", corpora["store"], ROLLING, device="cuda", buffer=buffer)
        batches = iter(data)
        assert len(list(islice(batches, len(data) - 1))) > 20
        assert model.waiters and threading.current_thread() not in model.waiters


def test_a_resident_corpus_is_read_and_sent_once(monkeypatch, corpora):
    model = Model().install(monkeypatch)
    data = sw.WindowDataset(corpora["store"], sw.Window(12, nan="drop"), 64, device="cuda")
    consume(model, data)
    assert data.report()["bytes_read"] > 0 and data.report()["bytes_transferred"] > 2700 * 24 * 4
    windows = sum(len(y) for _, y in consume(model, data))
    assert data.report()["bytes_read"] == 0
    assert data.report()["bytes_transferred"] == windows * 16, "only each window's start and label"


def test_the_route_follows_the_size_of_the_gpu_and_is_logged_once(monkeypatch, corpora, caplog):
    for total, route in ((10**7, "Rows route: a buffer of"), (10**6, "Batches route")):
        model = Model("side", total).install(monkeypatch)
        caplog.clear()
        with caplog.at_level(logging.INFO, "shardwin"):
            data = sw.WindowDataset(corpora["store"], sw.Window(1, nan="keep"), 64, device="cuda")
            consume(model, data, epochs=2)
        assert len(caplog.messages) == 1 and caplog.messages[0].startswith(route)


def test_what_cannot_work_says_what_to_do(monkeypatch, corpora):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    for make in (
        lambda: dataset("plain", corpora["store"], ROLLING, device="cuda"),
        lambda: sw.Prefetcher([], "cuda"),
    ):
        with pytest.raises(sw.ShardwinError, match=r'finds no GPU.*device="cpu"'):
            make()
    Model(total=100_000).install(monkeypatch)
    with pytest.raises(sw.ShardwinError, match="only 1"):
        sw.Prefetcher([], "cuda:1")
    data = dataset("plain", corpora["store"], RESIDENT, device="cuda", buffer="device")
    with pytest.raises(sw.ShardwinError, match=r'needs \d+kB .* 100kB is free.*buffer="host"'):
        next(iter(data))
    in_worker = iter(DataLoader(data, batch_size=None, num_workers=1, multiprocessing_context="fork"))
    with pytest.raises(sw.ShardwinError, match=r"num_workers=0.*sw\.Prefetcher"):
        next(in_worker)
    in_worker._shutdown_workers()  # Left to the garbage collector, this waits 5 s for the worker.
    arrays = sw.from_arrays(positions(0, 10_000, 200))
    with pytest.raises(sw.ShardwinError, match=r"would copy 8\.2MB of your arrays"):
        next(
            iter(sw.WindowDataset(arrays, 4, 8, memory="4MB", shuffle="once", device="cuda", buffer="device"))
        )
