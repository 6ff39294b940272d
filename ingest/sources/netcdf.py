"""NetCDF's classic format. NetCDF-4 is HDF5."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.cf import ATTRIBUTES, DEFAULT_FILL, DEFAULT_FILLS, decoded_arrays
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import Array, LazyArray
from shardwin.ingest.sources.table import SourceError, SourceTable, needing


def open_netcdf(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("netcdf"):
        from scipy.io import netcdf_file
    handle = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if handle.peek(4)[:4] not in (b"CDF\x01", b"CDF\x02"):
        raise SourceError("it is neither classic NetCDF nor NetCDF-4. Convert it with `nccopy -k nc4`.")
    file = stack.enter_context(netcdf_file(handle, mmap=True))
    names = list(file.variables)
    dimensions = {name: file.variables[name].dimensions for name in names}
    attributes = {name: _attributes(file.variables[name]) for name in names}
    attributes[""] = {"coordinates": getattr(file, "coordinates", None)}
    return array_table(
        decoded_arrays({name: _array(file, name) for name in names}, attributes, dimensions), options
    )


def _attributes(variable: Any) -> dict[str, Any]:
    fill = DEFAULT_FILLS.get(variable.data.dtype.name)
    default = {DEFAULT_FILL: fill} if fill else {}
    return default | {name: getattr(variable, name) for name in ATTRIBUTES if hasattr(variable, name)}


def _array(file: Any, name: str) -> Array:
    """Return a variable as an array that holds no view of the file's map, which could not be closed under one."""
    data = file.variables[name].data
    if data.dtype.kind == "S" and data.ndim:  # Strings are rows of characters.
        return LazyArray(data.shape[:-1], np.dtype(f"S{data.shape[-1]}"), partial(_strings, file, name))
    return LazyArray(data.shape, data.dtype, lambda rows: np.array(file.variables[name].data[rows]))


def _strings(file: Any, name: str, rows: Any) -> Any:
    characters = np.array(file.variables[name].data[rows], order="C")
    return characters.view(f"S{characters.shape[-1]}")[..., 0]
