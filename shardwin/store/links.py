"""Sources that are read in place: where each file is now, where its features lie in it, and its checksums."""

import operator
import os
import posixpath
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shardwin.io.access import is_url, split_url
from shardwin.io.local import LocalStorage
from shardwin.io.remote import RemoteStorage
from shardwin.io.storage import MISSING, Storage
from shardwin.store.checksum import chained, crc32c, json_checksum, running_checksums
from shardwin.store.schema import rows_in_a_unit

Stretches = tuple[tuple[int, int], ...]
"""Each a start and an exclusive stop."""

_READ_BYTES = 2**22


@dataclass(frozen=True)
class SourceLink:
    """A file of `size` bytes and with this `checksum`. It has `rows` rows from byte `offset` on, `pitch` bytes apart.

    `columns` are the bytes of a row that are the features, and `spans` the rows that the part has, both in order.
    `url` is the file's path or URL, and `relative` the same from the store, if both lie in one bucket or in none.
    """

    size: int
    checksum: int
    offset: int
    pitch: int
    rows: int
    columns: Stretches
    spans: Stretches
    url: str = ""
    relative: str | None = None

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "SourceLink":
        """Parse a link. Raise ValueError, KeyError or TypeError if the fields make no sense."""
        figures = [operator.index(fields[name]) for name in ("size", "checksum", "offset", "pitch", "rows")]
        size, checksum, offset, pitch, rows = figures
        columns = _spans_within(fields["columns"], pitch)
        if min(figures) < 0 or offset + (rows - 1) * pitch + max(stop for _, stop in columns) > size:
            raise ValueError("a source's rows lie outside it")
        spans = _spans_within(fields["spans"], rows)
        relative = fields["relative"] and str(fields["relative"])
        return cls(size, checksum, offset, pitch, rows, columns, spans, str(fields["url"]), relative)

    @property
    def is_remote(self) -> bool:
        return is_url(self.url)

    def unit_rows(self, chunk_rows: int) -> int:
        return rows_in_a_unit(chunk_rows, self.pitch)

    def placed(self, url: str, store: Storage) -> "SourceLink":
        """Return the link for the same file at `url`."""
        bucket, root = _split(_real(store))
        own_bucket, path = _split(url)
        return replace(
            self, url=str(url), relative=posixpath.relpath(path, root) if bucket == own_bucket else None
        )

    def place(self, store: Storage) -> str:
        """Return where the file is now. It may have moved with the store, or the store may have moved without it."""
        bucket, root = _split(_real(store))
        if self.relative is None or bool(bucket) != self.is_remote:
            return self.url
        beside = bucket + posixpath.normpath(f"{root}/{self.relative}")
        if beside == self.url:
            return beside
        sizes = {url: size_of(url, store) for url in (beside, self.url)}
        there = [url for url, size in sizes.items() if size is not None]
        return next((url for url in there if sizes[url] == self.size), there[0] if there else self.url)


def links_digest(links: Iterable[SourceLink]) -> int:
    """Return a digest of the linked rows, which does not depend on where their files lie."""
    return json_checksum({"links": [[k.checksum, k.offset, k.pitch, k.columns, k.spans] for k in links]})


def file_at(url: str, store: Storage) -> tuple[Storage, str]:
    """A storage that has the source, and its key there."""
    if is_url(url):
        bucket, key = split_url(url)
        return RemoteStorage(bucket, store.access), key
    folder, name = os.path.split(url)
    return LocalStorage(folder), name


def size_of(url: str, store: Storage) -> int | None:
    """Return the size of a file, or None if there is no such file."""
    storage, key = file_at(url, store)
    if isinstance(storage, RemoteStorage):
        head = storage.head(key)
        return int(head["size"]) if head else None
    with suppress(*MISSING, PermissionError):
        return os.stat(url).st_size
    return None


def joined_spans(spans: Iterable[tuple[int, int]]) -> Stretches:
    """Return the spans, with each run of adjacent ones merged into one."""
    joined: list[tuple[int, int]] = []
    for start, stop in spans:
        if joined and joined[-1][1] == start:
            joined[-1] = joined[-1][0], stop
        else:
            joined.append((start, stop))
    return tuple(joined)


def _spans_within(pairs: Iterable[Any], limit: int) -> Stretches:
    spans = tuple((operator.index(start), operator.index(stop)) for start, stop in pairs)
    if not spans or not all(0 <= start < stop <= limit for start, stop in spans):
        raise ValueError("a source's rows or columns lie outside it")
    return spans


def _real(store: Storage) -> str:
    return store.url if is_url(store.url) else os.path.realpath(store.url)


def _split(url: str) -> tuple[str, str]:
    """The bucket, or "" for a local file, and the absolute path."""
    if not is_url(url):
        return "", url
    bucket, key = split_url(url)
    return bucket, f"/{key}"


class FileChecksums:
    """The checksums of a source file, computed in one pass.

    The pass takes the bytes that another reader has fetched anyway, and reads the rest itself.

    `read(offset, size)` gives bytes of the file. Only the geometry of `link` counts.
    """

    def __init__(self, link: SourceLink, chunk_rows: int, read: Callable[[int, int], memoryview]) -> None:
        self._link = link
        self._read = read
        self.unit_bytes = link.unit_rows(chunk_rows) * link.pitch
        self._rows_end = min(link.offset + link.rows * link.pitch, link.size)
        self._entries = array("I", [] if link.offset else [0])
        self._done = 0
        self._checksum = 0

    def whole_units(self, offset: int, data: memoryview) -> memoryview:
        """Return the whole units among the file's bytes from `offset` on. Any thread may call this."""
        first = self._first_unit(offset)
        count = max(min(offset + len(data), self._rows_end) - first, 0) // self.unit_bytes
        return data[first - offset :][: count * self.unit_bytes]

    def offer(self, offset: int, data: memoryview, units: Sequence[int] = ()) -> None:
        """Take the file's bytes from `offset` on. `units` has the checksum of each of its `whole_units`, if known."""
        self._catch_up(offset)
        if units and self._done <= (first := self._first_unit(offset)):
            self._add(data[self._done - offset : first - offset])
            self._add_entries(chained(units, self.unit_bytes, self._checksum))
        self._add(data[self._done - offset :])

    def finish(self) -> tuple[int, bytes]:
        """The checksum of the whole file, and its entries for the table."""
        self._catch_up(self._link.size)
        return self._checksum, self._entries.tobytes()

    def _catch_up(self, offset: int) -> None:
        while self._done < offset:
            self._add(self._read(self._done, min(offset - self._done, _READ_BYTES)))

    def _first_unit(self, offset: int) -> int:
        """Return the offset of the first unit that begins at `offset` or later."""
        start = self._link.offset
        return start if offset < start else offset + (start - offset) % self.unit_bytes

    def _add(self, data: memoryview) -> None:
        while data:
            before = self._done
            if before == self._first_unit(before) and (units := self.whole_units(before, data)):
                self._add_entries(running_checksums(units, self.unit_bytes, self._checksum))
            else:
                edge = min(self._first_unit(before + 1), self._rows_end)
                some = data[: edge - before] if edge > before else data
                self._checksum = crc32c(some, self._checksum)
                self._done += len(some)
                if self._done == edge:
                    self._entries.append(self._checksum)
            data = data[self._done - before :]

    def _add_entries(self, running: Sequence[int]) -> None:
        self._entries.extend(running)
        self._checksum = running[-1]
        self._done += len(running) * self.unit_bytes
