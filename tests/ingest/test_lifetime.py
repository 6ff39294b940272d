"""Whatever is done to a store, in whatever order and however it is cut short, it holds what a dict holds."""

import itertools
import os
import shutil
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import shardwin as sw
from shardwin.ingest import add_columns, gc, ingest, materialize, relabel, repair, upgrade, verify
from shardwin.ingest.plan import survey
from shardwin.io.opening import open_storage
from shardwin.store.manifest import read_manifest
from shardwin.store.read.snapshot import open_snapshot
from shardwin.store.series import metadata_of
from tests.ingest.helpers import (
    at_once,
    contents,
    moments_of_death,
    put_back,
    recording,
    remove_if_there,
    write,
)
from tests.stores import drop_tables

KILLS = st.none() | st.floats(0, 1, exclude_max=True) | st.floats(0.6, 1, exclude_max=True)
"""How far into a command it is killed, if at all. The commits come late."""


@dataclass(frozen=True)
class Series:
    """The rows of the recording `number`, which all have the label `mark` in the set "marks".

    `filled`: they have their values of the added column. `tag` is their metadata.
    """

    number: int
    mark: int | None = None
    filled: bool = False
    tag: int | None = None

    @property
    def rows(self):
        return recording(self.number, 3 + self.number % 7, (0, self.number % 3))


