"""The extent table: where each run of a corpus's rows lies, and how it is checked and decoded.

A corpus row is found in two steps. *JoinedPieces* lead from it to a *stored row*, which counts through the stored parts
and the caller's arrays end to end; the two differ only where series are joined. *Extents* lead from there to an offset
in one file or one array. Each field has a table of extents, and one more for each column that was added to it.

The fields of an extent (`copying.EXTENT`):

    row                     its first stored row; it ends where the next begins
    kind, format            how it is read, and the index of its `Format`
    address, pitch          the byte of the file's first row, or the array's address; and the bytes from row to row
    column_step, item_step  the bytes for each unit of a column's offset, and from one value of a row to the next
    path, table             where `paths` has the file's name, and that of its checksum table or -1
    skip, file_rows         the file's row at which the extent begins, and the file's rows
    file_size               the size that a source must still have
    chunk_rows, chunk_pitch a chunk's rows, and the bytes from chunk to chunk or, where chunks are read whole, in one
    unit_rows               the rows between two entries of the checksum table
    index_entries           the entries of a shard's index
    first_entry, table_entries, digest   the table's entry for the file's first row, its length, and its seal
    uncached                0 if the page cache can keep the store, 1 if it can keep the rare classes, and else 2
    index_checked           set by the compiled engine, once it has seen that a shard's chunks are evenly spaced
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwin.io.local import LocalStorage
from shardwin.store.codecs import COMPRESSIONS
from shardwin.store.linked_array import LinkedArray
from shardwin.store.links import Stretches
from shardwin.store.read.aligned import AlignedPart
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.read.copying import ABSENT, ALL_ROWS, BLOSC, EXTENT, PYTHON, RAW, Format, in_memory
from shardwin.store.read.joined import JoinedPart
from shardwin.store.read.parts import Part, StoredPart, WidePart
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import Schema
from shardwin.store.shards import ShardedArray, shard_key
from shardwin.util.arithmetic import Ints, ranges

Source = ShardedArray | LinkedArray | NDArray[Any]
"""What Python reads an extent's rows from. An array has two axes."""


class _Leaf(NamedTuple):
    """A stored part or some arrays, from the stored row `row` on. A `concat` may see it through `aligned`."""

    row: int
    part: Part
    aligned: AlignedPart | None


@dataclass(frozen=True)
class Layer:
    """The extents of some columns of a field, closed by one that only marks the end.

    Row 0 of `sources[i]` is the stored row `origins[i]`. `largest_unit` is the bytes of the largest unit or
    chunk that must be read whole to check it, and `largest_index` those of the largest shard index.
    """

    extents: NDArray[Any]
    formats: list[Format]
    paths: bytes
    sources: list[Source | None]
    origins: Ints

    @cached_property
    def largest_unit(self) -> int:
        extents = self.extents
        by_units = (extents["kind"] == RAW) & (extents["table"] >= 0)
        return int(np.where(by_units, extents["unit_rows"] * extents["pitch"], extents["chunk_pitch"]).max())

    @cached_property
    def largest_index(self) -> int:
        return 16 * int(self.extents["index_entries"].max()) + 4


