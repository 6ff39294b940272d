"""Labels that lie outside the source: in a file of labels or annotations beside it, or in a table of ranges."""

import json
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.discover import LabelRanges, SourceFile, digest_of, exists
from shardwin.ingest.labels.classes import Labels, class_name
from shardwin.ingest.options import Options
from shardwin.ingest.sources import open_annotations, open_table
from shardwin.ingest.sources.label_names import LabelMap
from shardwin.ingest.sources.signals import Annotations
from shardwin.ingest.sources.table import CellError, SourceError, SourceTable, first_true, name_key
from shardwin.ingest.sources.times import time_family
from shardwin.io.access import is_url
from shardwin.store.checksum import crc32c
from shardwin.store.schema import ClassName, TimeAxis
from shardwin.store.series import joined_id, split_id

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
    """The labels that a table of ranges gives. Without ranges, all rows have the background label."""

    def __init__(self, source: SourceFile, options: Options, axis: TimeAxis | None) -> None:
        self._ranges = source.ranges or LabelRanges((), None)
        self._background = _background(options)
        self._unused = set(self._ranges.ranges if self._ranges.of_this_file else ())
        self._numbered = options.series_from not in (None, "columns") and options.series is not None
        self.warnings: set[str] = set()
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
        if (
            self._numbered and ids is not None
        ):  # The last piece of such an id is the series' number in the file.
            ids = np.array([joined_id(split_id(each)[:-1]) for each in ids.tolist()], object)
        positions = times if self._ranges.axis and times is not None else np.arange(first, first + rows)
        # Code 0 is the background.
        values = {value: code for code, value in enumerate(dict.fromkeys(r.label for r in ranges), 1)}
        codes = np.zeros(rows, np.int32)
        low, high = positions.min(), positions.max()
        for each in ranges:
            if each.start <= high and each.last >= low:
                inside = (positions >= each.start) & (positions <= each.last)
                if each.series is not None:
                    if ids is None:
                        raise SourceError("--label-ranges names series. Pass --series too.")
                    inside &= ids == each.series
                if inside.any():
                    self._unused.discard(each)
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
        if unused := sum(each.start <= each.last for each in self._unused):
            self.warnings.add(
                f"{unused} of its ranges in --label-ranges cover no row. Check their times and ids; rows count "
                "from the start of the file, and not of a series."
            )


