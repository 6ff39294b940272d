"""`sw.dashboard()`: what it opens, what Dask shows of the tasks, and the page's server side."""

import multiprocessing
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import CancelledError
from functools import partial

import dask
import distributed
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.cli import main
from shardwin.engine.counters import Counters
from shardwin.ingest import ingest, relabel, repair, upgrade, verify
from shardwin.ingest.tasks import results_of, run_all
from shardwin.io.tasks import Runner
from shardwin.monitor.dashboard import cluster as cluster_module
from shardwin.monitor.dashboard.tables import state_in_words
from shardwin.util import display as extras
from tests.monitor.dashboard.samples import shared_cluster

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
]

SCRIPT = """
import sys, psutil, shardwin as sw

def listening():
    return [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]

def guard(event, args):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(args[1], tuple):
        if args[1][0] not in ("127.0.0.1", "::1"):
            strays.append(args[1])
            raise OSError("not loopback")

strays = []
sys.addaudithook(guard)
for _ in sw.WindowDataset(sw.open(sys.argv[1]), 16, 512, memory="2MB"):
    assert not psutil.Process().net_connections()
assert "distributed" not in sys.modules and "bokeh" not in sys.modules
with sw.dashboard(port=0) as client:
    assert "pandas" in sys.modules, "the page would fail while another thread imports it"
    assert sum(1 for _ in sw.WindowDataset(sw.open(sys.argv[1]), 16, 512, memory="2MB", client=client))
    assert set(listening()) == {"127.0.0.1"}, listening()
    assert not psutil.Process().children()
assert not strays and not listening(), strays
"""


@pytest.fixture(scope="module")
def client():
    with sw.dashboard(port=0, quiet=True) as client:
        yield client


@pytest.fixture(scope="module")
def own_client():
    with shared_cluster(http_prefix="/under") as client:
        yield client


def eventually(check):
    deadline = time.monotonic() + 60
    while not (value := check()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def metric(client, task, activity, unit):
    return client.cluster.scheduler.cumulative_worker_metrics.get(("execute", task, activity, unit), 0)


def fetch(client, path):
    port = client.scheduler_info()["services"]["dashboard"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}") as response:
        return response.read().decode()


def rows(client, name, kind="dataset"):
    names = list(client.cluster.scheduler.plugins["shardwin"].history.names.values())
    return next((dict(named.rows) for named in names if (named.kind, named.title) == (kind, name)), {})


def latest(client):
    return {rank: row.latest for rank, row in rows(client, "corpus.zarr, shuffled").items()}


def test_a_script_without_a_guard_stays_on_loopback_and_opens_nothing_unwatched(store, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "train.py", store], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("Dashboard: http://127.0.0.1:") and "/shardwin " in line


def test_dask_is_left_as_it_was(client):
    assert dask.config.get("scheduler", None) is None
    assert dask.config.get("distributed.worker.profile.enabled")
    assert dask.base.get_scheduler() is None


def test_reads_are_named_and_metered_and_change_no_batch(corpus, client):
    plain, watched = (sw.WindowDataset(corpus, 16, 256, memory="1MB", client=c) for c in (None, client))
    before = metric(client, "shardwin-read", "shardwin-fetch", "bytes")
    for ours, theirs in zip(plain, watched, strict=True):
        assert torch.equal(ours[0], theirs[0]) and torch.equal(ours[1], theirs[1])
    report = watched.report(quiet=True)
    eventually(
        lambda: metric(client, "shardwin-read", "shardwin-fetch", "bytes") == before + report["bytes_read"]
    )
    assert metric(client, "shardwin-read", "shardwin-fetch", "seconds") > 0
    assert metric(client, "shardwin-read", "shardwin-decode", "seconds") > 0
    sent = latest(client)[0]
    assert sent.items() >= {key: value for key, value in report.items() if "/" not in key}.items()
    assert {
        f"class_windows/{label}": count for label, count in sent["class_windows"]
    }.items() < report.items()


def test_the_task_stream_shows_the_reads(corpus, client, monkeypatch):
    reads, add_read = [], Counters.add_read
    monkeypatch.setattr(Counters, "add_read", lambda *args: reads.append(add_read(*args)))

    def shown():
        return {task["key"] for task in client.get_task_stream() if task["key"].startswith("shardwin-read")}

    before = shown()
    list(sw.WindowDataset(corpus, 16, 64, memory="400kB", client=client))
    assert len(reads) > 10
    eventually(lambda: 0 < len(shown() - before) <= len(reads))  # Short reads share a task.


def test_ingest_and_verify_are_named_and_metered(client, tmp_path):
    for seed, name in enumerate("ab"):
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(seed).random((500, 4)))
    sources = sorted(tmp_path.glob("*.npy"))
    with distributed.get_task_stream(client) as stream:
        ingest(sources, tmp_path / "out.zarr", client=client, quiet=True)
        verify(tmp_path / "out.zarr", client=client, quiet=True)
        size = sum(source.stat().st_size for source in sources)
        eventually(
            lambda: metric(client, "shardwin-ingest", "shardwin-fetch", "bytes") == pytest.approx(size)
        )
        eventually(lambda: metric(client, "shardwin-verify", "shardwin-fetch", "bytes"))
    assert {"shardwin-ingest", "shardwin-verify"} <= {
        dask.utils.key_split(task["key"]) for task in stream.data
    }


