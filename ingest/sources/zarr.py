"""Zarr arrays and groups, of format 2 or 3."""

import json
from contextlib import ExitStack
from typing import Any

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable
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
    table = ArrayTable(
        {key: _why_unreadable(key, array, notes) or array for key, array in found.items()}, options
    )
    table.notes += notes
    return table


def _why_unreadable(key: str, array: Any, notes: list[str]) -> str | None:
    metadata = array.metadata.to_dict()
    codecs = [metadata.get(name) for name in ("codecs", "filters", "compressor")]
    if "pickle" in json.dumps(codecs, default=repr).lower():
        return "is stored with the pickle codec, which could run code. Save it with another."
    if "scale_factor" in array.attrs or "add_offset" in array.attrs:
        return "is packed with scale_factor or add_offset. Save it unpacked."
    share = array.nbytes_stored() / max(array.size * array.dtype.itemsize, 1)
    if array.size * array.dtype.itemsize > _MOSTLY_ABSENT_BYTES and share < 1e-5:
        return f"claims shape {array.shape}, but next to none of it was written. Write it again."
    if array.shape and array.nchunks_initialized < array.nchunks:
        notes.append(f"Some chunks of {key or 'the array'!r} are absent, and read as {array.fill_value}.")
    return None
