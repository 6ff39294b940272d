"""`remove` and `gc`."""

import shutil

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import add_columns, gc, ingest, relabel, remove, repair, verify
from tests.ingest.helpers import assert_same, contents, files_of, flip_a_bit, ingested, recording, write

pytestmark = [
    pytest.mark.usefixtures("unsynced"),
]


@pytest.fixture
def raw(tmp_path):
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


def size_of(store):
    return sum(file.stat().st_size for file in store.rglob("*") if file.is_file())


@pytest.mark.parametrize("files_in_a_part", [1, 9])
def test_a_removed_source_stays_out_until_it_is_asked_for(raw, out, files_in_a_part, monkeypatch, capsys):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", files_in_a_part)
    ingest(raw, out, label=-1, quiet=True)
    relabel(out, "first", function=lambda series: series.column(0) % 1000 == 0, quiet=True)
    before = contents(out)
    files = files_of(out)
    assert main(["remove", str(out), "1.npy", "--dry-run"]) == 0 and files_of(out) == files
    assert "would remove 40 rows of '1.npy'" in capsys.readouterr().out
    assert main(["remove", str(out), "1.npy", "2.npy"]) == 0
    assert_same(contents(out, before.version), before)
    got = ingested(raw, out, replace=True)
    assert (got.names, got.sets["first"]) == (
        ["0.npy"],
        before.sets["first"][:40],
    ) and "Left out" in got.notes
    write(raw / "2.npy", recording(7))
    assert ingested(raw, out).names == ingested(raw / "1.npy", out).names == ["0.npy", "2.npy"]
    assert ingested(raw / "1.npy", out, replace=True).x[::40, 0].tolist() == [0, 7000, 1000]


@pytest.mark.parametrize("in_place", [False, True])
def test_one_series_of_a_source_stays_out_when_that_is_read_again(tmp_path, out, in_place):
    source = write(tmp_path / "a.npy", np.c_[np.arange(40) // 15, recording(1)])
    ingest(source, out, series=0, label=-1, in_place=in_place, quiet=True)
    assert remove(out, "a.npy#1", quiet=True) == ["a.npy#1"]
    assert contents(out).x[:, 0].tolist() == [*range(1000, 1015), *range(1030, 1040)]
    assert [series.metadata for series in sw.open(out).series] == [{"0": "0"}, {"0": "2"}]
    write(source, np.c_[np.arange(41) // 15, recording(2, 41)])
    assert ingested(source, out, replace=True).x[:, 0].tolist() == [*range(2000, 2015), *range(2030, 2041)]
    assert verify(out, quiet=True).complete


def test_from_a_saved_store(out):
    sw.from_arrays([np.full((3, 1), float(number)) for number in range(3)]).save(out)
    remove(out, "1", quiet=True)
    assert contents(out).x[::3, 0].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("series", "words"),
    [("typo", "no series 'typo'"), ([], "one name"), (["0.npy", "1.npy", "2.npy"], "without a series")],
)
def test_a_bad_remove_changes_nothing(raw, out, series, words):
    ingest(raw, out, quiet=True)
    before = files_of(out)
    with pytest.raises(sw.ShardwinError, match=words):
        remove(out, series)
    assert files_of(out) == before


def test_remove_gives_no_damage_a_sound_checksum(raw, out):
    ingest(raw, out, codec="none", quiet=True)
    flip_a_bit(next(out.glob("parts/*/features/c/0/0")), 9)
    with pytest.raises(sw.ShardwinError, match="checksum"):
        remove(out, "1.npy", quiet=True)


@pytest.fixture
def history(raw, out, part_per_file):
    """What each of five complete versions holds."""
    steps = [
        lambda: ingest(raw, out, label=-1, quiet=True),
        lambda: add_columns(out, features={"one": lambda series: np.ones(series.rows)}, quiet=True),
        lambda: remove(out, "1.npy", quiet=True),
        lambda: relabel(
            out, "default", function=lambda series: np.zeros(series.rows), replace=True, quiet=True
        ),
        lambda: add_columns(out, features={"one": lambda s: -np.ones(s.rows)}, replace=True, quiet=True),
    ]
    return [(step(), contents(out))[1] for step in steps]


@pytest.mark.parametrize("keep", [1, 2, 3, 4, 5])
def test_gc_frees_exactly_what_no_kept_version_lists(out, history, keep):
    write(out / "parts/notes.txt", "mine")
    readers = [sw.open(out, each.version) for each in history]
    files = files_of(out)
    size = size_of(out)
    planned = gc(out, keep, dry_run=True, quiet=True)
    assert files_of(out) == files and planned.oldest == history[-keep].version
    assert gc(out, keep, quiet=True) == planned
    assert size_of(out) - size_of(out / "versions/collected") == size - planned.bytes
    snapshots = [reader._view.snapshot for reader in readers[-keep:]]
    listed = {array.path for each in snapshots for index in each.indexes for array in index.arrays.values()}
    assert {str(path.relative_to(out)) for path in out.glob("parts/*/*/")} == listed
    for each in history[-keep:]:
        assert_same(contents(out, each.version), each)
    for version in range(1, planned.oldest):
        with pytest.raises(sw.ShardwinError, match="freed by `shardwin gc`"):
            sw.open(out, version)
    if keep <= 3:
        with pytest.raises(sw.ShardwinError, match="gc` has freed the versions before"):
            readers[0].read("1.npy")
    assert gc(out, keep, quiet=True).bytes == gc(out, 99, quiet=True).bytes == 0
    assert verify(out, quiet=True).version == history[-1].version and (out / "parts/notes.txt").exists()


def test_the_index_can_be_rebuilt_after_gc(out, history):
    assert main(["gc", str(out), "--keep", "1"]) == 0
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    assert_same(contents(out), history[-1])


def test_gc_frees_nothing_if_it_cannot_tell_what_a_kept_version_needs(out, history):
    next(out.glob(f"index/{history[-2].version}-*/c/0")).unlink()
    before = files_of(out)
    for keep, words in ((2, "smaller --keep"), (0, "at least 1")):
        with pytest.raises(sw.ShardwinError, match=words):
            gc(out, keep)
    assert files_of(out) == before


def test_in_a_bucket(raw, s3):
    options = {"storage_options": s3.options, "quiet": True}
    old = ingest(raw, s3.url, join_series=True, metadata={"series": ["all"], "n": [1]}, **options).version
    add_columns(s3.url, features={"row": lambda series: np.arange(series.rows)}, **options)
    with pytest.warns(sw.ShardwinWarning, match="lost rows"):
        remove(s3.url, "2.npy", **options)
    add_columns(s3.url, features={"row": lambda series: np.arange(series.rows)}, **options)
    assert gc(s3.url, 1, **options).bytes > 0 and verify(s3.url, **options).parts == 1
    corpus = sw.open(s3.url, storage_options=s3.options)
    assert corpus.read(0)[:, -1].tolist() == list(range(80)) and corpus.series[0].metadata == {"n": 1}
    with pytest.raises(sw.ShardwinError, match="freed"):
        sw.open(s3.url, old, storage_options=s3.options)
