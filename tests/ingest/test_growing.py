"""A store that grows gets no rows twice, loses none, and joins none in a guessed order. Each error's advice works."""

import gzip
import os
import shutil

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import add_columns, gc, ingest, relabel, remove, repair
from shardwin.ingest.plan.order import comes_before
from tests.ingest.helpers import contents, ingested, recording, refusal, warned, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


def firsts(store):
    """The number of each recording in the store."""
    return (contents(store).x[::40, 0] // 1000).tolist()


def export(path, number):
    os.utime(write(path, recording(number)), (0, number))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("name", ["two.npy", "old/2-final.npy"])
def test_a_renamed_source_is_known(raw, out, in_place, name):
    ingest(raw, out, label=-1, in_place=in_place, quiet=True)
    os.renames(raw / "2.npy", raw / name)
    assert ingested(raw, out).names == ["0.npy", "1.npy", "2.npy"]
    export(raw / "2.npy", 7)
    assert ingested(raw, out).names[2:] == ["2.npy", "raw/2.npy" if in_place else "2~2.npy"]
    assert len(ingest(raw, out, quiet=True).skipped) == 4
    assert firsts(out) == [0, 1, 2, 7]


@pytest.mark.parametrize("replace", [False, True])
def test_logs_that_rotate(tmp_path, out, replace):
    for day in range(4):
        for age in reversed(range(day)):
            os.rename(tmp_path / f"raw/log{age or ''}.npy", tmp_path / f"raw/log{age + 1}.npy")
        export(tmp_path / "raw/log.npy", day)
        ingest(tmp_path / "raw", out, label=-1, join_series=True, replace=replace, quiet=True)
    assert firsts(out) == [0, 1, 2, 3]


@pytest.mark.parametrize("join", [False, True])
@pytest.mark.parametrize("original", ["stays", "is deleted", "was removed"])
def test_a_copy_of_a_source_is_refused(raw, out, join, original):
    ingest(raw, out, label=-1, join_series=join, quiet=True)
    os.utime(shutil.copy(raw / "1.npy", raw / "4.npy"), (0, 0))
    export(raw / "3.npy", 3)
    if original == "is deleted":
        (raw / "1.npy").unlink()
    elif original == "was removed":
        remove(out, "1.npy", quiet=True)
    error = refusal(raw, out)
    assert (
        "4.npy: it has the same contents as" in error and "name the file itself and pass --replace" in error
    )
    assert firsts(out) == [0, *[1] * (original != "was removed"), 2, 3]
    if original == "was removed":
        ingest(raw / "4.npy", out, replace=True, quiet=True)
    else:
        warned("in the store twice", raw / "4.npy", out, replace=True)
    assert firsts(out)[-2:] == [3, 1]


@pytest.mark.parametrize("options", [{}, {"join_series": True}, {"join_series": True, "time": 0}])
def test_the_advice_on_a_file_that_is_written_anew_keeps_the_day_before(tmp_path, out, options):
    for day in range(3):
        export(tmp_path / "raw/today.npy", day)
        if day:
            error = refusal(tmp_path / "raw", out)
            assert "give it another name" in error and "Pass --replace" not in error
            os.rename(tmp_path / "raw/today.npy", tmp_path / f"raw/day{day}.npy")
        ingest(tmp_path / "raw", out, label=-1, quiet=True, **options)
    assert np.abs(contents(out).x[::40, -1]).tolist() == [0, 1000, 2000]


def test_a_source_that_has_been_compressed_is_refused(tmp_path, out):
    ingest(path := write(tmp_path / "raw/log.csv", "v\n1\n2\n"), out, quiet=True)
    write(tmp_path / "raw/log.csv.gz", gzip.compress(path.read_bytes()))
    path.unlink()
    assert "log.csv.gz: it has the same contents as" in refusal(tmp_path / "raw", out)
    assert contents(out).rows == [2]


def test_a_file_beside_its_compressed_copy_is_stored_once(tmp_path, out):
    for name, text in (("1.csv", b"id,v\na,1\na,2\n"), ("2.csv", b"id,v\nb,3\nb,4\n")):
        write(tmp_path / "raw" / name, text)
    write(tmp_path / "raw/1.csv.gz", gzip.compress(b"id,v\nc,5\nc,6\n"))
    write(tmp_path / "raw/2.csv.gz", gzip.compress(text))
    error = refusal(tmp_path / "raw", out, series="id")
    assert "2.csv.gz: it has the same contents as" in error and "1.csv.gz" not in error
    assert contents(out).x.ravel().tolist() == [1, 2, 5, 6, 3, 4]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("value", [0, np.nan])
def test_a_sensor_at_rest_may_repeat_itself(tmp_path, out, value, in_place):
    ingest(write(tmp_path / "raw/0.npy", np.full(9, value, "f4")), out, in_place=in_place, quiet=True)
    write(tmp_path / "raw/1.npy", np.full(9, value, "f4"))
    write(tmp_path / "raw/2.npy", np.arange(5, dtype="f4"))
    assert warned("the same contents", tmp_path / "raw", out).rows == [9, 9, 5]


def test_a_file_that_has_grown_is_to_be_replaced(tmp_path, out):
    ingest(write(tmp_path / "log.csv", "v\n1\n2\n"), out, quiet=True)
    assert "Pass --replace" in refusal(write(tmp_path / "log.csv", "v\n1\n2\n3\n"), out)
    assert ingested(tmp_path / "log.csv", out, replace=True).x.ravel().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("earlier", "later", "verdict"),
    [
        ("9.npy", "10.npy", True),
        ("01_jan.npy", "02_feb.npy", True),
        ("part_a.csv", "part_b.csv", True),
        ("2024/12/31.csv", "2025/01/01.csv", True),
        ("2024-01-31_23-59-59.csv", "2024-02-01_00-00-00.csv", True),
        ("20240131_23-59-59.csv", "20240201_00-00-00.csv", True),
        ("2003.10.22.12.59.24", "2003.10.22.13.04.13", True),
        ("part-00001-f3a.parquet", "part-00002-07b.parquet", True),
        ("01-02-2024.csv", "02-02-2024.csv", True),
        ("10.npy", "9.npy", False),
        ("feb.npy", "jan.npy", None),
        ("jul.npy", "jun.npy", None),
        ("test.csv", "train.csv", None),
        ("2024-feb.csv", "2024-jan.csv", None),
        ("01-02-2024.csv", "02-01-2024.csv", None),
        ("log_01.02.24.csv", "log_31.01.24.csv", None),
        ("01022024.csv", "31012024.csv", None),
        ("01-2025.csv", "12-2024.csv", None),
        ("log.1.csv", "log.csv", None),
        ("15Feb2024.csv", "31Jan2024.csv", None),
        ("31 January.csv", "1 February.csv", None),
        ("15Jan2025.csv", "31Jan2024.csv", None),
        ("Q1 2025.csv", "Q2 2024.csv", None),
        ("2_dec.csv", "3_jan.csv", True),
        ("day1_23-59-00.csv", "day2_00-00-00.csv", True),
        ("t0.5.npy", "t0.25.npy", None),
        ("t0.25.npy", "t0.50.npy", True),
        ("2024.9.csv", "2024.10.csv", True),
        ("2024.1.9.csv", "2024.1.10.csv", True),
        ("2024_dec.csv", "2025_jan.csv", True),
        ("202412_dec.csv", "202501_jan.csv", True),
    ],
)
def test_which_names_say_their_order(earlier, later, verdict):
    assert comes_before(earlier, later) is verdict


