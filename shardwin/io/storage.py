"""What every kind of storage offers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from shardwin.errors import ShardwinError, printable
from shardwin.io.access import Access
from shardwin.io.cache import DiskCache

LOCK = "writer.lock"
"""The writer's lock, which listings leave out."""

MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
"""What reading raises where there is no such file."""


class Sink(Protocol):
    def write(self, data: bytes | memoryview, /) -> object: ...


class Storage(Protocol):
    """Files by key, such as "parts/a/zarr.json". Picklable, and usable from any thread and after a fork."""

    @property
    def url(self) -> str:
        """The path or URL, for messages. It holds no credentials."""

    @property
    def concurrency(self) -> int:
        """How many reads should be in flight to keep this storage busy."""

    @property
    def cache(self) -> DiskCache | None:
        """Where readers look for chunks first, and offer those that they have checked."""

    @property
    def access(self) -> Access | None:
        """The `storage_options`, which also hold for sources that stay in a bucket."""

    @property
    def source_cache(self) -> DiskCache | None:
        """As `cache`, for those sources."""

    @property
    def direct(self) -> bool:
        """Whether a read that is wanted `once` is cheaper in whole pages, into page-aligned memory."""

    def __hash__(self) -> int:
        """Shard indexes are cached by storage and key."""

    def read(self, key: str) -> bytes: ...

    def read_tail(self, key: str, size: int) -> tuple[bytes, int]:
        """The last `size` bytes (fewer from a shorter file), and the size of the file."""

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview], *, once: bool = False) -> int:
        """Fill `buffers` in turn from `offset` on; the bytes read, which are fewer only at the file's end.

        `once` says that the bytes will not be wanted again before the page cache has lost them.
        """

    def forget(self, key: str) -> bool:
        """Drop any copies of a file that has failed a check. Whether reading it again could help."""

    def create(self, key: str) -> AbstractContextManager[Sink]:
        """Stream a new file. It is durable once the block has ended without an error."""

    def replace(self, key: str, data: bytes) -> None:
        """Write a file durably, so that a reader sees the old content or the new and never a mix."""

    def list(self, folder: str) -> Sequence[str]:
        """The names directly in `folder` ("" is the root); none if it is not there."""

    def size(self, key: str) -> int:
        """The bytes of a file, or of all files in a folder."""

    def delete(self, key: str) -> None:
        """Remove a file, or a folder with all in it, if it is there."""


def unreadable(storage: Storage, key: str, error: OSError) -> ShardwinError:
    return ShardwinError(f"Cannot read {key} of {printable(storage.url)}: {error}.")


@dataclass
class ReadCost:
    """Stored bytes fetched, and the seconds spent fetching them, checking and decoding them, and copying them.

    Each of the `requests` is one read of rows from a file or a bucket. Indexes and checksum tables are not counted.
    """

    bytes: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    copy_seconds: float = 0.0
    requests: int = 0

    def add(self, other: "ReadCost") -> None:
        self.bytes += other.bytes
        self.requests += other.requests
        self.read_seconds += other.read_seconds
        self.decode_seconds += other.decode_seconds
        self.copy_seconds += other.copy_seconds
