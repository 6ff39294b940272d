"""How a chunk is compressed and decoded."""

import ctypes
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from shardwin.store.schema import ArraySpec


@dataclass(frozen=True)
class Compression:
    """Blosc's settings, as Zarr names them. `by_column`: a chunk is transposed first."""

    compressor: str
    level: int
    shuffle: str = "shuffle"
    by_column: bool = False


COMPRESSIONS = {
    "lz4": Compression("lz4", 5),
    "zstd": Compression("zstd", 3),
    "zstd-columns": Compression("zstd", 3, "bitshuffle", by_column=True),
}
CODECS = ("none", *COMPRESSIONS)

_SHUFFLES = {"shuffle": blosc.SHUFFLE, "bitshuffle": blosc.BITSHUFFLE}


def encode(codec: str, rows: NDArray[Any]) -> bytes | memoryview:
    """The bytes of one chunk, without the checksum. With "none" they are a view of contiguous rows."""
    if codec == "none":
        return np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data
    how = COMPRESSIONS[codec]
    values = np.ascontiguousarray(rows.T if how.by_column else rows)
    return bytes(blosc.compress(values, how.compressor.encode(), how.level, _SHUFFLES[how.shuffle]))


def decode(spec: ArraySpec, encoded: memoryview, out: memoryview) -> bool:
    """Decompress one chunk into `out`; False if the bytes are not a Blosc frame of just that size."""
    if not COMPRESSIONS[spec.codec].by_column:
        return _decompress(encoded, out)
    rows = np.frombuffer(out, spec.dtype).reshape(spec.chunk_rows, *spec.row_shape)
    columns = np.empty(rows.T.shape, spec.dtype)
    if not _decompress(encoded, columns.data.cast("B")):
        return False
    np.copyto(rows, columns.T)
    return True


def _decompress(encoded: memoryview, out: memoryview) -> bool:
    # Blosc trusts its header, and would read past the end of a shorter input.
    sizes = int.from_bytes(encoded[4:8], "little"), int.from_bytes(encoded[12:16], "little")
    if len(encoded) < 16 or sizes != (len(out), len(encoded)):
        return False
    try:
        blosc.decompress(encoded, out)
    except RuntimeError:
        return False
    return True


# The address of C-Blosc's decoder, which lets the compiled engine decode chunks without the GIL.
#
# numcodecs contains or links C-Blosc, but does not promise that its functions can be found from outside. Where they
# cannot, the address is 0, and Python decodes the chunks.


@cache
def decoder_address() -> int:
    try:
        return ctypes.cast(ctypes.CDLL(blosc.__file__).blosc_decompress_ctx, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
