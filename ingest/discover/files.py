"""One source file: where it and its labels lie, its place in the order, and whether it has changed."""

import os
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options
from shardwin.ingest.sources.paths import filled
from shardwin.ingest.sources.urls import Url, local_copy, locate, stamp_of
from shardwin.ingest.sources.wfdb import has_wfdb_header
from shardwin.storage.access import is_url
from shardwin.store.checksum import crc32c
from shardwin.store.schema import ClassName, TimeAxis

PathLike = str | os.PathLike[str]

WHOLE_DIGEST_BYTES = 2**26


@dataclass(frozen=True)
class Range:
    """A row of --label-ranges. `last` is inclusive. A `series` of None is every series of the file."""

    start: Any
    last: Any
    label: ClassName | None
    series: str | None = None


@dataclass(frozen=True)
class LabelRanges:
    """Those of one file. `axis` is None for row numbers. Unless they are `of_this_file`, some are for all files."""

    ranges: tuple[Range, ...]
    axis: TimeAxis | None
    of_this_file: bool = False

    @property
    def by_rows(self) -> bool:
        return bool(self.ranges) and self.axis is None


@dataclass(frozen=True)
class SourceFile:
    """`name` is its series' name in the store, and `rank` sorts it among the sources of one run."""

    path: str
    name: str
    rank: tuple[int, ...]
    size: int
    modified: int
    labels_path: str | None = None
    ranges: LabelRanges | None = None


def describe(path: str, name: str, rank: tuple[int, ...], options: Options) -> SourceFile:
    labels = labels_path(path, options)
    path = locate(path, options.storage_options)
    size, modified = path.listed if isinstance(path, Url) and path.listed else stamp(path)
    return SourceFile(
        real_path(path), name, rank, size, modified, labels and locate(labels, options.storage_options)
    )


def exists(path: str) -> bool:
    return stamp(path) != (0, 0) if isinstance(path, Url) else os.path.exists(path)


def labels_path(path: str, options: Options) -> str | None:
    if options.labels_from is None:
        return None
    try:
        found = filled(options.labels_from, path)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ShardwinError(
            f"--labels-from {options.labels_from!r} may use {{stem}}, {{name}}, {{parent}} and {{dir}} only, "
            "or {name/old/new} to replace a part of one."
        ) from None
    # A relative path counts from the working folder or, failing that, from the source's own.
    beside = os.path.join(os.path.dirname(path), found)
    if is_url(found) or (is_url(beside) and not os.path.exists(found)):
        scheme, _, rest = (found if is_url(found) else beside).partition("://")
        return f"{scheme}://{posixpath.normpath(rest)}"
    return os.path.abspath(beside if os.path.exists(beside) and not os.path.exists(found) else found)


def natural_rank(name: str) -> tuple[int, ...]:
    """Whole numbers that sort as people sort names: "2.csv" before "10.csv"."""
    rank: list[int] = []
    for digits, other in re.findall(r"([0-9]+)|(.)", name.casefold(), re.DOTALL):
        rank += (ord("0"), int(digits)) if digits else (1 if other == "/" else ord(other),)
    return (*rank, 0, crc32c(name.encode(errors="surrogateescape")))


def stamp(path: str) -> tuple[int, int]:
    """Size, and the time of the last change; zeros if it cannot be read, which its reader then reports."""
    try:
        if isinstance(path, Url):
            return stamp_of(objects) if (objects := path.objects()) else (0, 0)
        states = [os.stat(file) for file in _files_of(path)]
    except (OSError, ShardwinError):
        return 0, 0
    return sum(state.st_size for state in states), max((state.st_mtime_ns for state in states), default=0)


def digest_of(path: str) -> int:
    """A checksum of the whole of a small file, and of 16 samples of a large one."""
    if isinstance(path, Url):
        with local_copy(path) as copy:
            return digest_of(copy)
    digest = 0
    files = _files_of(path)
    large = stamp(path)[0] > WHOLE_DIGEST_BYTES
    for name in files[:: max(len(files) // 16, 1)] if large else files:
        with open(name, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            step = max(size // 16 if large else 0, 2**20)
            for start in range(0, size, step):
                file.seek(start)
                digest = crc32c(file.read(2**16 if large else min(step, size - start)), digest)
    return digest


def _files_of(path: str) -> Sequence[str]:
    if not os.path.isdir(path):
        return [path, path.removesuffix(".dat") + ".hea"] if has_wfdb_header(path) else [path]
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)
