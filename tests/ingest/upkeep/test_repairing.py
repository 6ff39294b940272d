"""A store mends its index and its manifest from its own files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.errors import DamagedStoreError
from shardwin.ingest import ingest, relabel, repair, upgrade, verify
from shardwin.io.opening import open_storage
from shardwin.store.manifest import read_manifest, read_version
from shardwin.store.segment import encode_segment
from shardwin.store.write.part_writer import PartWriter
from shardwin.store.write.writer import StoreWriter
from tests.ingest.helpers import advised, assert_same, contents, files_of, ingested, recording, refusal, write

pytestmark = pytest.mark.usefixtures("unsynced")

RELEASED = Path(__file__).parents[2] / "store/format1"


def table(folder, number, shift=0):
    rows = (
        f"{id},{second * second},{number + shift + second / 8},{'' if second == 5 else 1},{'ab'[second % 2]}\n"
        for id in "xy"
        for second in range(9)
    )
    return write(folder / f"raw/{number}.csv", "id,t,v,hole,y\n" + "".join(rows))


@pytest.fixture
def store(tmp_path, out):
    """Its parts are in another order than their names, and have been replaced and relabelled."""
    ingested([table(tmp_path, 3), table(tmp_path, 4)], out, label="y", time="t", series="id", chunk_rows=4)
    ingested(table(tmp_path, 1), out)
    ingested(table(tmp_path, 3, 10), out, replace=True)
    for limit in (0, 3):
        relabel(out, "high", function=lambda series, limit=limit: series.read()[:, 0] > limit, replace=True)
    ingested(table(tmp_path, 2), out)
    return out


def segments(store):
    return [store / segment.key for segment in read_manifest(open_storage(store)).segments]


def index_of(store):
    return encode_segment(read_version(open_storage(store))[1])


def spoil(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def error_of(function, *arguments, **keywords):
    with pytest.raises(sw.ShardwinError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


DAMAGE = {
    "in its records": lambda path: spoil(path, 100),
    "in its tables": lambda path: spoil(path, -500),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-700]),
    "deleted": lambda path: shutil.rmtree(path.parents[1]),
    "another store's": lambda path: shutil.copy(segments(RELEASED)[0], path),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_segment_is_rebuilt_byte_for_byte_without_the_sources(tmp_path, store, damage):
    shutil.rmtree(tmp_path / "raw")
    assert len(segments(store)) == 2
    for path in segments(store):
        right = path.read_bytes()
        DAMAGE[damage](path)
        error = error_of(sw.open, store)
        assert str(path.relative_to(store)) in error
        assert main(advised(error, "repair")) == 0
        assert path.read_bytes() == right
    files = files_of(store)
    assert (repair(store), files_of(store)) == ([], files)


def test_the_whole_index_is_rebuilt_and_a_killed_writers_part_stays_out(tmp_path, store):
    before = contents(store)
    index = index_of(store)
    with sw.WindowDataset(sw.open(store), sw.Window(2, nan="keep"), 8) as data:
        batches = iter(data)
        next(batches)
        state = data.state_dict()
        rest = [y.tolist() for _, y in batches]
    with PartWriter(open_storage(store), before.schema) as writer:
        writer.begin_series("never committed")
        writer.append({field: rows[:1] for field, rows in before.fields.items()})
        writer.finish((9,))
    shutil.rmtree(store / "index")
    assert len(ingest(tmp_path / "raw", store, repair=True).skipped) == 4
    assert index_of(store) == index
    assert verify(store).version == before.version + 1
    assert_same(contents(store, before.version), before)
    with sw.WindowDataset(sw.open(store), sw.Window(2, nan="keep"), 8) as data:
        data.load_state_dict(state)
        assert [y.tolist() for _, y in data] == rest != []


def test_labels_are_found_after_a_kill_that_left_the_parts_groups_behind(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "describe", lambda *arguments: None)
        relabel(store, "high", function=lambda series: series.read()[:, 0] < 3, replace=True)
    index = index_of(store)
    shutil.rmtree(store / "index")
    repair(store)
    assert index_of(store) == index


def test_a_swapped_shard_is_not_blessed(store):
    shards = [store / part / "c/0/0" for part in contents(store).parts]
    shutil.copy(shards[1], shards[2])
    shutil.rmtree(store / "index")
    assert main(advised(error_of(repair, store), "ingest")) == 0
    assert contents(store).x[::18, 0].tolist() == [13, 4, 1, 2]


def test_a_part_that_cannot_be_indexed_is_dropped_only_on_request(tmp_path, store):
    shutil.rmtree((store / contents(store).parts[1]).with_name("time"))
    shutil.rmtree(store / "index")
    files = files_of(store)
    error = error_of(repair, store)
    assert "time/c/0 is missing (it holds '1.csv#x', '1.csv#y')" in error
    assert files_of(store) == files
    with pytest.warns(sw.ShardwinWarning, match="Left out"):
        repair(store, drop_lost="--drop-lost" in advised(error, "repair"))
    assert ingested(tmp_path / "raw", store).x[::18, 0].tolist() == [13, 4, 2, 1]


def test_metadata_and_tables_need_no_sources(tmp_path, store):
    shutil.rmtree(tmp_path / "raw")
    part = (store / contents(store).parts[0]).parent
    paths = [part / name for name in ("zarr.json", "time/zarr.json", "features/checksums")]
    paths += [store / "parts/zarr.json", segments(store)[0].parents[1] / "zarr.json"]
    right = [path.read_bytes() for path in paths]
    for path in paths:
        path.write_bytes(b"{}")
    error = error_of(verify, store)
    assert all(str(path.relative_to(store)) in error for path in paths)
    assert main(advised(error, "repair")) == 0
    assert [path.read_bytes() for path in paths] == right


def test_in_a_bucket(s3, store):
    segments(store)[0].unlink()
    url = s3.upload(store)
    assert len(repair(url, storage_options=s3.options)) == 1
    assert sw.open(url, storage_options=s3.options).rows == 72


@pytest.mark.parametrize("behind", [1, 2, "all"])
def test_an_older_root_is_noticed_and_costs_nothing(tmp_path, store, behind):
    relabel(store, "last", function=lambda series: np.zeros(series.rows))
    before = contents(store)
    shutil.copy(store / f"versions/{1 if behind == 'all' else before.version - behind}/zarr.json", store)
    files = files_of(store)
    with pytest.warns(sw.ShardwinWarning) as caught:
        sw.open(store)
    errors = [error_of(verify, store), error_of(upgrade, store), refusal(table(tmp_path, 5), store)]
    assert all(f"versions up to {before.version}" in str(each) for each in [caught[0].message, *errors])
    assert files_of(store) == files
    assert main(advised(errors[0], "repair")) == 0
    assert_same(contents(store), before)


def test_the_root_of_another_store_is_replaced(tmp_path, out):
    before = ingested(write(tmp_path / "a.npy", recording(0)), out)
    ingested(write(tmp_path / "b.npy", recording(1)), tmp_path / "other", label=-1)
    shutil.copy(tmp_path / "other/zarr.json", out)
    repair(out)
    assert_same(contents(out), before)


def test_a_mistyped_path_is_left_alone(tmp_path):
    assert "no shardwin store" in error_of(repair, tmp_path / "typo")
    assert not list(tmp_path.iterdir())


class TestAStoreOfTheFirstRelease:
    @pytest.fixture
    def store(self, out):
        return shutil.copytree(RELEASED, out)

    @pytest.mark.parametrize("damage", ["in its tables", "cut short"])
    def test_records_that_survive_give_the_very_segment(self, store, damage):
        path = segments(store)[0]
        right = path.read_bytes()
        DAMAGE[damage](path)
        repair(store)
        assert path.read_bytes() == right

    def test_after_an_upgrade_its_parts_have_their_records(self, store):
        upgrade(store)
        index = index_of(store)
        shutil.rmtree(store / "index")
        repair(store)
        assert index_of(store) == index

    def test_without_records_its_rows_are_indexed_and_its_sources_confirmed(self, tmp_path, store):
        segments(store)[0].unlink()
        repair(store)
        assert_same(contents(store), contents(RELEASED))
        assert sw.open(store).stats().mean.tolist() == [2.5, 30]
        text = "when,a,b,goal,seen,state\n2024-01-02T00:00:00+01:00,{},40,3.5,1,burst\n"
        assert "Pass --replace" in refusal(write(tmp_path / "2.csv", text.format(5)), store)
        report = ingest(write(tmp_path / "2.csv", text.format(4)), store)
        assert (report.ingested, report.skipped) == ([], [str(tmp_path / "2.csv")])
        assert contents(store).parts == contents(RELEASED).parts
        assert ingest(tmp_path / "2.csv", store).version == report.version == verify(store).version

    def test_the_order_of_several_commands_is_a_guess(self, store):
        shutil.rmtree(store / "index")
        with pytest.warns(sw.ShardwinWarning, match="order of their names"):
            repair(store)
        assert_same(contents(store), contents(RELEASED))

    def test_a_killed_writers_part_is_not_guessed_at(self, store):
        shutil.copytree((store / contents(store).parts[1]).parent, store / "parts/0123456789abcdef")
        segments(store)[0].unlink()
        assert "nothing shows which of parts/0123456789abcdef ('2.csv')" in error_of(repair, store)

    @pytest.mark.parametrize("whole", [True, False])
    def test_a_commit_that_it_left_half_done_is_taken_if_it_is_whole(self, tmp_path, store, whole):
        last = (store / contents(store).parts[1]).parent
        shutil.rmtree(store / "versions/5")
        shutil.copy(store / "versions/3/zarr.json", store)
        with pytest.raises(DamagedStoreError, match="cut short"):
            verify(store)
        if whole:
            with pytest.warns(sw.ShardwinWarning, match="Going on from 4"):
                upgrade(store)
        else:
            shutil.rmtree(last / "time")
            upgrade(store)
        assert contents(store).names == ["1.csv", "2.csv"][: 1 + whole]

    def test_its_manifests_get_no_key_that_it_does_not_know(self, store):
        keys = json.loads((store / "zarr.json").read_text())["attributes"]["shardwin"].keys()
        segments(store)[0].unlink()
        repair(store)
        assert json.loads((store / "zarr.json").read_text())["attributes"]["shardwin"].keys() == keys