def test_months_are_not_joined_by_the_alphabet(tmp_path, out):
    months = [
        write(tmp_path / f"raw/{name}.npy", recording(i)) for i, name in enumerate(("jan", "feb", "mar"))
    ]
    for options in ({}, {"dry_run": True}):
        assert "ingest the files one by one" in refusal(tmp_path / "raw", out, join_series=True, **options)
    ingest(tmp_path / "raw", tmp_path / "apart", quiet=True)
    assert "do not say which comes first" in refusal(tmp_path / "raw", tmp_path / "apart", join_series=True)
    for path in months:
        ingest(path, out, join_series=True, quiet=True)
    assert firsts(out) == [0, 1, 2]


@pytest.mark.usefixtures("part_per_file")
def test_names_need_an_order_only_where_files_share_an_id(tmp_path, out):
    options = {"series": "id", "join_series": True}
    for name, ids in (("feb", "a"), ("jan", "b")):
        write(tmp_path / f"raw/{name}.csv", f"id,v\n{ids},1\n")
    assert ingested(tmp_path / "raw", out, **options).names == ["a", "b"]
    write(tmp_path / "raw/mar.csv", "id,v\nb,2\n")
    assert "do not say which comes first" in refusal(tmp_path / "raw", tmp_path / "new", **options)
    assert not (tmp_path / "new/zarr.json").exists()
    assert ingested(tmp_path / "raw", out).rows == [1, 2]


