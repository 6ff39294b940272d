"""Arrays that lie as plain bytes in a file or in a zip member, read a few rows at a time."""

import math
import mmap
import os
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, cast

import fastcrc
import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.sources.table import SourceError

_crc32 = cast("Callable[..., int]", fastcrc.crc32.iso_hdlc)
_MAX_DEFLATE_RATIO = 1040
_MAX_EXPANDED_BYTES = 2**30


class Region:
    """A stretch of `size` bytes of a seekable file. With `checksum`, a reader that goes from end to end checks them.

    `watch` is shown what is read, with its offset in the file.
    """

    is_compressed = False
    watch: Callable[[int, memoryview], None] | None = None

    def __init__(self, file: IO[bytes], offset: int, size: int, checksum: int = 0) -> None:
        self._file = file
        self.offset = offset
        self.size = size
        self._expected = checksum
        self._checksum = 0
        self._checked = 0

    def read(self, start: int, size: int) -> NDArray[np.uint8]:
        data = np.empty(size, np.uint8)
        self._file.seek(self.offset + start)
        if start + size > self.size or cast("Any", self._file).readinto(data) != size:
            raise SourceError("it is cut short. Copy or save it again.")
        if self._expected and start <= self._checked < start + size:
            self._checksum = _crc32(data[self._checked - start :], self._checksum)
            self._checked = start + size
            if self._checked == self.size and self._checksum != self._expected:
                raise SourceError("its data fails the file's own checksum. Copy or save it again.")
        if self.watch:
            self.watch(self.offset + start, data.data)
        return data

    def whole_file(self) -> "Region":
        return Region(self._file, 0, os.fstat(self._file.fileno()).st_size)

    def gather(self, start: int, dtype: np.dtype[Any], shape: list[int], strides: list[int]) -> NDArray[Any]:
        """A copy of values that lie far apart. The map is short-lived, so that its pages do not pile up."""
        with mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
            return np.ndarray(shape, dtype, mapped, self.offset + start, strides).copy(order="K")


class _DeflatedRegion(Region):
    """Read in order it is streamed; scattered reads need a copy on disk."""

    is_compressed = True

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack) -> None:
        super().__init__(stack.enter_context(archive.open(member)), 0, member.file_size)
        self._stack = stack
        self._unpacked = False

    def gather(self, start: int, dtype: np.dtype[Any], shape: list[int], strides: list[int]) -> NDArray[Any]:
        if not self._unpacked:
            copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.seek(0)
            shutil.copyfileobj(self._file, copy, 2**20)
            copy.flush()
            self._file = copy
            self._unpacked = True
        return super().gather(start, dtype, shape, strides)


def member_region(file: IO[bytes], archive: zipfile.ZipFile, name: str, stack: ExitStack) -> Region:
    member = archive.getinfo(name)
    total = file.seek(0, 2)
    if member.compress_type != zipfile.ZIP_STORED:
        if member.compress_type == zipfile.ZIP_DEFLATED and member.file_size > total * _MAX_DEFLATE_RATIO:
            raise SourceError(f"{name!r} claims more data than the file can hold. Save it again.")
        return _DeflatedRegion(archive, member, stack)
    file.seek(member.header_offset + 26)
    offset = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    if offset + member.file_size > total:
        raise SourceError(f"{name!r} claims more data than the file has. Copy or save it again.")
    return Region(file, offset, member.file_size, member.CRC)


@dataclass
class RegionArray:
    """An array that lies as plain bytes in a region.

    `offset` and `strides` are in bytes. `bfloat16` values are `stored` as uint16 and come out as float32.
    """

    region: Region
    offset: int
    stored: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bfloat16: bool = False

    def __post_init__(self) -> None:
        if len(self.shape) != len(self.strides) or min(self.offset, *self.shape, *self.strides, 0) < 0:
            raise SourceError("its header is damaged. Save it again.")
        end = self.offset + _span(self.shape, self.strides, self.stored)
        if all(self.shape) and end > self.region.size:
            raise SourceError(
                f"its header claims {end:,} bytes for shape {self.shape}, but it has only {self.region.size:,}. "
                "The file is cut short: copy or save it again."
            )
        most = max(self.region.size * _MAX_DEFLATE_RATIO, _MAX_EXPANDED_BYTES)
        if math.prod(self.shape) * self.stored.itemsize > most:
            raise SourceError(
                f"its header claims shape {self.shape} for a view of only {self.region.size:,} bytes. "
                "If that is meant, save tensor.contiguous()."
            )
        self.dtype = np.dtype(np.float32) if self.bfloat16 else self.stored

    def __getitem__(self, rows: slice | tuple[slice, ...]) -> NDArray[Any]:
        shape = list(self.shape)
        strides = list(self.strides)
        start = self.offset
        for axis, some in enumerate(rows if isinstance(rows, tuple) else (rows,)):
            first, stop, _ = some.indices(shape[axis])
            shape[axis] = stop - first
            start += first * strides[axis]
        span = _span(shape, strides, self.stored)
        if not all(shape):
            return np.empty(shape, self.dtype)
        if span <= 2 * math.prod(shape) * self.stored.itemsize:
            values: NDArray[Any] = np.ndarray(shape, self.stored, self.region.read(start, span), 0, strides)
        else:
            values = self.region.gather(start, self.stored, shape, strides)
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat16 else values


def _span(shape: Any, strides: Any, dtype: np.dtype[Any]) -> int:
    return int(sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) + dtype.itemsize
