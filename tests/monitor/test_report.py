"""`data.report()`: its figures against what was delivered, and each verdict with that stage slowed."""

import json
import pickle
import re
import threading
import time
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.engine.counters import Figures
from shardwin.engine.gather import Gatherer
from shardwin.engine.transfer import Transfer
from shardwin.io.local import LocalStorage
from shardwin.monitor.info import PassInfo
from shardwin.monitor.verdict import judge
from shardwin.store import shards
from shardwin.store.read.copying import Copier
from tests.stores import positions, write_store

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create:UserWarning"),
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded:DeprecationWarning"),
]

ROLLING = {"memory": "400kB", "shuffle": "once"}


def slow(monkeypatch, owner, name, seconds, threads=""):
    """Delay each call in the threads whose names begin so."""
    original = getattr(owner, name)

    def slowed(*args, **keywords):
        time.sleep(seconds * threading.current_thread().name.startswith(threads))
        return original(*args, **keywords)

    monkeypatch.setattr(owner, name, slowed)


def delivered(batches):
    return Counter(label for _, y in batches for label in y.tolist())


def mix(report):
    return {int(key.split("/")[1]): n for key, n in report.items() if key.startswith("class_windows/")}


def after(data, batches, step=0.0):
    """The report in the middle of a pass."""
    running = iter(data)
    for _ in islice(running, batches):
        time.sleep(step)
    return getattr(data, "dataset", data).report(quiet=True)


@pytest.mark.usefixtures("plain_reader")
def test_figures_are_those_of_the_pass_and_plain(corpus, monkeypatch, capsys):
    data = sw.WindowDataset(corpus, 16, 64, balance="equal", **ROLLING)
    assert data.report(quiet=True)["bound"] == "unknown"
    list(data)
    fetched, read_into = [], LocalStorage.read_into
    monkeypatch.setattr(
        LocalStorage, "read_into", lambda *a, **k: fetched.append(size := read_into(*a, **k)) or size
    )
    counts = delivered(data)
    assert capsys.readouterr().out == ""
    bytes_fetched = sum(fetched)  # The advice may read a few rows of its own.
    report = data.report()
    assert capsys.readouterr().out == report["verdict"] + "\n"
    assert (report["epoch"], report["batches"], report["progress"]) == (1, len(data), 1)
    assert mix(report) == counts and report["windows"] == counts.total()
    assert report["class_share/2"] == pytest.approx(1 / 3)
    assert report["bytes_read"] == bytes_fetched > 0 == report["bytes_transferred"]
    assert report["windows_per_second"] == pytest.approx(counts.total() / report["seconds"])
    assert 0 < report["startup_seconds"] <= report["wait_seconds"] <= report["seconds"]
    assert {key for key, value in report.items() if type(value) not in (int, float)} == {"bound", "verdict"}
    assert json.loads(json.dumps(report, allow_nan=False)) == report == data.report(quiet=True)


def test_the_mix_counts_what_was_handed_over_even_across_a_restart(corpus):
    data = sw.WindowDataset(corpus, 4, 8, balance="equal", memory="8MB")
    running, counts = iter(data), Counter()
    for _ in range(3):
        for _, y in islice(running, 7):
            counts.update(y.tolist())
            y.zero_()
        assert mix(data.report(quiet=True)) == counts
        data.close()
    assert data.report(quiet=True)["progress"] == 21 / len(data)


def test_a_resumed_pass_shows_its_place_in_the_epoch(corpus):
    first, second = (sw.WindowDataset(corpus, 16, 64, rank=1, world_size=2) for _ in range(2))
    list(islice(first, 10))
    second.load_state_dict(first.state_dict())
    report = after(second, 5)
    assert (report["rank"], report["batches"], report["progress"]) == (1, 5, 15 / len(second))


def test_no_class_mix_without_labels_and_a_copy_has_its_own_report(corpus):
    data = sw.WindowDataset(corpus, sw.Window(16, target=None), 512)
    list(data)
    assert data.report(quiet=True)["windows"] == 4 * (6000 - 15) and not mix(data.report(quiet=True))
    assert pickle.loads(pickle.dumps(data)).report(quiet=True)["windows"] == 0