def test_a_late_file_is_put_in_its_place(raw, out):
    ingest([raw / "0.npy", raw / "2.npy"], out, label=-1, join_series=True, quiet=True)
    assert "first `shardwin remove` those after it" in refusal(raw, out)
    remove(out, "2.npy", quiet=True)
    ingest([raw / "1.npy", raw / "2.npy"], out, replace=True, quiet=True)
    assert (firsts(out), sw.open(out).series[0].ranges) == ([0, 1, 2], (range(120),))


@pytest.mark.parametrize("when", ["at once", "appended", "replaced", "joined late"])
@pytest.mark.parametrize(("one", "other"), [("North Mill", "north_mill"), ("007", "7")])
def test_an_id_that_is_spelled_otherwise_in_a_later_file(tmp_path, out, when, one, other):
    def day(number, name):
        return write(tmp_path / f"raw/{number}.csv", f"id,t,v\n{name},{number},1\nx,{number},1\n")

    options = {"series": "id", "time": "t", "join_series": when != "joined late"}
    day(0, one)
    if when != "appended":
        day(1, one if when == "replaced" else other)
    if when != "at once":
        ingest(tmp_path / "raw", out, quiet=True, **options)
    if when != "joined late":
        day(1, other)
    options |= {"join_series": True, "replace": True}
    assert f"has the id {other!r}, where an earlier file has {one!r}" in refusal(
        tmp_path / "raw", out, **options
    )
    assert ingested(tmp_path / "raw/1.csv", out, **options).names == [one, "x", other]


def test_ids_that_only_look_alike(tmp_path, out):
    for number, ids in enumerate((["BCPC", "1_12"], ["BCPC", "BCpC", "11_2"], ["BCpC"])):
        write(tmp_path / f"raw/{number}.csv", "id,v\n" + "".join(f"{each},1\n" for each in ids))
    assert ingested(tmp_path / "raw", out, series="id", join_series=True).rows == [1, 2, 1, 2]


def high(series):
    return series.column(0) % 1000 > 20


def labelled_windows(corpus, name="high"):
    return sum(sw.WindowDataset(corpus, sw.Window(1, target=sw.Label(name=name)), 8).counts().available)


@pytest.mark.parametrize("then", ["nothing", "remove", "repair"])
@pytest.mark.parametrize("change", ["append", "replace"])
def test_rows_without_a_label_are_seen_within_a_part(raw, out, change, then):
    ingest(raw, out, label=-1, quiet=True)
    relabel(out, "high", function=high, quiet=True)
    name = "1.npy" if change == "replace" else "3.npy"
    export(raw / name, 9)
    if change == "replace":
        warned("Rows lost their labels", raw, out, replace=True)
    else:
        ingest(raw, out, quiet=True)
    if then == "remove":
        remove(out, "0.npy", quiet=True)
    elif then == "repair":
        shutil.rmtree(out / "index")
        repair(out, quiet=True)
    with pytest.raises(sw.ShardwinError, match=f"40 rows of '{name}' came into the store after"):
        labelled_windows(sw.open(out))
    assert labelled_windows(sw.open(out).select("2.npy")) == 40
    relabel(out, "high", function=high, replace=True, quiet=True)
    assert labelled_windows(sw.open(out)) == sw.open(out).rows


def test_the_rows_of_a_joined_series_before_an_append_keep_their_labels(raw, out):
    ingest(raw, out, label=-1, join_series=True, quiet=True)
    relabel(out, "high", function=high, quiet=True)
    export(raw / "3.npy", 3)
    ingest(raw, out, quiet=True)
    earlier, later = sw.open(out).split(rows=(120, None))
    assert labelled_windows(earlier) == 120
    with pytest.raises(sw.ShardwinError, match="40 rows of 'b/all'"):
        labelled_windows(sw.concat({"a": earlier, "b": later}))


