"""Finding the source files, naming them, and telling whether one has changed."""

import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.options import Options
from shardwin.ingest.sources import is_source_name, is_zarr, split_suffix
from shardwin.ingest.urls import Url, as_path, expand, local_copy, locate, stamp_of
from shardwin.storage.access import Access, is_url
from shardwin.store.checksum import crc32c

if TYPE_CHECKING:
    from shardwin.ingest.ranges import Ranges

PathLike = str | os.PathLike[str]

WHOLE_DIGEST_BYTES = 2**26
_HIDDEN = (".", "__MACOSX", "~$")


@dataclass(frozen=True)
class Source:
    """`name` is its series' name in the store, and `rank` sorts it among the sources of one run."""

    path: str
    name: str
    rank: tuple[int, ...]
    size: int
    modified: int
    labels_path: str | None = None
    ranges: "Ranges | None" = None


def find_files(
    sources: PathLike | Iterable[PathLike], store: str, options: Options, notes: list[str]
) -> tuple[list[str], str]:
    """The absolute path of each file, once, and the deepest folder that holds all that was named."""
    named, folders = _expand(sources, options.storage_options), list[str]()
    files: dict[str, str] = {}
    passed_over: list[str] = []
    for path in named:
        if isinstance(path, Url):
            for folder, found in expand(path, options.storage_options, store):
                folders.append(as_path(folder))
                files |= {file: file for names, file in found if _is_wanted(names, file, passed_over)}
            continue
        is_folder = os.path.isdir(path) and not is_zarr(path)
        folders.append(path if is_folder else os.path.dirname(path))
        for file in _walk(path, os.path.realpath(store), passed_over) if is_folder else [path]:
            files.setdefault(os.path.realpath(file), file)
    others = [store, options.label_ranges, *(labels_path(file, options) for file in files.values())]
    for other in filter(None, others):
        files.pop(_real(other), None)
    if not files:
        seen = f" (only {listing(passed_over, 4)})" if passed_over else ""
        raise ShardwinError(
            f"There are no source files in {listing(named, 4)}{seen}. In a folder, files are recognised by "
            "suffixes such as .pth, .npy, .csv and .parquet; name others yourself, as in 'raw/*.log'."
        )
    if passed_over:
        notes.append(f"{len(passed_over)} files of unknown kinds are passed over: {listing(passed_over, 4)}.")
    return list(files.values()), os.path.commonpath(folders)


def describe(path: str, name: str, rank: tuple[int, ...], options: Options) -> Source:
    path, labels = locate(path, options.storage_options), labels_path(path, options)
    size, modified = path.listed if isinstance(path, Url) and path.listed else stamp(path)
    return Source(_real(path), name, rank, size, modified, labels and locate(labels, options.storage_options))


def exists(path: str) -> bool:
    return stamp(path) != (0, 0) if isinstance(path, Url) else os.path.exists(path)


def labels_path(path: str, options: Options) -> str | None:
    if options.labels_from is None:
        return None
    folder, name = os.path.split(path)
    fields = {"stem": split_suffix(name)[0], "name": name, "dir": folder, "parent": os.path.basename(folder)}
    try:
        found = options.labels_from.format(**fields)
    except (KeyError, IndexError, ValueError, AttributeError):
        raise ShardwinError(
            f"--labels-from {options.labels_from!r} may use {{stem}}, {{name}}, {{parent}} and {{dir}} only."
        ) from None
    # A relative path counts from the working folder or, failing that, from the source's own.
    beside = os.path.join(folder, found)
    if is_url(found) or (is_url(beside) and not os.path.exists(found)):
        scheme, _, rest = (found if is_url(found) else beside).partition("://")
        return f"{scheme}://{posixpath.normpath(rest)}"
    return os.path.abspath(beside if os.path.exists(beside) and not os.path.exists(found) else found)


def natural_rank(name: str) -> tuple[int, ...]:
    """Whole numbers that sort as people sort names: "2.csv" before "10.csv"."""
    rank: list[int] = []
    for digits, other in re.findall(r"([0-9]+)|(.)", name.casefold(), re.DOTALL):
        rank += (ord("0"), int(digits)) if digits else (1 if other == "/" else ord(other),)
    return (*rank, 0, crc32c(os.fsencode(name)))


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
    digest, files = 0, _files_of(path)
    large = stamp(path)[0] > WHOLE_DIGEST_BYTES
    for name in files[:: max(len(files) // 16, 1)] if large else files:
        with open(name, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            step = max(size // 16 if large else 0, 2**20)
            for start in range(0, size, step):
                file.seek(start)
                digest = crc32c(file.read(2**16 if large else step), digest)
    return digest


def _files_of(path: str) -> Sequence[str]:
    if not os.path.isdir(path):
        return [path]
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def _real(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def _is_wanted(names: Sequence[str], file: Url, passed_over: list[str]) -> bool:
    """Whether a file in a bucket is a source. `names` lead to it from a named folder, as in `_walk`."""
    if any(name.startswith(_HIDDEN) for name in names):
        return False
    if not (wanted := not names or file.is_folder or is_source_name(names[-1])):
        passed_over.append(names[-1])
    return wanted


def _expand(sources: Any, access: Access) -> list[str]:
    many = isinstance(sources, Iterable) and not isinstance(sources, str | bytes)
    paths: list[str] = []
    for source in sources if many else [sources]:
        if not isinstance(source, str | os.PathLike):
            raise ShardwinError(
                f"Sources are files, folders or patterns, not {type(source).__name__}. "
                "For arrays in memory, use shardwin.from_arrays."
            )
        if is_url(source):
            paths.append(locate(str(source), access))
            continue
        text = os.path.expanduser(source)
        found = [text] if os.path.exists(text) else sorted(glob.glob(text, recursive=True))
        if not found:
            raise ShardwinError(
                f"The source {printable(text)} does not exist or matches no file. Check the path."
            )
        paths += map(os.path.abspath, found)
    if not paths:
        raise ShardwinError("There are no sources. Name at least one file, folder or pattern.")
    return paths


def _walk(folder: str, store: str, passed_over: list[str], above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real == store or real in above:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise ShardwinError(f"Cannot list {printable(folder)}: {error.strerror}. Check its rights.") from None
    for entry in entries:
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir() and not is_zarr(entry.path):
            yield from _walk(entry.path, store, passed_over, (*above, real))
        elif entry.is_dir() or (is_source_name(entry.name) and (entry.is_file() or entry.is_symlink())):
            yield entry.path
        else:
            passed_over.append(entry.name)
