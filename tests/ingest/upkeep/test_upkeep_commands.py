"""Each command that changes an existing store: killed, on a full disk, and on a released store."""

import errno
import itertools
import shutil
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import add_columns, gc, ingest, materialize, remove, verify
from shardwin.io.local import LocalStorage
from tests.ingest.helpers import (
    assert_same,
    at_once,
    contents,
    moments_of_death,
    put_back,
    recording,
    remove_if_there,
    write,
)
from tests.released import programs

pytestmark = [
    pytest.mark.usefixtures("unsynced"),
]


@pytest.fixture(autouse=True)
def quick_lock(monkeypatch):
    monkeypatch.setattr("shardwin.io.lock._SIGNING_SECONDS", 0)


QUIETLY = {"quiet": True, "threads": 1}
ROW = {"row": lambda series: np.arange(series.rows)}


COMMANDS = {
    "append": lambda raw, store: ingest(raw, store, **QUIETLY),
    "join": lambda raw, store: ingest(raw / "0.npy", store, join_series=True, **QUIETLY),
    "metadata": lambda raw, store: ingest(
        raw / "0.npy", store, metadata={"file": [0, 2], "n": [5, 6]}, **QUIETLY
    ),
    "add_columns": lambda raw, store: add_columns(store, features=ROW, **QUIETLY),
    "materialize": lambda raw, store: materialize(store, **QUIETLY),
    "remove": lambda raw, store: remove_if_there(store, "0.npy"),
    "gc": lambda raw, store: gc(store, 1, quiet=True),
    "move": lambda raw, store: ingest(raw.with_name("moved"), store, **QUIETLY),
}
CASES = [*COMMANDS, "join, append", "join, add_columns"]
"""The last command of each is the one that is cut short."""


class Case:
    """A store that reads in place, and a `command` that has yet to be run on it."""

    def __init__(self, folder, store, names):
        raw = folder / "raw"
        for number in range(3):
            write(raw / f"{number}.npy", recording(number, 4))
        ingest(raw, store, label=-1, in_place=True, **QUIETLY)
        remove(store, "1.npy", **QUIETLY)
        shutil.copytree(raw, folder / "moved")
        write(raw / "3.npy", recording(3, 4))
        *earlier, last = (COMMANDS[name] for name in names.split(", "))
        for command in earlier:
            command(raw, store)
        self.command = partial(last, raw)
        self.before = contents(store)
        self.command(unbroken := shutil.copytree(store, folder / "unbroken"))
        self.after = contents(unbroken)
        self.metadata = [series.metadata for series in sw.open(unbroken).series]
        self.folders = len(list(unbroken.glob("parts/*/*/")))

    def assert_that_it_goes_on(self, store):
        """Nothing that was committed is lost, and the same command gives what an unbroken one does."""
        assert_same(contents(store, self.before.version), self.before)
        left = contents(store)
        assert_same(left, self.before if left.version == self.before.version else self.after)
        self.command(store)
        assert_same(contents(store), self.after)
        assert [series.metadata for series in sw.open(store).series] == self.metadata
        assert verify(store, **QUIETLY).complete


@pytest.mark.parametrize("names", CASES)
def test_a_disk_that_fills_up_at_any_file(tmp_path, out, names, monkeypatch):
    case = Case(tmp_path, out, names)
    create = LocalStorage.create
    for room in itertools.count():
        store = shutil.copytree(out, tmp_path / str(room))
        files = itertools.count()

        @contextmanager
        def filling(storage, key, files=files, room=room):
            with create(storage, key) as file:
                if next(files) >= room:
                    raise OSError(errno.ENOSPC, "No space left on device")
                yield file

        with monkeypatch.context() as patch:
            patch.setattr(LocalStorage, "create", filling)
            try:
                case.command(store)
                break
            except sw.ShardwinError as error:
                assert "Make room" in str(error)
        case.assert_that_it_goes_on(store)
        assert len(list(store.glob("parts/*/*/"))) == case.folders
    assert room


@pytest.mark.parametrize("names", CASES)
def test_a_kill_at_any_step(tmp_path, out, names, monkeypatch):
    monkeypatch.setattr("shardwin.io.tasks.Runner.submit", at_once)
    case = Case(tmp_path, out, names)
    with moments_of_death(out) as moments:
        case.command(out)
    different = [moment for moment, _ in itertools.groupby(moments)]
    assert len(different) > 3
    for moment in different:
        put_back(out, moment)
        case.assert_that_it_goes_on(out)


@pytest.fixture
def released(tmp_path):
    return shutil.copytree(Path(__file__).parents[2] / "released/e477045/store", tmp_path / "store")


def test_a_released_store_keeps_its_format_through_remove_and_gc(released):
    before = contents(released)
    remove(released, "0.npz", quiet=True)
    assert gc(released, 1, quiet=True).bytes and verify(released, quiet=True).complete
    after = contents(released)
    assert (after.schema.format, after.names) == (2, before.names[1:])
    np.testing.assert_array_equal(after.x, before.x[before.rows[0] :])


@pytest.mark.parametrize("feature", ["in_place", "join_series", "metadata", "add_columns"])
def test_a_released_store_takes_the_others_too(tmp_path, released, feature):
    remove(released, ["0.npz", "1.npz"], quiet=True)  # Their times overlap.
    before = contents(released)
    features, labels, times = programs.series(3)
    np.savez(
        source := tmp_path / "3.npz", x=features, label=labels, time=times - times[0] + before.time[-1] + 1
    )

    def command():
        if feature == "add_columns":
            add_columns(released, targets=ROW, quiet=True)
        value = {"file": ["2.npz", "3.npz"], "n": [1, 2]} if feature == "metadata" else True
        ingest(source, released, quiet=True, **{} if feature == "add_columns" else {feature: value})

    command()
    after = contents(released)
    np.testing.assert_array_equal(after.x, np.concatenate([before.x, features]))
    assert [Path(name).name for name in after.names] == (
        ["all"] if feature == "join_series" else ["2.npz", "3.npz"]
    )
    assert verify(released, quiet=True).complete