class FileLabels:
    """Reads the file of labels in step with the source, whose batches end elsewhere."""

    def __init__(self, path: str, options: Options, stack: ExitStack) -> None:
        self.warnings: set[str] = set()
        self._path = path
        self._options = options
        self._batches = stack.enter_context(closing(self._read()))
        self._held = Labels([], np.empty(0, np.int64))
        self._passed = 0
        self._has_empty_rows = False
        self._suspect: ClassName | None = None
        self._hold(2)
        self._is_single = len(self._held.codes) == 1 and not options.label_every
        self._every = options.label_every or 1

    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        if self._is_single:
            return Labels(self._held.values, self._held.codes.repeat(rows))
        positions = np.arange(first, first + rows) // self._every
        self._held = Labels(self._held.values, self._held.codes[positions[0] - self._passed :])
        self._passed = int(positions[0])
        self._hold(int(positions[-1]) + 1 - self._passed)
        count = self._passed + len(self._held.codes)
        if count < (first + rows) // self._every:
            raise self._mismatch(count, "more")
        # The rows after the last whole stretch may have no label.
        codes = np.append(self._held.codes[: positions[-1] + 1 - self._passed], len(self._held.values))
        return Labels([*self._held.values, None], codes[positions - self._passed])

    def check_end(self, rows: int) -> None:
        count = self._passed + len(self._held.codes) + sum(len(more.codes) for more in self._batches)
        if not self._is_single and count > -(-rows // self._every):
            raise self._mismatch(count, str(rows))
        if count * self._every > rows and count > 2 and self._suspect is not None:
            self.warnings.add(
                f"{self._suspect!r} is taken for the first of its labels. If it is a header, change it to 'label'."
            )

    def _hold(self, count: int) -> None:
        """Read on until `count` labels are held, or all that are left."""
        while len(self._held.codes) < count and (more := next(self._batches, None)):
            used, codes = np.unique(self._held.codes, return_inverse=True)
            values = [self._held.values[code] for code in used.tolist()]
            self._held = Labels(values + more.values, np.concatenate([codes, more.codes + len(values)]))

    def _mismatch(self, labels: int, rows: str) -> SourceError:
        remedy = (
            "Give each row one, or pass --label-every if each is for several rows. Call a header 'label'."
        )
        if self._options.label_every:
            remedy = f"That does not fit --label-every {self._every}. Correct it."
        elif self._has_empty_rows:
            remedy = "If its empty lines are rows without a label, pass --empty-rows keep."
        return SourceError(f"{self._path} has {labels} labels, but the source has {rows} rows. {remedy}")

    def _read(self) -> Generator[Labels, None, None]:
        own = self._options
        options = Options(features=_HEADERS, label_every=1, empty_rows=own.empty_rows, footer=0)
        try:
            with open_table(self._path, options) as table:
                columns = [
                    i for i, column in enumerate(table.columns) if not column.index and not column.implied
                ]
                named = [i for i in columns if name_key(table.columns[i].name) in _HEADERS]
                if len(columns := named or columns) != 1:
                    names = listing(column.name for column in table.columns)
                    raise SourceError(f"it has the columns {names}. Keep one, or call one 'label'.")
                may_have_header = table.is_text and table.columns[columns[0]].name == "0"
                for number, batch in enumerate(table.batches([], columns)):
                    labels = Labels.of(batch.cells(columns[0]))
                    first = labels.values[labels.codes[0]]
                    if may_have_header and not number and (labels.codes == labels.codes[0]).sum() == 1:
                        self._suspect = first if isinstance(first, str) else None
                    self._has_empty_rows = table.has_empty_rows
                    if table.empty_row is not None and own.label_every:
                        raise SourceError(
                            "it has empty lines. Pass --empty-rows keep if they are labels, or else skip."
                        )
                    yield labels
        except SourceError as error:
            raise SourceError(f"its labels, {self._path}: {error}") from None


class AnnotationLabels:
    """The labels that a file of annotations gives. Rows without one have --background, or else no label."""

    def __init__(self, annotations: Annotations, options: Options) -> None:
        self.warnings: set[str] = set()
        self._annotations = annotations
        self._meaning = cache(LabelMap(options).of_text)
        self._background = class_name(options.background)

    def take(self, first: int, rows: int, times: NDArray[Any] | None, ids: NDArray[Any] | None) -> Labels:
        texts, codes = self._annotations.of_rows(range(first, first + rows), self._meaning)
        return Labels([self._background, *map(class_name, texts)], codes + 1)

    def check_end(self, rows: int) -> None:
        """Annotations may end before the recording or after it."""


Labeler = FileLabels | RangeLabels | AnnotationLabels


def open_labeler(
    source: SourceFile,
    options: Options,
    axis: TimeAxis | None,
    stack: ExitStack,
    table: SourceTable | None = None,
) -> Labeler:
    """Open a source's outside labels. Annotations need its `table`, which is opened here unless it is given."""
    path = source.labels_path
    if not path:
        return RangeLabels(source, options, axis)
    if not is_url(path) and not exists(path):
        raise SourceError(
            f"its labels, {path}, cannot be read: there is no such file. Correct --labels-from. It can change "
            "a part of the source's name, as in '{name/input_/labels_}'."
        )
    try:
        found = open_annotations(
            path, lambda: table or stack.enter_context(open_table(source.path, options)), options
        )
    except SourceError as error:
        raise SourceError(f"its labels, {path}: {error}") from None
    if found is None:
        return FileLabels(path, options, stack)
    if options.label_every:
        raise SourceError(
            f"its labels, {path}, are annotations, which say where they lie. Leave out --label-every."
        )
    return AnnotationLabels(found, options)
