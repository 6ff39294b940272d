"""Who owns a batch, how much is held, and the awkward ways out of a pass."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from itertools import islice

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.engine.feed import Reader
from shardwin.store.read.reading import FieldReader
from tests.stores import bursts, positions, write_store

MEMORY = "12MB"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    x = [positions(series, 20_000, 64) for series in range(4)]
    labels = [bursts(np.random.default_rng(series), 20_000) for series in range(4)]
    return write_store(tmp_path_factory.mktemp("store"), x, labels, chunk_rows=128, chunks_per_shard=64)


def rolling(store, **options):
    data = sw.WindowDataset(sw.open(store), 64, 32, **{"memory": MEMORY, "balance": "equal"} | options)
    assert not data._pipeline.planner.layout().resident
    return data


def our_threads():
    """But for those that tests of object stores have left idle, which belong to the process."""
    names = [thread.name for thread in threading.enumerate()]
    return [name for name in names if name.startswith("shardwin") and name != "shardwin-request"]


KEEPERS = {
    "tensor": (lambda x: x, lambda held: held),
    "view": (lambda x: x[3:, ::2], lambda held: held),
    "numpy slice": (lambda x: x.numpy()[5:], torch.from_numpy),
    "storage": (lambda x: x.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "dlpack": (np.from_dlpack, lambda held: torch.from_numpy(held.copy())),
    "autograd": (lambda x: x * torch.ones(1, requires_grad=True), lambda held: held.grad_fn._saved_self),
}


@pytest.mark.parametrize("shuffle", [True, "once"])
@pytest.mark.parametrize("how", KEEPERS)
def test_a_batch_never_changes_while_any_view_of_it_lives(store, how, shuffle):
    keep, see = KEEPERS[how]
    kept, addresses = [], []
    for number, (x, _) in enumerate(rolling(store, shuffle=shuffle)):
        addresses.append(x.data_ptr())
        if number % 9 == 0:
            kept.append((keep(x), see(keep(x)).clone()))
    assert len(set(addresses)) < len(addresses) / 2, "memory was meant to be recycled"
    assert all(torch.equal(see(held), copy) for held, copy in kept)


@pytest.mark.parametrize("batch_size", [None, 3, 64])
def test_changing_a_batch_changes_nothing_else(batch_size):
    x = positions(0, 300)
    data, clean = (sw.WindowDataset(sw.from_arrays(x, np.arange(300) % 3), 5, batch_size) for _ in "ab")
    for got, expected in zip([*data, *data], [*clean, *clean], strict=True):
        for tensor, same in zip(got, expected, strict=True):
            assert torch.equal(tensor, same) and tensor.untyped_storage().nbytes() == tensor.nbytes
            tensor.fill_(-1)
    np.testing.assert_array_equal(x, positions(0, 300))


@pytest.mark.parametrize("shuffle", [True, "once"])
def test_no_way_out_of_a_pass_leaves_a_thread(store, shuffle):
    data = rolling(store, shuffle=shuffle)
    for _ in data:
        assert our_threads()
        break
    assert not our_threads()
    data.set_epoch(1)
    batches = iter(data)
    assert len(list(islice(batches, len(data)))) == len(data) and not our_threads()
    cycle = [iter(data)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    for thread in [thread for thread in threading.enumerate() if thread.name == "shardwin-close"]:
        thread.join()
    assert not our_threads()


def test_close_frees_the_buffer_and_a_pass_can_go_on(store):
    data, expected = rolling(store), [y for _, y in rolling(store)]
    batches = iter(data)
    got = [next(batches)[1]]
    buffer = weakref.ref(data._pipeline._latest[os.getpid()][0].route.allocator)
    data.close()
    assert buffer() is None and not our_threads()
    other = iter(data)
    for (_, y), (_, same) in islice(zip(other, batches, strict=True), 3):
        got.append(same)
        assert torch.equal(y, got[-2])
    assert torch.equal(torch.cat([*got, *(y for _, y in batches)]), torch.cat(expected))


def test_it_runs_under_inference_mode(store):
    with torch.inference_mode():
        x, _ = next(iter(rolling(store, dtype=torch.float64)))
    assert torch.equal(x.diff(dim=1), torch.ones(32, 63, 64, dtype=torch.float64))


@pytest.mark.parametrize(
    ("memory", "shuffle"), [(MEMORY, "once"), ("1GB", True), (MEMORY, True), (MEMORY, sw.Shuffle(4))]
)
@pytest.mark.parametrize("damage", ["flip", "cut", "delete"])
def test_damage_reaches_the_training_loop(tmp_path, damage, memory, shuffle):
    write_store(tmp_path, [positions(0, 60_000, 64)], chunk_rows=1024)
    shard = next(tmp_path.glob("parts/*/features/c/3/0"))
    good = shard.read_bytes()
    shard.write_bytes({"flip": good[:999] + bytes([good[999] ^ 4]) + good[1000:]}.get(damage, good[:-9]))
    if damage == "delete":
        shard.unlink()
    with pytest.raises(sw.ShardwinError, match=r"damaged: parts/\w+/features/c/3/0 .*'s0'.*shardwin verify"):
        list(sw.WindowDataset(sw.open(tmp_path), sw.Window(8, stride=50), 32, memory=memory, shuffle=shuffle))
    assert not our_threads()


@pytest.mark.parametrize("shuffle", [True, "once"])
def test_groups_without_a_kept_window_are_not_read(tmp_path, monkeypatch, shuffle):
    labels = np.zeros(40_000, np.int32)
    labels[[9000, 31_000]] = 1
    corpus = sw.open(write_store(tmp_path, [positions(0, 40_000)], [labels]))
    chunks = []

    read = FieldReader.read

    def noting(self, wanted, *rest):
        if self.copier.cuts[0].width == 3:
            begins, ends = wanted.bounds()
            chunks.extend(
                chunk for a, b in zip(begins, ends, strict=True) for chunk in range(a // 16, -(-b // 16))
            )
        read(self, wanted, *rest)

    monkeypatch.setattr(FieldReader, "read", noting)
    ((_, y),) = sw.WindowDataset(
        corpus, 20, 8, balance=sw.Balance(keep={0: 0}), memory="400kB", shuffle=shuffle
    )
    assert y.tolist() == [1, 1] and sorted(chunks) == [561, 562, 1936, 1937]


def run(code, store):
    options = f"memory={MEMORY!r}, shuffle=sw.Shuffle(16)"
    prelude = f"import shardwin as sw\ndata = sw.WindowDataset(sw.open({str(store)!r}), 64, 32, {options})\n"
    return subprocess.Popen(
        [sys.executable, "-c", prelude + code], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_abandoned_passes_do_not_hang_or_break_the_exit(store):
    code = (
        "a = iter(sw.Prefetcher(data, 'cpu')); next(a)\nimport copy; b = iter(copy.deepcopy(data)); next(b)"
    )
    with run(code, store) as process:
        assert process.communicate(timeout=120) == ("", "") and process.returncode == 0


def test_ctrl_c_ends_the_process(store):
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with run(
        code + "while True:\n  for n, _ in enumerate(data): n == 5 and print(flush=True)", store
    ) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=120)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("shuffle", "least"), [("'once'", 125e6), ("sw.Shuffle(16)", 125e6), ("True", 125e6)]
)
def test_memory_is_level_and_within_the_budget(tmp_path, shuffle, least):
    x = np.ones((50_000, 256), np.float32)
    write_store(
        tmp_path, [x] * 8, [bursts(np.random.default_rng(0), 50_000)] * 8, chunk_rows=256, codec="lz4"
    )
    code = f"""
