"""WAV and FLAC files. Samples stay the whole numbers that they are."""

import re
from contextlib import ExitStack
from typing import Any

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import channels, keyed
from shardwin.ingest.sources.table import SourceError, SourceTable, needing

_DTYPES = {"PCM_24": "int32", "PCM_32": "int32", "FLOAT": "float32", "DOUBLE": "float64"}
_FULL_SCALE = {"int16": "2^-15 of full scale", "int32": "2^-31 of full scale"}
# A program that writes to a pipe cannot go back to fill in the length.
_UNKNOWN_FROM = 2**31 - 2**16


def open_wav(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("wav"):
        import soundfile
    handle = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    file = stack.enter_context(soundfile.SoundFile(handle.fileno(), closefd=False))
    # libsndfile reads what there is, and only logs that the header promised more.
    claim = re.search(r"data : (\d+) \(should be (\d+)", file.extra_info)
    if claim and int(claim[2]) < int(claim[1]) < _UNKNOWN_FROM:
        raise SourceError("it is cut short. Copy or save it again.")
    dtype = _DTYPES.get(file.subtype, "int16")

    def read(start: int, stop: int) -> Any:
        file.seek(start)
        return file.read(stop - start, dtype, always_2d=True)

    arrays = channels(file.frames, dtype, read, [_FULL_SCALE.get(dtype, "full scale")] * file.channels)
    table = array_table(keyed([None] * file.channels, arrays), options)
    table.set_rate(file.samplerate)
    return table
