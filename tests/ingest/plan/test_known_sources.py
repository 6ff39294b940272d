"""Sources that were moved, copied or corrected are neither lost nor doubled."""

import os
import shutil

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import ingest, relabel, verify
from shardwin.io.opening import open_storage
from shardwin.store.write.writer import open_writer
from tests.ingest.helpers import assert_same, contents, files_of, ingested, recording, refusal, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture(params=["{}.npy", "{}/data.npy"])
def name(request):
    return request.param.format


def fill(folder, numbers, name="{}.npy".format):
    for place, number in enumerate(numbers):
        write(folder / name(place), recording(number))
    return folder


def firsts(store):
    return (contents(store).x[::40, 0] // 1000).tolist()


@pytest.mark.parametrize("way", [shutil.move, shutil.copytree])
def test_a_correction_in_a_new_place_replaces(tmp_path, out, name, way):
    names = ingested(fill(tmp_path / "raw", range(3), name), out, label=-1).names
    new = way(tmp_path / "raw", tmp_path / "new")
    write(new / name(1), recording(7))
    assert f"{name(1)}: it has changed since it was ingested as" in refusal(new, out)
    assert firsts(out) == [0, 1, 2]
    assert ingest(new, out, replace=True).ingested == [str(new / name(1))]
    assert (firsts(out), contents(out).names) == ([0, 7, 2], names)
    assert len(ingest(new, out).skipped) == 3


def test_also_if_only_the_corrected_file_is_named(tmp_path, out, name):
    ingested(fill(tmp_path / "raw", range(3), name), out)
    new = shutil.move(tmp_path / "raw", tmp_path / "new")
    ingested(write(new / name(1), recording(7)), out, replace=True)
    assert firsts(out) == [0, 7, 2]


def test_a_copy_is_skipped(tmp_path, out, name):
    ingested(raw := fill(tmp_path / "raw", range(3), name), out)
    files = files_of(out)
    copy = shutil.copytree(raw, tmp_path / "copy", copy_function=shutil.copy)
    assert len(ingest(copy, out).skipped) == 3
    assert len(ingest([raw, copy], out).skipped) == 6
    assert files_of(out) == files


def test_a_copy_is_added_where_the_original_is_being_replaced(tmp_path, out):
    ingested(raw := fill(tmp_path / "raw", [0]), out)
    old = shutil.copytree(raw, tmp_path / "old")
    ingested([fill(raw, [5]), old], out, replace=True)
    assert firsts(out) == [5, 0]


def test_the_same_contents_under_two_names_get_a_warning(tmp_path, out):
    raw = fill(tmp_path / "raw", range(2))
    shutil.copy(raw / "1.npy", raw / "again.npy")
    with pytest.warns(sw.ShardwinWarning, match="twice: 'again.npy' and '1.npy'"):
        ingested(raw, out)
    assert firsts(out) == [0, 1, 1]
    assert len(ingest(raw, out).skipped) == 3


@pytest.mark.parametrize("replace", [False, True])
def test_the_same_names_in_another_folder_are_other_recordings(tmp_path, out, name, replace):
    ingested(fill(tmp_path / "monday", [0, 1], name), out)
    tuesday = fill(tmp_path / "tuesday", [2, 3], name)
    for place in range(2):  # As after unpacking an archive.
        stamp = (tmp_path / "monday" / name(place)).stat().st_mtime_ns
        os.utime(tuesday / name(place), ns=(stamp, stamp))
    ingested(tuesday, out, replace=replace)
    assert firsts(out) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("replace", "rows", "words"), [(False, [0, 5], "added beside"), (True, [5], "replaced")]
)
def test_a_name_alone_is_decided_by_the_flag_and_warned_of(tmp_path, out, replace, rows, words):
    ingested(fill(tmp_path / "raw", [0]), out)
    shutil.rmtree(tmp_path / "raw")
    with pytest.warns(sw.ShardwinWarning, match=words):
        ingested(fill(tmp_path / "new", [5]), out, replace=replace)
    assert firsts(out) == rows


def test_a_moved_folder_grows_as_if_it_had_stayed(tmp_path, out, name):
    ingested(fill(tmp_path / "raw", range(2), name), out, label=-1)
    new = shutil.move(tmp_path / "raw", tmp_path / "new")
    write(new / name(2), recording(2))
    assert ingested(new, out).names == [name(0), name(1), name(2)]
    ingested(fill(new, [4, 5, 6], name), out, replace=True)
    assert firsts(out) == [4, 5, 6]


def test_relabel_finds_moved_sources_as_it_advises(tmp_path, out):
    parts = ingested(fill(tmp_path / "raw", range(2)), out, label=-1).parts
    new = shutil.move(tmp_path / "raw", tmp_path / "new")
    with pytest.raises(sw.ShardwinError, match="ingest NEW_PLACE -o STORE --replace"):
        relabel(out, "again", label=-1)
    assert ingested(new, out, replace=True).parts == parts
    assert relabel(out, "again", label=-1) == [0, 1]


