"""Named arrays of one length, side by side as a table, and tables turned by --transpose."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.lazy import Array, keyed, repeated, stated
from shardwin.ingest.sources.table import (
    DATETIME,
    DURATION,
    OTHER,
    TEXT,
    Batch,
    CellError,
    Cells,
    Column,
    Misfit,
    SourceError,
    SourceTable,
    batch_rows,
    check_width,
    name_key,
    tidy,
)
from shardwin.ingest.sources.text.encoding import decoded

MAX_SOURCE_CHUNK_BYTES = 2**28


class ArrayTable(SourceTable):
    """A file's only array has the key "" and the columns "0", "1"...; those of "x" are "x.0", "x.1"...

    In `found`, a string instead of an array says why that one is not read.
    """

    def __init__(self, found: Mapping[str, Array | str], options: Options) -> None:
        super().__init__()
        self._arrays = arrays = {key: array for key, array in found.items() if not isinstance(array, str)}
        refused = {
            key: f"{key!r} {why}" if key else f"it {why}"
            for key, why in found.items()
            if isinstance(why, str)
        }
        if refused and not arrays:
            raise SourceError(next(iter(refused.values())))
        main = main_key(arrays, options)
        if len(arrays[main].shape) > 2:
            raise SourceError(_too_deep(main, arrays[main].shape))
        transpose = options.transpose or stated(arrays[main]).time_axis == 1
        if transpose and len(arrays[main].shape) == 2 and stated(arrays[main]).time_axis == 0:
            self.warnings.add(
                f"time runs along the first axis of {main!r}, and --transpose makes that its columns."
            )
        self.rows = arrays[main].shape[-1 if transpose else 0]
        self._spread(options, main)
        self._axes: dict[str, int] = {}
        for key, array in arrays.items():
            self._place(key, array.shape, transpose, main)
        advice = " If the rows are along the second axis (channels first), pass --transpose."
        check_width(sum(map(self._width, self._axes)), "" if options.transpose else advice)
        self.columns = []
        self._places = []
        for key in sorted(self._axes, key=lambda key: stated(arrays[key]).implied):
            positions, names, kinds = self._columns_of(key, key == main)
            self.columns += _columns(stated(arrays[key]), key, names, kinds)
            self._places += [(key, position) for position in positions]
        self.misfits += [Misfit(key, reason, True) for key, reason in refused.items()]
        if len(self.columns) > max(10 * self.rows, 1000) and not options.transpose:
            self.notes.append(f"There are far more columns than rows.{advice}")
        if options.transpose and all(len(arrays[key].shape) < 2 for key in self._axes):
            self.warnings.add("--transpose does nothing to arrays that have one axis.")

    def _batches(self, numbers: Sequence[int], cells: Sequence[int]) -> Iterator[Batch]:
        keys = {self._places[column][0] for column in (*numbers, *cells)}
        row_bytes = sum(self._width(key) * self._arrays[key].dtype.itemsize for key in keys)
        step = batch_rows(row_bytes)
        for key in keys:
            # A chunk of the source is decoded whole for any row of it, so batches take whole chunks.
            chunks = getattr(self._arrays[key], "chunks", None)
            if chunks:
                step = max(step, min(chunks[self._axes[key]], MAX_SOURCE_CHUNK_BYTES // max(row_bytes, 1)))
        for start in range(0, self.rows, step):
            rows = slice(start, min(start + step, self.rows))
            yield _ArrayBatch({key: self._read(key, rows) for key in keys}, self._places, rows.stop - start)

    def holder_of(self, columns: Sequence[int]) -> tuple[Array, int, list[int]] | None:
        """Return the array that has all these columns side by side, its axis of rows, and their indexes in it."""
        positions = [self._places[column] for column in columns if column < len(self._places)]
        keys = {key for key, _ in positions}
        numbers = [position for _, position in positions if isinstance(position, int)]
        if len(keys) != 1 or len(numbers) < len(columns):
            return None
        (key,) = keys
        return self._arrays[key], self._axes[key], numbers

    def _spread(self, options: Options, main: str) -> None:
        """A single label or id is that of all rows, and with --label-every a label is that of so many."""
        labels = set(map(name_key, options.names_in("label")))
        ids = set(map(name_key, options.names_in("series")))
        for key, array in self._arrays.items():
            count = math.prod(array.shape)
            if name_key(key) in labels and options.label_every and count == max(array.shape, default=1):
                self._check_count(key, count, options.label_every)
                self._arrays[key] = repeated(array, options.label_every, self.rows)
            elif name_key(key) in labels | ids and count == 1 and key != main:
                self._arrays[key] = repeated(array, self.rows, self.rows)

    def _check_count(self, key: str, count: int, every: int) -> None:
        if count not in (self.rows // every, -(-self.rows // every)):
            raise SourceError(
                f"{key!r} has {count} labels, which do not cover {self.rows} rows at {every} rows each. "
                "Correct --label-every."
            )
        if count * every < self.rows:
            self.note("The rows after the last whole stretch of --label-every have no label.")

    def _read(self, key: str, rows: slice) -> NDArray[Any]:
        array = self._arrays[key]
        values: NDArray[Any] = np.asarray(array[:, rows]).T if self._axes[key] else np.asarray(array[rows])
        return values if values.dtype.names else values.reshape(len(values), -1)

    def _place(self, key: str, shape: tuple[int, ...], transpose: bool, main: str) -> None:
        axes = [axis for axis in ((1, 0) if transpose and len(shape) == 2 else (0,)) if axis < len(shape)]
        if len(shape) == 2 and stated(self._arrays[key]).time_axis == 1:
            axes = [1]
        fitting = [axis for axis in axes if shape[axis] == self.rows]
        if fitting and len(shape) <= 2:
            self._axes[key] = fitting[0]
            return
        reason = f"{key!r} has shape {shape}, which does not fit the {self.rows} rows of {main!r}."
        if self.rows in shape[1:]:
            reason += " If the rows are along the second axis (channels first), pass --transpose."
        elif len(shape) == 1 and 1 < shape[0] < self.rows and self.rows % shape[0] == 0:
            reason += f" If it has a label for every {self.rows // shape[0]} rows, say so with --label-every."
        array = self._arrays[key]
        matters = math.prod(shape) > 1 and array.dtype.kind in "biuf" and not stated(array).index
        self.misfits.append(Misfit(key, _too_deep(key, shape) if len(shape) > 2 else reason, matters))

    def _width(self, key: str) -> int:
        shape = self._arrays[key].shape
        return shape[1 - self._axes[key]] if len(shape) == 2 else 1

    def _columns_of(
        self, key: str, is_main: bool
    ) -> tuple[Sequence[int | str], tuple[str, ...], tuple[str, ...]]:
        """Return the indexes, the names and the kinds of an array's columns."""
        array = self._arrays[key]
        if fields := array.dtype.names:
            kinds = tuple(_kind(array.dtype[name]) if len(array.shape) == 1 else OTHER for name in fields)
            return fields, tuple(map(tidy, fields)), kinds
        width = self._width(key)
        numbered = [f"{key}.{i}" if key else str(i) for i in range(width)]
        names = [key] if key and len(array.shape) == 1 else (is_main and self._names(width)) or numbered
        return range(width), tuple(names), (_kind(array.dtype),) * width

    def _names(self, width: int) -> list[str]:
        """Column names, if one array of strings beside the main array has just one for each column."""
        others = {misfit.key: self._arrays[misfit.key] for misfit in self.misfits}
        keys = [
            key for key, array in others.items() if array.shape == (width,) and _kind(array.dtype) == TEXT
        ]
        if len(keys) != 1:
            return []
        names = [tidy(name or "") for name in _strings(np.asarray(others[keys[0]][:])).to_pylist()]
        if len(set(names)) < width:
            return []
        self.notes.append(f"The column names come from {keys[0]!r}.")
        self.misfits = [misfit for misfit in self.misfits if misfit.key != keys[0]]
        return names


