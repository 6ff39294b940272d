"""The verdict with little memory, from an object store, and on the model of a GPU's streams."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin.engine.gather import Gatherer
from shardwin.engine.gpu_buffer import DeviceBuffer
from shardwin.engine.rolling import RollingFeed
from shardwin.engine.transfer import Transfer
from shardwin.io.local import LocalStorage
from shardwin.monitor.info import SafeDtypes
from shardwin.monitor.verdict import BOUNDS, advise, judge
from tests.engine.stream_model import Event, Model
from tests.io.remote_tools import dataset
from tests.monitor.test_report import OUTLINE, ROLLING, after, slow, tally
from tests.stores import write_store

CRAMPED = replace(OUTLINE, memory=16 * 10**6, enough_memory=128 * 10**6)


def advised_memory(report):
    return re.search(r"[Rr]aise memory from \S+ to (\S+B)", report["verdict"])[1]


@pytest.mark.parametrize(
    ("info", "made", "words"),
    [
        (CRAMPED, tally(0, 2.3, wait_seconds=10), "little memory.* from 16MB to 128MB"),
        (OUTLINE, tally(0, 2.3, wait_seconds=10), "fixed work for each batch. Raise batch_size"),
        (CRAMPED, tally(7, 3, read_seconds=2), "little memory"),
        (CRAMPED, tally(7, 3, read_seconds=9, task_seconds=10), "the disk"),
        (CRAMPED, tally(2.5, 7.5, read_seconds=2), "bound by gathering"),
        (
            replace(CRAMPED, cluster="in process"),
            tally(9, 1, read_seconds=2, travel_seconds=9, task_seconds=2),
            "wait for Dask",
        ),
        (
            replace(CRAMPED, cluster="remote"),
            tally(9, 1, read_seconds=2, travel_seconds=40),
            "from the cluster",
        ),
    ],
)
def test_memory_is_blamed_only_where_it_is_the_cause(info, made, words):
    assert re.search(words, judge(info, made, [made]).text)


@pytest.mark.parametrize("shuffle", ["once", sw.Shuffle(16)])
@pytest.mark.usefixtures("whole_visits")
def test_the_advised_memory_makes_fewer_steps_and_is_not_raised_again(corpus, monkeypatch, shuffle):
    steps = []
    finish = Gatherer.finish
    monkeypatch.setattr(Gatherer, "finish", lambda *args: steps.append(1) or finish(*args))
    slow(monkeypatch, RollingFeed, "read_ahead", 0.01)
    report = after(sw.WindowDataset(corpus, 16, 64, shuffle=shuffle, memory="400kB"), 40)
    assert report["bound"] == "memory" and len(steps) >= 40
    steps.clear()
    report = after(sw.WindowDataset(corpus, 16, 64, shuffle=shuffle, memory=advised_memory(report)), 40)
    assert report["bound"] != "memory" and len(steps) <= 12


@pytest.mark.parametrize("route", ["host", "copies", "batches", "rows"])
@pytest.mark.parametrize("cause", sorted(set(BOUNDS) - {"memory"}))
def test_nothing_is_advised_that_is_so_already(cause, route):
    frugal = replace(OUTLINE, itemsize=2, stored_itemsize=2, codec="zstd", disk_cache=True)
    advice = advise(cause, frugal, route, 1e6)
    assert not re.search("float16|--codec zstd|read_fraction|aise memory|cache=", advice)
    assert re.fullmatch(r"[A-Z].{10,}\.", advice)


@pytest.mark.parametrize("route", ["host", "copies", "batches", "rows"])
@pytest.mark.parametrize("order", ["lanes", "global", "sequential"])
def test_no_advice_names_an_unsafe_dtype_or_a_better_shuffle(route, order):
    for cause in BOUNDS:
        for speed in (1e6, 1e10):
            info = replace(CRAMPED, order=order)
            advice = advise(cause, info, route, speed, lambda: SafeDtypes(False, False, False))
            assert not re.search("dtype|normalize|shuffles", advice)
            assert re.fullmatch(r"[A-Z].{10,}\.", advice)


@pytest.mark.parametrize("route", ["host", "copies", "batches"])
def test_a_sampler_gets_no_advice_that_it_would_refuse(route):
    info = replace(CRAMPED, order="global", has_sampler=True)
    for cause in BOUNDS:
        advice = advise(cause, info, route, 1e6, lambda: SafeDtypes(False, False, False))
        assert not re.search("shuffle|Balance|per_visit|aise batch_size", advice)


@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_under_a_sampler_is_offered_no_other_order(corpus, monkeypatch):
    data = sw.WindowDataset(corpus, 16, 8, sampler=range(0, 23_000, 250), memory="600kB")
    slow(monkeypatch, LocalStorage, "read_into", 0.005)
    list(data)
    report = data.report(quiet=True)
    assert report["bound"] == "disk" and not re.search("shuffle|variety", report["verdict"])


NOISE = np.random.default_rng(0).standard_normal((2000, 2))
COLUMNS = {
    "noise": (NOISE.astype("f4"), False, SafeDtypes()),
    "pressure": ((20_000 + NOISE).astype("f4"), False, SafeDtypes(False, False, True)),
    "scaled pressure": ((20_000 + NOISE).astype("f4"), True, SafeDtypes(True, False, True)),
    "too large for float16": ((1e5 * NOISE).astype("f4"), False, SafeDtypes(True, False, True)),
    "counter": (np.arange(60_000, dtype="f4")[:, None], False, SafeDtypes(False, False, True)),
    "scaled clock": (1.7e9 + NOISE, True, SafeDtypes(True, False, False)),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_smaller_dtype_is_advised_only_where_it_works(tmp_path, monkeypatch, name):
    values, scaled, safe = COLUMNS[name]
    corpus = sw.open(write_store(tmp_path / "s", [values], chunk_rows=512))
    options = {"normalize": corpus.stats() if scaled else None, "device": "meta"}
    data = sw.WindowDataset(corpus, 16, len(values) // 5, **options)
    assert data._metrics._safe_dtypes() == safe
    list(data)
    slow(monkeypatch, Transfer, "receive", 0.02)
    list(data)
    assert ("bfloat16" in data.report(quiet=True)["verdict"]) == safe.bfloat16
    if safe.bfloat16:
        options |= {"device": "cpu", "dtype": torch.bfloat16}
        x = next(iter(sw.WindowDataset(corpus, 16, 400, **options)))
        assert (x.std(1) > 0).all()


def test_whole_numbers_get_no_advice_to_round_them():
    ids = sw.from_arrays(np.random.default_rng(0).integers(0, 30_000, (500, 1)))
    safe = sw.WindowDataset(ids, 16, 8, dtype=torch.int64)._metrics._safe_dtypes()
    assert not safe.bfloat16 and not safe.float16


def test_an_ordered_pass_is_not_told_to_shuffle_better(corpus, monkeypatch):
    with pytest.raises(sw.ShardwinError, match="memory") as refusal:
        sw.WindowDataset(corpus, 16, 64, shuffle=False, memory="10kB")
    slow(monkeypatch, RollingFeed, "read_ahead", 0.01)
    report = after(sw.WindowDataset(corpus, 16, 64, shuffle=False, memory="400kB"), 10)
    assert report["bound"] == "memory" and "shuffl" not in report["verdict"] + str(refusal.value)


@pytest.mark.parametrize(("megabytes_per_second", "is_slow"), [(100, True), (2000, False)])
def test_only_a_slow_disk_is_worth_decoding_for(megabytes_per_second, is_slow):
    made = tally(9, 1, read_seconds=9, task_seconds=10)
    made.bytes_read = made.seconds * megabytes_per_second * 1e6
    text = judge(replace(OUTLINE, codec="none"), made, [made]).text
    assert "bound by the disk" in text and "--dtype float16" in text
    assert ("--codec zstd" in text) == is_slow
    assert ("dtype=torch.float16" in text) != is_slow


def test_a_distant_object_store(s3, s3_twins, tmp_path):
    url = s3_twins["none"][1]
    s3.delay = 0.03
    report = after(dataset(sw.open(url, storage_options=s3.options), balance=None), 12)
    assert report["bound"] == "disk" and "bound by the object store" in report["verdict"]
    assert "faster disk" not in report["verdict"] and "cache=" in report["verdict"]

    before, s3.most_in_flight = s3.most_in_flight, 0
    after(dataset(sw.open(url, storage_options=s3.options), memory=advised_memory(report)), 12)
    assert s3.most_in_flight > before

    cached = dataset(sw.open(url, storage_options=s3.options, cache=tmp_path, cache_size="100MB"))
    s3.delay = 0
    list(cached)
    s3.requests.clear()
    list(cached)
    assert not [request for request in s3.requests if "/features/" in request.path]


def test_slow_training_hides_the_object_store(s3, s3_twins):
    data = dataset(sw.open(s3_twins["none"][1], storage_options=s3.options), batch_size=4)
    s3.delay = 0.01
    assert after(data, 6, step=0.15)["bound"] == "nothing"


@pytest.fixture
def model(monkeypatch):
    return Model("lazy").install(monkeypatch)


def on_the_gpu(model, corpus, buffer, ahead=False, **options):
    """The report after 40 steps. A loop that is `ahead` always has one queued, and another waits for each."""
    data = sw.WindowDataset(corpus, 16, 64, **ROLLING, device="cuda", buffer=buffer, **options)
    batches = iter(data)
    for _ in range(40):
        if ahead:
            model.train(1)
        next(batches)
        model.finish()
    return data.report(quiet=True)


@pytest.mark.parametrize("buffer", ["host", "device"])
@pytest.mark.parametrize(("ahead", "bound"), [(False, "disk"), (True, "nothing")])
@pytest.mark.usefixtures("plain_reader")
def test_a_slow_disk_counts_only_while_the_gpu_is_idle(model, corpus, monkeypatch, buffer, ahead, bound):
    slow(monkeypatch, LocalStorage, "read_into", 0.008)
    assert on_the_gpu(model, corpus, buffer, ahead)["bound"] == bound


def test_slow_copies_of_batches_and_the_two_remedies(model, noise, monkeypatch):
    with monkeypatch.context() as patch:
        # The loader's thread waits there for the copy before the last.
        slow(patch, Event, "synchronize", 0.015)
        report = on_the_gpu(model, noise, "host")
    assert report["bound"] == "transfer" and "transfer of batches to the device" in report["verdict"]
    assert 'buffer="device"' in report["verdict"] and "bfloat16" in report["verdict"]
    for remedy in ({"buffer": "device"}, {"buffer": "host", "dtype": torch.bfloat16}):
        assert on_the_gpu(model, noise, **remedy)["bytes_transferred"] < 0.6 * report["bytes_transferred"]


def test_slow_gathering(model, corpus, monkeypatch):
    slow(monkeypatch, Gatherer, "_gather", 0.01)
    report = on_the_gpu(model, corpus, "host")
    assert report["bound"] == "gathering" and 'buffer="device"' in report["verdict"]
    assert report["gather_seconds"] > 40 * 0.01


def test_slow_uploads_of_rows(model, corpus, monkeypatch):
    slow(monkeypatch, DeviceBuffer, "_upload_stage", 0.03)
    report = on_the_gpu(model, corpus, "device")
    assert report["bound"] == "transfer" and "rows to the GPU" in report["verdict"]


def test_slow_launches(model, corpus, monkeypatch):
    slow(monkeypatch, DeviceBuffer, "gather", 0.01)
    report = on_the_gpu(model, corpus, "device")
    assert report["bound"] == "gathering" and "Raise batch_size" in report["verdict"]
