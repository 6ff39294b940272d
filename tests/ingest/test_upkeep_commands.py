"""Each command that changes an existing store: on a full disk, and on a released store."""

import errno
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import add_columns, gc, ingest, materialize, remove, verify
from shardwin.storage.local import LocalStorage
from tests.ingest.helpers import advised, assert_same, contents, recording, write
from tests.released import programs

pytestmark = pytest.mark.usefixtures("unsynced")

QUIETLY = {"quiet": True, "threads": 1}
ROW = {"row": lambda series: np.arange(series.rows)}

COMMANDS = {
    "append": lambda raw, store: ingest(raw, store, **QUIETLY),
    "join": lambda raw, store: ingest(raw, store, join_series=True, **QUIETLY),
    "metadata": lambda raw, store: ingest(
        raw / "0.npy", store, metadata={"file": [0, 2], "n": [5, 6]}, **QUIETLY
    ),
    "add_columns": lambda raw, store: add_columns(store, features=ROW, **QUIETLY),
    "materialize": lambda raw, store: materialize(store, **QUIETLY),
    "remove": lambda raw, store: remove(store, "0.npy", **QUIETLY),
    "gc": lambda raw, store: gc(store, 1, quiet=True),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_disk_that_fills_up_at_any_file(tmp_path, out, name, monkeypatch):
    raw = tmp_path / "raw"
    for number in range(3):
        write(raw / f"{number}.npy", recording(number, 4))
    ingest(raw, out, label=-1, in_place=True, **QUIETLY)
    remove(out, "1.npy", **QUIETLY)
    write(raw / "3.npy", recording(3, 4))
    before = contents(out)
    command = COMMANDS[name]
    command(raw, unbroken := shutil.copytree(out, tmp_path / "unbroken"))
    create = LocalStorage.create
    for room in itertools.count():
        store = shutil.copytree(out, tmp_path / str(room))
        files = itertools.count()

        def filling(storage, key, files=files, room=room):
            if next(files) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")
            return create(storage, key)

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "create", filling)
            try:
                command(raw, store)
                break
            except sw.ShardwinError as error:
                assert "Make room" in str(error)
        assert_same(contents(store, before.version), before)
        if name != "remove" or contents(store).names == before.names:
            command(raw, store)
        assert_same(contents(store), contents(unbroken))
        assert [s.metadata for s in sw.open(store).series] == [s.metadata for s in sw.open(unbroken).series]
    assert room


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "released/e477045/store", tmp_path / "store")


def test_a_released_store_keeps_its_format_through_remove_and_gc(released):
    before = contents(released)
    remove(released, "0.npz", quiet=True)
    assert gc(released, 1, quiet=True).bytes and verify(released, quiet=True).complete
    after = contents(released)
    assert (after.schema.format, after.names) == (1, before.names[1:])
    np.testing.assert_array_equal(after.x, before.x[before.rows[0] :])


@pytest.mark.parametrize("feature", ["in_place", "join_series", "metadata", "add_columns"])
def test_a_released_store_takes_the_others_after_an_upgrade(tmp_path, released, feature):
    remove(released, ["0.npz", "1.npz"], quiet=True)  # Their times overlap.
    before = contents(released)
    features, labels, times = programs.series(3)
    np.savez(
        source := tmp_path / "3.npz", x=features, label=labels, time=times - times[0] + before.time[-1] + 1
    )

    def command():
        if feature == "add_columns":
            add_columns(released, targets=ROW, quiet=True)
        value = {"series": ["2.npz", "3.npz"], "n": [1, 2]} if feature == "metadata" else True
        ingest(source, released, quiet=True, **{} if feature == "add_columns" else {feature: value})

    with pytest.raises(sw.ShardwinError, match="needs a store of format 2") as caught:
        command()
    assert contents(released).version == before.version and main(advised(caught.value, "upgrade")) == 0
    command()
    after = contents(released)
    np.testing.assert_array_equal(after.x, np.concatenate([before.x, features]))
    assert after.names == (["all"] if feature == "join_series" else ["2.npz", "3.npz"])
    assert verify(released, quiet=True).complete
