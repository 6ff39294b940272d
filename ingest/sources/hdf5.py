"""HDF5 files, which NetCDF-4, MATLAB 7.3 and pandas's HDF files also are."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.cf import ATTRIBUTES, DEFAULT_FILL, DEFAULT_FILLS, decoded_arrays, text_of
from shardwin.ingest.sources.layouts import array_table, named_attributes
from shardwin.ingest.sources.pandas_hdf import frames_table
from shardwin.ingest.sources.table import MAX_NESTING, SourceError, SourceTable, check_width, needing

_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_MOST_UNWRITTEN_BYTES = 2**30  # A tiny file could claim terabytes of missing values.
_OF_MATLAB = ("#refs#", "#subsystem#")


def open_hdf5(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("hdf5"):
        import h5py

        from shardwin.ingest.sources.bit_fields import Attributes
    file = stack.enter_context(h5py.File(path, "r"))
    nodes = dict(_nodes(file, "", [file.id]))
    check_width(len(nodes))
    groups = {"": file} | {key: node for key, node in nodes.items() if isinstance(node, h5py.Group)}
    datasets = {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}
    found = {
        key: node if isinstance(node, str) else _why_unreadable(node) or node
        for key, node in nodes.items()
        if key not in groups
    }
    if frames := {key: group for key, group in groups.items() if "pandas_type" in group.attrs}:
        return frames_table(frames, found, options)
    attributes = {
        key: _attributes(dataset, "_NCProperties" in file.attrs) for key, dataset in datasets.items()
    }
    attributes[""] = {"coordinates": Attributes(file).get("coordinates")}
    arrays = decoded_arrays(
        found, attributes, {key: _dimensions(key, each) for key, each in datasets.items()}
    )
    for key, group in groups.items():
        arrays = named_attributes(Attributes(group), key and f"{key}/", options) | arrays
    return array_table(arrays, options)


def _nodes(group: Any, prefix: str, seen: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield each group and dataset, or why it is not read. Links that could lead to other files are never followed."""
    import h5py

    from shardwin.ingest.sources.bit_fields import Dataset

    if prefix.count("/") > MAX_NESTING:
        raise SourceError(f"its groups are nested more than {MAX_NESTING} deep.")
    for name in (name for name in group if name not in _OF_MATLAB):
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield prefix + name, "is a link to another file, which is never followed. Ingest that file."
        elif isinstance(link, h5py.HardLink):
            node = group[name]
            if isinstance(node, h5py.Group) and node.id not in seen:
                seen.append(node.id)
                yield prefix + name, node
                yield from _nodes(node, f"{prefix}{name}/", seen)
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                if text_of(node.attrs.get("MATLAB_class")) == "char":
                    yield prefix + name, np.array("".join(map(chr, node[()].T.ravel())))
                elif not (text_of(node.attrs.get("NAME")) or "").startswith(_NO_VARIABLE):
                    yield prefix + name, Dataset(node.id, readonly=True)


def _dimensions(key: str, dataset: Any) -> list[str]:
    """NetCDF-4 keeps them as HDF5's dimension scales."""
    if len(dataset.shape) == 1 and text_of(dataset.attrs.get("CLASS")) == "DIMENSION_SCALE":
        return [key]
    if len(dataset.shape) not in (1, 2) or "DIMENSION_LIST" not in dataset.attrs:
        return []
    return [(axis[0].name or "").lstrip("/") if len(axis) else "" for axis in dataset.dims]


def _attributes(dataset: Any, is_netcdf: bool) -> dict[str, Any]:
    attributes = {name: dataset.attrs[name] for name in ATTRIBUTES if name in dataset.attrs}
    if _has_default_fill(dataset) or (is_netcdf and dataset.dtype.name in DEFAULT_FILLS):
        attributes[DEFAULT_FILL] = DEFAULT_FILLS[dataset.dtype.name]
    return attributes


def _has_default_fill(dataset: Any) -> bool:
    fill = DEFAULT_FILLS.get(dataset.dtype.name)
    return fill is not None and bool(dataset.fillvalue == fill)


def _marks_unwritten(dataset: Any) -> bool:
    """Whether what was never written reads as a value that means none, as it does in NetCDF."""
    if dataset.dtype.kind not in "iuf" or "_FillValue" not in dataset.attrs:
        return _has_default_fill(dataset)
    return bool(np.array_equal(np.ravel(dataset.attrs["_FillValue"]), [dataset.fillvalue], equal_nan=True))


def _why_unreadable(dataset: Any) -> str | None:
    import h5py

    if not isinstance(dataset, h5py.Dataset):
        return None
    if dataset.is_virtual or dataset.external:
        return "keeps its data in other files, which are never opened. Copy the data into this file."
    settings = dataset.id.get_create_plist()
    for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            return f"is compressed with {text_of(name)}, which h5py lacks. Save it with zlib, or pass a --reader."
    if dataset.chunks:
        chunks = math.prod(-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() == chunks
    else:
        written = dataset.id.get_storage_size() > 0 or not dataset.size
    is_small = dataset.size * dataset.dtype.itemsize < _MOST_UNWRITTEN_BYTES
    if not written and dataset.shape and not (is_small and _marks_unwritten(dataset)):
        return f"claims shape {dataset.shape}, but not all of it was written. Write it again."
    return None
