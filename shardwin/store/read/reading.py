"""Reading ranges of corpus rows into outputs.

The ranges are split where extents end, sorted by their offset in the store and merged with their neighbours. Each
stretch is then fetched once, checked, decoded and copied to every range that wants its rows. For local files and for
arrays, one call of the compiled engine (native/read.h) does all of that. The same steps in Python serve buckets, and
whatever the compiled engine lacks or finds fault with: only they can say what is wrong with a store.
"""

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.native import kernels
from shardwin.store.codecs import decoder_address
from shardwin.store.linked_array import LinkedArray
from shardwin.store.read.copying import NOTHING, PYTHON, RAW, Blocks, Copier, Cut, Format, Ranges
from shardwin.store.read.extents import ExtentTable, Layer
from shardwin.store.shard_index import scratch
from shardwin.store.shards import ShardedArray
from shardwin.util.arithmetic import Ints, offsets, owners, ranges

REQUEST_GAP_BYTES = 2**20
"""A request to a bucket takes about as long as receiving so many unwanted bytes."""

PAGE_CACHE_GAP_BYTES = 2**12
"""A read of a cached file takes about as long as copying so many bytes. This is GAP_BYTES in native/read.h."""

_FILE_GAP_BYTES = 2**16
_CACHED_SLAB_BYTES = 2**18
"""Rows from the page cache are checked and copied while this much of them stays in the processor's cache."""

_LARGEST_SLAB_BYTES = 2**22
_SEGMENT_BYTES = 48
_LEAST_LEARNED_BYTES = 512
_MOST_MAPS = 4096  # Linux allows a process 65,530.


@dataclass(frozen=True)
class ReadOptions:
    """One read may use about `memory` bytes for itself.

    `window_bytes` is given where single windows are read again and again. The page cache is then used as long as it
    can keep the rare classes, and up to `checksum_bytes` hold checksums that are finer than the store's. With
    `mapped`, rows that have been read once are copied from a map of their file. Ranges that are up to
    `request_gap_bytes` apart share one request to a bucket.
    """

    memory: int = 2**24
    window_bytes: int = 0
    checksum_bytes: int = 0
    mapped: bool = False
    request_gap_bytes: int = REQUEST_GAP_BYTES