@pytest.mark.parametrize("command", ["ingest", "verify", "bench"])
def test_the_flag(command, store, tmp_path, monkeypatch, capsys):
    np.save(tmp_path / "a.npy", np.ones((100, 2)))
    words = {
        "ingest": [tmp_path / "a.npy", "-o", tmp_path / "out.zarr"],
        "verify": [store],
        "bench": [store, "--seconds", 0.05, "--window", 16],
    }
    monkeypatch.setattr(cluster_module, "USUAL_PORT", 0)
    monkeypatch.setattr("shardwin.cli.preview.bench._COPY_BYTES", 2**20)
    keys, submit = [], distributed.Client.submit
    monkeypatch.setattr(
        distributed.Client, "submit", lambda *a, **k: keys.append(k["key"]) or submit(*a, **k)
    )
    assert main([command, *map(str, words[command]), "--dashboard", *["0"] * (command == "bench")]) == 0
    assert "Dashboard: http://127.0.0.1:" in capsys.readouterr().err
    assert f"shardwin-{command.replace('bench', 'read')}" in map(dask.utils.key_split, keys)


@pytest.mark.filterwarnings("ignore:unclosed <socket:ResourceWarning")  # Tornado's, when it cannot bind.
@pytest.mark.parametrize("at_the_last_moment", [False, True])
def test_the_usual_port_gives_way_without_a_word(monkeypatch, at_the_last_moment):
    if at_the_last_moment:
        monkeypatch.setattr(cluster_module, "_is_free", lambda port: True)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(cluster_module, "USUAL_PORT", port := taken.getsockname()[1])
        with sw.dashboard(quiet=True) as client:
            assert f":{port}/" not in client.dashboard_link and "Bokeh" in fetch(client, "/shardwin")
            assert client.cluster.scheduler.http_server.address == "127.0.0.1"


def test_each_call_is_a_task_and_keeps_its_own_result_or_error(client):
    with Runner(3, client) as runner:
        futures = [
            runner.submit("shardwin-test", lambda n: (1 / n, distributed.get_worker().get_current_task()), n)
            for n in range(200)
        ]
        with pytest.raises(ZeroDivisionError):
            futures[0].result()
        values, tasks = zip(*(future.result() for future in futures[1:]), strict=True)
    assert list(values) == [1 / n for n in range(1, 200)] and len(set(tasks)) == 199


def test_closing_drops_waiting_calls_and_waits_for_running_ones():
    began, go, done = threading.Event(), threading.Event(), []
    with sw.dashboard(port=0, threads=1, quiet=True) as client:
        with Runner(2, client) as runner:
            running = runner.submit("shardwin-test", lambda: (began.set(), go.wait(60), done.append(1)))
            assert began.wait(60)
            waiting = runner.submit("shardwin-test", done.append, 2)
            waiting.add_done_callback(lambda _: go.set())
        assert running.done() and done == [1]
        with pytest.raises(CancelledError):
            waiting.result()


def test_a_dataset_that_outlives_its_dashboard_says_so(corpus):
    with sw.dashboard(port=0, quiet=True) as client:
        data = sw.WindowDataset(corpus, 16, 64, memory="400kB", client=client)
        running = iter(data)
        next(running)
    for batches in (running, data):
        with pytest.raises(sw.ShardwinError, match="closed"):
            list(batches)


