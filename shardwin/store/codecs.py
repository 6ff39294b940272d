"""How a chunk is compressed."""

from typing import Any

import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

CODECS = ("none", "lz4", "zstd")
LEVELS = {"lz4": 5, "zstd": 3}


def encode(codec: str, rows: NDArray[Any]) -> bytes | memoryview:
    """The bytes of one C-contiguous chunk, without the checksum. With "none" they are a view."""
    if codec == "none":
        return rows.reshape(-1).view(np.uint8).data
    return bytes(blosc.compress(rows, codec.encode(), LEVELS[codec], blosc.SHUFFLE))


def decode(encoded: memoryview, out: memoryview) -> bool:
    """Decompress into `out`; False if the bytes are not a Blosc frame of just that size."""
    # Blosc trusts its header, and would read past the end of a shorter input.
    sizes = int.from_bytes(encoded[4:8], "little"), int.from_bytes(encoded[12:16], "little")
    if len(encoded) < 16 or sizes != (len(out), len(encoded)):
        return False
    try:
        blosc.decompress(encoded, out)
    except RuntimeError:
        return False
    return True