class FieldReader:
    """Reads one field into the outputs that `cuts` describe. Any thread may use it."""

    def __init__(self, table: ExtentTable, field: str, cuts: Sequence[Cut], options: ReadOptions) -> None:
        self._table = table
        self.copier = Copier(cuts)
        self._slab_bytes = min(max(options.memory // 3, 2**12), _LARGEST_SLAB_BYTES)
        self._most_segments = min(max(options.memory // 3 // _SEGMENT_BYTES, 64), 2**18)
        self._request_gap_bytes = options.request_gap_bytes
        self._uncached_from = 2 if options.window_bytes else 1
        wanted = [column for cut in cuts for column in cut.columns]
        layers = [
            layer
            for layer in table.layers(field)
            if any(stored.sources[column] >= 0 for stored in layer.formats for column in wanted)
        ]
        self._layers = [(layer, self._prepare(layer, options, len(layers))) for layer in layers]

    def read(self, wanted: Ranges, outs: Sequence[Blocks], cost: ReadCost, cold: bool = False) -> None:
        """Fill the blocks of each cut, or raise an error that names what is damaged.

        `cold` rows will not be wanted again soon, and go past the page cache if that cannot keep the whole store.
        """
        for layer, prepared in self._layers:
            if not (
                kernels.engine and prepared and self._read_compiled(layer, prepared, wanted, outs, cost, cold)
            ):
                self._read_in_python(layer, wanted, outs, cost)

    def _prepare(self, layer: Layer, options: ReadOptions, layers: int) -> tuple[Any, ...] | None:
        """Return what each compiled read of the layer needs, or None if it must be read in Python."""
        extents = layer.extents
        if kernels.engine is None or (extents["kind"] == PYTHON).any():
            return None
        rules = np.stack([self.copier.rules(stored) for stored in layer.formats])
        uncached = (extents["uncached"] >= self._uncached_from).any()
        slab_bytes = self._slab_bytes if uncached else min(self._slab_bytes, _CACHED_SLAB_BYTES)
        learned, checksums = _room_to_learn(extents, options.window_bytes, options.checksum_bytes // layers)
        maps = NOTHING
        if options.mapped and len(checksums) and len(extents) <= _MOST_MAPS:
            maps = np.zeros((len(extents), 3), np.int64)  # `Map` in native/mapping.h.
            weakref.finalize(self, kernels.engine.unmap, maps).atexit = False
        return checksums, maps, learned, rules, slab_bytes

    def _read_compiled(
        self,
        layer: Layer,
        prepared: tuple[Any, ...],
        wanted: Ranges,
        outs: Sequence[Blocks],
        cost: ReadCost,
        cold: bool,
    ) -> bool:
        checksums, maps, learned, rules, slab_bytes = prepared
        tables = layer.extents, checksums, maps, *wanted, *self._table.pieces, layer.paths, learned, rules
        is_done, *spent = kernels.engine.read(
            (*tables, *(blocks.table for blocks in outs)),
            scratch,
            layer.largest_unit,
            layer.largest_index,
            self._slab_bytes if cold else slab_bytes,
            self._most_segments,
            1 if cold else self._uncached_from,
            decoder_address(),
        )
        cost.add(ReadCost(*spent))
        return bool(is_done)

    def _read_in_python(self, layer: Layer, wanted: Ranges, outs: Sequence[Blocks], cost: ReadCost) -> None:
        segments, extents = _segments(self._table, layer, wanted)
        begins, ends = segments.bounds()
        reached = np.maximum.accumulate(ends)
        gaps = np.where(layer.extents["kind"] == PYTHON, self._request_gap_bytes, _FILE_GAP_BYTES)
        gap_rows = (gaps // np.maximum(layer.extents["pitch"], 1))[extents]
        apart = (np.diff(extents) != 0) | (begins[1:] - reached[:-1] > gap_rows[1:])
        for first, stop in pairwise(
            [0, *(np.flatnonzero(apart) + 1).tolist(), len(begins)] if len(begins) else []
        ):
            extent = extents[first]
            source = layer.sources[extent]
            if (
                isinstance(source, ShardedArray)
                and 0 < layer.extents["uncached"][extent] < self._uncached_from
            ):
                source = replace(source, once=False)
            stored = replace(layer.formats[layer.extents["format"][extent]], offsets=())
            own = segments.take(slice(first, stop))
            own = own._replace(starts=own.starts - layer.origins[extent])
            if isinstance(source, np.ndarray):
                self._copy(source, stored, own, outs, cost)
                cost.bytes += int((own.stops - own.firsts).sum()) * source[0].nbytes
            elif source is not None:
                self._read_stretch(source, stored, own, outs, cost)

    def _read_stretch(
        self,
        array: ShardedArray | LinkedArray,
        stored: Format,
        wanted: Ranges,
        outs: Sequence[Blocks],
        cost: ReadCost,
    ) -> None:
        """Read some close ranges of one file a slab at a time. From a bucket they all come in one request."""
        begins, ends = wanted.bounds()
        reached = np.maximum.accumulate(ends)
        first, stop = int(begins[0]), int(reached[-1])
        cost.requests += 1
        step = max(self._slab_bytes // array.spec.chunk_bytes, 1) * array.spec.chunk_rows
        cuts = (
            [first, *range(first - first % step + step, stop, step), stop]
            if stop - first > step
            else [first, stop]
        )
        with array.reading_up_to(stop) if len(cuts) > 2 else nullcontext():
            for low, high in pairwise(cuts):
                some = wanted.take(
                    slice(np.searchsorted(reached, low, "right"), np.searchsorted(begins, high))
                )
                if len(some.starts):
                    rows = array.read(low, high, cost).reshape(high - low, -1)
                    self._copy(rows, stored, some._replace(starts=some.starts - low), outs, cost)

    def _copy(
        self, rows: NDArray[Any], stored: Format, wanted: Ranges, outs: Sequence[Blocks], cost: ReadCost
    ) -> None:
        began = perf_counter()
        self.copier.copy(rows, stored, wanted, outs)
        cost.copy_seconds += perf_counter() - began


class RowReader:
    """Reads rows as the corpus has them into new memory. It can travel with a task."""

    def __init__(self, table: ExtentTable) -> None:
        self.table = table
        self._readers: dict[tuple[str, tuple[int, ...]], FieldReader] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RowReader, (self.table,)

    def among(self, starts: Ints, stops: Ints) -> "RowReader":
        """Return a reader of only the parts that hold these ranges of rows."""
        return RowReader(self.table.among(starts, stops))

    def read(
        self, field: str, starts: Ints, counts: Ints, cost: ReadCost, columns: Sequence[int] | None = None
    ) -> NDArray[Any]:
        """Return `counts[i]` rows from each corpus row `starts[i]` on, end to end, as (rows, columns)."""
        bounds = offsets(counts)
        columns = range(self.table.width(field)) if columns is None else columns
        rows = np.empty((bounds[-1], len(columns)), self.table.schema.spec(field).dtype)
        self.read_into(rows, field, Ranges.of(starts, bounds[:-1], 0, counts), cost, columns)
        return rows

    def read_into(
        self, out: NDArray[Any], field: str, wanted: Ranges, cost: ReadCost, columns: Sequence[int] = (0,)
    ) -> None:
        """Put each range at its slot of the table `out`, which has the field's dtype."""
        key = field, tuple(columns)
        if key not in self._readers:
            cut = replace(Cut.whole(len(columns), out.dtype.name), columns=key[1])
            self._readers[key] = FieldReader(self.table, field, [cut], ReadOptions(2**21))
        self._readers[key].read(wanted, [Blocks([out])], cost)


def _segments(table: ExtentTable, layer: Layer, wanted: Ranges) -> tuple[Ranges, Ints]:
    """Split the ranges at pieces and extents. Return them in stored rows and in rising order, with their extents."""
    piece_starts, piece_rows = table.pieces
    segments, pieces = _split(wanted, piece_starts)
    segments = segments._replace(starts=segments.starts + piece_rows[pieces] - piece_starts[pieces])
    segments, extents = _split(segments.take(piece_rows[pieces] >= 0), layer.extents["row"])
    order = segments.bounds()[0].argsort(kind="stable")
    return segments.take(order), extents[order]


def _split(wanted: Ranges, bounds: Ints) -> tuple[Ranges, Ints]:
    """Cut the ranges at rising `bounds`, and drop what lies outside those. Also return each cut's interval."""
    begins, ends = (np.clip(rows, bounds[0], bounds[-1]) for rows in wanted.bounds())
    firsts = np.searchsorted(bounds, begins, "right") - 1
    counts = np.where(begins < ends, np.searchsorted(bounds, ends) - firsts, 0)
    own = owners(counts)
    intervals = ranges(firsts, counts)
    starts = wanted.starts[own]
    lows = np.maximum(begins[own], bounds[intervals])
    highs = np.minimum(ends[own], bounds[intervals + 1])
    return Ranges(starts, wanted.slots[own], lows - starts, highs - starts), intervals


def learned_bytes(stored_bytes: int, window_bytes: int, room: int) -> int:
    """Return how far apart learned checksums lie, if `room` bytes must hold those of a whole store."""
    return max(_LEAST_LEARNED_BYTES, window_bytes // 32, 4 * stored_bytes // max(room, 1))


def _room_to_learn(extents: NDArray[Any], window_bytes: int, room: int) -> tuple[Ints, NDArray[np.uint32]]:
    """Return each extent's `Learned` (native/read.h), and memory for the checksums.

    A store has a checksum for each 32 kB or more, so a window of 2 kB would cost sixteen times its bytes. When the
    compiled engine checks a unit, it notes the running checksum every few rows. Later it reads only the rows between
    two such notes, and checks them against those. They are as close together as is useful and as `room` allows.
    """
    learning = np.flatnonzero((extents["kind"] == RAW) & (extents["table"] >= 0))
    if not room or not len(learning):
        return NOTHING, np.empty(0, np.uint32)
    own = extents[learning]
    units = own["unit_rows"]
    firsts = own["skip"] // units * units
    stops = -(-(own["skip"] + extents["row"][learning + 1] - own["row"]) // units) * units
    apart = learned_bytes(int((stops - firsts) @ own["pitch"]), window_bytes, room)
    shapes, shape_of = np.unique(np.column_stack([units, own["pitch"]]), axis=0, return_inverse=True)
    steps = np.array([_divisor_from(-(-apart // pitch), unit) for unit, pitch in shapes.tolist()])
    steps = steps[shape_of.ravel()]
    bounds = offsets(np.where(steps > 0, (stops - firsts) // np.maximum(steps, 1) + 1, 0))
    learned = np.zeros((len(extents), 2), np.int64)
    learned[learning] = np.column_stack([steps, bounds[:-1] - firsts // np.maximum(steps, 1)])
    return learned, np.zeros(bounds[-1], np.uint32)


def _divisor_from(least: int, number: int) -> int:
    """Return the first divisor from `least` on that is below the number itself, or 0."""
    return next((each for each in range(least, number // 2 + 1) if number % each == 0), 0)
