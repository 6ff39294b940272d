"""The store of predictions: an empty, incomplete version at the start, and all rows in one version at the end."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numpy.typing import NDArray

from shardwin.corpus.saving import commit_saved, saved_parts, write_saved_part
from shardwin.errors import ShardwinError, printable
from shardwin.inference.placement import Placement
from shardwin.inference.scratch import FOLDER
from shardwin.inference.stitching import FinalRows, RowCursor
from shardwin.ingest.upkeep.from_corpus import PREDICTIONS
from shardwin.io.lock import writer_lock
from shardwin.io.storage import Storage
from shardwin.plan.planner import Planner
from shardwin.store.index import PartIndex
from shardwin.store.schema import FEATURES, Schema, default_block_rows
from shardwin.store.write.recovery import refuse_other_folder
from shardwin.store.write.writer import StoreWriter

RECORD_VERSION = 1

# Writing costs some Python for each chunk, and these rows are narrow, so chunks have more of them than is usual.
_CHUNK_VALUES = 2**16


@contextmanager
def locked(storage: Storage) -> Iterator[StoreWriter]:
    """Yield the store's writer. Unlike `open_writer`, it leaves unlisted parts alone, since other ranks write those."""
    refuse_other_folder(storage)
    with writer_lock(storage, wait=True):
        yield StoreWriter(storage, False, None)


def begin_store(store: StoreWriter, replace: bool) -> None:
    """Make the store one of predictions that is incomplete and has no rows, unless it is that already."""
    manifest = store.manifest
    url = printable(store.storage.url)
    if manifest and PREDICTIONS not in manifest.ingest:
        raise ShardwinError(f"{url} is a store, and not one of predictions. Write them to a new folder.")
    if store.parts and not replace:
        raise ShardwinError(f"{url} has predictions already. Pass replace=True, or name a new folder.")
    if store.parts or not manifest:
        schema = Schema(("0",), "float32", 1, 1)
        store.commit(schema, [], list(store.parts), False, {PREDICTIONS: {"format": RECORD_VERSION}})


class ResultStore:
    """The parts of the result, which are the same on any number of ranks. `bounds` are the corpus rows of each."""

    def __init__(self, storage: Storage, planner: Planner, placement: Placement) -> None:
        self.planner = planner
        self.placement = placement
        self._storage = storage
        source = planner.view.snapshot.schema
        chunk_rows = max(_CHUNK_VALUES >> (len(placement.columns) - 1).bit_length(), 1)
        self.schema = Schema(
            placement.columns,
            placement.dtype,
            chunk_rows,
            default_block_rows(chunk_rows),
            label_sets=source.label_sets,
            time=source.time,
        )
        self._series = saved_parts(planner.view, self.schema.spec(FEATURES).row_bytes)
        self.bounds = [(some[0][1], some[-1][2]) for some in self._series]

    def write_parts(self, numbers: Iterable[int], rows: Iterable[FinalRows]) -> list[PartIndex]:
        """Write the parts with these rising numbers, with the labels and the times of the view."""
        snapshot = self.planner.view.snapshot
        cursor = RowCursor(rows, self.placement)

        def read(start: int, stop: int) -> dict[str, NDArray[Any]]:
            copied = {field: snapshot.read(field, start, stop) for field in self.schema.fields[1:]}
            return {FEATURES: cursor.read(start, stop), **copied}

        parts = [
            write_saved_part(read, self._series[each], self.schema, self._storage, each) for each in numbers
        ]
        cursor.exhaust()
        return parts

    def commit(self, store: StoreWriter, parts: Sequence[PartIndex]) -> None:
        """Make the store complete, and delete what this run and any that was interrupted have left beside it."""
        if store.parts:
            raise ShardwinError(
                f"Another run has written predictions to {printable(self._storage.url)} meanwhile. Name a new folder."
            )
        view = self.planner.view
        snapshot = view.snapshot
        names = (name for some in self._series for name, _, _ in some)
        firsts = view.spans.starts - snapshot.series_starts[view.spans.series]
        origins = {
            name: [snapshot.series_names[series], first]
            for name, series, first in zip(names, view.spans.series.tolist(), firsts.tolist(), strict=True)
            if first
        }
        rows = self.placement.rows
        ahead = rows.first - self.planner.rule.geometry.x.last if rows.count == 1 else 0
        record = {"format": RECORD_VERSION, "origins": origins, "ahead": ahead}
        commit_saved(store, self.schema, parts, view, {PREDICTIONS: record})
        self._storage.delete(FOLDER)
        store.sweep()
