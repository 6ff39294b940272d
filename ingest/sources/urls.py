"""Sources in buckets: finding them, and a temporary local copy for the readers, which seek and map."""

import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.io.access import Access, is_url, split_url
from shardwin.io.bucket import Conflict
from shardwin.io.cancellable import side_by_side
from shardwin.io.remote import RemoteStorage
from shardwin.store.checksum import crc32c

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")

_RANGE_BYTES = 2**23
_RANGES_IN_FLIGHT = 6

Objects = Sequence[Mapping[str, Any]]

_copies: dict[tuple[int, str], str] = {}


class Url(str):
    """A URL that can be read, and that is stored and shown as its text alone.

    `listed` is its stamp as a listing gave it, which saves a request for each source.
    """

    storage: RemoteStorage
    key: str
    listed: tuple[int, int] | None = None
    is_folder = False

    def objects(self) -> Objects:
        """The one object, or all those of a folder."""
        head = self.storage.head(self.key) if self.key else None
        return [head] if head else self.storage.walk(self.key)


def locate(path: str, access: Access) -> str:
    """A `Url` for a URL, and a local path as it is."""
    return _url(path, access) if is_url(path) and not isinstance(path, Url) else path


def _url(path: str, access: Access, objects: Objects = ()) -> Url:
    bucket, key = split_url(path)
    url = Url(f"{bucket}/{key}")
    url.storage = RemoteStorage(bucket, access)
    url.key = key
    if objects:
        url.listed = stamp_of(objects)
        url.is_folder = objects[0]["path"] != key
    return url


def as_path(path: str) -> str:
    """Something that `os.path` can compare with other absolute paths."""
    return "/" + path.replace("://", ":/", 1) if is_url(path) else path


def stamp_of(objects: Objects) -> tuple[int, int]:
    """Size, and a figure that changes with the content. The servers' times have only whole seconds."""
    tags = sorted((each["path"], str(each["e_tag"] or each["last_modified"]).strip('"')) for each in objects)
    return sum(each["size"] for each in objects), crc32c(repr(tags).encode())


def expand(url: Url, access: Access, store: str) -> Iterator[tuple[str, list[tuple[list[str], Url]]]]:
    """Yield each file or folder that `url` names: the folder that it is or lies in, and its files.

    Each file comes with the names that lead to it from a named folder. A Zarr folder counts as a file.
    Nothing in the `store` that is being written is a source.
    """
    pattern = url.key.split("/") if url.key else []
    try:
        objects = url.objects()
        if literal := bool(objects):
            fixed = pattern
        else:
            fixed = list(takewhile(lambda name: not set(name) & set("*?["), pattern))
            objects = url.storage.walk("/".join(fixed)) if fixed != pattern else []
    except OSError as error:
        raise ShardwinError(f"Cannot list {printable(url)}: {error}.") from error
    objects = [o for o in objects if not f"{url.storage.url}/{o['path']}".startswith(f"{store}/")]
    named: dict[tuple[str, ...], list[tuple[list[str], Url]]] = {}
    for names, members in _files(objects, len(fixed)).items():
        depths = range(len(fixed), len(names) + 1)
        depth = next(
            (n for n in depths if literal or _matches(names[len(fixed) : n], pattern[len(fixed) :])), None
        )
        if depth is not None:
            file = _url("/".join([url.storage.url, *names]), access, members)
            named.setdefault(names[: min(depth, len(names) - 1)], []).append((list(names[depth:]), file))
    if not named:
        raise ShardwinError(f"The source {printable(url)} does not exist or matches no file. Check the URL.")
    return (("/".join([url.storage.url, *folder]), files) for folder, files in named.items())


@contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Yield `path` itself, or for a `Url` a temporary download, which this thread's inner blocks share."""
    name = threading.get_ident(), path
    if not isinstance(path, Url) or name in _copies:
        yield _copies.get(name, path)
        return
    if not (objects := path.objects()):
        raise FileNotFoundError("there is no such object")
    with tempfile.TemporaryDirectory(prefix="shardwin-") as folder:
        copy = os.path.join(folder, os.path.basename(path))
        pieces = _ranges({copy + each["path"][len(path.key) :]: each for each in objects})
        side_by_side(lambda piece: _fetch(path.storage, *piece), pieces, _RANGES_IN_FLIGHT)
        _copies[name] = copy
        try:
            yield copy
        finally:
            _copies.pop(name, None)


def _files(objects: Objects, least: int) -> dict[tuple[str, ...], list[Mapping[str, Any]]]:
    """Objects by the file that they are, or the outermost Zarr folder that they belong to."""
    paths = {tuple(each["path"].split("/")): each for each in objects}
    zarrs = {names[:-1] for names in paths if names[-1] in ZARR_MARKS}
    folders = {names[:n] for names in paths for n in range(len(names))}
    files: dict[tuple[str, ...], list[Mapping[str, Any]]] = {}
    for names, each in sorted(paths.items()):
        if names not in folders:  # Consoles mark a folder with an empty object.
            owner = next((names[:n] for n in range(max(least, 1), len(names)) if names[:n] in zarrs), names)
            files.setdefault(owner, []).append(each)
    return files


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path matches as in `glob`: "**" is any number of folders, and no wildcard matches a leading dot."""
    if not pattern or (not names and pattern[0] != "**"):
        return not names and not pattern
    if pattern[0] == "**":
        deeper = bool(names) and not names[0].startswith(".") and _matches(names[1:], pattern)
        return deeper or _matches(names, pattern[1:])
    hidden = names[0].startswith(".") and not pattern[0].startswith(".")
    return not hidden and fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def _ranges(objects: Mapping[str, Mapping[str, Any]]) -> Iterable[tuple[str, Mapping[str, Any], int]]:
    for target, meta in objects.items():
        if not any(other.startswith(f"{target}/") for other in (objects if not meta["size"] else ())):
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            Path(target).touch()
            yield from ((target, meta, start) for start in range(0, meta["size"], _RANGE_BYTES))


def _fetch(storage: RemoteStorage, target: str, meta: Mapping[str, Any], start: int) -> None:
    """Every range is of the version that was listed, so the copy cannot be a mix of two."""
    options = {"range": (start, min(start + _RANGE_BYTES, meta["size"]))}
    condition = {"if_match": meta["e_tag"]} if meta["e_tag"] else {}
    try:
        data = storage.bucket.request(
            lambda s: s.get(meta["path"], options=options | condition).bytes(), _RANGE_BYTES
        )
    except Conflict:
        raise OSError("it changed while it was being read") from None
    with open(target, "r+b") as file:
        file.seek(start)
        file.write(data)