@dataclass
class _ArrayBatch(Batch):
    _arrays: Mapping[str, NDArray[Any]]
    _places: Sequence[tuple[str, int | str]]
    rows: int

    def cells(self, column: int) -> Cells:
        key, position = self._places[column]
        values = self._arrays[key][position] if isinstance(position, str) else self._arrays[key][:, position]
        return _strings(values) if _kind(values.dtype) == TEXT else values

    def numbers(self, columns: Sequence[int]) -> NDArray[Any]:
        (key, first) = self._places[columns[0]]
        (last_key, _) = self._places[columns[-1]]
        if key == last_key and isinstance(first, int):
            if list(columns) == list(range(columns[0], columns[0] + len(columns))):
                return self._arrays[key][:, first : first + len(columns)]
            positions = [self._places[column] for column in columns]
            if all(other == key for other, _ in positions):
                return self._arrays[key].take([int(position) for _, position in positions], axis=1)
        return np.stack([self.cells(column) for column in columns]).T


@lru_cache(maxsize=16)
def _columns(template: Column, key: str, names: tuple[str, ...], kinds: tuple[str, ...]) -> list[Column]:
    """Files mostly have the same ones, and in a small file making them takes longer than reading them."""
    return [
        replace(template, name=name, dtype=kind, key=key) for name, kind in zip(names, kinds, strict=True)
    ]


