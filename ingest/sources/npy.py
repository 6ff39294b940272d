"""NumPy's .npy and .npz files."""

import io
import math
import os
import zipfile
from contextlib import ExitStack

import numpy as np
from numpy.lib import format as npy_format

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import Array
from shardwin.ingest.sources.regions import Region, RegionArray, member_region
from shardwin.ingest.sources.table import SourceError, SourceTable, check_width

_MAX_HEADER_BYTES = 2**22
_PICKLED = (
    "holds pickled Python objects, which could run code and are never loaded. "
    "Save numbers, or strings with astype(str)."
)


def open_npy(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    array = _array(Region(file, 0, os.fstat(file.fileno()).st_size))
    if options.label_every and not isinstance(array, str) and not array.shape:  # A file of just one label.
        array = np.asarray(array[()]).reshape(1)
    return array_table({"": array}, options)


def open_npz(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    archive = stack.enter_context(zipfile.ZipFile(file))
    names = [name for name in archive.namelist() if name.endswith(".npy")]
    check_width(len(names))
    found = {name[:-4]: _array(member_region(file, archive, name, stack)) for name in names}
    return array_table(found, options)


def _array(region: Region) -> Array | str:
    """Return the array in a region of a file, or why it is not read."""
    start = region.read(0, min(12, region.size)).tobytes()
    if not start.startswith(npy_format.MAGIC_PREFIX) or len(start) < 12:
        raise SourceError("it does not begin as a .npy file does. Save it again with numpy.save.")
    lead = 10 if start[6] == 1 else 12
    end = lead + int.from_bytes(start[8:lead], "little")
    if end > min(region.size, _MAX_HEADER_BYTES):
        raise SourceError(f"its header claims to be {end:,} bytes long. Save it again.")
    header = region.read(lead, end - lead).tobytes()
    if start[6] >= 3:  # Version 3 differs only in its encoding, and has no public reader.
        header = header.decode().encode("ascii", "backslashreplace")
    shape, fortran, dtype = npy_format.read_array_header_2_0(
        io.BytesIO(len(header).to_bytes(4, "little") + header), _MAX_HEADER_BYTES
    )
    if dtype.hasobject:
        return _PICKLED
    inner = [shape[:axis] if fortran else shape[axis + 1 :] for axis in range(len(shape))]
    strides = tuple(math.prod(lengths) * dtype.itemsize for lengths in inner)
    return RegionArray(region, end, np.dtype(dtype), shape, strides)
