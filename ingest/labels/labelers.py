"""Labels that lie outside the source: in a file beside it, or in a table of ranges."""

import json
from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.discover.files import Ranges, SourceFile, digest_of, exists
from shardwin.ingest.labels.classes import Labels, class_name
from shardwin.ingest.options import Options
from shardwin.ingest.sources import open_table
from shardwin.ingest.sources.table import CellError, SourceError, first_true, name_key
from shardwin.ingest.sources.times import time_family
from shardwin.store.checksum import crc32c
from shardwin.store.schema import ClassName, TimeAxis

_HEADERS = ("label", "labels", "class", "y", "target")


def labels_digest(source: SourceFile, options: Options) -> int | None:
    """Changes when the source's outside labels do."""
    if source.ranges:
        return crc32c(json.dumps([_background(options), *map(vars, source.ranges.ranges)]).encode())
    if source.labels_path and exists(source.labels_path):
        return digest_of(source.labels_path)
    return None


def _background(options: Options) -> ClassName | None:
    return class_name(0 if options.background is None else options.background)


class RangeLabels:
    """Without ranges, all rows have the background label."""

    def __init__(self, source: SourceFile, options: Options, axis: TimeAxis | None) -> None:
        self._ranges = source.ranges or Ranges((), None)
        self._background = _background(options)
        if self._ranges.axis:
            if axis is None:
                raise ShardwinError("--label-ranges has ranges of time, so the rows need one. Pass --time.")
            if time_family(axis) != time_family(self._ranges.axis):
                raise SourceError(
                    f"its times are {time_family(axis)}, but those of --label-ranges are "
                    f"{time_family(self._ranges.axis)}. Write them alike."
                )

    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        """The labels of the source's next rows."""
        ranges = self._ranges.ranges
        places = times if self._ranges.axis and times is not None else np.arange(first, first + rows)
        # Code 0 is the background.
        values = {value: code for code, value in enumerate(dict.fromkeys(r.label for r in ranges), 1)}
        codes = np.zeros(rows, np.int32)
        low, high = places.min(), places.max()
        for each in ranges:
            if each.start <= high and each.last >= low:
                inside = (places >= each.start) & (places <= each.last)
                if each.series is not None:
                    if ids is None:
                        raise SourceError("--label-ranges names series. Pass --series too.")
                    inside &= ids == each.series
                if (clash := inside & (codes != 0) & (codes != values[each.label])).any():
                    raise CellError(first_true(clash), "ranges with different labels overlap here. Trim one.")
                codes[inside] = values[each.label]
        return Labels([self._background, *values], codes)

    def check_end(self, rows: int) -> None:
        last = max((each.last for each in self._ranges.ranges), default=0)
        if self._ranges.axis is None and last >= rows:
            raise SourceError(
                f"a range in --label-ranges reaches row {last}, but it ends at row {rows - 1}. Correct the "
                "range: rows count from 0, `stop` is exclusive and `last` is inclusive."
            )


class FileLabels:
    """Reads the file of labels in step with the source, whose batches end elsewhere."""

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
        values = self._held.values
        codes = self._held.codes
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


Labeler = FileLabels | RangeLabels


def open_labeler(source: SourceFile, options: Options, axis: TimeAxis | None, stack: ExitStack) -> Labeler:
    return FileLabels(source.labels_path, stack) if source.labels_path else RangeLabels(source, options, axis)
