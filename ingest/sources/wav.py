"""WAV and FLAC files. Samples stay the whole numbers that they are."""

import io
import os
import re
import struct
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import channels, keyed
from shardwin.ingest.sources.table import SourceError, SourceTable, needing

_DTYPES = {"PCM_24": "int32", "PCM_32": "int32", "FLOAT": "float32", "DOUBLE": "float64"}
_FULL_SCALE = {"int16": "2^-15 of full scale", "int32": "2^-31 of full scale"}
# A program that writes to a pipe cannot go back to fill in the length.
_UNKNOWN_NEAR = (2**31, 2**32)
_PLAIN_SAMPLES = ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")
_TAGS = (b"ID3", b"TAG", b"APETAGEX")
_PADDING_BYTES = 4096


def open_wav(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("wav"):
        import soundfile
    handle = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    file = stack.enter_context(soundfile.SoundFile(handle.fileno(), closefd=False))
    dtype = _DTYPES.get(file.subtype, "int16")
    frames = file.frames
    uncounted = _uncounted_samples(handle)
    if uncounted:
        if file.subtype not in _PLAIN_SAMPLES:
            raise SourceError("its header counts fewer samples than it has. Convert it to a PCM file.")
        frames = uncounted.size // uncounted.frame_bytes

    def read(start: int, stop: int) -> Any:
        if not uncounted:
            file.seek(start)
            return file.read(stop - start, dtype, always_2d=True)
        size = uncounted.frame_bytes
        raw = io.BytesIO(os.pread(handle.fileno(), (stop - start) * size, uncounted.offset + start * size))
        layout = {"samplerate": file.samplerate, "channels": file.channels, "subtype": file.subtype}
        return soundfile.read(
            raw, dtype=dtype, always_2d=True, format="RAW", endian=uncounted.endian, **layout
        )[0]

    arrays = channels(frames, dtype, read, [_FULL_SCALE.get(dtype, "full scale")] * file.channels)
    table = array_table(keyed([None] * file.channels, arrays), options)
    table.set_rate(file.samplerate)
    if uncounted:
        table.note(
            "A header that does not count all samples is passed over, and the file is read to its end."
        )
    return table


class _DataChunk(NamedTuple):
    """Where the samples lie in a WAV file."""

    offset: int
    size: int
    frame_bytes: int
    endian: str


def _uncounted_samples(file: IO[bytes]) -> _DataChunk | None:
    """Return all samples of a WAV file whose header is stale, as it is after a recorder has lost power.

    Raise if the file is cut short. libsndfile would read the lesser of what is there and what the header says.
    """

    def at(offset: int, size: int) -> bytes:
        return os.pread(file.fileno(), size, offset)

    order = {b"RIFF": "<", b"RF64": "<", b"BW64": "<", b"RIFX": ">"}.get(at(0, 4))
    if order is None:
        return None
    frame_bytes = 1
    long_size = None
    offset = 12
    while True:
        name, size = struct.unpack(f"{order}4sI", at(offset, 8))
        offset += 8
        if name == b"data":
            break
        if name == b"fmt ":
            (frame_bytes,) = struct.unpack(f"{order}H", at(offset + 12, 2))
        elif name == b"ds64":
            (long_size,) = struct.unpack("<Q", at(offset + 8, 8))
        offset += size + size % 2
    is_unknown = long_size is None and any(0 <= limit - size <= 2**16 for limit in _UNKNOWN_NEAR)
    size = size if long_size is None else long_size
    there = os.fstat(file.fileno()).st_size - offset
    if size > there and not is_unknown:
        raise SourceError("it is cut short. Copy or save it again.")
    left = there - size
    # Some programs forget the byte that pads an odd size.
    tails = [at(offset + size + skip, _PADDING_BYTES) for skip in range(size % 2 + 1)]
    if left < frame_bytes + size % 2 or any(_is_no_sound(tail, left, order) for tail in tails):
        return None
    return _DataChunk(offset, there, frame_bytes, "BIG" if order == ">" else "LITTLE")


def _is_no_sound(tail: bytes, left: int, order: str) -> bool:
    """Whether the `left` bytes after the counted samples, which begin with `tail`, are a chunk, a tag or padding."""
    is_chunk = (
        len(tail) >= 8 and re.match(rb"[\w ]{4}", tail) and struct.unpack(f"{order}I", tail[4:8])[0] <= left
    )
    return bool(is_chunk) or tail.startswith(_TAGS) or (left < _PADDING_BYTES and not any(tail))