class Lifetime(RuleBasedStateMachine):
    """`files` is what lies in the folder of sources, and `stored` what the store must hold, in order."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.store = self.folder / "store"
        self.raw = self.folder / "raw"
        self.numbers = itertools.count(1)
        self.patch = pytest.MonkeyPatch()
        self.files = {}
        self.stored = {}
        self.opened = []
        self.in_place = None
        self.has_read_in_place = None
        self.sound_versions = 3

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.folder)

    @initialize(
        kind=st.sampled_from(["format 1", "copied", "in place"]),
        files_in_a_part=st.sampled_from([1, 2, 9]),
        kill=KILLS,
    )
    def first_ingest(self, kind, files_in_a_part, kill):
        format = 1 if kind == "format 1" else 2
        self.in_place = self.has_read_in_place = kind == "in place" or None
        self.patch.setattr("shardwin.ingest.upkeep.common.COMMIT_BYTES", 1)
        choose = survey.choose_schema
        self.patch.setattr(survey, "choose_schema", lambda *given: replace(choose(*given), format=format))
        self.patch.setattr("shardwin.ingest.plan.catalog.PART_FILES", files_in_a_part)
        self.append(2, kill)
        if format == 1:
            drop_tables(self.store)

    @rule(count=st.integers(1, 2), kill=KILLS)
    def append(self, count, kill):
        names = [f"{next(self.numbers)}.npy" for _ in range(count)]
        for name in names:
            self.write(name)
        self.run(
            partial(self.ingest, self.raw), self.stored | {name: self.files[name] for name in names}, kill
        )

    @rule(choice=st.integers(0, 9), alone=st.booleans(), kill=KILLS)
    def correct(self, choice, alone, kill):
        name = self.pick(choice)
        self.write(name)
        command = partial(self.ingest, self.raw / name if alone else self.raw, replace=True)
        (part,) = (part for part in self.parts() if name in part.series_names)
        after = self.stored | {
            other: replace(self.stored[other], filled=False) for other in part.series_names
        }
        after[name] = replace(self.files[name], tag=self.stored[name].tag)
        if self.has_read_in_place:
            self.opened.clear()  # Their source is no more.
        self.run(command, after, kill, readable=not part.links)

    @rule(way=st.sampled_from([shutil.move, shutil.copytree]), choice=st.none() | st.integers(0, 9))
    def move(self, way, choice):
        if self.has_read_in_place and not self.in_place:
            self.opened.clear()  # The store no longer keeps track of their sources.
        self.raw = way(self.raw, self.folder / f"raw{next(self.numbers)}")
        if choice is not None and len(self.stored) > 1:  # Only the others show that it is the same folder.
            self.correct(choice, False, None)
        assert self.ingest(self.raw).ingested == []

    @rule(mark=st.integers(0, 3), kill=KILLS)
    def relabel(self, mark, kill):
        def command():
            relabel(self.store, "marks", function=lambda s: np.full(s.rows, mark), replace=True, threads=1)

        self.run(command, {name: replace(series, mark=mark) for name, series in self.stored.items()}, kill)

    @precondition(lambda self: self.has_format(2))
    @rule(again=st.booleans(), kill=KILLS)
    def add_column(self, again, kill):
        twice = {"twice": lambda series: 2 * series.column(0)}
        command = partial(add_columns, self.store, features=twice, replace=again, threads=1)
        self.run(command, {name: replace(series, filled=True) for name, series in self.stored.items()}, kill)

    @precondition(lambda self: self.has_format(2))
    @rule(tag=st.integers(0, 3), kill=KILLS)
    def give_metadata(self, tag, kill):
        command = partial(
            self.ingest, self.raw, metadata={"file": list(self.stored), "tag": [tag] * len(self.stored)}
        )
        self.run(command, {name: replace(series, tag=tag) for name, series in self.stored.items()}, kill)

    @precondition(lambda self: self.has_format(2) and not self.manifest().schema.joined)
    @rule(kill=KILLS)
    def join(self, kill):
        self.run(partial(self.ingest, self.raw, join_series=True), self.stored, kill)
        assert [series.name for series in sw.open(self.store).series] == ["all"]

    @precondition(lambda self: self.in_place)
    @rule(kill=KILLS)
    def materialize(self, kill):
        self.run(partial(materialize, self.store, threads=1), self.stored, kill)
        self.in_place = None
        assert not any(part.links for part in self.parts())

    @precondition(lambda self: len(self.stored) > 1)
    @rule(choice=st.integers(0, 9), kill=KILLS)
    def remove(self, choice, kill):
        name = self.pick(choice)
        if self.has_read_in_place:
            self.opened.clear()  # The store no longer keeps track of that source.
        after = {other: series for other, series in self.stored.items() if other != name}
        self.run(partial(remove_if_there, self.store, name), after, kill)

    @rule(keep=st.integers(1, 3), kill=KILLS)
    def gc(self, keep, kill):
        keep = min(keep, self.sound_versions)
        freed = []
        self.run(lambda: freed.append(gc(self.store, keep)), self.stored, kill)
        assert freed[0].oldest == freed[-1].oldest
        self.opened = [(version, stored) for version, stored in self.opened if version >= freed[0].oldest]
        with pytest.raises(sw.ShardwinError):
            sw.open(self.store, freed[0].oldest - 1)

    @precondition(lambda self: self.has_format(1))
    @rule(kill=KILLS)
    def upgrade(self, kill):
        self.run(partial(upgrade, self.store, threads=1), self.stored, kill)
        assert self.manifest().schema.format == 2

    @rule(
        victim=st.sampled_from(["root", "older root", "segment", "index", "rows"]),
        choice=st.integers(0, 9),
        kill=KILLS,
    )
    def damage_and_repair(self, victim, choice, kill):
        manifest = self.manifest()
        command = partial(repair, self.store, threads=1)
        if victim == "root":
            (self.store / "zarr.json").write_text("junk")
        elif victim == "older root":
            shutil.copy(self.store / f"versions/{1 + choice % (manifest.version - 1)}/zarr.json", self.store)
        elif victim == "segment":
            (self.store / manifest.segments[choice % len(manifest.segments)].key).write_text("junk")
        elif victim == "index":
            shutil.rmtree(self.store / "index")
        else:
            part = self.parts()[choice % len(self.parts())]
            shard = (
                f"{part.arrays['labels:default'].path}/c/0" if part.links else f"{part.path}/features/c/0/0"
            )
            (self.store / shard).write_text("junk")
            command = partial(self.ingest, self.raw, repair=True)
        if victim not in ("root", "older root"):
            self.opened.clear()  # Earlier versions keep their damage.
            self.sound_versions = 1
        with pytest.raises(sw.ShardwinError):
            verify(self.store, quiet=True)
        self.run(command, self.stored, kill, readable=False)

    @rule()
    def reopen(self):
        for version, stored in self.opened:
            assert self.read(version) == stored
        self.opened.append((sw.open(self.store).version, self.stored))
        assert verify(self.store, quiet=True, threads=1).complete

    @invariant()
    def holds_what_the_dict_holds(self):
        assert list(self.read().items()) == list(self.stored.items())
        labels = np.concatenate([series.rows[:, -1] for series in self.stored.values()]).astype(int)
        assert sw.open(self.store).class_counts == np.bincount(labels, minlength=3).tolist()

    def run(self, command, after, kill, readable=True):
        """What a kill leaves lacks nothing that was committed, and the same command finishes it."""
        with self.killed(kill):
            command()
        if kill is not None:
            if readable and (self.stored or (self.store / "zarr.json").exists()):
                left = self.read()
                assert list(left)[: len(self.stored)] == list(self.stored) or left == after
                assert all(
                    series in (self.stored.get(name), after.get(name)) for name, series in left.items()
                )
            command()
        self.stored = after

    @contextmanager
    def killed(self, share):
        """Afterwards the store is as it was before one of the block's syncs, renames and deletions.

        Two tasks never run at once, and none runs beside a commit, so that each run takes the same steps.
        """
        if share is None:
            yield
            return
        with moments_of_death(self.store) as moments:
            yield
        put_back(self.store, moments[int(share * len(moments))])

    def ingest(self, sources, **keywords):
        settings = {"label": -1, "classes": [0, 1, 2], "chunk_rows": 4, "in_place": self.in_place}
        return ingest(sources, self.store, threads=1, quiet=True, **settings, **keywords)

    def write(self, name):
        self.files[name] = Series(next(self.numbers))
        path = write(self.raw / name, self.files[name].rows)
        os.utime(path, (0, self.files[name].number))  # The file system's own clock may not have ticked.

    def pick(self, choice):
        return list(self.stored)[choice % len(self.stored)]

    def manifest(self):
        return read_manifest(open_storage(self.store))

    def has_format(self, format):
        return self.stored and self.manifest().schema.format == format

    def parts(self):
        return open_snapshot(open_storage(self.store)).indexes

    def read(self, version=None):
        """Joined or not, the files' rows come in the order of the stored parts."""
        got = contents(self.store, version)
        snapshot = open_snapshot(open_storage(self.store), version)
        apart = replace(snapshot.manifest, schema=replace(snapshot.manifest.schema, joined=False))
        metadata = iter(metadata_of(snapshot.storage, apart, snapshot.indexes))
        marks = got.sets.get("marks", [None] * len(got.x))
        found = {}
        start = 0
        for part in snapshot.indexes:
            for name, rows in zip(part.series_names, part.series_rows.tolist(), strict=True):
                own = slice(start, start + rows)
                (mark,) = set(marks[own])
                x, added = np.hsplit(got.x[own], [2])
                filled = added.size > 0 and not np.isnan(added).all()
                assert name not in found and (not filled or (added == 2 * x[:, :1]).all())
                found[name] = Series(int(x[0, 0]) // 1000, mark, filled, next(metadata).get("tag"))
                np.testing.assert_array_equal(np.c_[x, got.y[own]], found[name].rows)
                start += rows
        return found


@pytest.mark.filterwarnings("ignore:Rows lost their", "ignore:zarr.json of .* Going on")
@pytest.mark.filterwarnings("ignore:The metadata has no row")
def test_a_store_holds_what_a_dict_holds(unsynced, monkeypatch):
    monkeypatch.setattr("shardwin.io.lock._SIGNING_SECONDS", 0)
    monkeypatch.setattr("shardwin.io.tasks.Runner.submit", at_once)
    examples = int(os.environ.get("SHARDWIN_LIFETIMES", 10))
    # Shrinking would take minutes, and the steps are few as they are.
    quick = settings(max_examples=examples, stateful_step_count=10, phases=[Phase.generate])
    run_state_machine_as_test(Lifetime, settings=quick)
