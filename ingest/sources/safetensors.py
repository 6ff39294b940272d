"""safetensors files: a JSON header, and the tensors' plain bytes. Their own library gives NumPy no bfloat16."""

import json
import math
import os
from contextlib import ExitStack
from typing import IO, Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table, named_attributes
from shardwin.ingest.sources.lazy import Array
from shardwin.ingest.sources.regions import Region, RegionArray
from shardwin.ingest.sources.table import SourceError, SourceTable, check_width

_MAX_HEADER_BYTES = 10**8
_DTYPES = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": "<u2",
    "BOOL": "?",
}


def open_safetensors(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    length = int.from_bytes(file.read(8), "little")
    if 8 + length > min(os.fstat(file.fileno()).st_size, _MAX_HEADER_BYTES):
        raise SourceError(f"its header claims to be {length:,} bytes long. Copy or save it again.")
    entries = json.loads(file.read(length))
    metadata = entries.pop("__metadata__", None) or {}
    check_width(len(entries))
    found = {name: _tensor(file, 8 + length, entry) for name, entry in entries.items()}
    return array_table(named_attributes(metadata, "", options) | found, options)


def _tensor(file: IO[bytes], origin: int, entry: dict[str, Any]) -> Array | str:
    if entry["dtype"] not in _DTYPES:
        return f"is a tensor of {entry['dtype']}. Convert it to float32."
    dtype = np.dtype(_DTYPES[entry["dtype"]])
    shape = tuple(map(int, entry["shape"]))
    start, stop = map(int, entry["data_offsets"])
    if start < 0 or stop - start != math.prod(shape) * dtype.itemsize:
        raise SourceError("its header is damaged. Save it again.")
    if origin + stop > os.fstat(file.fileno()).st_size:
        raise SourceError("it is cut short. Copy or save it again.")
    strides = tuple(math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return RegionArray(
        Region(file, origin + start, stop - start), 0, dtype, shape, strides, entry["dtype"] == "BF16"
    )