def held(field): return next(int(l.split()[1]) * 1024 for l in open("/proc/self/status") if l.startswith(field))
next(iter(data)); data.close()
before = held("RssAnon")
data = sw.WindowDataset(sw.open({str(tmp_path)!r}), 128, 32, memory="250MB", balance="equal", shuffle={shuffle})
print(*(held("RssAnon") - before for _ in range(3) for _ in data))
"""
    with run(code, tmp_path) as process:
        levels = np.array(process.communicate(timeout=200)[0].split(), float)
    _, second, third = np.array_split(levels, 3)  # In the first, the threads' malloc arenas still grow.
    assert least < levels.max() < 1.15 * 250e6 and np.median(third) < np.median(second) + 15e6


def test_only_the_common_class_of_a_store_beyond_the_page_cache_is_read_past_it(tmp_path, monkeypatch):
    x = positions(0, 40_000, 256)
    labels = bursts(np.random.default_rng(0), len(x), (0.01,))
    write_store(tmp_path, [x], [labels], chunk_rows=256)
    for module in ("store.read.snapshot", "engine.lookahead"):
        monkeypatch.setattr(f"shardwin.{module}.outgrows_page_cache", lambda size: size > x.nbytes / 4)
    classes = {True: set(), False: set()}
    read = Reader.read_windows

    def noting(self, starts, slots, outs, cost, cold):
        classes[cold].update(labels[starts + 127].tolist())
        read(self, starts, slots, outs, cost, cold)

    monkeypatch.setattr(Reader, "read_windows", noting)
    for got, _ in sw.WindowDataset(sw.open(tmp_path), 128, 8, balance="equal", memory="12MB"):
        np.testing.assert_array_equal(got, x[got[:, :1, 0].long().numpy() + np.arange(128)])
    assert classes == {True: {0}, False: {1}}
