"""What `plan`, `bench` and a new dataset say of the orders, against the windows that each delivers."""

import json
import logging
import re
import time
from itertools import islice

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.cli import main
from shardwin.cli.preview import first_epoch as variety
from shardwin.io.local import LocalStorage
from tests.oracle import keys_of
from tests.stores import bursts, positions, write_store

SHUFFLES = {"global": "global", "8 per visit": sw.Shuffle(8), "32 per visit": sw.Shuffle(32), "once": "once"}
FLAGS = ["--window", "32", "--batch-size", "8", "--balance", "equal", "--memory", "2MB"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng = np.random.default_rng(0)
    lengths = [100_001, 90_007, 110_000]
    x = [positions(number, rows, 8) for number, rows in enumerate(lengths)]
    labels = [bursts(rng, rows, (0.04,), 100) for rows in lengths]
    return write_store(
        tmp_path_factory.mktemp("s"), x, labels, chunk_rows=64, chunks_per_shard=256, per_part=2
    )


def dataset(store, **options):
    return sw.WindowDataset(sw.open(store), 32, 8, **{"balance": "equal", "memory": "2MB"} | options)


@pytest.fixture(scope="module")
def delivered(store):
    """Each order's variety, counted naively, and the bytes that it read."""
    found = {}
    for name, shuffle in SHUFFLES.items():
        data = dataset(store, shuffle=shuffle, info=True)
        places = torch.cat([info.series * 10**6 + info.start // 32 for _, _, info in data]).numpy()
        ideal = np.random.default_rng(0).permutation(places)
        counted = {str(n): distinct(places, 8 * n) / distinct(ideal, 8 * n) for n in (1, 32, 1024)}
        found[name] = counted, data.report(quiet=True)["bytes_read"]
    return found


def distinct(places, size):
    return np.mean(
        [len(set(places[start : start + size])) for start in range(0, len(places) - size + 1, size)]
    )


def facts_of(capsys, *words):
    assert main([*map(str, words), *FLAGS, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("sampled", [10_000, 1000], ids=["all windows", "a sample"])
def test_the_plan_gives_the_variety_and_the_reads_of_each_order(
    capsys, monkeypatch, store, delivered, sampled
):
    monkeypatch.setattr(variety, "_SAMPLED_WINDOWS", sampled)
    monkeypatch.setattr(variety, "_SLAB_WINDOWS", 3000 if sampled > 1000 else 1000)
    facts = facts_of(capsys, "plan", store, "--per-visit", 8)
    orders = {order["shuffle"]: order for order in facts["orders"]}
    assert list(orders) == ["global", "8 per visit", "16 per visit", "32 per visit", "once"]
    assert facts["shuffle"] == "8 per visit" and facts["variety"] == orders["8 per visit"]["variety"]
    for name, (counted, bytes_read) in delivered.items():
        assert orders[name]["variety"] == pytest.approx(counted, abs=0.07), name
        assert orders[name]["bytes_to_read"] == pytest.approx(bytes_read, rel=0.15), name
    assert delivered["once"][0]["1024"] < 0.8 < delivered["8 per visit"][0]["1024"]


def test_the_plan_of_an_ordered_pass_has_its_variety_too(capsys, store):
    facts = facts_of(capsys, "plan", store, "--no-shuffle")
    assert facts["orders"][-1]["shuffle"] is False and facts["variety"]["1"] < 0.6


def notices(caplog, store, **options):
    caplog.clear()
    with caplog.at_level(logging.INFO, "shardwin"), dataset(store, **options) as data:
        next(iter(data))
        next(iter(data))
    return [record.getMessage() for record in caplog.records]


def test_reading_once_warns_when_its_variety_is_poor(caplog, capsys, store):
    (line,) = notices(caplog, store, balance=None, shuffle="once")
    said = re.search(r"([\d,]+) batches in a row see about (\d+)%", line)
    assert main(["plan", str(store), *FLAGS[:4], *FLAGS[6:], "--shuffle", "once", "--json"]) == 0
    planned = json.loads(capsys.readouterr().out)["variety"][said[1].replace(",", "")]
    assert int(said[2]) / 100 == pytest.approx(planned, abs=0.05) and "shuffle=True" in line


@pytest.mark.parametrize(
    "options",
    [
        {"memory": "1GB", "shuffle": "once"},
        {"shuffle": "global"},
        {"shuffle": sw.Shuffle(8)},
        {"shuffle": False},
    ],
)
def test_other_orders_and_a_corpus_that_fits_say_nothing(caplog, store, options):
    assert not notices(caplog, store, balance=None, **options)


def test_windows_that_do_not_overlap_have_a_good_variety(caplog, store):
    with caplog.at_level(logging.INFO, "shardwin"):
        data = sw.WindowDataset(sw.open(store), sw.Window(32, stride=32), 8, memory="2MB", shuffle="once")
    assert not caplog.records and not data._pipeline.planner.layout().resident


@pytest.mark.parametrize(("step", "best"), [(1000, "global"), (1e-9, None)])
def test_bench_names_the_best_order_that_keeps_up(capsys, store, step, best):
    facts = facts_of(capsys, "bench", store, "--seconds", 0.05, "--step-seconds", step)
    assert facts["best_order"] == best and facts["needed_windows_per_second"] == 8 / step
    assert [order["keeps_up"] for order in facts["orders"]] == [bool(best)] * 5


@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_cannot_feed_the_global_order_and_the_verdict_says_what_can(capsys, monkeypatch, store):
    read_into = LocalStorage.read_into

    def slowly(storage, key, *arguments, **keywords):
        time.sleep(0.004 * ("features" in key))
        return read_into(storage, key, *arguments, **keywords)

    monkeypatch.setattr(LocalStorage, "read_into", slowly)
    monkeypatch.setattr(variety, "_SAMPLED_WINDOWS", 256)
    timing = ["--seconds", "0.5", "--step-seconds", "0.001"]
    assert main(["bench", str(store), *FLAGS[:-1], "600kB", "--shuffle", "global", *timing]) == 0
    out = capsys.readouterr().out
    assert re.search(r"--shuffle true +\d+ .* 1.00\n", out) and "--shuffle true is the best" not in out
    assert re.search('bound by the disk.*shuffle="once" would take', out)


def test_visits_shrink_with_memory_and_keep_the_variety_of_a_batch(store):
    found = []
    for memory in np.geomspace(3e6, 6e5, 12).astype(int).tolist():
        data = sw.WindowDataset(sw.open(store), 32, 64, shuffle=sw.Shuffle(32), memory=memory, info=True)
        places = [info.series * 10**6 + info.start // 128 for _, _, info in islice(data, 40)]
        assert np.mean([len(some.unique()) for some in places[10:]]) > 0.6 * 64
        order = data.state_dict()["order"]
        found.append(1 if order == "global" else int(order.split()[0]))
    assert found == sorted(found, reverse=True) and (found[0], found[-1]) == (32, 1)


def test_a_resumed_epoch_keeps_its_visits_whatever_memory_is_now(store):
    options = {"shuffle": sw.Shuffle(32), "info": True}
    roomy, cramped = (
        sw.WindowDataset(
            sw.open(store).select(series=[0]), sw.Window(32, stride=8), 64, memory=memory, **options
        )
        for memory in ("3MB", "800kB")
    )
    orders = set()
    for first, second in ((roomy, cramped), (cramped, roomy)):
        first.set_epoch(0)
        batches = iter(first)
        next(batches)
        state = first.state_dict()
        orders.add(state["order"])
        rest = sorted(keys_of(batches))
        second.load_state_dict(state)
        assert sorted(keys_of(second)) == rest
    assert len(orders) == 2
