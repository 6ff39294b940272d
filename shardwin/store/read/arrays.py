"""A part whose rows are the caller's own arrays, which may be mapped from files."""

import mmap
import re
from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import ReadCost
from shardwin.store.checksum import crc32c
from shardwin.store.index import ArrayRecord, LabelCounter, LabelIndex, TimeRanges, nonfinite_bits
from shardwin.store.moments import Moments, merged, moments_of, no_moments
from shardwin.store.schema import FEATURES, MOMENTS, NONFINITE, TARGETS, TIME, Schema, label_field

_MAPPING = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) \S+ ([0-9a-f]+) \S+ \d+ +(/.*)$", re.MULTILINE)
_IN_RAM = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")


@dataclass(frozen=True)
class MappedFile:
    """Byte 0 of the file would lie at the address `origin`. It has no `path` if the map may have other values."""

    path: str | None = None
    origin: int = 0


class Mappings:
    """What Linux says of this process. A tensor of `torch.load(mmap=True)` shows nothing of its file itself."""

    def files_of(self, fields: Mapping[str, NDArray[Any]]) -> dict[str, MappedFile]:
        """Return the file of each array that is mapped without being a memmap."""
        found = {}
        for field, rows in fields.items():
            address = rows.ctypes.data
            place = bisect_right(self._mappings, address, key=lambda mapping: mapping[0]) - 1
            if place >= 0 and address < self._mappings[place][1] and not is_mapped(rows):
                start, stop, offset, path = self._mappings[place]
                is_file = (
                    start in self._unchanged
                    and Path(path).is_file()
                    and np.lib.array_utils.byte_bounds(rows)[1] <= stop
                )
                found[field] = MappedFile(path, start - offset) if is_file else MappedFile()
        return found

    @cached_property
    def _mappings(self) -> list[tuple[int, int, int, str]]:
        """The mappings of files, in order: the first address, the one after the last, the offset and the path."""
        found = _MAPPING.findall(_read("/proc/self/maps"))
        return [
            (int(a, 16), int(b, 16), int(at, 16), path)
            for a, b, at, path in found
            if not path.startswith(_IN_RAM)
        ]

    @cached_property
    def _unchanged(self) -> set[int]:
        """The first addresses of the mappings in which no page has been copied on a write."""
        entries = re.split(r"\n(?=[0-9a-f]+-)", _read("/proc/self/smaps"))
        return {
            int(entry.partition("-")[0], 16)
            for entry in entries
            if len(re.findall(r"^(?:Anonymous|Swap): +0 kB", entry, re.MULTILINE)) == 2
        }


def is_mapped(rows: NDArray[Any]) -> bool:
    """Whether it is a memmap, or a view of one."""
    return _memmap_of(rows) is not None


def portable(rows: NDArray[Any], file: MappedFile | None) -> object:
    """Return what to pickle for an array: where it lies in its file if the file has its values, and else itself."""
    memmap = _memmap_of(rows)
    if memmap is not None and memmap.filename and memmap.mode != "c":  # A copy on write is not in the file.
        file = MappedFile(memmap.filename, memmap.ctypes.data - memmap.offset)
    if file is None or file.path is None:
        return rows
    return _InFile(file.path, rows.shape, rows.dtype, rows.ctypes.data - file.origin, rows.strides)


def unpickled(rows: Any) -> NDArray[Any]:
    """Return the array that a result of `portable` stands for, whether or not it has been through a pickle."""
    return map_again(*rows.place) if isinstance(rows, _InFile) else rows