@pytest.mark.parametrize("way", [shutil.move, shutil.copytree])
def test_a_large_file_that_differs_between_its_samples(tmp_path, out, monkeypatch, way):
    for module in ("discover", "plan.records"):
        monkeypatch.setattr(f"shardwin.ingest.{module}.WHOLE_DIGEST_BYTES", 1000)
    rows = recording(0, 10_000)
    write(tmp_path / "raw/large.npy", rows)
    write(tmp_path / "raw/small.npy", recording(1))
    ingested(tmp_path / "raw", out)
    relabel(out, "low", function=lambda series: series.read()[:, 0] < 0)
    new = way(tmp_path / "raw", tmp_path / "new")
    rows[-1, 0] = -1
    write(new / "large.npy", rows)
    if way is shutil.move:
        with pytest.warns(sw.ShardwinWarning, match="Only samples.*--replace"):
            ingested(new, out)
    else:
        assert "it has changed" in refusal(new, out)
    with pytest.warns(sw.ShardwinWarning, match="lost their labels"):
        got = ingested(new, out, replace=True)
    assert (got.rows, got.x[9_999, 0], got.sets["low"][9_999]) == ([10_000, 40], -1, None)


@pytest.mark.parametrize("fate", ["changed", "gone"])
def test_only_the_named_file_of_a_part_changes(tmp_path, out, fate):
    def table(number, label, shift=0):
        rows = (
            f"{id},{second},{number + shift + second / 8},,{label}\n" for id in "ab" for second in range(3)
        )
        return write(tmp_path / f"raw/{number}.csv", "id,t,v,hole,y\n" + "".join(rows))

    keywords = {"label": "y", "time": "t", "series": "id", "targets": "hole"}
    ingested([table(0, "ok"), table(1, "leak"), table(2, "ok")], out, **keywords)
    relabel(out, "twos", function=lambda series: series.read()[:, 0] >= 2)
    table(0, "burst", 0.5)
    fresh = ingested(tmp_path / "raw", tmp_path / "fresh", classes=["leak", "ok", "burst"], **keywords)
    table(1, "other") if fate == "changed" else (tmp_path / "raw/1.csv").unlink()
    with pytest.warns(sw.ShardwinWarning, match="lost their labels"):
        report = ingest(tmp_path / "raw/0.csv", out, replace=True)
    assert (report.ingested, report.rows) == ([str(tmp_path / "raw/0.csv")], 6)
    got = contents(out)
    assert (got.names, got.labels) == (fresh.names, fresh.labels)
    assert got.sets["twos"] == [None] * 6 + [False] * 6 + [True] * 6
    for field in ("features", "targets", "time"):
        np.testing.assert_array_equal(got.fields[field], fresh.fields[field])
    assert verify(out).complete
    if fate == "changed":
        assert "1.csv: it has changed" in refusal(tmp_path / "raw", out)


@pytest.mark.parametrize("damaged", [0, 1])
def test_a_repair_copies_the_sound_rows_of_a_source_that_is_gone(tmp_path, out, damaged):
    raw = fill(tmp_path / "raw", range(2))
    before = ingested(raw, out, chunk_rows=8, codec="none")
    gone = shutil.move(raw / "1.npy", tmp_path / "1.npy")
    with (out / before.parts[0] / "c/0/0").open("r+b") as shard:
        shard.seek(700 * damaged)
        shard.write(b"junk")
    if damaged:
        assert "1.npy: its part is damaged, and it is gone" in refusal(raw, out, repair=True)
        assert "1.npy: its part is damaged" in refusal(fill(raw, [7]), out, replace=True)
        fill(raw, [0])
    assert_same(ingested([raw, gone][: 1 + damaged], out, repair=True), before)


def test_a_repair_does_not_undo_a_relabel_unseen(tmp_path, out):
    (part,) = ingested(raw := fill(tmp_path / "raw", [0]), out, label=-1).parts
    relabel(out, "default", function=lambda series: np.arange(series.rows) % 2, replace=True)
    (out / part / "c/0/0").unlink()
    assert "Pass --map-labels '*='" in refusal(raw, out, repair=True)
    assert ingested(raw, out, repair=True, map_labels=["*="]).labels[:3] == [0, 1, 0]


@pytest.mark.parametrize("columns", [{}, {"label": -1}])
def test_a_dtype_is_remembered(tmp_path, out, columns):
    rows = recording(0) + np.float32([0.1, 0.1, 0])
    ingested(write(tmp_path / "raw/0.npy", rows), out, label=-1, dtype="float16")
    for number in (1, 2):
        got = ingested(write(tmp_path / f"raw/{number}.npy", rows[number:]).parent, out, **columns)
    np.testing.assert_array_equal(got.x[-38:], rows[2:, :2].astype(np.float16))


@pytest.mark.parametrize("given", [True, False])
def test_a_dtype_that_the_first_release_did_not_keep_shows_in_the_stored_sources(tmp_path, out, given):
    rows = recording(0) + np.float32(0.1)
    ingested(write(tmp_path / "raw/0.npy", rows if given else rows.astype(np.float16)), out, dtype="float16")
    with open_writer(open_storage(out)) as writer:
        writer.commit(writer.manifest.schema, [], [], True, {**writer.manifest.ingest, "settings": {}})
    write(tmp_path / "raw/1.npy", rows[1:])
    if given:
        assert ingested(tmp_path / "raw", out).rows == [40, 39]
        assert ingested(write(tmp_path / "raw/2.npy", rows[2:]), out).rows == [40, 39, 38]
    else:
        assert "does not fit the store's float16. Pass --dtype float16" in refusal(tmp_path / "raw", out)
        assert ingested(tmp_path / "raw", out, dtype="float16").rows == [40, 39]
