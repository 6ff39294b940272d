"""Finding the files that a command's paths, folders, patterns and URLs stand for."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.discover.files import PathLike, labels_path, real_path
from shardwin.ingest.options import Options
from shardwin.ingest.report import Messages
from shardwin.ingest.sources import is_source_name, is_zarr
from shardwin.ingest.sources.urls import Url, as_path, expand, locate
from shardwin.storage.access import Access, is_url

_HIDDEN = (".", "__MACOSX", "~$")


def find_files(
    sources: PathLike | Iterable[PathLike], store: str, options: Options, messages: Messages
) -> tuple[list[str], str]:
    """The absolute path of each file, once, and the deepest folder that holds all that was named."""
    named = _expand(sources, options.storage_options)
    folders = list[str]()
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
    # The store and the labels may lie among the sources.
    others = [store, options.label_ranges, *(labels_path(file, options) for file in files.values())]
    for other in filter(None, others):
        files.pop(real_path(other), None)
    if not files:
        seen = f" (only {listing(passed_over, 4)})" if passed_over else ""
        raise ShardwinError(
            f"There are no source files in {listing(named, 4)}{seen}. In a folder, files are recognised by "
            "suffixes such as .pth, .npy, .csv and .parquet; name others yourself, as in 'raw/*.log'."
        )
    if passed_over:
        messages.note(
            f"{len(passed_over)} files of unknown kinds are passed over: {listing(passed_over, 4)}."
        )
    return list(files.values()), os.path.commonpath(folders)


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
