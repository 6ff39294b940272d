"""Copying rows from memory into outputs: the choice of columns, scaling, the cast and the layout.

This module describes the work to the compiled engine (native/copy.h), and does it in NumPy where that is not built.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.native import kernels
from shardwin.store.shard_index import scratch
from shardwin.util.arithmetic import Ints

DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)
"""In the order of the enum in native/copy.h. An array of bfloat16 is passed as one of int16."""

_EXTENT_FIELDS = (
    "row kind format address pitch column_step item_step path table skip file_rows file_size chunk_rows chunk_pitch "
    "unit_rows index_entries first_entry table_entries digest uncached index_checked"
)
EXTENT = np.dtype([(name, np.int64) for name in _EXTENT_FIELDS.split()])
"""A row of the table that `extents` describes."""

ABSENT, MEMORY, RAW, BLOSC, PYTHON = range(5)
"""The kinds of extent."""

ALL_ROWS = 2**40
NOTHING = np.empty(0, np.int64)

_SCALED_AT_ONCE = 256
_SEGMENTS_AT_ONCE = 1024


@dataclass(frozen=True)
class Cut:
    """How one output is cut from the rows of one field.

    The field's `columns` go to `output_columns` among the output's `width` columns. The output has `count` rows, `step`
    apart, from `first` rows after a range's start. `scale` has three rows: the mean in two terms, so that float32
    keeps the digits of a large one, and the std. A negative label becomes `unlabeled`, unless that is 0.
    """

    columns: tuple[int, ...]
    output_columns: tuple[int, ...]
    width: int
    dtype: str
    first: int = 0
    count: int = ALL_ROWS
    step: int = 1
    transposed: bool = False
    scale: NDArray[Any] | None = None
    unlabeled: int = 0

    @classmethod
    def whole(cls, width: int, dtype: str) -> "Cut":
        """Return the cut that takes every row and column."""
        return cls(tuple(range(width)), tuple(range(width)), width, dtype)


@dataclass(frozen=True)
class Format:
    """How some rows are stored. The field's column i is their column `sources[i]`, or with -1 lies elsewhere.

    `ids` gives the number that readers see for each stored class. `offsets` has the byte of each stored column in its
    row, for a file whose rows also hold other things.
    """

    dtype: str
    sources: tuple[int, ...]
    ids: tuple[int, ...] = ()
    offsets: tuple[int, ...] = ()


class Ranges(NamedTuple):
    """Range i is the rows from `starts[i] + firsts[i]` to `starts[i] + stops[i]`, and goes to `slots[i]`.

    `firsts` and `stops` may have one value for all ranges. A slot is a window of a batch, or the row of a table that
    the start stands for. Rows that do not exist, such as the padding before a corpus, are left unwritten.
    """

    starts: Ints
    slots: Ints
    firsts: Ints
    stops: Ints

    @classmethod
    def of(cls, starts: Ints, slots: Ints, firsts: Ints | int, stops: Ints | int) -> "Ranges":
        return cls(*(np.ascontiguousarray(each, np.int64) for each in (starts, slots, firsts, stops)))

    def bounds(self) -> tuple[Ints, Ints]:
        """Return each range's first row, and the row after its last."""
        return self.starts + self.firsts, self.starts + self.stops

    def take(self, which: Any) -> "Ranges":
        count = len(self.starts)
        return Ranges(*(each[which] if len(each) == count else each for each in self))


