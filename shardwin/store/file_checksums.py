"""The checksums of a source that is read in place: at the edges of its units, and of the whole file."""

from array import array
from collections.abc import Callable

from shardwin import kernels
from shardwin.store.checksum import crc32c
from shardwin.store.links import SourceLink

_READ_BYTES = 2**22


class FileChecksums:
    """It goes through the file once. It takes what another reader has fetched anyway, and reads the rest itself.

    `read(offset, size)` gives bytes of the file. Only the geometry of `link` counts.
    """

    def __init__(self, link: SourceLink, chunk_rows: int, read: Callable[[int, int], memoryview]) -> None:
        self._link = link
        self._read = read
        self._unit_bytes = link.unit_rows(chunk_rows) * link.pitch
        self._rows_end = min(link.offset + link.rows * link.pitch, link.size)
        self._entries = array("I", [] if link.offset else [0])
        self._done = 0
        self._checksum = 0

    def offer(self, offset: int, data: memoryview) -> None:
        """The file's bytes from `offset` on."""
        self._catch_up(offset)
        self._add(data[self._done - offset :])

    def finish(self) -> tuple[int, bytes]:
        """The checksum of the whole file, and its entries for the table."""
        self._catch_up(self._link.size)
        return self._checksum, self._entries.tobytes()

    def _catch_up(self, offset: int) -> None:
        while self._done < offset:
            self._add(self._read(self._done, min(offset - self._done, _READ_BYTES)))

    def _add(self, data: memoryview) -> None:
        start = self._link.offset
        unit = self._unit_bytes
        while data:
            inside = self._done - start
            whole = min(len(data), self._rows_end - self._done) // unit * unit
            if kernels.engine and kernels.engine.HAS_CRC and inside >= 0 and not inside % unit and whole > 0:
                size = whole
                self._entries.frombytes(kernels.engine.running(data[:size], self._checksum, unit))
                self._checksum = self._entries[-1]
            else:
                edge = start if inside < 0 else min(self._done + unit - inside % unit, self._rows_end)
                size = min(len(data), edge - self._done) if edge > self._done else len(data)
                self._checksum = crc32c(data[:size], self._checksum)
                if self._done + size == edge:
                    self._entries.append(self._checksum)
            self._done += size
            data = data[size:]
