"""A store in a bucket."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.io.access import Access, cloud_variables, split_url
from shardwin.io.bucket import Bucket, Conflict, PastTheEnd, connect
from shardwin.io.cache import DiskCache
from shardwin.io.storage import LOCK, Sink
from shardwin.io.streams import ObjectStream, ObjectWriter
from shardwin.util.lru import LruCache

SMALL_FILE_BYTES = 2**17
SMALL_FILES_BYTES = 2**25

_local = threading.local()
_environments: list[dict[str, str]] = []
_small_files = LruCache[bytes](SMALL_FILES_BYTES)


class RemoteStorage:
    """A store's files in a bucket.

    It holds only names and settings, since the connection belongs to the process. Copies of one storage are equal.

    `guard` is called before anything is replaced or deleted, and raises if that is no longer allowed.
    `bare_tags` is for servers, such as Spaces and older Ceph, that take an ETag in a condition only without its quotes.
    """

    direct = False
    bare_tags = False

    def __init__(self, url: str, options: Mapping[str, Any] | Access | None = None) -> None:
        self._bucket_url, self._prefix = split_url(url)
        self.url = f"{self._bucket_url}/{self._prefix}".rstrip("/")
        self._access = options if isinstance(options, Access) else Access.of(options)
        self._environment = _environment()
        self._pid = os.getpid()
        # What is remembered of one opening must not hide damage from the next.
        self._identity = uuid.uuid4().hex
        self.concurrency = int(self._access.setting("concurrency"))
        self.cache: DiskCache | None = None
        self.guard: Callable[[], object] = bool

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"guard": bool}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteStorage) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<RemoteStorage {printable(self.url)}>"

    @property
    def access(self) -> Access:
        return self._access

    @property
    def source_cache(self) -> DiskCache | None:
        return self.cache

    @property
    def bucket(self) -> Bucket:
        return connect(self._bucket_url, self._access, self._environment, self._pid != os.getpid())

    def path(self, key: str) -> str:
        return f"{self._prefix}/{key}".strip("/")

    def read(self, key: str) -> bytes:
        path = self.path(key)
        return bytes(self.bucket.request(lambda store: store.get(path).bytes(), 2**26))

    def read_tail(self, key: str, size: int) -> tuple[bytes, int]:
        """Shards of labels are often so small that they come whole with their index, and are then kept."""
        path = self.path(key)
        wanted = max(size, SMALL_FILE_BYTES)

        def get(store: Any) -> tuple[Any, int]:
            span: Any = {"suffix": wanted}
            if not self.url.startswith(("s3", "gs")):  # Azure has no ranges from the end.
                span = {"offset": max(store.head(path)["size"] - wanted, 0)}
            answer = store.get(path, options={"range": span})
            total = answer.meta["size"]  # Taking the bytes uses the answer up.
            return answer.bytes(), total

        try:
            tail, total = self.bucket.request(get, wanted, hedge=True)
        except PastTheEnd:
            return b"", 0
        if len(tail) == total:
            _small_files.put((self, key), bytes(tail), total + 500)  # With Python's overhead.
        return bytes(memoryview(tail)[-size:]), total

    def read_into(self, key: str, offset: int, buffers: Sequence[memoryview], *, once: bool = False) -> int:
        path = self.path(key)
        size = sum(map(len, buffers))
        if whole := _small_files.get((self, key)):
            return _scatter(memoryview(whole)[offset : offset + size], buffers)
        stream = getattr(_local, "stream", None)
        if stream and stream.path == path and stream.read_into(offset, buffers):
            return size
        try:
            data = self.bucket.request(
                lambda store: store.get_range(path, start=offset, length=size), size, hedge=True
            )
        except PastTheEnd:
            return 0
        return _scatter(memoryview(data), buffers)

    @contextmanager
    def streaming(self, key: str, end: int) -> Iterator[None]:
        """Let this thread's forward reads of an object, up to byte `end`, share one request in the block."""
        _local.stream = stream = ObjectStream(self.bucket, self.path(key), end)
        try:
            yield
            stream.finish()
        finally:
            _local.stream = None

    def forget(self, key: str) -> bool:
        _local.stream = None
        _small_files.discard((self, key))
        if self.cache:
            self.cache.drop(key)
        return True

    @contextmanager
    def create(self, key: str) -> Iterator[Sink]:
        with closing(ObjectWriter(self.bucket, self.path(key))) as upload:
            yield upload
            upload.finish()

    def replace(self, key: str, data: bytes) -> None:
        """The object's tag is taken before the guard is asked, so a writer that stalls after that fails."""
        head = self.head(key)
        self.guard()
        try:
            self.swap(key, data, head)
        except Conflict:
            raise ShardwinError(f"Another process has written to {printable(self.url)}. Run again.") from None

    def swap(self, key: str, data: bytes, seen: Mapping[str, Any] | None) -> Mapping[str, Any]:
        """Write if the object is still as `seen`, or with None still absent; else raise Conflict."""
        path = self.path(key)
        if seen and seen["e_tag"] and self.bare_tags:
            seen = {**seen, "e_tag": seen["e_tag"].strip('"')}
        mode = {name: seen[name] for name in ("e_tag", "version") if seen[name]} if seen else "create"
        try:
            return dict(
                self.bucket.request(lambda s: s.put(path, data, mode=mode, use_multipart=False), len(data))
            )
        except (Conflict, FileNotFoundError):
            # An earlier attempt may have succeeded, with only its answer lost.
            found = self.fetch(key)
            if found is None or found[0] != data:
                raise Conflict(f"{key} has changed") from None
            return found[1]

    def fetch(self, key: str) -> tuple[bytes, Mapping[str, Any]] | None:
        """A small object and its metadata, if it is there."""

        def get(store: Any) -> tuple[bytes, Mapping[str, Any]]:
            answer = store.get(self.path(key))
            meta = answer.meta
            return bytes(answer.bytes()), meta

        with suppress(FileNotFoundError):
            return self.bucket.request(get)
        return None

    def head(self, key: str) -> Mapping[str, Any] | None:
        with suppress(FileNotFoundError):
            return dict(self.bucket.request(lambda store: store.head(self.path(key))))
        return None

    def walk(self, folder: str) -> Sequence[Mapping[str, Any]]:
        """The metadata of every object below `folder`."""
        path = self.path(folder) or None
        return tuple(self.bucket.request(lambda store: store.list(path).collect(), 2**26))

    def list(self, folder: str) -> Sequence[str]:
        path = self.path(folder) or None
        found = self.bucket.request(lambda store: store.list_with_delimiter(path), 2**24)
        folders = found["common_prefixes"]
        if not folder:  # Some servers go on listing a folder that has been emptied.
            folders = [each for each in folders[:16] if self._holds_objects(each)] + folders[16:]
        paths = {*folders, *(each["path"] for each in found["objects"])} - {path}
        names = (each.rpartition("/")[2] for each in paths)
        return sorted(name for name in names if folder or not name.startswith(LOCK))

    def size(self, key: str) -> int:
        return sum(each["size"] for each in self._objects_at(key))

    def delete(self, key: str) -> None:
        """Only objects are deleted. Azure keeps their folders, and refuses to delete one that has others in it."""
        paths = [each["path"] for each in self._objects_at(key)]
        for first in range(0, len(paths), 500):
            self.guard()
            self.remove(paths[first : first + 500])

    def remove(self, paths: Sequence[str]) -> None:
        def remove(store: Any) -> None:
            try:
                store.delete(paths)
            except FileNotFoundError:  # Not from S3, but from the others, which then stop.
                for path in paths:
                    with suppress(FileNotFoundError):
                        store.delete(path)

        self.bucket.request(remove, 2**12 * len(paths))

    def remove_unchanged(self, key: str, seen: Mapping[str, Any]) -> None:
        """Delete an object if it is still as `seen`.

        Each attempt looks first, because after a lost answer the object may already be someone else's.
        """
        path = self.path(key)

        def remove(store: Any) -> None:
            if str(store.head(path)["e_tag"]).strip('"') == str(seen["e_tag"]).strip('"'):
                store.delete(path)

        with suppress(FileNotFoundError):
            self.bucket.request(remove)

    def _objects_at(self, key: str) -> Sequence[Mapping[str, Any]]:
        """Return the metadata of the objects in a folder, or of the one object with that key."""
        return self.walk(key) or tuple(filter(None, [self.head(key)]))

    def _holds_objects(self, path: str) -> bool:
        return bool(self.bucket.request(lambda store: next(iter(store.list(path, chunk_size=1)), None)))


def _environment() -> int:
    """Differs after the variables that configure obstore have changed. A count, so that it tells nothing."""
    variables = cloud_variables()
    if variables not in _environments:
        _environments.append(variables)
    return _environments.index(variables)


def _scatter(data: memoryview, buffers: Sequence[memoryview]) -> int:
    data = data.cast("B")
    done = 0
    for buffer in buffers:
        some = data[done : done + len(buffer)]
        buffer[: len(some)] = some
        done += len(some)
    return done