@pytest.mark.parametrize("change", ["join", "remove", "replace"])
def test_what_functions_worked_out_is_void_when_a_joined_series_changes(raw, out, change, part_per_file):
    def total(series):
        return np.cumsum(series.column(0) % 7)

    def late(series):
        return np.arange(series.rows) > 50

    ingest(raw, out, label=-1, join_series=change != "join", quiet=True)
    add_columns(out, features={"total": total}, quiet=True)
    relabel(out, "late", function=late, quiet=True)
    relabel(out, "same", label=-1, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="Rows lost their"):
        if change == "remove":
            remove(out, "0.npy", quiet=True)
        else:
            export(raw / "0.npy", 9) if change == "replace" else None
            ingest(raw, out, join_series=True, replace=True, quiet=True)
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    assert np.isnan(sw.open(out).read(0)[:, 2]).all()
    add_columns(out, features={"total": total}, quiet=True)
    rows = sw.open(out).read(0)
    np.testing.assert_array_equal(rows[:, 2], np.cumsum(rows[:, 0] % 7))
    with pytest.raises(sw.ShardwinError, match="'late' were worked out before the series 'all'"):
        labelled_windows(sw.open(out), "late")
    assert labelled_windows(sw.open(out).split(rows=(40, None))[1], "same") == len(rows) - 40
    relabel(out, "late", function=late, replace=True, quiet=True)
    assert labelled_windows(sw.open(out), "late") == len(rows)


def test_a_column_is_void_when_the_labels_that_it_read_are_replaced(raw, out):
    ingest(raw, out, label=-1, quiet=True)
    relabel(out, "high", function=high, quiet=True)
    add_columns(out, targets={"is": lambda series: series.labels("high"), "x": high}, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="since the labels of 'high' were replaced"):
        relabel(out, "high", function=lambda series: ~high(series), replace=True, quiet=True)
    assert np.isnan(contents(out).fields["targets"]).all(axis=0).tolist() == [True, False]


@pytest.mark.parametrize("flags", [{}, {"label": -1, "classes": [0, 1]}])
def test_an_append_does_not_bring_back_the_default_labels_that_were_replaced(raw, out, flags):
    ingest(raw, out, label=-1, quiet=True)
    relabel(
        out, "default", function=lambda series: np.where(high(series), "up", "down"), replace=True, quiet=True
    )
    assert len(ingest(raw, out, quiet=True, **flags).skipped) == 3
    export(raw / "3.npy", 3)
    assert "those of --label -1. Pass --map-labels '*='" in refusal(raw, out, **flags)
    got = ingested(raw, out, map_labels=["*="], **flags)
    assert (got.classes, got.labels[119:]) == (["down", "up"], ["up"] + [None] * 40)
    with pytest.raises(sw.ShardwinError, match="40 rows of '3"):
        labelled_windows(sw.open(out), None)
    relabel(out, "default", function=high, replace=True, quiet=True)
    assert labelled_windows(sw.open(out), None) == 160
    export(raw / "4.npy", 4)
    assert ingested(raw, out, **flags).labels[160:] == [None] * 40


def test_an_append_may_label_as_the_relabel_did(raw, out):
    ingest(raw, out, label=-1, quiet=True)
    relabel(out, "default", label=-1, replace=True, quiet=True)
    export(raw / "3.npy", 3)
    assert ingested(raw, out).labels[120:123] == [0, 0, 1]


def test_the_versions_before_a_repair_open(raw, out):
    versions = {}
    for number in range(3):
        got = ingested(raw / f"{number}.npy", out, label=-1)
        versions[got.version] = got
    add_columns(out, features={"high": high}, quiet=True)
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    remove(out, "0.npy", quiet=True)
    gc(out, 9, quiet=True)
    for version, before in versions.items():
        assert contents(out, version).names == before.names
        np.testing.assert_array_equal(contents(out, version).x, before.x)


def test_a_version_whose_labels_were_replaced_since_does_not_open_with_the_new_ones(raw, out):
    version = ingested(raw, out, label=-1).version
    relabel(out, "default", function=high, replace=True, quiet=True)
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    with pytest.raises(sw.ShardwinError, match="Only earlier versions list it"):
        sw.open(out, version)


def test_series_keep_their_numbers_when_a_lost_part_is_dropped_and_ingested_again(raw, out, part_per_file):
    shutil.rmtree((out / ingested(raw, out, label=-1).parts[0]).with_name("labels"))
    shutil.rmtree(out / "index")
    with pytest.warns(sw.ShardwinWarning, match="Left out"):
        repair(out, drop_lost=True, quiet=True)
    ingest(raw, out, quiet=True)
    assert [(each.name, each.index) for each in sw.open(out).series] == [
        ("1.npy", 1),
        ("2.npy", 2),
        ("0.npy", 0),
    ]
