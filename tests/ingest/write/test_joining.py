"""Joined series against the same rows in plain arrays."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import IngestError, add_columns, ingest, relabel, remove, repair, verify
from shardwin.store.index import LabelCounter
from tests.ingest.helpers import (
    assert_same,
    contents,
    files_of,
    ingested,
    recording,
    refusal,
    windows_of,
    write,
)

pytestmark = pytest.mark.usefixtures("unsynced")

FLAGS = {"series": 0, "time": 1, "label": -1, "join_series": True, "codec": "none"}


def day(number, ids=(7, 8), rows=5):
    """Columns: id, time, a feature and a label."""
    times = 100 * number + np.arange(rows)
    return np.concatenate(
        [np.c_[np.full(rows, each), times, 1000 * each + times, times % 2] for each in ids]
    ).astype(float)


def days(folder, *numbers):
    for number in numbers:
        write(folder / f"{number}.npy", day(number))
    return folder


@settings(max_examples=10)
@given(st.integers(0, 2**32), st.booleans(), st.booleans(), st.sampled_from([200, 2**26]))
def test_they_read_as_whole_series_do(seed, in_place, noisy, part_bytes):
    rng = np.random.default_rng(seed)
    series = {}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("shardwin.store.read.joined_index.PART_BYTES", part_bytes)
        patch.setattr("shardwin.store.read.joined_index._SLAB_ROWS", 23)
        patch.setattr("shardwin.store.index._FEW_RUNS", 0 if noisy else 4096)
        patch.setattr("shardwin.ingest.plan.survey.default_block_rows", lambda chunk_rows: 2 * chunk_rows)
        store = Path(folder, "store")
        for number in range(4):
            tables = []
            for each in np.flatnonzero((rng.random(4) < 0.7) | (np.arange(4) == 1)).tolist():
                rows = rng.integers(1, 40)
                times = 60 * number + np.cumsum(1 + 9 * (np.arange(rows) == rng.integers(60)))
                x = np.where(rng.random((rows, 2)) < 0.01, np.nan, rng.integers(0, 99, (rows, 2)))
                labels = rng.integers(0, 3, rows) if noisy else np.sort(rng.integers(0, 3, rows))
                tables.append(np.c_[np.full(rows, each), times, x, labels])
                series.setdefault(str(each), []).append(tables[-1])
            write(Path(folder, f"raw/{number}.npy"), np.concatenate(tables))
            if number == 3 or rng.random() < 0.6:
                codec = rng.choice(["none", "lz4"]).item() if not store.exists() else "auto"
                options = {"chunk_rows": 8, "in_place": in_place, "codec": codec, "classes": [0, 1, 2]}
                ingest(Path(folder, "raw"), store, quiet=True, **FLAGS | options)
        wholes = [np.concatenate(tables) for tables in series.values()]
        x, times, labels = ([whole[:, columns] for whole in wholes] for columns in (slice(2, 4), 1, 4))
        expected = sw.from_arrays(x, labels, time=times, classes=[0, 1, 2])
        corpus = pickle.loads(pickle.dumps(sw.open(store)))
        assert [(each.name, each.metadata) for each in corpus.series] == [
            (name, {"0": name}) for name in series
        ]
        snapshot = corpus._view.snapshot
        for part, summary in zip(snapshot.parts, snapshot.summaries, strict=True):
            ids = part.read("labels:default", 0, part.rows)
            index = summary.labels["default"]
            counts = [np.bincount(ids[start : start + 8], minlength=3) for start in range(0, part.rows, 8)]
            cells = [
                [c, k, n]
                for c, row in enumerate(counts)
                for k, n in enumerate(row)
                if n and k != index.background
            ]
            assert index.entries.tolist() == cells
        for view in (lambda c: c, lambda c: c.select(start=1, stop=190), lambda c: c.split(0.6, 0.4)[1]):
            ours, theirs = view(corpus), view(expected)
            assert ours.class_counts == theirs.class_counts
            np.testing.assert_allclose(ours.stats().std, theirs.stats().std)
            window = sw.Window(2, max_gap=[None, 5, 30][rng.integers(3)], nan="drop")
            shuffle = [True, "global"][rng.integers(2)]
            assert windows_of(ours, window, shuffle=shuffle) == windows_of(theirs, window)


@pytest.mark.parametrize("shuffle", [True, False, "global", sw.Shuffle(per_visit=4)], ids=str)
@pytest.mark.parametrize("in_place", [False, True])
def test_daily_files_give_windows_longer_than_a_day(tmp_path, out, shuffle, in_place, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", 3)
    x = np.random.default_rng(0).random((2, 8 * 390, 30), np.float32)
    for number in range(8):
        rows = x[:, 390 * number : 390 * (number + 1)].reshape(-1, 30)
        write(tmp_path / f"raw/{number}.npy", np.c_[np.repeat(np.float32([0, 1]), 390), rows])
    ingest(tmp_path / "raw", out, series=0, join_series=True, in_place=in_place, chunk_rows=64, quiet=True)
    data = sw.WindowDataset(
        sw.open(out), sw.Window(400, stride=7), 2, shuffle=shuffle, memory="900kB", info=True
    )
    seen = []
    for windows, info in data:
        for window, series, start in zip(
            windows.numpy(), info.series.tolist(), info.start.tolist(), strict=True
        ):
            assert np.array_equal(window, x[series, start : start + 400])
            seen.append((series, start))
    assert sorted(seen) == [(series, start) for series in (0, 1) for start in range(0, 8 * 390 - 399, 7)]


def test_without_ids_all_files_are_one_series(tmp_path, out, capsys):
    for number in (2, 10):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    assert (
        main(["ingest", str(tmp_path / "raw"), "-o", str(out), "--label", "-1", "--join-series", "-q"]) == 0
    )
    write(tmp_path / "raw/3.npy", recording(3))
    assert "If it does come later, rename it" in refusal(tmp_path / "raw", out)
    (tmp_path / "raw/3.npy").rename(tmp_path / "raw/11.npy")
    got = ingested(tmp_path / "raw", out)
    assert (got.names, got.x[::40, 0].tolist()) == (["all"], [2000, 10_000, 3000])
    main(["info", str(out), "--json"])
    assert json.loads(capsys.readouterr().out)["series"] == [{"name": "all", "rows": 120}]


def test_an_append_writes_only_its_rows_and_keeps_labels_and_running_jobs(tmp_path, out):
    ingest(days(tmp_path / "raw", 1, 2), out, quiet=True, **FLAGS)
    relabel(out, "late", function=lambda series: np.arange(series.rows) >= 7, quiet=True)
    running = sw.open(out)
    before = files_of(out / "parts")
    got = ingested(days(tmp_path / "raw", 3), out)
    assert before.items() <= files_of(out / "parts").items()
    assert (got.names, got.sets["late"]) == (["7", "8"], ([False] * 7 + [True] * 3 + [None] * 5) * 2)
    assert (len(windows_of(running, 10)), len(windows_of(sw.open(out), 10))) == (2, 12)


def test_opening_and_counting_read_no_labels(tmp_path, out, monkeypatch):
    ingest(days(tmp_path / "raw", 1, 2), out, quiet=True, **FLAGS)
    shutil.rmtree(out / "parts")
    assert sw.open(out).class_counts == [12, 8]


def test_only_few_runs_of_labels_are_kept():
    for labels, is_kept in ((np.arange(10**5) // 1000 % 2, True), (np.arange(10**5) % 2, False)):
        counter = LabelCounter(64, keep_runs=True)
        for some in np.array_split(labels.astype(np.int32), 7):
            counter.add(some)
        runs = counter.finish().runs
        assert runs.tolist() == [[1000 * i, i % 2] for i in range(100)] if is_kept else runs is None


@pytest.mark.parametrize("files_in_a_part", [1, 9])
@pytest.mark.parametrize(("shift", "words"), [(-96, "overlaps"), (-98, "overlaps"), (-150, "steps back")])
def test_time_that_does_not_go_on_names_both_files(tmp_path, out, files_in_a_part, shift, words, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", files_in_a_part)
    raw = days(tmp_path / "raw", 1, 2, 4)
    write(raw / "3.npy", day(3) + np.array([0, shift, 0, 0]))
    with pytest.raises(IngestError) as caught:
        ingest(raw, out, quiet=True, **FLAGS)
    failed = caught.value.report.failed
    assert all(
        each in failed[str(raw / "3.npy")] for each in (words, "raw/2.npy ends at 204", "raw/3.npy begins")
    )
    assert "joined after" in failed[str(raw / "4.npy")] and contents(out).rows == [10, 10]
    assert_same(ingested(days(raw, 3), out), ingested(raw, tmp_path / "unbroken", **FLAGS))
    write(raw / "0.npy", day(0))
    assert "steps back" in refusal(raw, out)


def test_time_may_stand_still_at_a_join_if_it_does_in_a_file(tmp_path, out):
    write(tmp_path / "raw/1.csv", "t,v\n1,1\n2,2\n2,3\n")
    write(tmp_path / "raw/2.csv", "t,v\n2,4\n3,5\n")
    assert ingested(tmp_path / "raw", out, time="t", join_series=True).rows == [5]


@pytest.mark.parametrize("files_in_a_part", [1, 9])
def test_a_bad_file_holds_back_those_after_it(tmp_path, out, files_in_a_part, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", files_in_a_part)
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", b"junk" if number == 1 else recording(number))
    assert "2.npy: it is joined after" in refusal(tmp_path / "raw", out, join_series=True)
    write(tmp_path / "raw/1.npy", recording(1))
    assert ingested(tmp_path / "raw", out).x[::40, 0].tolist() == [0, 1000, 2000]


def test_a_replaced_file_must_fit_between_its_neighbours(tmp_path, out, part_per_file):
    raw = days(tmp_path / "raw", 1, 2, 3)
    ingest(raw, out, quiet=True, **FLAGS)
    write(raw / "2.npy", day(2, rows=102))
    assert "raw/3.npy begins at 300" in refusal(raw, out, replace=True)
    write(raw / "3.npy", day(4, ids=(8, 9), rows=6))
    assert_same(ingested(raw, out, replace=True), ingested(raw, tmp_path / "unbroken", **FLAGS))


def test_an_existing_store_can_be_joined(tmp_path, out):
    raw = days(tmp_path / "raw", 1, 2)
    apart = ingested(raw, out, **FLAGS | {"join_series": False})
    before = files_of(out / "parts")
    assert_same(ingested(days(raw, 3), out, join_series=True), ingested(raw, tmp_path / "unbroken", **FLAGS))
    assert before.items() <= files_of(out / "parts").items()
    assert_same(contents(out, apart.version), apart)


def test_a_store_whose_times_overlap_stays_as_it_is(tmp_path, out):
    write(days(tmp_path / "raw", 1) / "2.npy", day(1, rows=3))
    before = ingested(tmp_path / "raw", out, time=1, series=0)
    assert "cannot be joined: time overlaps" in refusal(tmp_path / "raw", out, join_series=True)
    assert contents(out).version == before.version
    assert "cuts series apart" in refusal(tmp_path / "raw", tmp_path / "other", time_reset="split", **FLAGS)


def test_functions_get_whole_series_and_fill_in_only_new_rows(tmp_path, out, part_per_file):
    def total(series):
        seen.append((series.name, series.rows))
        return np.cumsum(series.column(0))

    seen = []
    raw = days(tmp_path / "raw", 1, 2)
    ingest(raw, out, quiet=True, **FLAGS)
    add_columns(out, features={"total": total}, quiet=True)
    write(raw / "3.npy", day(3, ids=(6, 8)))
    ingest(raw, out, quiet=True)
    before = {name: time for name, time in files_of(out / "parts").items() if name.count("/") > 1}
    assert add_columns(out, features={"total": total}, quiet=True) == 10
    assert before.items() <= files_of(out / "parts").items() and len(list(out.glob("parts/*/"))) == 3
    assert seen == [("7", 10), ("8", 10), ("8", 15), ("6", 5)]
    for name in ("6", "7", "8"):
        values, totals = sw.open(out).read(name).T
        np.testing.assert_array_equal(totals, np.cumsum(values))
    words = relabel(
        out, "words", function=lambda s: np.where(s.labels() == 1, "odd", s.name + "!"), quiet=True
    )
    assert words == ["6!", "7!", "8!", "odd"] and contents(out).sets["words"][8:12] == [
        "odd",
        "7!",
        "8!",
        "odd",
    ]


def test_remove_verify_and_repair_know_joined_names(tmp_path, out):
    ingest(days(tmp_path / "raw", 1, 2, 3), out, quiet=True, **FLAGS)
    assert verify(out, series="8", quiet=True).complete
    assert remove(out, "7", quiet=True) == ["7"]
    remove(out, "2.npy", quiet=True)
    before = ingested(tmp_path / "raw", out)
    assert (before.names, before.time[::5].tolist()) == (["8"], [100, 300])
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    assert_same(contents(out), before)
    assert len(windows_of(sw.open(out), sw.Window(5))) == 2