def test_the_page_joins_a_cluster_of_the_user_with_its_ranks_and_workers(corpus, own_client):
    ranks = [sw.WindowDataset(corpus, 16, 512, rank=r, world_size=3, client=own_client) for r in range(3)]
    list(ranks[0])
    for _ in range(2):
        with sw.dashboard(own_client, quiet=True) as same:
            assert same is own_client
    assert own_client.status == "running"
    assert "Bokeh.embed" in fetch(own_client, "/under/shardwin")
    assert fetch(own_client, "/under/status").count('href="shardwin"') == 1
    list(DataLoader(ranks[1], batch_size=None, num_workers=1, multiprocessing_context="fork"))
    rank = multiprocessing.get_context("fork").Process(target=list, args=(ranks[2],))
    rank.start()
    rank.join()
    eventually(lambda: [latest(own_client).get(r, {}).get("progress") for r in range(3)] == [1, 1, 1])
    assert [latest(own_client)[r]["workers"] for r in range(3)] == [0, 1, 0]
    eventually(lambda: metric(own_client, "shardwin-read", "shardwin-fetch", "bytes"))


def test_a_rank_that_is_killed_shows_as_disconnected(corpus, own_client):
    data = sw.WindowDataset(corpus, 16, 512, client=own_client, name="killed")
    rank = multiprocessing.get_context("fork").Process(target=lambda: [time.sleep(60) for _ in data])
    with sw.dashboard(own_client, quiet=True):
        rank.start()
        try:
            row = eventually(lambda: rows(own_client, "killed"))[0]
            assert row.running
        finally:
            rank.kill()
            rank.join()
    eventually(lambda: state_in_words(row, time.time())[0].startswith("disconnected"))


def test_how_a_pass_ends_is_sent(corpus, client):
    def state():
        sample = rows(client, "ends")[0].latest
        return sample["state"], sample["error"]

    data = sw.WindowDataset(corpus, 16, 4096, client=client, name="ends")
    list(data)
    assert state() == ("finished", "")
    next(iter(data))
    assert state() == ("stopped", "")
    with pytest.raises(ZeroDivisionError):
        list(sw.WindowDataset(corpus, 16, 4096, client=client, name="ends", transform=lambda *_: 1 / 0))
    assert state() == ("failed", "ZeroDivisionError: division by zero")


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("verify", verify),
        ("verify", repair),
        ("upgrade", upgrade),
        ("relabel", partial(relabel, name="last", label=-1)),
    ],
)
def test_each_long_command_sends_its_files_and_bytes(client, tmp_path, name, command):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.full((100, 2), number))
    ingest(sorted(tmp_path.glob("*.npy")), tmp_path / "s", quiet=True)
    before = rows(client, name, "command")
    command(tmp_path / "s", client=client, quiet=True)
    ((source, row),) = rows(client, name, "command").items()
    assert source not in before
    assert row.latest.items() >= {"state": "finished", "unit": "file", "done": 3, "total": 3}.items()
    assert row.latest["bytes"] == row.latest["total_bytes"] > 0


def test_how_a_command_ends_is_sent(client):
    def sent():
        (row,) = rows(client, "trial", "command").values()
        return row.latest

    with Runner(1, client) as runner:
        results_of(runner, "trial", [lambda _: ["caf\udce9.csv: bad"] * 4] * 2, failures=list)
        assert (sent()["failed"], sent()["failures"]) == (8, ["caf\\udce9.csv: bad"] * 5)
        with pytest.raises(ZeroDivisionError):
            results_of(runner, "trial", [lambda _: 1 / 0])
        assert (sent()["state"], sent()["error"]) == ("failed", "ZeroDivisionError: division by zero")
        next(run_all(runner, "trial", [id] * 9, [1] * 9, False))
        assert sent()["state"] == "stopped"


def test_bad_arguments(client):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for keywords, words in [
            ({"port": taken.getsockname()[1]}, "is taken"),
            ({"port": 70_000}, "at most 65535"),
            ({"threads": 0}, "threads must be"),
            ({"client": client, "port": 0}, "for a new cluster"),
            ({"client": "tcp://127.0.0.1:1"}, "running distributed.Client"),
        ]:
            with pytest.raises(sw.ShardwinError, match=words), sw.dashboard(**keywords):
                pass


def test_a_cluster_without_a_dashboard():
    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=0, host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.raises(sw.ShardwinError, match="no dashboard"),
        sw.dashboard(client),
    ):
        pass


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None if name == "bokeh" else name)
    with pytest.raises(sw.ShardwinError, match=r"needs bokeh: .*shardwin\[dashboard\]"), sw.dashboard():
        pass
