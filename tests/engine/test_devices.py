"""What a pass leaves of CUDA, our side streams, and devices other than CUDA, all on models of them."""

import gc
import os
import threading
import weakref
from collections import Counter
from contextlib import nullcontext, suppress
from itertools import islice

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.engine import cuda
from tests.cases import RESIDENT, ROLLING, dataset, make_corpora, same
from tests.engine.stream_model import Model
from tests.stores import positions

pytestmark = pytest.mark.usefixtures("whole_visits")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_corpora(tmp_path_factory.mktemp("store"))["store"]


@pytest.fixture
def no_collector():
    """Whatever a reference cycle holds then stays, as it may until a worker has been forked."""
    gc.disable()
    yield
    gc.enable()


def failing(batches):
    yield from islice(batches, 3)
    raise KeyError("the loader broke")


@pytest.mark.parametrize("end", ["finished", "left", "failed"])
@pytest.mark.parametrize("route", ["prefetcher", "workers", "host", "device", "resident"])
@pytest.mark.usefixtures("no_collector")
def test_no_event_and_no_batch_outlives_its_pass(monkeypatch, store, route, end):
    model = Model("side").install(monkeypatch)
    if route in ("prefetcher", "workers"):
        options = {"num_workers": 1, "multiprocessing_context": "fork"} if route == "workers" else {}
        source = dataset("plain", store, RESIDENT, 64).loader(**options)
        loader = sw.Prefetcher(failing(source) if end == "failed" else source, "cuda")
    else:
        options = {"device": "cuda", "buffer": route.replace("resident", "device")}
        options["transform"] = (lambda *_: {}["broken"]) if end == "failed" else None
        loader = dataset("once", store, RESIDENT if route == "resident" else ROLLING, **options)
    with pytest.raises(KeyError) if end == "failed" else nullcontext():
        assert sum(1 for _ in islice(loader, 2 if end == "left" else None)) >= 2
    model.finish()
    assert model.allocated and not list(model.events)
    if isinstance(loader, sw.Prefetcher):
        assert len(model.free) + len(model.freed) == len(model.blocks)


@pytest.mark.usefixtures("no_collector")
def test_a_forked_worker_does_not_collect_what_its_parent_left_of_cuda(monkeypatch):
    hooks = []
    monkeypatch.setattr(os, "register_at_fork", lambda after_in_child: hooks.append(after_in_child))
    cuda._gpu.__wrapped__(0)
    event = Model()
    event.cycle = event
    alive = weakref.ref(event)
    del event
    try:
        hooks.pop()()
        gc.collect()
        assert alive()
    finally:
        gc.unfreeze()


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("device", ["cpu", "host", "device"])
def test_batches_can_be_changed_in_place_before_one_backward(monkeypatch, device, batch_size):
    model = Model().install(monkeypatch)
    options = {} if device == "cpu" else {"device": "cuda", "buffer": device}
    data = sw.WindowDataset(sw.from_arrays(positions(0, 400)), 4, batch_size, shuffle=False, **options)
    batches = list(islice(data, 40))
    model.finish()
    expected = sum((x + 1).sum() for x in batches)
    if device == "host":
        assert len({x.untyped_storage().data_ptr() for x in batches}) < 40, "some share a bundle"
    weight = torch.ones((), requires_grad=True)
    sum((weight * x.add_(1)).sum() for x in batches).backward()
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("highest", [-3, -1])
def test_the_callers_streams_are_never_ours(monkeypatch, highest):
    """As in c10/cuda/CUDAStream.h, each priority has a pool of 32 streams, which are given out in turn."""
    asked = Counter()

    def stream(device=None, priority=0):
        assert highest <= priority <= 0
        asked[priority] += 1
        return priority, asked[priority] % 32

    stream.priority_range = lambda: (0, highest)
    monkeypatch.setattr(torch.cuda, "Stream", stream)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    gpu = cuda.Gpu(torch.device("cuda", 0))
    ours = {gpu.side_stream(purpose) for purpose in ("rows", "batches") * 40}
    assert len(ours) == 2 and not ours & {torch.cuda.Stream() for _ in range(100)}


@pytest.fixture
def copies(monkeypatch):
    """Imitate MPS and XPU, and list the thread and the device of each copy to them. The copies stay on the CPU."""
    made = []
    to = torch.Tensor.to

    def imitated(tensor, *arguments, **keywords):
        device = arguments[0] if arguments else None
        if getattr(device, "type", None) not in ("mps", "xpu"):
            return to(tensor, *arguments, **keywords)
        if device.type == "mps" and tensor.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        made.append((threading.current_thread(), device, tensor.dtype))
        return tensor.clone()

    monkeypatch.setattr(torch.Tensor, "to", imitated)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 2)
    return made


def timed(**options):
    corpus = sw.from_arrays(positions(0, 300), time=1.7e9 + np.arange(300) / 1000)
    return sw.WindowDataset(corpus, sw.Window(4, target={"at": sw.Times()}), 8, info=True, **options)


@pytest.mark.parametrize("device", ["mps", "xpu", "xpu:1"])
@pytest.mark.parametrize("prefetched", [False, True])
def test_other_devices_get_their_copies_from_the_callers_thread(copies, device, prefetched):
    loader = sw.Prefetcher(timed(), device) if prefetched else timed(device=device)
    assert same(list(loader), list(timed())), "times in float64 keep every digit"
    threads, devices, dtypes = map(set, zip(*copies, strict=True))
    assert threads == {threading.current_thread()} and devices == {torch.device(device)}
    assert torch.float32 in dtypes and (torch.float64 in dtypes) == (device != "mps")


def test_a_loader_may_write_its_tensor_again_before_the_copy(copies):
    reused = torch.zeros(3)
    batches = sw.Prefetcher((reused.fill_(number) for number in range(20)), "mps", depth=8)
    assert [int(x[0]) for x in batches] == list(range(20))


def test_what_a_device_lacks_is_refused_at_construction(copies):
    with pytest.raises(sw.ShardwinError, match=r"mps.* has no torch.float64. Use dtype=torch.float32"):
        timed(device="mps", dtype=torch.float64)
    with pytest.raises(sw.ShardwinError, match=r"only 2. Use a lower index"):
        timed(device="xpu:2")


@pytest.mark.parametrize(
    "device", ["cuda", "mps", "xpu", "xpu:1", "mtia", "hpu", "xla", "hip", "privateuseone"]
)
def test_an_absent_device_is_refused_at_construction(device):
    with suppress(Exception):
        torch.empty(1, device=device)
        pytest.skip("this machine has one")
    for make in (lambda: timed(device=device), lambda: sw.Prefetcher([], device)):
        with pytest.raises(sw.ShardwinError, match=f'device="{device}" was asked for, but torch finds'):
            make()
