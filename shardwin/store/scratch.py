"""Memory for the bytes that a read fetches beside the rows, or before it decodes them."""

import mmap
import threading

PAGE = 4096

_local = threading.local()


def scratch(size: int) -> memoryview:
    """Page-aligned memory of this thread's, valid until its next call."""
    if len(getattr(_local, "memory", b"")) <= size:
        room = size + size // 4 + PAGE
        _local.memory = memoryview(mmap.mmap(-1, room, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
    memory: memoryview = _local.memory
    return memory[:size]