def map_again(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


class _InFile:
    def __init__(self, *place: Any) -> None:
        self.place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return map_again, self.place


def _memmap_of(rows: Any) -> np.memmap[Any, Any] | None:
    while isinstance(rows, np.ndarray):
        if isinstance(rows, np.memmap) and isinstance(rows.base, mmap.mmap):
            return rows
        rows = rows.base
    return None


def _read(path: str) -> str:
    with suppress(OSError):
        return Path(path).read_text(errors="surrogateescape")
    return ""


Echoes = dict[tuple[str, int], int]

_SLAB_ROWS = 2**20


class ArrayPart:
    """One series. It is both the `Part` and its `Summary`. `fields` are neither copied nor changed.

    `echoes` has the feature column that a field's column is a view of, by field and column.
    `files` has, by field, the file of an array that is mapped without being a memmap.
    """

    def __init__(
        self,
        schema: Schema,
        name: str,
        fields: Mapping[str, NDArray[Any]],
        echoes: Echoes,
        files: Mapping[str, MappedFile] | None = None,
    ) -> None:
        self.files = dict(files or {})
        self.schema = schema
        self.fields = dict(fields)
        self.echoes = echoes
        self.rows = len(fields[FEATURES])
        self.series_names = [name]
        self.series_rows = np.array([self.rows], np.int64)

    def read(self, field: str, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        if field == NONFINITE:
            return nonfinite_bits(*self._values(start, stop))
        if field == MOMENTS:
            size = self.schema.block_rows
            blocks = [self._values(block * size, (block + 1) * size) for block in range(start, stop)]
            return np.stack([np.hstack([moments_of(some) for some in block]) for block in blocks])
        return self.fields[field][start:stop].astype(self.schema.spec(field).dtype, copy=False)

    @property
    def mapped(self) -> bool:
        """Whether the features lie in a file, where reading them at random would be slow."""
        return FEATURES in self.files or is_mapped(self.fields[FEATURES])

    @cached_property
    def arrays(self) -> dict[str, ArrayRecord]:
        """The digests are of a sample of rows: enough to notice that a checkpoint is of other data."""
        step = max(self.rows // 256, 1)
        return {
            field: ArrayRecord("", rows.nbytes, crc32c(rows[::step].tobytes()))
            for field, rows in self.fields.items()
        }

    @cached_property
    def labels(self) -> dict[str, LabelIndex]:
        indexes = {}
        for labels in self.schema.label_sets:
            counter = LabelCounter(self.schema.chunk_rows)
            for start in range(0, self.rows, _SLAB_ROWS):
                counter.add(self.read(label_field(labels.name), start, start + _SLAB_ROWS))
            indexes[labels.name] = counter.finish()
        return indexes

    @cached_property
    def nonfinite_chunks(self) -> NDArray[np.int64]:
        size = self.schema.chunk_rows
        finite = [
            all(np.isfinite(some).all() for some in self._values(start, start + size))
            for start in range(0, self.rows, size)
        ]
        return np.flatnonzero(np.logical_not(finite))

    @cached_property
    def times(self) -> NDArray[Any]:
        ranges = TimeRanges(self.schema.block_rows, self.schema.spec(TIME).dtype)
        for start in range(0, self.rows, _SLAB_ROWS):
            ranges.add(self.read(TIME, start, start + _SLAB_ROWS))
        return ranges.finish()

    @cached_property
    def moments(self) -> Moments:
        total = no_moments(self.schema.value_count)
        for block in range(-(-self.rows // self.schema.block_rows)):
            total = merged(np.stack([total, self.read(MOMENTS, block, block + 1)[0]]))
        return total

    @property
    def finite_columns(self) -> NDArray[np.bool_]:
        return np.asarray(self.moments[0] == self.rows)

    def __getstate__(self) -> dict[str, Any]:
        """A mapped array travels to a spawned worker as its offset in its file, not as a copy of its rows."""
        fields = {field: portable(rows, self.files.get(field)) for field, rows in self.fields.items()}
        # The worker must plan as this process does, but has other addresses.
        return vars(self) | {"fields": fields, "files": dict.fromkeys(self.files, MappedFile())}

    def _values(self, start: int, stop: int) -> list[NDArray[Any]]:
        return [self.fields[field][start:stop] for field in (FEATURES, TARGETS) if field in self.fields]


def find_echoes(features: NDArray[Any], fields: Mapping[str, NDArray[Any]]) -> Echoes:
    """Find the columns of labels and targets that are views of a feature column.

    For instance, `from_arrays(table, table[:, -1])` leaves the answer among the features.
    """

    def addresses(rows: NDArray[Any]) -> list[int]:
        rows = rows[:, None] if rows.ndim == 1 else rows
        return [rows.ctypes.data + column * rows.strides[1] for column in range(rows.shape[1])]

    near = {field: rows for field, rows in fields.items() if np.may_share_memory(features, rows)}
    columns = {address: column for column, address in enumerate(addresses(features))} if near else {}
    return {
        (field, column): columns[address]
        for field, rows in near.items()
        for column, address in enumerate(addresses(rows))
        if address in columns and rows.strides[0] == features.strides[0]
    }