class ExtentTable:
    """The extents of some `parts`, which begin at the corpus rows `origins`. Each field's are listed on first use."""

    def __init__(self, schema: Schema, parts: Sequence[Part], origins: Ints) -> None:
        self.schema = schema
        self._parts = parts
        self._origins = origins
        self._layers: dict[str, list[Layer]] = {}

    @classmethod
    def of(cls, snapshot: Snapshot) -> "ExtentTable":
        return cls(snapshot.schema, snapshot.parts, snapshot.part_starts[:-1])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the parts, since the tables hold addresses that mean nothing in another process."""
        return ExtentTable, (self.schema, self._parts, self._origins)

    def among(self, starts: Ints, stops: Ints) -> "ExtentTable":
        """Return the table of only the parts that hold these ranges of rows, which is small enough to travel."""
        firsts = np.maximum(np.searchsorted(self._origins, starts, "right") - 1, 0)
        numbers = np.unique(ranges(firsts, np.maximum(np.searchsorted(self._origins, stops) - firsts, 1)))
        parts = [_detached(self._parts[number]) for number in numbers.tolist()]
        return ExtentTable(self.schema, parts, self._origins[numbers])

    def part_at(self, row: int) -> tuple[Part, int]:
        """Return the part that holds a corpus row, and its own first row."""
        number = int(np.searchsorted(self._origins, row, "right")) - 1
        return self._parts[number], int(self._origins[number])

    def width(self, field: str) -> int:
        return math.prod(self.schema.spec(field).row_shape)

    @property
    def pieces(self) -> tuple[Ints, Ints]:
        """The corpus row at which each piece begins, closed by the end; and its stored row, or -1 for a hole."""
        return self._map[1:]

    def layers(self, field: str) -> list[Layer]:
        if field not in self._layers:
            builders: list[_LayerBuilder] = []
            for leaf in self._map[0]:
                for number, (source, stored) in enumerate(_stored_columns(leaf, field, self.width(field))):
                    if number == len(builders):
                        builders.append(_LayerBuilder())
                    builders[number].add(leaf, source, stored)
            last = self._map[0][-1]
            self._layers.setdefault(field, [each.finish(last.row + last.part.rows) for each in builders])
        return self._layers[field]

    @cached_property
    def _map(self) -> tuple[list[_Leaf], Ints, Ints]:
        leaves: list[_Leaf] = []
        starts: list[Any] = []
        rows: list[Any] = []
        end = 0
        for _, same in groupby(zip(self._origins.tolist(), self._parts, strict=True), _joins_of):
            (origin, part), *others = same
            aligned = part if isinstance(part, AlignedPart) else None
            own = aligned.part if aligned else part
            base = leaves[-1].row + leaves[-1].part.rows if leaves else 0
            if origin > end:
                starts.append([end])
                rows.append([-1])
            if isinstance(own, JoinedPart):
                last = _unaligned(others[-1][1]) if others else own
                assert isinstance(last, JoinedPart)
                pieces = own.pieces
                firsts = (base + pieces.stored_starts).tolist()
                leaves += [
                    _Leaf(row, each, aligned) for row, each in zip(firsts, pieces.stored, strict=False)
                ]
                if len(others) + 1 == len(self._parts) and not (origin or own.first):
                    # There may be millions of pieces, so those of a single store are not copied.
                    return leaves, pieces.starts[: last.stop + 1], pieces.rows[: last.stop]
                starts.append(pieces.starts[own.first : last.stop] + (origin - pieces.starts[own.first]))
                rows.append(pieces.rows[own.first : last.stop] + base)
            else:
                leaves.append(_Leaf(base, own, aligned))
                starts.append([origin])
                rows.append([base])
            end = others[-1][0] + others[-1][1].rows if others else origin + part.rows
        return leaves, np.concatenate([*starts, [end]]), np.concatenate(rows)


def _unaligned(part: Part) -> Part:
    return part.part if isinstance(part, AlignedPart) else part


def _detached(part: Part) -> Part:
    if isinstance(part, AlignedPart):
        return replace(part, part=_detached(part.part))
    return part.detached() if isinstance(part, JoinedPart) else part


def _joins_of(placed: tuple[int, Part]) -> object:
    """Return a key that is equal for neighbouring parts only if their pieces follow each other in one table."""
    origin, part = placed
    own = _unaligned(part)
    if not isinstance(own, JoinedPart):
        return object()
    return id(own.pieces), origin - int(own.pieces.starts[own.first])


def _stored_columns(leaf: _Leaf, field: str, width: int) -> Iterator[tuple[Source, Format]]:
    """Yield each array that holds columns of the field in this part."""
    part = leaf.part
    arrays: Sequence[Source]
    if isinstance(part, ArrayPart):
        rows = part.fields[field]
        arrays = [rows if rows.ndim == 2 else rows[:, None]]
    elif isinstance(part, WidePart):
        arrays = part.arrays_of(field)
    else:
        assert isinstance(part, StoredPart)
        arrays = [part.array(field)]
    picked: Mapping[str, Sequence[int]] = leaf.aligned.columns if leaf.aligned else {}
    ids = tuple(leaf.aligned.ids[field][:-1].tolist()) if leaf.aligned and field in leaf.aligned.ids else ()
    before = 0
    for array in arrays:
        if isinstance(array, np.ndarray):
            dtype, count = array.dtype.name, array.shape[1]
        else:
            dtype, count = array.spec.dtype, math.prod(array.spec.row_shape)
        if len(arrays) == 1 and field not in picked:
            sources = _in_order(width)
        else:
            own = (column - before for column in picked.get(field, range(width)))
            sources = tuple(column if 0 <= column < count else -1 for column in own)
        yield array, Format(dtype, sources, ids)
        before += count


class _LayerBuilder:
    def __init__(self) -> None:
        self._extents: list[tuple[int, ...]] = []
        self._sources: list[Source | None] = []
        self._origins: list[int] = []
        self._formats: dict[Format, int] = {}
        self._paths = bytearray()
        self._end = 0

    def add(self, leaf: _Leaf, source: Source, stored: Format) -> None:
        if leaf.row > self._end:  # The parts in between have fewer added columns.
            self._append(self._end, None, 0, stored, _extent(kind=ABSENT))
        self._end = leaf.row + leaf.part.rows
        if isinstance(source, np.ndarray):
            self._append(leaf.row, source, leaf.row, stored, in_memory(source))
            return
        part = leaf.part.stored if isinstance(leaf.part, WidePart) else leaf.part
        assert isinstance(part, StoredPart)
        common = {"uncached": source.once * (2 - part.hot_rows_fit), "table": -1}
        if source.table and isinstance(source.storage, LocalStorage):
            common |= {
                "table": self._path(f"{source.storage.url}/{source.table.key}"),
                "table_entries": source.table.units + 1,
                "digest": source.table.digest,
            }
        if isinstance(source, LinkedArray):
            self._add_files(leaf.row, source, stored, common)
        else:
            self._add_shards(leaf.row, source, stored, common)

    def finish(self, end: int) -> Layer:
        stored = next(iter(self._formats))
        for row in sorted({self._end, end}):
            self._append(row, None, 0, stored, _extent(kind=ABSENT))
        extents = np.array(self._extents, np.int64).view(EXTENT)[:, 0]
        return Layer(extents, list(self._formats), bytes(self._paths), self._sources, np.array(self._origins))

    def _add_shards(self, row: int, array: ShardedArray, stored: Format, common: dict[str, int]) -> None:
        spec = array.spec
        item = np.dtype(spec.dtype).itemsize
        by_column = spec.codec != "none" and COMPRESSIONS[spec.codec].by_column
        step = item * spec.chunk_rows if by_column else item
        is_local = isinstance(array.storage, LocalStorage)
        per_shard = min(array.chunks_per_shard, array.chunks)
        for shard in range(array.shards):
            first = shard * per_shard * spec.chunk_rows
            extent = _extent(
                **common,
                kind=(RAW if spec.codec == "none" else BLOSC) if is_local else PYTHON,
                pitch=item if by_column else spec.row_bytes,
                column_step=step,
                item_step=step,
                path=self._path(f"{array.storage.url}/{shard_key(array.path, shard, spec)}"),
                file_rows=min(per_shard, array.chunks - shard * per_shard) * spec.chunk_rows,
                chunk_rows=spec.chunk_rows,
                chunk_pitch=spec.chunk_pitch if spec.codec == "none" and array.table else spec.chunk_bytes,
                unit_rows=array.unit_rows,
                index_entries=per_shard,
                first_entry=first // spec.unit_rows,
            )
            self._append(row + first, array, row, stored, extent)

    def _add_files(self, row: int, array: LinkedArray, stored: Format, common: dict[str, int]) -> None:
        item = np.dtype(stored.dtype).itemsize
        for file, first, _, before in array.stretches(0, array.rows):
            link = file.link
            extent = _extent(
                **common,
                kind=PYTHON if link.is_remote or common["table"] < 0 else RAW,
                address=link.offset,
                pitch=link.pitch,
                column_step=1,
                item_step=item,
                path=0 if link.is_remote else self._path(file.url),
                skip=first,
                file_rows=link.rows,
                file_size=link.size,
                chunk_rows=ALL_ROWS,
                unit_rows=file.unit_rows,
                first_entry=file.first_entry,
            )
            self._append(
                row + before, array, row, replace(stored, offsets=_offsets(link.columns, item)), extent
            )

    def _append(
        self, row: int, source: Source | None, origin: int, stored: Format, extent: tuple[int, ...]
    ) -> None:
        self._extents.append(
            (row, extent[1], self._formats.setdefault(stored, len(self._formats)), *extent[3:])
        )
        self._sources.append(source)
        self._origins.append(origin)

    def _path(self, path: str) -> int:
        offset = len(self._paths)
        self._paths += os.fsencode(path) + b"\0"
        return offset


def _extent(**values: int) -> tuple[int, ...]:
    return tuple(values.get(name, 0) for name in EXTENT.names or ())


@lru_cache(maxsize=16)
def _in_order(width: int) -> tuple[int, ...]:
    return tuple(range(width))


@lru_cache(maxsize=256)
def _offsets(columns: Stretches, item: int) -> tuple[int, ...]:
    return tuple(offset for start, stop in columns for offset in range(start, stop, item))
