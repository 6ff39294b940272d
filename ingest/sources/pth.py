"""PyTorch's .pth and .pt files, in the zip format and the legacy one.

They are read without torch: `torch.load` can map only uncompressed zips, and takes all others into memory.
"""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import Array
from shardwin.ingest.sources.pickles import NumpyRef, TensorRef, load
from shardwin.ingest.sources.regions import Region, RegionArray, member_region
from shardwin.ingest.sources.table import MAX_COLUMNS, MAX_NESTING, SourceError, SourceTable

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

_Content = tuple[Any, Callable[[str], Region], str]
"""The unpickled object, the bytes of a storage by its key, and their byte order."""


def open_pth(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    content, region, order = _zipped(file, stack) if is_zip else _legacy(file)
    arrays: dict[str, Array] = {}
    for count, (key, leaf) in enumerate(_leaves(content, "", 0)):
        if count > MAX_COLUMNS:
            raise SourceError(f"it holds more than {MAX_COLUMNS:,} arrays. Stack them into one.")
        if key in arrays:
            raise SourceError(f"it has two entries called {key!r}. Rename one.")
        arrays[key] = _tensor(leaf, region(leaf.storage.key), order) if isinstance(leaf, TensorRef) else leaf
    return array_table(arrays, options)


def _zipped(file: IO[bytes], stack: ExitStack) -> _Content:
    archive = stack.enter_context(zipfile.ZipFile(file))
    names = archive.namelist()
    folder = next((name[:-8] for name in names if name.rpartition("/")[2] == "data.pkl"), None)
    if folder is None:
        raise SourceError("it is a zip file, but not one that torch.save wrote.")

    def member(name: str) -> IO[bytes]:
        if archive.getinfo(folder + name).CRC:
            return stack.enter_context(archive.open(folder + name))
        # torch can be told to write zeros for checksums, which zipfile would take for damage.
        region = member_region(file, archive, folder + name, stack)
        return io.BytesIO(region.read(0, region.size).tobytes())

    order = ">" if f"{folder}byteorder" in names and member("byteorder").read(3) == b"big" else "<"
    content, _ = load(member("data.pkl"))
    return content, lambda key: member_region(file, archive, f"{folder}data/{key}", stack), order


def _legacy(file: IO[bytes]) -> _Content:
    """Five pickles, and then each storage behind its number of values."""
    if file.read(1) != b"\x80" or file.seek(0) or load(file)[0] != _LEGACY_MAGIC:
        raise SourceError("it is not a file that torch.save wrote.")
    load(file)  # The protocol's version.
    load(file)  # The saving machine. Storages are little-endian whatever it says.
    content, storages = load(file)
    keys, _ = load(file)
    regions = {}
    total = os.fstat(file.fileno()).st_size
    for key in keys:
        size = int.from_bytes(file.read(8), "little") * _stored_dtype(storages[key].dtype, "<").itemsize
        if file.tell() + size > total:
            raise SourceError(
                "it claims more data than it has. The file is cut short: copy or save it again."
            )
        regions[key] = Region(file, file.tell(), size)
        file.seek(size, os.SEEK_CUR)
    return content, regions.__getitem__, "<"


def _leaves(node: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Every tensor and array, under keys such as "x", "0" or "train/x". All else is a scalar."""
    if depth > MAX_NESTING:
        raise SourceError(f"it is nested more than {MAX_NESTING} deep. Save the arrays in a flat dict.")
    if isinstance(node, TensorRef | np.ndarray | NumpyRef):
        yield key, node.array if isinstance(node, NumpyRef) else node
    elif isinstance(node, list | tuple) and all(isinstance(v, int | float | str | None) for v in node):
        yield key, np.array(node, object if None in node else None)
    elif isinstance(node, dict | list | tuple) and node:
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{key}/{name}" if key else str(name), depth + 1)
    else:
        yield key, np.array(node if isinstance(node, int | float | str) else None)


def _tensor(tensor: TensorRef, region: Region, order: str) -> Array:
    dtype = _stored_dtype(tensor.dtype, order)
    strides = tuple(stride * dtype.itemsize for stride in tensor.strides)
    offset = tensor.offset * dtype.itemsize
    return RegionArray(region, offset, dtype, tensor.shape, strides, tensor.dtype == "bfloat16")


def _stored_dtype(name: str, order: Any) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype("uint16" if name == "bfloat16" else name).newbyteorder(order)
    if dtype.kind not in "biuf":
        raise SourceError(f"it holds a tensor of {name!r}. Convert it to float32.")
    return dtype
