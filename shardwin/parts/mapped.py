"""Arrays that are mapped from files. They must not be read at random, nor copied into a pickle."""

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
        """Of those arrays that are mapped without being memmaps."""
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
        """Those of files, in order: their first address, the one after their last, their offset and their path."""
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
    """What to pickle for the array: its place in its file, if the file has its values."""
    memmap = _memmap_of(rows)
    if memmap is not None and memmap.filename and memmap.mode != "c":  # A copy on write is not in the file.
        file = MappedFile(memmap.filename, memmap.ctypes.data - memmap.offset)
    if file is None or file.path is None:
        return rows
    return _InFile(file.path, rows.shape, rows.dtype, rows.ctypes.data - file.origin, rows.strides)


def map_again(path: str, shape: tuple[int, ...], dtype: Any, offset: int, strides: Any) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(path, np.uint8, "r"), offset, strides)


class _InFile:
    def __init__(self, *place: Any) -> None:
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return map_again, self._place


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
