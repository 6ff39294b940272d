"""From format 1 to format 2."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster

import shardwin as sw
from shardwin.cli import main
from shardwin.errors import DamagedStoreError
from shardwin.ingest import ingest, relabel, upgrade, verify
from tests.ingest.helpers import assert_same, contents, files_of, ingested, write
from tests.stores import bursts, positions, write_store

RELEASED = Path(__file__).parents[2] / "store/format1"


def store_of(path, format, **layout):
    x = [positions(series, 700, 200) for series in range(2)]
    labels = [bursts(np.random.default_rng(series), 700) for series in range(2)]
    return write_store(path, x, labels, chunk_rows=128, chunks_per_shard=2, format=format, **layout)


def tables(store):
    return sorted(file.read_bytes() for file in store.rglob("checksums*"))


def format_of(store):
    return json.loads((store / "zarr.json").read_text())["attributes"]["shardwin"]["format"]


@pytest.mark.parametrize("codec", ["none", "zstd"])
def test_it_adds_the_tables_of_a_new_store_and_nothing_else(tmp_path, codec):
    old = store_of(tmp_path / "old", 1, codec=codec)
    new = store_of(tmp_path / "new", 2, codec=codec)
    before = files_of(old / "parts")
    assert (tables(old), format_of(old)) == ([], 1)
    assert upgrade(old) == 6
    assert (tables(old), format_of(old)) == (tables(new), 2)
    assert before.items() <= files_of(old / "parts").items()
    assert_same(contents(old), contents(new))
    files = files_of(old)
    assert upgrade(old) == 0
    assert files_of(old) == files
    assert verify(old).version == 2
    assert sw.open(old, version=1).rows == 1400


def test_both_formats_have_one_order_and_a_state_outlasts_the_upgrade(tmp_path):
    def dataset(store):
        return sw.WindowDataset(sw.open(store), 8, 32, balance="equal", memory="2MB")

    def firsts(batches):
        return [x[:, 0, 0].tolist() for x, _ in batches]

    old = store_of(tmp_path / "old", 1)
    new = store_of(tmp_path / "new", 2)
    unbroken = firsts(dataset(new))
    data = dataset(old)
    assert firsts(itertools.islice(data, 1)) == unbroken[:1]
    state = data.state_dict()
    data.close()
    upgrade(old)
    for store in (old, new):
        data = dataset(store)
        data.load_state_dict(state)
        assert firsts(data) == unbroken[1:] != []


@pytest.mark.parametrize("first", ["ingest", "relabel"])
def test_a_writer_upgrades_a_released_store_first(tmp_path, capsys, first):
    store = shutil.copytree(RELEASED, tmp_path / "store")
    source = write(tmp_path / "3.csv", "when,a,b,goal,seen,state\n2024-01-03T00:00:00Z,5,50,4.5,0,ok\n")
    ingest(source, store, dry_run=True)
    assert main(["info", str(store)]) == 0 and "`shardwin upgrade` adds" in capsys.readouterr().out
    assert (tables(store), format_of(store)) == ([], 1)
    if first == "relabel":
        relabel(store, "high", function=lambda series: series.read()[:, 0] > 2)
        assert format_of(store) == 2
    ingested(source, store)
    assert format_of(store) == 2 and upgrade(store) == 0
    assert verify(store).parts == 3
    assert contents(store).x[:, 0].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("damage", ["swapped", "flipped", "missing"])
def test_damage_is_not_blessed(tmp_path, damage):
    store = store_of(tmp_path, 1)
    shard, other = sorted(store.glob("parts/*/features/c/1/0"))
    right = shard.read_bytes()
    if damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(other.read_bytes() if damage == "swapped" else b"\xff" + right[1:])
    folder = shard.parents[2]
    with pytest.raises(DamagedStoreError, match=f"(?s){folder.relative_to(store)}.*command again"):
        upgrade(store)
    assert format_of(store) == 1
    assert not (folder / "checksums").exists()
    shard.write_bytes(right)
    assert upgrade(store) == 1
    assert verify(store).complete


def test_a_kill_at_every_step(tmp_path, monkeypatch):
    """A copy of the folder before each sync and rename is what a kill at that moment leaves."""
    store = write_store(tmp_path / "store", [positions(0, 40)], format=1)
    moments = []

    def copying(call):
        def step(*arguments):
            moments.append(shutil.copytree(store, tmp_path / f"killed{len(moments)}"))
            call(*arguments)

        return step

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", copying(os.fsync))
        patch.setattr(os, "replace", copying(os.replace))
        upgrade(store, threads=1)
    written = set()
    for killed in moments:
        np.testing.assert_array_equal(sw.open(killed).read(0), positions(0, 40))
        written.add(upgrade(killed))
        assert (format_of(killed), tables(killed)) == (2, tables(store))
        assert not list(killed.rglob("*.partial"))
        assert verify(killed).complete
    assert written == {0, 1, 2}  # What was done is not done again.


def test_in_a_bucket_on_a_cluster(s3, tmp_path):
    url = s3.upload(store_of(tmp_path, 1))
    place = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with LocalCluster(n_workers=1, **place) as cluster, Client(cluster, set_as_default=False) as client:
        assert upgrade(url, client=client, storage_options=s3.options) == 6
        assert "shardwin-upgrade" in client.run_on_scheduler(
            lambda dask_scheduler: set(dask_scheduler.task_prefixes)
        )
    assert verify(url, storage_options=s3.options).version == 2
    assert upgrade(url, storage_options=s3.options) == 0


def test_a_mistyped_path_is_left_alone(tmp_path):
    with pytest.raises(sw.ShardwinError, match="no shardwin store"):
        upgrade(tmp_path / "typo")
    assert not list(tmp_path.iterdir())
