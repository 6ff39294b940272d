"""Sending a long file to the disk while it is still being written."""

import os
from contextlib import suppress
from typing import BinaryIO

STEP_BYTES = 2**23


class EarlyWriteback:
    """Left alone, the system would keep the disk idle until the file is synced. This makes nothing durable."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._written = 0
        self._sent = 0

    def write(self, data: bytes | memoryview, /) -> None:
        self._written += self._file.write(data)
        # Only whole steps are sent, so that no page is written twice.
        ready = self._written - self._written % STEP_BYTES
        if ready > self._sent and hasattr(os, "posix_fadvise"):
            self._file.flush()
            # On changed pages, Linux takes this advice by starting to write them. The sync reports any failure.
            with suppress(OSError):
                os.posix_fadvise(self._file.fileno(), self._sent, ready - self._sent, os.POSIX_FADV_DONTNEED)
            self._sent = ready
