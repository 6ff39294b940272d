"""An array's checksum table: what proves that some rows are those that were written at that offset.

Entry n is the running checksum of the array's first n *units*, so two entries check any range of units. A unit of
an uncompressed array is some rows. That of a compressed one is a chunk, for which its own checksum stands.

The table is stored in pages. Each is sealed with its number and with the array's digest from the index, so one page
can be trusted without the others.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from shardwin.io.storage import MISSING, Storage
from shardwin.store.checksum import crc32c, joined_crc, running_checksums
from shardwin.store.schema import ArraySpec
from shardwin.util.lru import LruCache

CACHED_BYTES = 2**24
TABLE_NAME = "checksums"
BAD_TABLE = "is missing, altered or the checksum table of another array"

_PAGE_ENTRIES = 1023
_PAGE_BYTES = 4 * _PAGE_ENTRIES + 4
_OVERHEAD_BYTES = 500

_pages = LruCache[Sequence[int]](CACHED_BYTES)


class BadTable(Exception):
    """A checksum table cannot be used. The message says why."""


class TableBuilder:
    """Takes an array's chunks in order."""

    def __init__(self, spec: ArraySpec) -> None:
        self._unit_bytes = spec.unit_rows * spec.row_bytes
        self._entries = array("I", [0])

    def add_raw(self, chunk: bytes | memoryview) -> int:
        """Add an uncompressed chunk, and return its own checksum, which follows from the running one."""
        before = self._entries[-1]
        self._entries.extend(running_checksums(chunk, self._unit_bytes, before))
        return joined_crc((before, self._entries[-1]), len(chunk))

    def add_compressed(self, checksum: int) -> None:
        self._entries.append(crc32c(checksum.to_bytes(4, "little"), self._entries[-1]))

    def finish(self, digest: int) -> bytes:
        return table_file(self._entries.tobytes(), digest)


def table_file(entries: bytes, digest: int) -> bytes:
    """The content of the file of a table with these entries."""
    size = 4 * _PAGE_ENTRIES
    pages = (entries[start : start + size] for start in range(0, len(entries), size))
    return b"".join(page + _seal(page, digest, number) for number, page in enumerate(pages))


@dataclass(frozen=True)
class ChecksumTable:
    """The stored table of the array with this `digest` and so many `units`."""

    storage: Storage
    key: str
    digest: int
    units: int

    def bounds(self, first: int, stop: int) -> tuple[int, int]:
        """The running checksum before and after the units `first` to `stop`."""
        number, index = divmod(first, _PAGE_ENTRIES)
        page = self._page(number)
        if (end := index + stop - first) < _PAGE_ENTRIES:
            return page[index], page[end]
        return page[index], self._page(stop // _PAGE_ENTRIES)[stop % _PAGE_ENTRIES]

    def entries(self, first: int, stop: int) -> bytes:
        pages = (self._page(index // _PAGE_ENTRIES)[index % _PAGE_ENTRIES] for index in range(first, stop))
        return array("I", pages).tobytes()

    def read_all(self) -> bytes:
        """The whole file, checked, and from the store itself."""
        try:
            data = self.storage.read(self.key)
        except MISSING:
            raise BadTable("is missing") from None
        pages = [data[start : start + _PAGE_BYTES] for start in range(0, len(data), _PAGE_BYTES)]
        if len(pages) != self._page_count:
            raise BadTable("has the wrong size")
        for number, page in enumerate(pages):
            self._check(page, number)
        return data

    @property
    def _page_count(self) -> int:
        return self.units // _PAGE_ENTRIES + 1

    def _page_bytes(self, number: int) -> int:
        return 4 * min(self.units + 1 - number * _PAGE_ENTRIES, _PAGE_ENTRIES) + 4

    def _page(self, number: int) -> Sequence[int]:
        name = self.storage, self.key, number
        if (page := _pages.get(name)) is None:
            try:
                data = self._load(number)
            except BadTable:
                if not self.storage.forget(self.key):
                    raise
                data = self._load(number)  # The damage may have been the cache's or the network's.
            page = array("I", bytes(data[:-4]))
            _pages.put(name, page, len(data) + _OVERHEAD_BYTES)
        return page

    def _load(self, number: int) -> memoryview:
        page = memoryview(bytearray(self._page_bytes(number)))
        offset = number * _PAGE_BYTES
        cache = self.storage.cache
        if cache and cache.held(self.key, number, 1) == b"\1":
            got = cache.read_into(self.key, self._page_count, offset, [page])
            self._check(page[:got], number)
            return page
        try:
            got = self.storage.read_into(self.key, offset, [page])
        except MISSING:
            raise BadTable("is missing") from None
        self._check(page[:got], number)
        if cache:
            cache.offer(self.key, self._page_count, range(number, number + 1), offset, [page])
        return page

    def _check(self, page: bytes | memoryview, number: int) -> None:
        if len(page) != self._page_bytes(number) or page[-4:] != _seal(page[:-4], self.digest, number):
            raise BadTable("is altered, or is the checksum table of another array")


def table_key(path: str) -> str:
    """Return the key of an array's table. It lies in the array's folder, where Zarr readers ignore it."""
    return f"{path}/{TABLE_NAME}"


def _seal(entries: bytes | memoryview, digest: int, number: int) -> bytes:
    index = struct.pack("<IQ", digest, number)
    return crc32c(entries, crc32c(index)).to_bytes(4, "little")
