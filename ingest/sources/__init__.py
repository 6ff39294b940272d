"""Reading source files: one module per format, each of which opens a file as a `SourceTable`."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrow import open_arrow, open_parquet
from shardwin.ingest.sources.edf import edf_annotations, open_edf
from shardwin.ingest.sources.hdf5 import open_hdf5
from shardwin.ingest.sources.matlab import open_matlab
from shardwin.ingest.sources.netcdf import open_netcdf
from shardwin.ingest.sources.npy import open_npy, open_npz
from shardwin.ingest.sources.objects import open_with_reader
from shardwin.ingest.sources.paths import PACKED, add_path_columns
from shardwin.ingest.sources.paths import split_suffix as split_suffix
from shardwin.ingest.sources.pth import open_pth
from shardwin.ingest.sources.renaming import rename_columns
from shardwin.ingest.sources.safetensors import open_safetensors
from shardwin.ingest.sources.signals import Annotations
from shardwin.ingest.sources.table import SourceError, SourceTable, blaming_the_file, explaining_the_system
from shardwin.ingest.sources.text.blocks import open_text
from shardwin.ingest.sources.text.ts import open_ts, open_tsf
from shardwin.ingest.sources.urls import ZARR_MARKS, local_copy
from shardwin.ingest.sources.wav import open_wav
from shardwin.ingest.sources.wfdb import (
    SIGNAL_SUFFIXES,
    has_wfdb_header,
    is_annotation_file,
    open_wfdb,
    wfdb_annotations,
)
from shardwin.ingest.sources.xlsx import open_xlsx
from shardwin.ingest.sources.zarr import open_zarr

_Opener = Callable[[str, Options, ExitStack], SourceTable]

_USUAL: dict[str, _Opener] = {
    **dict.fromkeys((".pth", ".pt"), open_pth),
    ".npy": open_npy,
    ".npz": open_npz,
    **dict.fromkeys((".parquet", ".pq"), open_parquet),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), open_arrow),
    **dict.fromkeys((".h5", ".hdf5", ".hdf"), open_hdf5),
    **dict.fromkeys((".csv", ".tsv", ".txt", ".tab", ".dat"), open_text),
}
# Beside files of the usual kinds, these are more often their description or their raw form than more sources.
_FURTHER: dict[str, _Opener] = {
    ".safetensors": open_safetensors,
    ".mat": open_matlab,
    **dict.fromkeys((".nc", ".nc4", ".cdf"), open_netcdf),
    **dict.fromkeys((".edf", ".bdf"), open_edf),
    **dict.fromkeys((".wav", ".flac"), open_wav),
    **dict.fromkeys((".xlsx", ".xlsm"), open_xlsx),
    ".ts": open_ts,
    ".tsf": open_tsf,
}
_MAGIC: dict[bytes, _Opener] = {
    b"\x93NUMPY": open_npy,
    b"PAR1\x15": open_parquet,
    b"ARROW1\0": open_arrow,
    b"\x89HDF": open_hdf5,
    b"MATLAB 5.0 MAT": open_matlab,
    b"MATLAB 7.3 MAT": open_matlab,
    b"CDF\x01": open_netcdf,
    b"CDF\x02": open_netcdf,
}
_OF_WFDB: dict[str, _Opener] = {".hea": open_wfdb}


def is_source_name(name: str) -> bool:
    return split_suffix(name)[1] in _USUAL


def is_further_source_name(name: str) -> bool:
    """Whether it is a source in a folder that has none by `is_source_name`."""
    return split_suffix(name)[1] in _FURTHER


def wfdb_companions(path: str) -> list[str]:
    """The files that are read with this one, and so are no sources beside it."""
    record, suffix = os.path.splitext(path)
    return [f"{record}.hea", f"{record}.atr"] if suffix in SIGNAL_SUFFIXES else []


def open_annotations(path: str, source: Callable[[], SourceTable], options: Options) -> Annotations | None:
    """Return the annotations in a file of labels, in the rows of their source. A table of labels gives None."""
    suffix = split_suffix(path)[1]
    is_edf = _FURTHER.get(suffix) is open_edf
    if not is_edf and (suffix in _USUAL | _FURTHER or suffix == ".zarr" or path.lower().endswith(PACKED)):
        return None
    with blaming_the_file(), local_copy(path) as local:
        if is_edf and _opener(local) is open_edf:
            return edf_annotations(local, source())
        if suffix and os.path.isfile(local) and is_annotation_file(local):
            # Raw numbers may end with zeros too, so something else must show that this is WFDB.
            table = source()
            has_header = os.path.isfile(f"{os.path.splitext(local)[0]}.hea")
            if suffix == ".atr" or has_header or table.frame_rate or table.begins:
                return wfdb_annotations(local, table, options)
    return None


def may_be_text(path: str) -> bool:
    """Whether a file's name suggests text."""
    opener = (_USUAL | _FURTHER | _OF_WFDB).get(split_suffix(path)[1], open_text)
    return opener in (open_text, open_xlsx, open_ts, open_tsf) and not os.path.isdir(path)


def is_zarr(path: str) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in ZARR_MARKS)


@contextmanager
def open_table(path: str, options: Options) -> Iterator[SourceTable]:
    """Open a source. Whatever is wrong with it, then or later, is a SourceError."""
    with explaining_the_system(), ExitStack() as stack:
        with blaming_the_file():
            local = stack.enter_context(local_copy(path))
            table = (open_with_reader if options.reader else _opener(local))(local, options, stack)
        if options.series_from not in (None, "columns") and table.id_column is None:
            raise SourceError(
                f"--series-from {options.series_from} does not apply to its format. Leave that out, and pass "
                "--series if a column tells its series apart."
            )
        add_path_columns(table, path, options)
        if options.rename:
            rename_columns(table, options)
        yield table


def _opener(path: str) -> _Opener:
    if os.path.isdir(path):
        return open_zarr
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise SourceError("it is a pipe or a device, and a source is read more than once. Save it to a file.")
    with open(path, "rb") as file:
        start = file.read(512)
    if not start:
        raise SourceError("it is empty.")
    suffix = split_suffix(path)[1]
    if suffix == ".atr":
        raise SourceError("it has a WFDB record's annotations. Name it in --labels-from, as in '{stem}.atr'.")
    if suffix == ".hea" or has_wfdb_header(path):
        return open_wfdb
    by_name = (_USUAL | _FURTHER | _OF_WFDB).get(suffix, open_text)
    if by_name in (open_ts, open_tsf):
        return by_name
    if suffix in _FURTHER and b"\0" not in start and b"\n" in start[:256]:
        by_name = open_text  # Programs also give these suffixes to their text exports.
    if by_name is not open_text and path.lower().endswith(PACKED):
        raise SourceError("only text is read from inside a compressed file. Unpack it.")
    return next((opener for magic, opener in _MAGIC.items() if start.startswith(magic)), by_name)
