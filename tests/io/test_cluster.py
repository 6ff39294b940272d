"""`client=` and `--scheduler` with a scheduler and workers in processes of their own."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from distributed import Client

import shardwin as sw
from shardwin.cli import main
from shardwin.engine.feed import Reader
from shardwin.ingest import ingest
from shardwin.io.tasks import Runner
from tests.ingest.helpers import assert_same, contents
from tests.runs import RESIDENT, ROLLING, dataset, plain, small_store
from tests.stores import bursts, positions, write_store

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("whole_visits"),
]

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Farm:
    def __init__(self, folder, stack):
        self._file, self._stack, self.workers = str(folder / "scheduler.json"), stack, {}
        self.scheduler = self._start("scheduler", "--port", "0")

    def connect(self):
        self.client = self._stack.enter_context(Client(scheduler_file=self._file, set_as_default=False))
        return self

    def hire(self):
        worker = self._start("worker", "--no-nanny", "--nthreads", "1", "--memory-limit", "0")
        self.workers[worker.pid] = worker

    def staffed(self, count):
        while len(self.workers) < count:
            self.hire()
        eventually(lambda: len(self.client.nthreads()) == count)
        return self.client

    def kill_a_busy_worker(self):
        """It is stopped first, so that it is sure to hold a task when it dies."""
        address, pid = self.client.run(os.getpid).popitem()
        os.kill(pid, signal.SIGSTOP)

        def finish():
            try:
                eventually(lambda: self.client.processing().get(address))
            finally:
                self.workers.pop(pid).kill()

        return finish

    def _start(self, role, *flags):
        command = [sys.executable, "-m", f"distributed.cli.dask_{role}", "--scheduler-file", self._file]
        environment = os.environ | {"DASK_DISTRIBUTED__SCHEDULER__WORK_STEALING": "False"}
        process = subprocess.Popen([*command, *LOOPBACK, *flags], env=environment, stderr=subprocess.DEVNULL)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


def worker_modules(client):
    """Asked as text, since a function from this file would have the workers import it, and torch with it."""
    return client.run(eval, "list(__import__('sys').modules)", {}).values()


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def farm(tmp_path_factory):
    with ExitStack() as stack:
        yield Farm(tmp_path_factory.mktemp("farm"), stack).connect()


@pytest.fixture
def client(farm):
    return farm.staffed(2)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


@pytest.fixture
def landed(monkeypatch):
    """The values that came back from the workers."""
    values = []
    read = Reader._read_remotely

    def noting(self, field, *rest):
        rows = read(self, field, *rest)
        values.extend([rows] * (field == "features"))
        return rows

    monkeypatch.setattr(Reader, "_read_remotely", noting)
    return values


@pytest.mark.parametrize("memory", [ROLLING, RESIDENT])
@pytest.mark.parametrize(
    "options",
    [
        {"window": sw.Window(5, target=sw.Label("each"), max_gap=5, nan="mask"), "dtype": torch.float16},
        {"window": sw.Window(6, stride=40, target=sw.Label("max", 3), nan="drop"), "shuffle": False},
        {"window": sw.Window(4, dilation=3, stride=9, target=sw.Values(["c9", "t1"], ahead=2), nan="keep")},
        {"window": sw.Window(5, stride=3, target=sw.Label("each"), nan="mask"), "shuffle": "once"},
        {"window": sw.Window(5, stride=3, nan="drop"), "shuffle": sw.Shuffle(per_visit=4)},
    ],
)
def test_batches_equal_the_local_ones(client, tmp_path, landed, memory, options):
    rng = np.random.default_rng(0)
    x, labels = (
        [rng.standard_normal((1000, 96), np.float32) for _ in range(2)],
        [bursts(rng, 1000, (0.1,))] * 2,
    )
    x[0][rng.integers(0, 1000, 9), 3] = np.nan
    time, mask = [np.cumsum(rng.choice([1, 9], 1000, p=[0.99, 0.01]))] * 2, [rng.random(1000) < 0.9] * 2
    path = write_store(
        tmp_path, x, labels, time, [-rows[:, :2] for rows in x], mask, codec="lz4", chunk_rows=50
    )
    corpus = sw.open(path).select(columns=[*range(90, 10, -1), 3])
    balance = None if isinstance(options["window"].target, sw.Values) else "equal"
    make = partial(dataset, corpus, memory=memory, balance=balance, normalize=corpus.stats(), **options)
    local, remote = make(), make(client=client)
    torch.testing.assert_close(list(remote), list(local), rtol=0, atol=0, equal_nan=True)
    assert landed and remote.counts() == local.counts()


def test_only_the_rows_and_columns_of_kept_windows_come_back(client, store, landed):
    corpus = sw.open(store).select(columns=slice(1, None))
    batches = plain(dataset(corpus, balance=sw.Balance(keep={0: 0.002, 1: 0, 2: 0.05}), client=client))
    needed = {
        series * 100_000 + start + row for keys, _ in batches for series, start in keys for row in range(12)
    }
    sent = np.concatenate(landed)
    assert set(sent[:, 0].astype(int).tolist()) == needed and sent.shape[1] == 31
    assert len(sent) <= 12 * sum(len(keys) for keys, _ in batches)


def test_workers_need_no_torch_and_hold_nothing_afterwards(client, store):
    data = dataset(
        store,
        window=sw.Window(12, stride=40, target=sw.Label("majority")),
        balance=None,
        batch_size=4,
        client=client,
    )
    assert len(plain(data)) == len(data) and plain(data, 2)
    eventually(lambda: not any(client.has_what().values()) and not any(client.processing().values()))
    assert all("torch" not in names for names in worker_modules(client))
    assert any("shardwin.engine.feed" in names for names in worker_modules(client))


def test_dataloader_workers_reach_the_cluster(client, store):
    make = partial(dataset, store, balance=sw.Balance(keep={0: 0, 1: 0.2, 2: 0.2}))
    data = make(client=client)
    plain(data, 1)
    assert plain(data.loader(num_workers=2)) == plain(make().loader(num_workers=2))


def test_a_store_that_the_workers_cannot_see_is_an_error(client, tmp_path):
    data = dataset(small_store(tmp_path / "here"), client=client)
    (tmp_path / "here").rename(tmp_path / "gone")
    with pytest.raises(sw.ShardwinError, match="Dask worker, which needs the store at the same path"):
        plain(data)


def test_batches_are_the_same_when_a_worker_is_killed_in_mid_epoch(farm, client, store):
    batches = iter(dataset(store, client=client))
    head = plain(batches, 3)
    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(farm.kill_a_busy_worker())
        assert head + plain(batches) == plain(dataset(store))
        killing.result()
    assert len(client.nthreads()) == 1


def test_a_store_is_the_same_when_a_worker_is_killed_in_mid_ingest(farm, client, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.ALONE_FROM_BYTES", 0)
    (raw := tmp_path / "raw").mkdir()
    for number in range(12):
        labels = bursts(np.random.default_rng(number), 50_000)
        np.save(raw / f"{number}.npy", np.column_stack([positions(number, 50_000, 8), labels]).astype("f4"))
    local, remote = tmp_path / "local", tmp_path / "remote"
    ingest(raw, local, label=-1, chunk_rows=100, quiet=True)

    def kill_once_parts_are_being_written():
        eventually(lambda: len(list(remote.glob("parts/*/features"))) >= 2)
        farm.kill_a_busy_worker()()

    with ThreadPoolExecutor(1) as pool:
        killing = pool.submit(kill_once_parts_are_being_written)
        flags = ["--label", "-1", "--chunk-rows", "100", "--scheduler", client.scheduler.address]
        assert not main(["ingest", str(raw), "-o", str(remote), *flags])
        killing.result()
    assert_same(contents(remote), contents(local))
    assert len(list(remote.glob("parts/*/"))) == 12 and not main(["verify", str(remote)])
    # A state from the one fits the other, so their checksums agree too.
    data = dataset(remote, memory=RESIDENT)
    data.load_state_dict(dataset(local, memory=RESIDENT).state_dict())
    assert all("torch" not in names for names in worker_modules(client))


def test_a_scheduler_that_is_lost_is_an_error_and_not_a_hang(tmp_path, store):
    with ExitStack() as stack:
        farm = Farm(tmp_path, stack).connect()
        data = dataset(store, client=farm.staffed(1))
        batches = iter(data)
        next(batches)
        farm.scheduler.kill()
        with pytest.raises(sw.ShardwinError, match="closed, restarted or lost"):
            plain(batches)
    with pytest.raises(sw.ShardwinError, match="is closed"):
        plain(data)


def test_a_result_that_takes_long_to_arrive_does_arrive(client):
    # It sleeps whenever it is unpickled, as a large one would on a slow network.
    slow = "type('Slow', (), {'__reduce__': lambda self: (__import__('time').sleep, (0.6,))})()"
    with Runner(1, client) as runner:
        task = runner.submit("slow", eval, f"[{slow}, bytes(20_000_000), 7]", {"__name__": "slow"})
        assert task.result(60)[2] == 7


def test_what_is_no_client_is_refused(client, store):
    with pytest.raises(sw.ShardwinError, match=r"distributed\.Client"):
        dataset(store, client=client.scheduler.address)
    with pytest.raises(sw.ShardwinError, match="copy your arrays"):
        dataset(sw.from_arrays(positions(0, 99)), balance=None, client=client)
