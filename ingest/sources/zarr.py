"""Zarr arrays and groups, of format 2 or 3."""

import base64
import json
import struct
from contextlib import ExitStack
from typing import Any

from shardwin.ingest.options import Options
from shardwin.ingest.sources.cf import decoded_arrays
from shardwin.ingest.sources.layouts import array_table, named_attributes
from shardwin.ingest.sources.table import MAX_NESTING, SourceError, SourceTable, check_width

# Zarr leaves out chunks that hold only the fill value, but hardly all those of an array this large.
_MOSTLY_ABSENT_BYTES = 2**30


def open_zarr(path: str, options: Options, stack: ExitStack) -> SourceTable:
    import zarr

    root = zarr.open(path, mode="r")
    if "shardwin" in root.attrs:
        raise SourceError("it is a shardwin store already. Open it with shardwin.open.")
    found: dict[str, Any] = {"": root}
    if isinstance(root, zarr.Group):
        members = sorted(root.members(max_depth=MAX_NESTING), key=lambda member: member[0])
        found = {key: node for key, node in members if isinstance(node, zarr.Array)}
    check_width(len(found))
    notes: list[str] = []
    attributes = {key: _attributes(array) for key, array in found.items()}
    attributes.setdefault("", {"coordinates": root.attrs.get("coordinates")})
    dimensions = {
        key: [f"{key[: key.rfind('/') + 1]}{name}" for name in _dimensions(found[key])] for key in found
    }
    found = {key: _why_unreadable(key, array, notes) or array for key, array in found.items()}
    arrays = decoded_arrays(found, attributes, dimensions)
    table = array_table(named_attributes(root.attrs, "", options) | arrays, options)
    table.notes += notes
    return table


def _dimensions(array: Any) -> list[str]:
    return list(
        array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None) or ()
    )


def _attributes(array: Any) -> dict[str, Any]:
    """xarray keeps _FillValue as the array's own fill value in format 2, and a float's as Base64 in format 3."""
    attributes = dict(array.attrs)
    if "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2 and array.fill_value is not None:
        attributes.setdefault("_FillValue", array.fill_value)
    if isinstance(attributes.get("_FillValue"), str) and array.dtype.kind == "f":
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(attributes["_FillValue"]))
    return attributes


def _why_unreadable(key: str, array: Any, notes: list[str]) -> str | None:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(name) for name in ("codecs", "filters", "compressor")]
    if "pickle" in json.dumps(codecs, default=repr).lower():
        return "is stored with the pickle codec, which could run code. Save it with another."
    share = array.nbytes_stored() / max(array.size * array.dtype.itemsize, 1)
    if array.size * array.dtype.itemsize > _MOSTLY_ABSENT_BYTES and share < 1e-5:
        return f"claims shape {array.shape}, but next to none of it was written. Write it again."
    if array.shape and array.nchunks_initialized < array.nchunks:
        notes.append(f"Some chunks of {key or 'the array'!r} are absent, and read as {array.fill_value}.")
    return None
