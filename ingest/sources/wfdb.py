"""WFDB records, as on PhysioNet: signals in a .dat or .mat file, which a .hea file describes, and annotations."""

import os
import re
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.sources.lazy import Array, channels
from shardwin.ingest.sources.signals import Annotations, signals_table
from shardwin.ingest.sources.table import SourceError, SourceTable, needing

SIGNAL_SUFFIXES = (".dat", ".mat")

_BEATS = frozenset("NLRBAaJSVrFejnE/fQ?")


def has_wfdb_header(path: str) -> bool:
    header = os.path.splitext(path)[0] + ".hea"
    if not path.endswith(SIGNAL_SUFFIXES) or not os.path.isfile(header):
        return False
    with open(header, "rb") as file:
        return bool(
            re.search(rb"(?m)^\s*%s\s+\d" % re.escape(os.fsencode(os.path.basename(path))), file.read())
        )


def open_wfdb(path: str, options: Options, stack: ExitStack) -> SourceTable:
    """Open a WFDB record, with its signals in physical units."""
    with needing("wfdb"):
        import wfdb
    record = os.path.splitext(path)[0]
    if not os.path.isfile(f"{record}.hea"):
        raise SourceError("its .hea file is not beside it. Put the whole record in one local folder.")
    header = wfdb.rdheader(record)
    if isinstance(header, wfdb.MultiRecord):
        raise SourceError("it is a record of several segments. Ingest their .dat files, each as a series.")
    frames = int(header.sig_len or wfdb.rdrecord(record).sig_len)
    per_frame = [count or 1 for count in header.samps_per_frame]

    def read(signals: list[int], start: int, stop: int) -> Any:
        count = per_frame[signals[0]]
        # Format 8 holds differences, which only add up from the start.
        first, last = (
            (0, None) if "8" in header.fmt or not header.sig_len else (start // count, -(-stop // count))
        )
        values = wfdb.rdrecord(record, first, last, signals, smooth_frames=False).e_p_signal
        return np.column_stack(values)[start - first * count : stop - first * count]

    arrays: dict[int, Array] = {}
    for count in set(per_frame):
        signals = [index for index, own in enumerate(per_frame) if own == count]
        units = [header.units[index] for index in signals]
        arrays.update(
            zip(signals, channels(frames * count, np.float64, partial(read, signals), units), strict=True)
        )
    rates = [header.fs * count for count in per_frame]
    table = signals_table(header.sig_name, [arrays[index] for index in sorted(arrays)], rates, options)
    table.frame_rate = header.fs
    table.advice = " For its annotations, pass --labels-from '{stem}.atr'."
    return table


def is_annotation_file(path: str) -> bool:
    """Annotators choose their own suffixes, but their files are pairs of bytes that end with two zeros."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = file.read(2)
        file.seek(max(size - 2, 0))
        is_wide_text = start in (b"\xff\xfe", b"\xfe\xff")
        return path.endswith(".atr") or (size % 2 == 0 and file.read() == b"\0\0" and not is_wide_text)


def wfdb_annotations(path: str, source: SourceTable, options: Options) -> Annotations:
    """Return the annotations that --annotations asks for, in the rows of the source."""
    with needing("wfdb"):
        import wfdb
    record, suffix = os.path.splitext(path)
    marks = wfdb.rdann(record, suffix[1:])
    per_count = source.rate / (marks.fs or source.frame_rate or source.rate) if source.rate else 1
    rows = np.rint(marks.sample * per_count).astype(np.int64)
    if source.rate and len(rows) and rows.max() > source.rows:
        raise SourceError(
            f"it has an annotation at row {rows.max()} of {source.rows}. Is it of another record?"
        )
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    symbols = np.array(marks.symbol, object)[order]
    notes = np.array([(note or "").strip("\0 ") for note in marks.aux_note], object)[order]
    is_beat = np.array([symbol in _BEATS for symbol in symbols], bool)
    is_rhythm = np.array([note.startswith("(") for note in notes], bool)
    kind = options.annotations or ("rhythms" if is_rhythm.any() and not is_beat.any() else "beats")
    if kind == "rhythms":
        # Records without rhythms use notes in the same way for other stretches, such as sleep stages.
        begins = is_rhythm if is_rhythm.any() else notes.astype(bool) & ~is_beat
        if not begins.any() and options.background is None:
            raise SourceError(
                "it notes no rhythm. Check --annotations, or pass --background for such records."
            )
        return _until_the_next(rows[begins], [note.removeprefix("(") for note in notes[begins]])
    if kind == "nearest-beat":
        beats = rows[is_beat]
        halfway = (beats[:-1] + beats[1:]) // 2 + 1
        return _until_the_next(np.append(0, halfway)[: len(beats)], symbols[is_beat].tolist())
    if is_rhythm.any() and not options.annotations:
        source.note(
            "The annotations label their own rows. For the rhythms that they note, pass --annotations rhythms."
        )
    # Where several mark one row, the last beat counts, or else the last mark.
    by_row = dict(zip(rows.tolist(), symbols, strict=True))
    by_row.update(zip(rows[is_beat].tolist(), symbols[is_beat], strict=True))
    starts = np.array(list(by_row), np.int64)
    return Annotations(starts, starts + 1, list(by_row.values()))


def _until_the_next(starts: NDArray[np.int64], texts: list[str]) -> Annotations:
    return Annotations(starts, np.append(starts[1:], 2**62)[: len(starts)], texts)
