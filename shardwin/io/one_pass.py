"""Reading a large local file once, from several threads."""

import errno
import mmap
import os
import random
import weakref
from contextlib import ExitStack, suppress

import numpy as np
from numpy.typing import NDArray

from shardwin.io.files import fill, opened

_PAGE = 4096
_HUGE_PAGE = 2**21
_PROBES = 8


class OnePassFile(ExitStack):
    """An open file whose bytes are wanted once. Close it after the last read has ended.

    Unless the page cache has the file already, the disk writes straight into our memory, which leaves the cores
    free. That memory is recycled once its last view has died, since touching new memory costs more than the read.
    """

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._buffered = descriptor
        self._direct: int | None = None
        self._spare: list[mmap.mmap] = []
        with suppress(OSError, AttributeError):  # Only Linux can tell, and only of some file systems.
            path = f"/proc/self/fd/{descriptor}"
            if not _is_cached(path):
                self._direct = self.enter_context(opened(path, os.O_RDONLY | os.O_DIRECT))

    def read(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Return `size` bytes as a read-only array, or fewer at the end of the file."""
        skipped = offset % _PAGE
        memory = self._memory(size + 2 * _PAGE)
        pages = memoryview(memory)[: skipped + size + -(skipped + size) % _PAGE]
        got = self._fill(offset - skipped, pages)
        owner = np.frombuffer(memory, np.uint8)
        owner.flags.writeable = False
        weakref.finalize(owner, self._spare.append, memory).atexit = False
        return owner[skipped : min(got, skipped + size)]

    def _fill(self, offset: int, pages: memoryview) -> int:
        if (direct := self._direct) is not None:
            try:
                return fill(direct, offset, [pages])
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EFAULT):
                    raise
                self._direct = None
        return fill(self._buffered, offset, [pages])

    def _memory(self, size: int) -> mmap.mmap:
        with suppress(IndexError):
            if len(memory := self._spare.pop()) >= size:
                return memory
        memory = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError, AttributeError):
            memory.madvise(mmap.MADV_HUGEPAGE)  # The disk then gets a few long stretches to fill.
        return memory


def _is_cached(path: str) -> bool:
    """Return whether the page cache has most of a file.

    A probe that misses brings its page in, so each call must probe other pages.
    """
    hits = 0
    with opened(path) as descriptor:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        size = max(os.fstat(descriptor).st_size, 1)
        for _ in range(_PROBES):
            with suppress(BlockingIOError):
                hits += os.preadv(
                    descriptor, [bytearray(1)], random.SystemRandom().randrange(size), os.RWF_NOWAIT
                )
    return 2 * hits > _PROBES