@pytest.mark.parametrize("kind", ["plain", "persistent", "loader", "spawn"])
def test_workers_are_included(corpus, kind):
    data = sw.WindowDataset(corpus, 16, 256, balance="equal", memory="1200kB")
    options = {"num_workers": 1 if kind == "spawn" else 2, "persistent_workers": kind != "plain"}
    options["multiprocessing_context"] = "spawn" if kind == "spawn" else "fork"
    loader = data.loader(**options) if kind == "loader" else DataLoader(data, batch_size=None, **options)
    for epoch in range(2):
        counts = delivered(loader)
        report = data.report(quiet=True)
        assert (report["epoch"], report["workers"]) == (epoch, options["num_workers"])
        assert (report["batches"], report["windows"]) == (len(data), counts.total())
        assert mix(report) == counts
        assert report["bytes_read"] > 0 or epoch
    list(data)
    assert [data.report(quiet=True)[key] for key in ("epoch", "workers")] == [2, 0]


@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk(corpus, monkeypatch):
    data = sw.WindowDataset(corpus, 16, 64, balance=sw.Balance(keep={0: 0.9}), **ROLLING)
    slow(monkeypatch, LocalStorage, "read_into", 0.01)
    report = after(data, 40)
    assert report["bound"] == "disk" and "read_fraction" in report["verdict"]


@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_under_the_true_permutation_gets_the_figures_of_the_cheaper_orders(corpus, monkeypatch):
    def epoch(shuffle):
        data = sw.WindowDataset(corpus, 16, 64, balance="equal", memory="600kB", shuffle=shuffle)
        assert sum(1 for _ in data) == len(data)
        return data.report(quiet=True)

    once = epoch("once")
    slow(monkeypatch, LocalStorage, "read_into", 0.003)
    report = epoch(True)
    assert report["bound"] == "disk" and f"and {report['requests']:,} requests" in report["verdict"]
    requests, variety = re.search(
        r'"once" would .* and (\S+) requests, at a variety of (\S+)\.', report["verdict"]
    ).groups()
    assert 0.3 < int(requests.replace(",", "")) / once["requests"] < 3 and float(variety) <= 1


@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_under_a_corpus_that_stays_in_memory(corpus, monkeypatch):
    data = sw.WindowDataset(corpus.select(series=0), sw.Window(16, target=None), 2048)
    slow(monkeypatch, LocalStorage, "read_into", 0.1)
    list(data)
    report = data.report(quiet=True)
    assert report["bound"] == "disk" and "later epochs do not read" in report["verdict"]


@pytest.mark.usefixtures("plain_reader")
def test_slow_decoding(tmp_path, monkeypatch):
    path = write_store(tmp_path / "s", [positions(0, 24_000, 8)], chunk_rows=128, codec="zstd")
    data = sw.WindowDataset(sw.open(path), 16, 64, **ROLLING)
    slow(monkeypatch, shards, "decode", 0.015)
    report = after(data, 40)
    assert report["bound"] == "decoding" and "--codec lz4" in report["verdict"]


@pytest.mark.usefixtures("plain_reader")
def test_slow_conversion(corpus, monkeypatch):
    data = sw.WindowDataset(corpus, 16, 64, **ROLLING, dtype=torch.float64)
    slow(monkeypatch, Copier, "copy", 0.015, threads="shardwin-task")
    report = after(data, 40)
    assert report["bound"] == "decoding" and "--dtype" in report["verdict"]


def test_a_slow_transfer(noise, monkeypatch):
    slow(monkeypatch, Transfer, "receive", 0.03)
    report = after(sw.WindowDataset(noise, 16, 64, **ROLLING, device="meta"), 10)
    assert report["bound"] == "transfer" and "dtype=" in report["verdict"]
    assert "buffer=" not in report["verdict"], "only CUDA can hold the buffer"
    assert report["transfer_seconds"] > 10 * 0.03 and report["bytes_transferred"] >= 10 * 64 * 16 * 8 * 4


def test_a_slow_transform(corpus):
    data = sw.WindowDataset(corpus, 16, 64, transform=lambda batch, _: time.sleep(0.03) or batch)
    assert after(data, 6)["bound"] == "transform"


def test_slow_training_hides_a_slow_stage(corpus, monkeypatch):
    slow(monkeypatch, Gatherer, "_gather", 0.02)
    report = after(sw.WindowDataset(corpus, 16, 16, memory="2MB", shuffle="once"), 6, step=0.15)
    assert report["bound"] == "nothing" and report["wait_share"] < 0.05


def test_no_verdict_while_the_buffer_fills(corpus):
    report = after(sw.WindowDataset(corpus, 16, 2, **ROLLING), 1)
    assert report["bound"] == "unknown" and "filling" in report["verdict"]


