"""Labels that lie outside the source: in a file beside it, or in a table of ranges."""

import json
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.classes import Labels, class_name
from shardwin.ingest.discovery import Source, digest_of, exists
from shardwin.ingest.options import Options
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.table import SourceError, name_key
from shardwin.ingest.times import time_family
from shardwin.store.checksum import crc32c
from shardwin.store.schema import ClassName, TimeAxis

_HEADERS = ("label", "labels", "class", "y", "target")


class Labeler(Protocol):
    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        """The labels of the file's next rows."""

    def check_end(self, rows: int) -> None: ...


def open_labeler(source: Source, options: Options, axis: TimeAxis | None, stack: ExitStack) -> Labeler:
    if source.labels_path:
        return _FromFile(source.labels_path, stack)
    return _FromRanges(source, options, axis)


def labels_digest(source: Source, options: Options) -> int | None:
    """Changes when the source's outside labels do."""
    if source.ranges:
        return crc32c(json.dumps([_background(options), *map(vars, source.ranges.ranges)]).encode())
    if source.labels_path and exists(source.labels_path):
        return digest_of(source.labels_path)
    return None


def _background(options: Options) -> ClassName | None:
    return class_name(0 if options.background is None else options.background)


class _FromRanges:
    """Without ranges, all rows have the background label."""

    def __init__(self, source: Source, options: Options, axis: TimeAxis | None) -> None:
        self._ranges = source.ranges
        self._background = _background(options)
        if self._ranges and self._ranges.axis:
            if axis is None:
                raise ShardwinError("--label-ranges has ranges of time, so the rows need one. Pass --time.")
            if time_family(axis) != time_family(self._ranges.axis):
                raise SourceError(
                    f"its times are {time_family(axis)}, but those of --label-ranges are "
                    f"{time_family(self._ranges.axis)}. Write them alike."
                )

    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        if self._ranges is None:
            return Labels([self._background], np.zeros(rows, np.int32))
        places = times if self._ranges.axis and times is not None else np.arange(first, first + rows)
        return self._ranges.labels(places, ids, self._background)

    def check_end(self, rows: int) -> None:
        if self._ranges:
            self._ranges.check_end(rows)


class _FromFile:
    def __init__(self, path: str, stack: ExitStack) -> None:
        self._path = path
        self._batches = stack.enter_context(closing(self._read()))
        self._held = Labels([], np.empty(0, np.int64))

    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        while len(self._held.codes) < rows:
            more = next(self._batches, None)
            if more is None:
                raise self._mismatch(first + len(self._held.codes), "more")
            used, codes = np.unique(self._held.codes, return_inverse=True)
            values = [self._held.values[code] for code in used.tolist()]
            self._held = Labels(values + more.values, np.concatenate([codes, more.codes + len(values)]))
        values, codes = self._held.values, self._held.codes
        self._held = Labels(values, codes[rows:])
        return Labels(values, codes[:rows])

    def check_end(self, rows: int) -> None:
        if left := len(self._held.codes) + sum(len(more.codes) for more in self._batches):
            raise self._mismatch(rows + left, str(rows))

    def _mismatch(self, labels: int, rows: str) -> SourceError:
        return SourceError(
            f"{self._path} has {labels} labels, but the source has {rows} rows. Give each row one."
        )

    def _read(self) -> Generator[Labels, None, None]:
        try:
            with open_table(self._path, Options(features=_HEADERS)) as table:
                columns = [i for i, column in enumerate(table.columns) if not column.index]
                named = [i for i in columns if name_key(table.columns[i].name) in _HEADERS]
                if len(columns := named or columns) != 1:
                    names = listing(column.name for column in table.columns)
                    raise SourceError(f"it has the columns {names}. Keep one, or call one 'label'.")
                for batch in table.batches([], columns):
                    yield Labels.of(batch.cells(columns[0]))
        except SourceError as error:
            raise SourceError(f"its labels, {self._path}: {error}") from None
