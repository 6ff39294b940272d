"""Finding the files that a command's paths, folders, patterns and URLs stand for, and stamping each one.

A stamp shows later whether the file has changed.
"""

import glob
import os
import posixpath
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.ingest.options import Options
from shardwin.ingest.report import Messages
from shardwin.ingest.sources import is_further_source_name, is_source_name, is_zarr, wfdb_companions
from shardwin.ingest.sources.paths import filled
from shardwin.ingest.sources.urls import Url, as_path, expand, local_copy, locate, stamp_of
from shardwin.ingest.sources.wfdb import has_wfdb_header
from shardwin.io.access import Access, is_url
from shardwin.store.checksum import crc32c
from shardwin.store.schema import ClassName, TimeAxis

PathLike = str | os.PathLike[str]

WHOLE_DIGEST_BYTES = 2**26

# Spark and Delta Lake keep Parquet files of their own in the last two.
_HIDDEN = (".", "__MACOSX", "~$", "_temporary", "_delta_log")
_USUAL, _FURTHER, _UNKNOWN = range(3)


@dataclass(frozen=True)
class Range:
    """A row of --label-ranges. `last` is inclusive. A `series` of None is every series of the file."""

    start: Any
    last: Any
    label: ClassName | None
    series: str | None = None


@dataclass(frozen=True)
class LabelRanges:
    """The label ranges of one file.

    `axis` is None for row numbers. Unless the ranges are `of_this_file`, some of them are for all files.
    """

    ranges: tuple[Range, ...]
    axis: TimeAxis | None
    of_this_file: bool = False

    @property
    def by_rows(self) -> bool:
        return bool(self.ranges) and self.axis is None


@dataclass(frozen=True)
class SourceFile:
    """One file to ingest. `name` is its series' name in the store, and `rank` sorts it among the sources of one run."""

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
    places = [place for place in (found, beside) if os.path.exists(place)]
    for pattern in (found, beside) if not places and {"*", "?"} & set(options.labels_from) else ():
        if len(places := places or sorted(glob.glob(pattern.replace("[", "[[]")))) > 1:
            raise ShardwinError(
                printable(f"--labels-from matches {listing(places, 4)} for {path}. Make it match only one.")
            )
    return os.path.abspath(places[0] if places else found)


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
        return [path, os.path.splitext(path)[0] + ".hea"] if has_wfdb_header(path) else [path]
    return sorted(os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)


def real_path(path: str) -> str:
    return path if is_url(path) else os.path.realpath(path)


def find_files(
    sources: PathLike | Iterable[PathLike], store: str, options: Options, messages: Messages
) -> tuple[list[str], str]:
    """The absolute path of each file, once, and the deepest folder that holds all that was named."""
    named = _expand(sources, options.storage_options)
    folders = list[str]()
    files: dict[str, str] = {}
    met: set[str] = set()  # In a folder, and not named.
    for path in named:
        for folder, found in _files_in(path, store, options):
            folders.append(folder)
            for file, is_named in found:
                real = real_path(file)
                if is_named:
                    met.discard(real)
                elif real not in files:
                    met.add(real)
                files.setdefault(real, file)
    ranks = {key: _rank(file, options) if key in met else _USUAL for key, file in files.items()}
    known = [file for key, file in files.items() if ranks[key] != _UNKNOWN]
    # The store, the labels and the metadata may lie among the sources.
    others = [store, options.label_ranges, options.metadata, *(labels_path(file, options) for file in known)]
    for other in filter(None, others + [each for file in known for each in wfdb_companions(file)]):
        files.pop(real_path(other), None)
    wanted = min([ranks[key] for key in files if key in met] + [_FURTHER])
    passed_over = [key for key in files if ranks[key] > wanted]
    unknown = [os.path.basename(files[key]) for key in passed_over if ranks[key] == _UNKNOWN]
    further = [os.path.basename(files[key]) for key in passed_over if ranks[key] == _FURTHER]
    if len(passed_over) == len(files):
        seen = f" (only {listing(unknown, 4)})" if unknown else ""
        raise ShardwinError(
            f"There are no source files in {listing(named, 4)}{seen}. In a folder, files are recognised by "
            "suffixes such as .pth, .npy, .csv and .parquet; name others yourself, as in 'raw/*.log', "
            "or pass a --reader."
        )
    if unknown:
        messages.note(f"{len(unknown)} files of unknown kinds are passed over: {listing(unknown, 4)}.")
    if further:
        doubt = (
            f"{len(further)} files are passed over, since there are also sources of the usual formats, "
            f"such as .pth or .csv: {listing(further, 4)}. "
            f"If they are sources, name them, as in 'raw/*{os.path.splitext(further[0])[1]}'."
        )
        warnings.warn(printable(doubt), ShardwinWarning, stacklevel=4)
    return [file for key, file in files.items() if ranks[key] <= wanted], os.path.commonpath(folders)


def _files_in(path: str, store: str, options: Options) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
    """Yield each thing that `path` names: its folder, and its files, each with whether it is itself named."""
    if isinstance(path, Url):
        for folder, found in expand(path, options.storage_options, store):
            shown = [(names, file) for names, file in found if not any(n.startswith(_HIDDEN) for n in names)]
            yield as_path(folder), [(file, not names) for names, file in shown]
    elif os.path.isdir(path) and not is_zarr(path):
        yield path, [(file, False) for file in _walk(path, os.path.realpath(store))]
    else:
        signals = path.removesuffix(".hea") + ".dat"  # A WFDB record is one source by either name.
        is_header = path.endswith(".hea") and not options.reader and os.path.isfile(signals)
        yield os.path.dirname(path), [(signals if is_header else path, True)]


def _rank(file: str, options: Options) -> int:
    """Return how surely a file that lies in a named folder is a source."""
    if file.is_folder if isinstance(file, Url) else os.path.isdir(file):
        return _USUAL
    if not is_url(file) and not os.path.isfile(file) and not os.path.islink(file):
        return _UNKNOWN
    if options.reader or is_source_name(file):
        return _USUAL
    return _FURTHER if is_further_source_name(file) else _UNKNOWN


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


def _walk(folder: str, store: str, above: tuple[str, ...] = ()) -> Iterator[str]:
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
            yield from _walk(entry.path, store, (*above, real))
        else:
            yield entry.path
