"""HDF5 files."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable
from shardwin.ingest.sources.table import MAX_NESTING, SourceError, SourceTable, check_width


def open_hdf5(path: str, options: Options, stack: ExitStack) -> SourceTable:
    try:
        import h5py
    except ImportError:
        raise SourceError("HDF5 files need h5py: pip install 'shardwin[hdf5]'.") from None
    file = stack.enter_context(h5py.File(path, "r"))
    found = dict(_datasets(file, "", [file.id]))
    check_width(len(found))
    return ArrayTable(found, options)


def _datasets(group: Any, prefix: str, seen: list[Any]) -> Iterator[tuple[str, Any]]:
    """Each dataset, or why it is not read. Links that could lead to other files are never followed."""
    import h5py

    if prefix.count("/") > MAX_NESTING:
        raise SourceError(f"its groups are nested more than {MAX_NESTING} deep.")
    if "pandas_type" in group.attrs:
        raise SourceError("it is a pandas HDFStore, whose columns are packed. Save it with to_parquet.")
    for name in group:
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            yield prefix + name, "is a link to another file, which is never followed. Ingest that file."
        elif isinstance(link, h5py.HardLink):
            node = group[name]
            if isinstance(node, h5py.Group) and node.id not in seen:
                seen.append(node.id)
                yield from _datasets(node, f"{prefix}{name}/", seen)
            elif isinstance(node, h5py.Dataset) and node.shape is not None:
                yield prefix + name, _why_unreadable(node) or node


def _why_unreadable(dataset: Any) -> str | None:
    if dataset.is_virtual or dataset.external:
        return "keeps its data in other files, which are never opened. Copy the data into this file."
    if "scale_factor" in dataset.attrs or "add_offset" in dataset.attrs:
        return "is packed with scale_factor or add_offset. Save it unpacked."
    if dataset.chunks:
        chunks = math.prod(-(-n // size) for n, size in zip(dataset.shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() == chunks
    else:
        written = dataset.id.get_storage_size() > 0 or not dataset.size
    if not written:
        return f"claims shape {dataset.shape}, but not all of it was written. Write it again."
    return None
