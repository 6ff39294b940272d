"""A text file as blocks of whole lines: unpacked, and with one kind of line end."""

import bz2
import gzip
import io
import lzma
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.ingest.sources.table import SourceError
from shardwin.ingest.sources.text.encoding import require_text, wide_encoding

BLOCK_BYTES = 2**22
MAX_LINE_BYTES = 2**24
_ESTIMATE_STEP_BYTES = 2**15
_ESTIMATE_MIN_BYTES = 2**20
_ESTIMATE_MAX_BYTES = 2**24

# Matches up to a quote that is never closed. Only one at the start of a cell opens: not that in `5" pipe`.
_CLOSED = re.compile(rb'(?:[^"]++|(?<=[^\n,;|\t ])"|"(?:[^"]++|"")*+")*+')


class Lines:
    """One pass over a file. Blocks are UTF-8, or a Windows code page if the file names no encoding."""

    def __init__(self, path: str, encoding: str | None, stack: ExitStack) -> None:
        self._raw = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        stream = io.BufferedReader(unpacked(self._raw, stack))
        start = stream.peek(4096)[:4096]
        self.encoding = encoding or wide_encoding(start)
        if not self.encoding:
            require_text(start)
        self._stream = stack.enter_context(stream)
        self._text = stack.enter_context(io.TextIOWrapper(stream, self.encoding)) if self.encoding else None
        self._bytes_out = 0

    def estimate_size(self) -> float:
        """The bytes in all blocks of the file. It reads on a little, so it ends the pass.

        Decompressors read far ahead. How much of the file the text so far took is known only when they ask for more.
        """
        while True:
            taken = self._raw.tell()
            if not self._read(_ESTIMATE_STEP_BYTES):
                return self._bytes_out
            asked_for_more = self._raw.tell() > taken
            if self._bytes_out >= (_ESTIMATE_MIN_BYTES if asked_for_more else _ESTIMATE_MAX_BYTES):
                return os.path.getsize(self._raw.name) * self._bytes_out / taken

    def blocks(self, size: int, has_quotes: bool = True) -> Iterator[bytes]:
        """Yield blocks of about `size` bytes. Each ends with a line end that is not inside quotes."""
        held = b""
        line = 1
        while data := self._read(size):
            held += data
            cut = _last_line_end(held) if has_quotes else held.rfind(b"\n") + 1
            if len(held) - cut > MAX_LINE_BYTES:
                raise SourceError(
                    f"a line from line {line} on is longer than the limit of {MAX_LINE_BYTES >> 20} MiB, "
                    "or a quote in it is never closed."
                )
            if cut:
                block = held[:cut]
                held = held[cut:]
                line += line_count(block)
                yield block
        if held:
            if has_quotes and _last_line_end(held + b"\n") <= len(held):
                raise SourceError(f"a quote in line {line} is never closed. Close or remove it.")
            yield held + b"\n"

    def _read(self, size: int) -> bytes:
        try:
            data = self._text.read(size).encode() if self._text else self._read_bytes(size)
        except UnicodeError as error:
            raise SourceError(
                f"it is not text, or not {self.encoding} text ({error}). If it is text, pass its --encoding. "
                "Otherwise pass --reader with a function that reads it."
            ) from None
        if not self._bytes_out:
            data = data.removeprefix("\ufeff".encode())
        self._bytes_out += len(data)
        return data

    def _read_bytes(self, size: int) -> bytes:
        data = self._stream.read(size)
        if b"\r" not in data:
            return data
        if data.endswith(b"\r") and self._stream.peek(1)[:1] == b"\n":
            data += self._stream.read(1)
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def line_count(block: bytes) -> int:
    """Several times as fast as `bytes.count`, and without the GIL."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))


def _last_line_end(data: bytes) -> int:
    cut = data.rfind(b"\n") + 1
    while b'"' in data and (closed := _CLOSED.match(data, 0, cut)) and closed.end() < cut:
        cut = data.rfind(b"\n", 0, closed.end()) + 1
    return cut


def unpacked(raw: io.BufferedReader, stack: ExitStack) -> Any:
    """Return a stream of what a compressed file holds, or else the file itself. `stack` closes it."""
    start = raw.peek(10)
    for magic, module in ((rb"\x1f\x8b", gzip), (rb"BZh\d1AY", bz2), (rb"\xfd7zXZ", lzma)):
        if re.match(magic, start):
            return stack.enter_context(module.open(raw))
    for prefix, codec in ((b"\x28\xb5\x2f\xfd", "zstd"), (b"\x04\x22\x4d\x18", "lz4")):
        if start.startswith(prefix):
            return stack.enter_context(pa.CompressedInputStream(raw, codec))
    if start.startswith(b"PK\x03\x04"):
        archive = stack.enter_context(zipfile.ZipFile(raw))
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            advice = "Name a workbook .xlsx" if "[Content_Types].xml" in names else "Unpack it"
            raise SourceError(f"it is a zip of {len(names)} files, not of one table. {advice}.")
        return stack.enter_context(archive.open(names[0]))
    return raw
