"""Label sets and added columns that a store has outgrown: rows came after they were made, or series have changed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import View
from shardwin.store.label_sets import LACKS, label_records, lacking_in_store
from shardwin.store.read.joined import JoinedPart
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import column_field
from shardwin.util.arithmetic import Ints, offsets

_NO_ROWS = np.empty((2, 0), np.int64)


def stale_since(view: View, name: str) -> str | None:
    """Return what has happened to the series since a function worked out the label set, if anything has."""
    changes = (_record(store, name).get("stale") for store in view.sources)
    return next(filter(None, changes), None)


def rows_without(view: View, name: str) -> Ints:
    """Return the starts and the stops of the corpus rows that the label set does not cover, each within a series."""
    return _end_to_end(view, lambda store: np.hstack([_appended_rows(store, name), _saved_rows(store, name)]))


def unfilled_rows(view: View, column: str) -> Ints:
    """Return, as `rows_without` does, the rows for which an added column has yet to be worked out."""
    column = view.snapshot.stored_name(column)

    def unfilled(store: Snapshot) -> Ints:
        name = column if store is view.snapshot else store.stored_name(column)
        if not store.manifest or all(each.name != name for each in store.manifest.schema.added):
            return _NO_ROWS
        flags = [column_field(name) not in index.arrays for index in store.indexes]
        return _rows_of_pieces(store, np.repeat(flags, [len(index.series_rows) for index in store.indexes]))

    return _end_to_end(view, unfilled)


def saved_label_records(view: View, names: list[str]) -> dict[str, Any]:
    """Return the records that keep the outdated label sets so in a saved store. `names` has a name for each span."""
    spans = view.spans
    records = {}
    for labels in view.snapshot.schema.label_sets:
        lacks = []
        for start, stop in rows_without(view, labels.name).T.tolist():
            for span in range(
                np.searchsorted(spans.stops, start, "right"), np.searchsorted(spans.starts, stop)
            ):
                rows = np.clip([start, stop], spans.starts[span], spans.stops[span]) - spans.starts[span]
                lacks.append([names[span], *rows.tolist()])
        if (stale := stale_since(view, labels.name)) or lacks:
            records[labels.name] = {"way": None, "meanings": [], "stale": stale, LACKS: lacks}
    return records


def _end_to_end(view: View, rows_of: Callable[[Snapshot], Ints]) -> Ints:
    """Return some rows of each of the view's stores as corpus rows of the view."""
    origins = offsets(np.array([store.series_starts[-1] for store in view.sources]))
    return np.hstack([origin + rows_of(store) for origin, store in zip(origins, view.sources, strict=False)])


def _record(store: Snapshot, name: str) -> dict[str, Any]:
    return dict(label_records(store.manifest).get(name, {})) if store.manifest else {}


def _appended_rows(store: Snapshot, name: str) -> Ints:
    """Return the rows of the sources that lack the label set."""
    lacking = lacking_in_store(store.manifest, store.indexes, name) if store.manifest else []
    if not any(lacking):
        return _NO_ROWS
    flags = np.concatenate(
        [
            np.repeat(
                [each["name"] in names for each in index.sources], [each["series"] for each in index.sources]
            )
            if names
            else np.zeros(len(index.series_rows), bool)
            for index, names in zip(store.indexes, lacking, strict=True)
        ]
    )
    return _rows_of_pieces(store, flags)


def _rows_of_pieces(store: Snapshot, flags: NDArray[np.bool_]) -> Ints:
    """Return the rows of the stored series that have a flag. In a joined store, each is a piece of a series."""
    starts = store.series_starts
    if isinstance(part := store.parts[0], JoinedPart):
        starts = part.pieces.starts
        stored_starts = offsets(np.concatenate([index.series_rows for index in store.indexes]))
        flags = flags[np.searchsorted(stored_starts, part.pieces.rows, "right") - 1]
    return np.stack([starts[:-1][flags], starts[1:][flags]])


def _saved_rows(store: Snapshot, name: str) -> Ints:
    """Return the rows that lacked the label set when they were saved to this store."""
    lacks = _record(store, name).get(LACKS, ())
    origins = dict(zip(store.series_names, store.series_starts.tolist(), strict=False)) if lacks else {}
    rows = [(origins[each] + start, origins[each] + stop) for each, start, stop in lacks if each in origins]
    return np.array(rows, np.int64).reshape(-1, 2).T
