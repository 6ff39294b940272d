"""Arrow tables that hold a whole series in each row, as lists. GluonTS and Hugging Face keep their corpora so."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import SourceError, first_true, name_key

LIST_NUMBER = "{list}"
STEP = "{step}"

_SHAPE = "._np_shape"  # GluonTS flattens a matrix, and writes its shape in a column with this suffix.
_STATIC = "feat_static_"
_COVARIATES = ("feat_", "past_feat_")

ReadFields = Callable[[list[str], int], Iterator[Any]]
"""Record batches with at least the named fields, of about so many rows."""


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


class _Matrices(NamedTuple):
    """The values of a column's lists, end to end. Each list has so many `rows`, and `channels` if it is nested."""

    values: Any
    rows: NDArray[np.int64]
    channels: NDArray[np.int64] | None


class ListRows:
    """A table of lists as one with a row for each item, beside the other cells of the list's row.

    LIST_NUMBER is the number of that row, and STEP that of the item. `series` are the fields whose items become rows.
    `aside` are the lists that describe a series, or are empty, and so are no features unless they are asked for.
    """

    def __init__(self, schema: Any, rows: int, read: ReadFields, options: Options) -> None:
        self._read = read
        self._transpose = options.transpose
        self._names = schema.names
        lists = [field.name for field in schema if is_list(field.type) and not field.name.endswith(_SHAPE)]
        wanted = _wanted(lists, options)
        first: Any = next((batch for batch in read(self._with_shapes(wanted), 64) if batch.num_rows), None)
        if wanted and first is None:
            raise SourceError("it has no rows.")
        self.aside = [
            name
            for name in wanted
            if name.startswith(_STATIC)
            or (name.startswith(_COVARIATES) and first[name].null_count == len(first))
        ]
        self.series = [name for name in wanted if name not in self.aside]
        if not self.series:
            raise SourceError(
                "no column of lists is left to read. Check --features and --drop, or leave out --series-from."
            )
        matrices = {name: self._matrices(first, name, 0) for name in self.series}
        self.widths = {
            name: int(each.channels.max()) for name, each in matrices.items() if each.channels is not None
        }
        self.length = max(round(matrices[self.series[0]].rows.mean()), 1)
        self.rows = rows * self.length
        fields = []
        for field in schema:
            if field.name in matrices:
                item = matrices[field.name].values.type
                fields.append(
                    field.with_type(
                        pa.list_(item, self.widths[field.name]) if field.name in self.widths else item
                    )
                )
            elif field.name in lists and not field.name.startswith(_STATIC):
                fields.append(field.with_type(pa.struct([])))  # It is never read.
            elif not field.name.endswith(_SHAPE):
                fields.append(field)
        self.schema = pa.schema([*fields, (LIST_NUMBER, pa.int64()), (STEP, pa.int64())], schema.metadata)

    def read(self, names: list[str], step: int) -> Iterator[Any]:
        done = 0
        main = self.series[0]
        names = [name for name in dict.fromkeys([main, *names]) if name not in (LIST_NUMBER, STEP)]
        lists_at_once = max(step // self.length, 1)
        for whole in self._read(self._with_shapes(names), lists_at_once):
            for start in range(0, whole.num_rows, lists_at_once):
                batch = whole.slice(start, lists_at_once)
                yield self._as_rows(batch, names, done)
                done += batch.num_rows

    def _as_rows(self, batch: Any, names: list[str], done: int) -> Any:
        matrices = {name: self._matrices(batch, name, done) for name in names if name in self.series}
        lengths = matrices[names[0]].rows
        owners = np.repeat(np.arange(batch.num_rows), lengths)
        firsts = (np.cumsum(lengths) - lengths)[owners]
        steps = np.arange(len(owners)) - firsts
        cells = {LIST_NUMBER: pa.array(owners + done), STEP: pa.array(steps)}
        cells |= {name: batch[name].take(owners) for name in names if name not in matrices}
        for name, (values, rows, channels) in matrices.items():
            if channels is not None and (other := (channels != self.widths[name]) & (rows > 0)).any():
                remedy = (
                    "Leave out --transpose if its lists are"
                    if self._transpose
                    else "Pass --transpose if its lists are not"
                )
                raise SourceError(
                    f"in data row {done + first_true(other)} (from 0), {name!r} has {channels[other][0]} columns, and "
                    f"elsewhere {self.widths[name]}. {remedy} lists of rows."
                )
            if (other := rows != lengths).any():
                turn = " Pass --transpose if it has lists of channels." * (
                    bool(self.widths) and not self._transpose
                )
                raise SourceError(
                    f"in data row {done + first_true(other)} (from 0), the lists in {names[0]!r} and "
                    f"{name!r} differ in length. Leave out with --drop the one that is no series.{turn}"
                )
            if channels is not None:
                width = self.widths[name]
                if self._transpose:
                    starts = (firsts * width + steps)[:, None]
                    values = values.take((starts + lengths[owners, None] * np.arange(width)).ravel())
                values = pa.FixedSizeListArray.from_arrays(values, width)
            cells[name] = values
        return pa.record_batch(cells)

    def _matrices(self, batch: Any, name: str, done: int) -> _Matrices:
        outer = _lengths(batch[name])
        values = batch[name].flatten()
        if name + _SHAPE in self._names and (_lengths(batch[name + _SHAPE]) == 2).all():
            outer, inner = batch[name + _SHAPE].flatten().to_numpy().reshape(-1, 2).T
        elif is_list(values.type):
            each = _lengths(values)
            owners = np.repeat(np.arange(len(outer)), outer)
            inner = np.zeros_like(outer)
            inner[owners] = each
            if (uneven := each != inner[owners]).any():
                raise SourceError(
                    f"in data row {done + owners[first_true(uneven)]} (from 0), the lists inside {name!r} differ in "
                    "length. Leave it out with --drop, or pad them in a --reader."
                )
            values = values.flatten()
        else:
            return _Matrices(values, outer, None)
        return _Matrices(values, inner, outer) if self._transpose else _Matrices(values, outer, inner)

    def _with_shapes(self, names: list[str]) -> list[str]:
        return names + [name + _SHAPE for name in names if name + _SHAPE in self._names]


def _wanted(lists: list[str], options: Options) -> list[str]:
    """Return the lists that may be read. The others need not be as long as these."""
    dropped = set(map(name_key, options.names_in("drop")))
    named = set(map(name_key, options.names_in("features", "targets", "mask", "label", "time", "series")))
    are_all_named = options.features and not any(name.lstrip("-").isdecimal() for name in named)
    named |= {name.rpartition(".")[0] for name in named}
    keys = {name: name_key(options.renamed(name)) for name in lists}
    return [name for name, key in keys.items() if key not in dropped and (key in named or not are_all_named)]


def _lengths(lists: Any) -> NDArray[np.int64]:
    return np.asarray(lists.value_lengths().fill_null(0), np.int64)
