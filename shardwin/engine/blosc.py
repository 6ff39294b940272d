"""The address of C-Blosc's decoder, which lets the compiled engine decode chunks without the GIL.

numcodecs contains or links C-Blosc, but does not promise that its functions can be found from outside. Where they
cannot, the address is 0, and Python decodes the chunks.
"""

import ctypes
from functools import cache

from numcodecs import blosc


@cache
def decoder_address() -> int:
    try:
        return ctypes.cast(ctypes.CDLL(blosc.__file__).blosc_decompress_ctx, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0
