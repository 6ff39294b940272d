"""Features that stay in their source files, read by byte range and checked against the store's table.

Each file has its own entries in the table: its running checksum at its first row, and at the end of each unit.
"""

import shlex
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, printable
from shardwin.io.remote import RemoteStorage
from shardwin.io.storage import MISSING, ReadCost, Storage, unreadable
from shardwin.store.checksum import crc32c
from shardwin.store.checksum_table import BadTable, ChecksumTable, table_key
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.index import ArrayRecord
from shardwin.store.links import SourceLink, file_at, size_of
from shardwin.store.schema import FEATURES, Schema
from shardwin.store.shard_index import PAGE, scratch
from shardwin.store.shards import MAX_READ_BYTES, damaged_file

GONE = "is gone"
CHANGED = "has changed since it was ingested"


@dataclass
class LinkedFile:
    """The `number`th source of an array. It is looked for when it is first read, and never kept open."""

    store: Storage
    link: SourceLink
    number: int
    unit_rows: int
    first_entry: int

    @property
    def units(self) -> int:
        return -(-self.link.rows // self.unit_rows)

    @cached_property
    def url(self) -> str:
        try:
            return self.link.place(self.store)
        except OSError as error:
            raise unreadable_source(self.link.url, error) from error

    @cached_property
    def _place(self) -> tuple[Storage, str]:
        return file_at(self.url, self.store)

    @property
    def storage(self) -> Storage:
        return self._place[0]

    @property
    def key(self) -> str:
        return self._place[1]

    def problem_with_size(self) -> str | None:
        size = size_of(self.url, self.store)
        if size == self.link.size:
            return None
        return GONE if size is None else f"{CHANGED}: it has {size:,} bytes, and had {self.link.size:,}"

    def error(self, problem: str) -> DamagedFileError:
        store = shlex.quote(self.store.url)
        advice = f"Put it back, or take it as it is: `shardwin ingest {shlex.quote(self.url)} -o {store} --replace`."
        if problem == GONE:
            advice = (
                f"Put it back or, if it has moved, name its new path: `shardwin ingest NEW_PLACE -o {store}`. "
                "If only an earlier version reads it, as after `materialize`, it must be put back."
            )
        error = DamagedFileError(
            printable(
                f"The source {self.url} {problem}, and {self.store.url} reads its rows in place. {advice}"
            )
        )
        error.damage = Damage(self.url, problem, source=self.number)
        return error


class LinkedArray:
    """Features that lie in their source files, with the interface of a `ShardedArray`."""

    def __init__(self, storage: Storage, schema: Schema, record: ArrayRecord, once: bool = False) -> None:
        self.storage = storage
        self.path = record.path
        self.spec = replace(schema.spec(FEATURES), codec="none")
        self.once = once
        self.files: list[LinkedFile] = []
        entries = 0
        for number, link in enumerate(record.links):
            self.files.append(LinkedFile(storage, link, number, link.unit_rows(schema.chunk_rows), entries))
            entries += self.files[-1].units + 1
        self.table = ChecksumTable(storage, table_key(record.path), record.digest, entries - 1)
        self.unit_rows = self.files[0].unit_rows
        self._spans = [(file, *span) for file in self.files for span in file.link.spans]
        self._starts = [0, *accumulate(stop - start for _, start, stop in self._spans)]
        self.rows = self._starts[-1]

    def stretches(self, start: int, stop: int) -> Iterator[tuple[LinkedFile, int, int, int]]:
        """Yield each file that has some of the rows: the file, the start and stop of its rows, and the rows before
        them.
        """
        row = start
        stop = min(stop, self.rows)
        place = bisect_right(self._starts, start) - 1
        while row < stop:
            file, first, _ = self._spans[place]
            shift = first - self._starts[place]
            place += 1
            end = min(stop, self._starts[place])
            yield file, row + shift, end + shift, row - start
            row = end

    def read(self, start: int, stop: int, cost: ReadCost | None = None) -> NDArray[Any]:
        out = self.spec.empty(max(stop - start, 0))
        cost = cost or ReadCost()
        target = out.reshape(-1).view(np.uint8).reshape(len(out), self.spec.row_bytes)
        for file, first, last, done in self.stretches(start, stop):
            unit = file.unit_rows
            step = max(MAX_READ_BYTES // (unit * file.link.pitch), 1)
            units = range(first // unit, -(-last // unit))
            for some in (units[i : i + step] for i in range(0, len(units), step)):
                begin = max(some.start * unit, first)
                end = min(some.stop * unit, last)
                rows = self._read_units(file, some, cost)[begin - some.start * unit :][: end - begin]
                np.concatenate(
                    [rows[:, left:right] for left, right in file.link.columns],
                    axis=1,
                    out=target[done + begin - first : done + end - first],
                )
        return out

    def reading_up_to(self, stop: int) -> AbstractContextManager[object]:
        """Let reads of one file up to row `stop` share a request, as `ShardedArray.reading_up_to` does."""
        ((file, _, last, _),) = self.stretches(stop - 1, stop)
        if not isinstance(file.storage, RemoteStorage):
            return nullcontext()
        link = file.link
        end = link.offset + min(-(-last // file.unit_rows) * file.unit_rows, link.rows) * link.pitch
        return file.storage.streaming(file.key, min(end, link.size))

    def _read_units(self, file: LinkedFile, units: range, cost: ReadCost) -> NDArray[np.uint8]:
        """The bytes of their rows, checked, in scratch memory."""
        link = file.link
        rows = range(link.rows)[units.start * file.unit_rows : units.stop * file.unit_rows]
        size = min(len(rows) * link.pitch, link.size - link.offset - rows.start * link.pitch)
        before, expected = self._bounds(file, units)
        offset = link.offset + rows.start * link.pitch
        skipped = offset % PAGE if self.once and file.storage.direct else 0
        pages = scratch(len(rows) * link.pitch + 2 * PAGE)
        data = pages[skipped : skipped + size]
        began = time.perf_counter()
        try:
            for fetched in self._attempts(file, units, offset, pages, skipped, size):
                cost.bytes += fetched
                cost.read_seconds += time.perf_counter() - began
                began = time.perf_counter()
                is_sound = fetched == size and crc32c(data, before) == expected
                cost.decode_seconds += time.perf_counter() - began
                if is_sound:
                    break
            # In a bucket the size costs a request, so there it only explains a failure.
            problem = None if is_sound and link.is_remote else file.problem_with_size()
        except MISSING:
            raise file.error(GONE) from None
        except OSError as error:
            raise unreadable_source(file.url, error) from error
        if problem or not is_sound:
            raise file.error(problem or f"{CHANGED} (among its rows {rows.start} to {rows.stop - 1})")
        if link.is_remote and (cache := self.storage.source_cache):
            cache.offer(self._cache_key(file), file.units, units, offset, [data])
        return np.frombuffer(pages, np.uint8, len(rows) * link.pitch, skipped).reshape(len(rows), link.pitch)

    def _attempts(
        self, file: LinkedFile, units: range, offset: int, pages: memoryview, skipped: int, size: int
    ) -> Iterator[int]:
        """Fill `pages` from `skipped` on, and yield the number of bytes, once for each source worth trying.

        Damage may be the cache's or the network's, so a failed check is followed by another attempt.
        """
        cache = self.storage.source_cache if file.link.is_remote else None
        key = self._cache_key(file)
        if cache and cache.held(key, units.start, len(units)) == b"\1" * len(units):
            yield cache.read_into(key, file.units, offset, [pages[:size]])
            cache.drop(key)
        length = skipped + size
        if self.once and file.storage.direct:
            length += -length % PAGE
        for _ in range(1 + file.link.is_remote):
            got = file.storage.read_into(file.key, offset - skipped, [pages[:length]], once=self.once)
            yield max(min(got - skipped, size), 0)

    def _cache_key(self, file: LinkedFile) -> str:
        return f"{self.path}/{file.number}"

    def entries(self, file: LinkedFile) -> bytes:
        """Return the entries of the checksum table that belong to one file."""
        with self._checking(file):
            return self.table.entries(file.first_entry, file.first_entry + file.units + 1)

    def _bounds(self, file: LinkedFile, units: range) -> tuple[int, int]:
        with self._checking(file):
            return self.table.bounds(file.first_entry + units.start, file.first_entry + units.stop)

    @contextmanager
    def _checking(self, file: LinkedFile) -> Iterator[None]:
        try:
            yield
        except BadTable as problem:
            raise damaged_file(
                self.storage, self.table.key, f"{problem}, so {file.url} cannot be checked"
            ) from None
        except OSError as error:
            raise unreadable(self.storage, self.table.key, error) from error


def unreadable_source(url: str, error: OSError) -> ShardwinError:
    return ShardwinError(printable(f"Cannot read the source {url}: {error}."))