@pytest.mark.parametrize("wrap", ["none", "prefetcher", "workers", "loader"])
def test_no_verdict_during_the_first_step(corpus, wrap):
    data = sw.WindowDataset(corpus, 16, 64)
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = {
        "none": data,
        "prefetcher": sw.Prefetcher(data, "cpu"),
        "workers": DataLoader(data, batch_size=None, **options),
        "loader": data.loader(**options),
    }[wrap]
    batches = iter(loader)
    next(batches)
    reports = [data.report(quiet=True)]
    del batches  # As when the first step fails.
    if wrap in ("none", "loader"):
        reports.append(data.report(quiet=True))
    for report in reports:
        assert (report["bound"], report["wait_share"]) == ("unknown", 0) and "%" not in report["verdict"]


@pytest.mark.parametrize("led", [False, True])
@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_in_workers(corpus, monkeypatch, led):
    data = sw.WindowDataset(corpus, 16, 64, memory="800kB", shuffle="once")
    slow(monkeypatch, LocalStorage, "read_into", 0.03)
    options = {"num_workers": 2, "multiprocessing_context": "fork"}
    report = after(data.loader(**options) if led else DataLoader(data, batch_size=None, **options), 50)
    assert report["bound"] == "disk" and report["verdict"].startswith("Training" if led else "The workers")


def test_a_slow_way_from_the_workers(corpus):
    data = sw.WindowDataset(corpus, 16, 16, memory="4MB")
    loader = data.loader(
        num_workers=1, multiprocessing_context="fork", collate_fn=lambda batch: time.sleep(0.05) or batch
    )
    report = after(loader, 12)
    assert report["bound"] == "transfer" and "num_workers=0" in report["verdict"]


OUTLINE = PassInfo(0, 0, 0, 0, 100, resident=False, cluster=None, codec="none")


def tally(starved, gather, **figures):
    waits = Figures().waits | {"starved": starved, "gather": gather}
    whole = {"began": 0, "seen": 10, "filled": True, "batches": 50, "wait_seconds": starved + gather}
    return Figures(**whole | {"waits": waits, "task_seconds": 30, "read_seconds": 20} | figures)


@pytest.mark.parametrize(
    ("cluster", "made", "words"),
    [
        (None, tally(3, 7), "the disk"),
        (None, tally(1, 9), "gathering"),
        (None, tally(9, 1, read_seconds=2), "which windows"),
        (None, tally(9, 1, read_seconds=2, placing_seconds=25, route="rows"), "rows to the GPU"),
        ("remote", tally(9, 1, travel_seconds=40), "from the cluster"),
        ("in process", tally(9, 1, travel_seconds=40), "more threads"),
    ],
)
def test_the_cause_of_a_wait(cluster, made, words):
    assert words in judge(replace(OUTLINE, cluster=cluster), made, [made]).text


def test_a_running_pass_bears_its_part_of_the_startup():
    made = tally(9, 0, batches=1, seen=19, startup_seconds=9, startup_waits=tally(9, 0).waits)
    assert judge(replace(OUTLINE, total_batches=1000), made, [made]).bound == "nothing"
    left = replace(made, ended=True)
    assert judge(OUTLINE, left, [left]).wait_share == np.divide(9, 19)


def test_one_starved_worker_among_several_explains_the_wait():
    makers = [tally(8, 0), tally(0, 0), tally(0, 0), tally(0, 0)]
    assert judge(replace(OUTLINE, workers=4), tally(0, 9), makers).bound == "disk"
    assert judge(replace(OUTLINE, workers=3), tally(0, 9), makers[1:]).bound == "transfer"


def test_workers_that_keep_up_do_not_clear_the_loader():
    assert "not timed" in judge(replace(OUTLINE, workers=1), None, [tally(0, 0.1)]).text


def test_the_wait_before_a_failure_counts(corpus):
    """Or the dashboard would take the last figures for older than those sent during the wait, and drop them."""
    during = {}

    def transform(batch, generator):
        during.update(data.report(quiet=True))
        raise ZeroDivisionError

    data = sw.WindowDataset(corpus, 16, 64, transform=transform)
    with pytest.raises(ZeroDivisionError):
        list(data)
    last = data.report(quiet=True)
    assert last["seconds"] >= during["seconds"] > 0
    assert last["wait_seconds"] >= during["wait_seconds"] > 0
