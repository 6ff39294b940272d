"""Reading source files: one module per format, each of which opens a file as a `SourceTable`."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrow import open_arrow, open_parquet
from shardwin.ingest.sources.hdf5 import open_hdf5
from shardwin.ingest.sources.npy import open_npy, open_npz
from shardwin.ingest.sources.pth import open_pth
from shardwin.ingest.sources.table import SourceError, SourceTable
from shardwin.ingest.sources.text.blocks import open_text
from shardwin.ingest.sources.urls import ZARR_MARKS, local_copy
from shardwin.ingest.sources.zarr import open_zarr

_Opener = Callable[[str, Options, ExitStack], SourceTable]

_PACKED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
_SUFFIXES: dict[str, _Opener] = {
    **dict.fromkeys((".pth", ".pt"), open_pth),
    ".npy": open_npy,
    ".npz": open_npz,
    **dict.fromkeys((".parquet", ".pq"), open_parquet),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), open_arrow),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), open_hdf5),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab", ".dat"), open_text),
}
_MAGIC: dict[bytes, _Opener] = {
    b"\x93NUMPY": open_npy,
    b"PAR1\x15": open_parquet,
    b"ARROW1\0": open_arrow,
    b"\x89HDF": open_hdf5,
}


def split_suffix(name: str) -> tuple[str, str]:
    """The stem and the format's suffix: ("a", ".csv") for "a.CSV.gz"."""
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in _PACKED:
        stem, suffix = os.path.splitext(stem)
    return stem, suffix.lower()


def is_source_name(name: str) -> bool:
    return split_suffix(name)[1] in _SUFFIXES


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ZARR_MARKS)


@contextmanager
def open_table(path: str, options: Options) -> Iterator[SourceTable]:
    """The one place where a source is opened. All that goes wrong in the block is a SourceError."""
    try:
        with ExitStack() as stack:
            path = stack.enter_context(local_copy(path))
            yield _opener(path)(path, options, stack)
    except (SourceError, ShardwinError):
        raise
    except OSError as error:
        raise SourceError(
            f"it cannot be read ({error.strerror or error}). Check or copy it again."
        ) from error
    except Exception as error:  # The parsers of damaged files raise all kinds.
        problem = f"{type(error).__name__}: {str(error)[:200]}"
        raise SourceError(f"it is damaged or cut short ({problem}). Copy or save it again.") from error


def _opener(path: str) -> _Opener:
    if os.path.isdir(path):
        return open_zarr
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise SourceError("it is a pipe or a device, and a source is read more than once. Save it to a file.")
    with open(path, "rb") as file:
        start = file.read(8)
    if not start:
        raise SourceError("it is empty.")
    by_name = _SUFFIXES.get(split_suffix(path)[1], open_text)
    if by_name is not open_text and path.lower().endswith(_PACKED):
        raise SourceError("only text is read from inside a compressed file. Unpack it.")
    return next((opener for magic, opener in _MAGIC.items() if start.startswith(magic)), by_name)