class Blocks:
    """The C-contiguous arrays that one output is written to. Slots count along their first axes, end to end.

    An array of windows has three axes, and a table of rows two. With `streaming`, the writes bypass the processor's
    cache, which is quicker for memory that the cache could not keep anyway.
    """

    def __init__(self, arrays: Sequence[NDArray[Any]], streaming: bool = False) -> None:
        self.arrays = arrays
        rows = []
        slot = 0
        for array in arrays:
            rows.append(
                (slot, array.ctypes.data, array.nbytes, array.nbytes // max(len(array), 1), streaming)
            )
            slot += len(array)
        self.table = np.array(rows, np.int64)

    def rows_at(self, slot: int, transposed: bool) -> NDArray[Any]:
        """Return a view of (rows, columns) that begins with the first row of a slot."""
        block = int(np.searchsorted(self.table[:, 0], slot, "right")) - 1
        array = self.arrays[block][slot - self.table[block, 0] :]
        if array.ndim == 2:
            return array
        window: NDArray[Any] = array[0]
        return window.T if transposed else window


@dataclass
class Copier:
    """Makes the outputs that `cuts` describe from rows of any format. Any thread may use it."""

    cuts: Sequence[Cut]
    _rules: dict[Format, tuple[Ints, list[Any]]] = field(default_factory=dict)

    def rules(self, stored: Format) -> Ints:
        """Return the format's `Rule` for each cut, as native/copy.h defines it."""
        if stored not in self._rules:
            held: list[Any] = []  # The arrays whose addresses the rules hold.
            rules = np.array([_rule(cut, stored, held) for cut in self.cuts], np.int64)
            self._rules.setdefault(stored, (rules, held))
        return self._rules[stored][0]

    def copy(self, rows: NDArray[Any], stored: Format, ranges: Ranges, outs: Sequence[Blocks]) -> None:
        """Copy some ranges of `rows`, which have two axes of any strides, to the blocks of each cut."""
        if kernels.engine is None or not is_native(rows.dtype):
            for cut, blocks in zip(self.cuts, outs, strict=True):
                _copy_with_numpy(rows, stored, ranges, cut, blocks)
            return
        extents = np.zeros(2, EXTENT)
        extents[0] = in_memory(rows)
        extents["row"][1] = len(rows)
        pieces = np.array([0, len(rows), 0])
        tables = extents, NOTHING, NOTHING, *ranges, pieces[:2], pieces[2:], b"", NOTHING, self.rules(stored)
        blocks_of_each = (blocks.table for blocks in outs)
        if not kernels.engine.read((*tables, *blocks_of_each), scratch, 0, 0, 1, _SEGMENTS_AT_ONCE, 0, 0)[0]:
            raise IndexError("The ranges do not fit their outputs.")


def is_native(dtype: np.dtype[Any]) -> bool:
    """Whether the compiled engine knows this type."""
    return dtype.isnative and dtype.kind in "biuf" and dtype.itemsize <= 8


def in_memory(rows: NDArray[Any]) -> tuple[int, ...]:
    """Return the extent of an array of two axes, as if it came first and had the first format."""
    pitch, step = rows.strides
    kind = MEMORY if is_native(rows.dtype) else PYTHON
    return 0, kind, 0, rows.ctypes.data, pitch, step, step, *(0,) * (len(_EXTENT_FIELDS.split()) - 7)


def _columns(cut: Cut, stored: Format) -> tuple[Ints, Ints, Ints]:
    """Return the cut's columns that the format has, in order: their indexes in the cut, the store and the output."""
    sources = np.array(stored.sources)[list(cut.columns)]
    positions = np.array(cut.output_columns)
    own = np.flatnonzero(sources >= 0)
    own = own[positions[own].argsort()]
    return own, sources[own], positions[own]


def _work_dtype(cut: Cut) -> str:
    """Return the type in which values are scaled, and from which they are cast."""
    if cut.scale is not None:
        return cut.scale.dtype.name
    if cut.dtype in ("float64", "bool"):
        return "float64"
    return "float32" if "float" in cut.dtype else "int64"


def _rule(cut: Cut, stored: Format, held: list[Any]) -> list[int]:
    def address(array: NDArray[Any]) -> int:
        held.append(np.ascontiguousarray(array))
        return int(held[-1].ctypes.data)

    own, sources, positions = _columns(cut, stored)
    apart = 1
    if stored.offsets:
        sources = np.array(stored.offsets)[sources]
        apart = np.dtype(stored.dtype).itemsize
    # Columns that follow each other in the file and in the output are copied as one run.
    heads = np.flatnonzero((np.diff(sources, prepend=-9) != apart) | (np.diff(positions, prepend=-9) != 1))
    runs = np.column_stack([sources[heads], positions[heads], np.diff(heads, append=len(own))])
    terms = period = 0
    if cut.scale is not None and len(own):
        # Narrow rows are scaled many at a time, as one long vector.
        repeats = -(-_SCALED_AT_ONCE // len(own))
        terms = address(np.tile(cut.scale[:, own], repeats))
        period = repeats * len(own)
    return [
        *(cut.first, cut.count, cut.step, cut.width, cut.transposed),
        *(
            DTYPES.index(name) if name in DTYPES else 0
            for name in (stored.dtype, _work_dtype(cut), cut.dtype)
        ),
        *(len(own), address(runs), len(runs), terms, period),
        *(address(np.array(stored.ids, np.int64)), len(stored.ids), cut.unlabeled),
    ]


def _copy_with_numpy(rows: NDArray[Any], stored: Format, ranges: Ranges, cut: Cut, blocks: Blocks) -> None:
    own, sources, positions = _columns(cut, stored)
    begins, ends = ranges.bounds()
    origins = ranges.starts + cut.first
    lows = np.maximum(-((origins - np.maximum(begins, 0)) // cut.step), 0)
    highs = np.minimum(-((origins - np.minimum(ends, len(rows))) // cut.step), cut.count)
    table = np.stack([origins, ranges.slots, lows, highs])[:, (lows < highs) & bool(len(own))]
    stored_columns, output_columns = _as_index(sources), _as_index(positions)
    scale = None if cut.scale is None else cut.scale[:, own]
    with np.errstate(all="ignore"):
        for origin, slot, low, high in table.T.tolist():
            values = rows[origin + low * cut.step : origin + (high - 1) * cut.step + 1 : cut.step]
            converted = _converted(values[:, stored_columns], stored, cut, scale)
            blocks.rows_at(slot, cut.transposed)[low:high, output_columns] = converted


def _as_index(columns: Ints) -> Ints | slice:
    """NumPy copies a slice several times as fast as a list of columns."""
    is_run = len(columns) and (np.diff(columns) == 1).all()
    return slice(columns[0], columns[-1] + 1) if is_run else columns


def _converted(values: NDArray[Any], stored: Format, cut: Cut, scale: NDArray[Any] | None) -> NDArray[Any]:
    if stored.dtype == cut.dtype and scale is None and not stored.ids and not cut.unlabeled:
        return values
    values = values.astype(_work_dtype(cut))
    if scale is not None:
        values = (values - scale[0] - scale[1]) / scale[2]
    if stored.ids:
        values = np.where(values < 0, values, np.take(stored.ids, values, mode="clip"))
    if cut.unlabeled:
        values[values < 0] = cut.unlabeled
    if cut.dtype not in ("float16", "bfloat16"):
        return values
    values = values.astype(np.float32)  # torch rounds a float64 twice on its way to 16 bits.
    if cut.dtype == "float16":
        return values
    bits = values.view(np.uint32)
    return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.int16)