def main_key(arrays: Mapping[str, Array], options: Options) -> str:
    """The array that sets the number of rows: the largest of those that can be features."""
    shaped = [key for key, array in arrays.items() if array.shape]
    if not shaped:
        raise SourceError(f"it holds no array with rows{', only ' + listing(arrays) if any(arrays) else ''}.")
    wanted = {name_key(str(selector)) for selector in options.features}
    wanted |= {name.rpartition(".")[0] for name in wanted}
    dropped = {name_key(str(selector)) for selector in options.drop}
    chosen = [key for key in shaped if name_key(options.renamed(key)) in wanted]
    chosen = chosen or [key for key in shaped if name_key(options.renamed(key)) not in dropped] or shaped
    chosen = [key for key in chosen if not stated(arrays[key]).index] or chosen
    return max(chosen, key=lambda key: (_kind(arrays[key].dtype) != TEXT, math.prod(arrays[key].shape)))


def _too_deep(key: str, shape: tuple[int, ...]) -> str:
    return (
        f"{repr(key) if key else 'its array'} has shape {shape}, which looks already cut into windows. "
        "shardwin cuts the windows itself, from (rows, columns) in time order: ingest the uncut recording, "
        f"or make a series of each of the {shape[0]} with --series-from first-axis (and --transpose, if their "
        "channels come before their rows)."
    )


@lru_cache(maxsize=64)
def _kind(dtype: np.dtype[Any]) -> str:
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return str(dtype.name)
    return TEXT if dtype.kind in "USOT" else {"M": DATETIME, "m": DURATION}.get(dtype.kind, OTHER)


def _strings(values: NDArray[Any]) -> Cells:
    texts = [
        decoded(v)[0] if isinstance(v, bytes) else None if v is None else str(v) for v in values.tolist()
    ]
    return pa.array(texts, pa.string())


def transposed(table: SourceTable, has_names: bool, options: Options) -> SourceTable:
    """Text without a header has a channel in each line, perhaps behind its name. Named columns stay columns."""
    if not options.transpose:
        return table
    if has_names:
        if table.rows < sum(not column.implied for column in table.columns):
            raise SourceError(
                "--transpose cannot turn columns that have names. Leave it out; or, if each line of a text "
                "file is a channel, pass --header 0."
            )
        table.warnings.add("--transpose does nothing to tables whose columns have names.")
        return table
    named = [0] * (table.columns[0].dtype == TEXT)
    numbers = list(range(len(named), len(table.columns)))
    blocks = []
    names: list[str | None] = []
    for batch in table.batches(numbers, named):
        try:
            blocks.append(batch.numbers(numbers))
        except CellError as error:
            cell = numbers[error.column]
            raise SourceError(
                f"channel {len(names) + error.row}, cell {cell} (both from 0): {error}"
            ) from None
        names += [tidy(name or "") for name in batch.cells(0).to_pylist()] if named else [None] * batch.rows
        check_width(len(names), " Leave out --transpose.")
    turned = ArrayTable(keyed(names, list(np.concatenate(blocks))), Options())
    turned.is_text = True
    turned.notes += table.notes
    turned.warnings |= table.warnings
    return turned
