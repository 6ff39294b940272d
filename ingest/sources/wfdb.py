"""WFDB records, as on PhysioNet: signals in a .dat file, which a .hea file describes, and annotations in .atr."""

import os
import re
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import by_rows, channels, keyed
from shardwin.ingest.sources.table import SourceError, SourceTable, needing

_BEATS = frozenset("NLRBAaJSVrFejnE/fQ?")


def has_wfdb_header(path: str) -> bool:
    header = os.path.splitext(path)[0] + ".hea"
    if not path.endswith(".dat") or not os.path.isfile(header):
        return False
    with open(header, "rb") as file:
        return bool(
            re.search(rb"(?m)^\s*%s\s+\d" % re.escape(os.fsencode(os.path.basename(path))), file.read())
        )


def open_wfdb(path: str, options: Options, stack: ExitStack) -> SourceTable:
    """Open a WFDB record, with its signals in physical units."""
    wfdb, record, header = _record(path)
    if isinstance(header, wfdb.MultiRecord):
        raise SourceError("it is a record of several segments. Ingest their .dat files, each as a series.")
    if any(count not in (None, 1) for count in header.samps_per_frame):
        raise SourceError("its signals have different sampling rates. Choose or resample them in a --reader.")

    def read(start: int, stop: int) -> Any:
        if (
            "8" in header.fmt or not header.sig_len
        ):  # Format 8 holds differences, which only add up from the start.
            return wfdb.rdrecord(record).p_signal[start:stop]
        return wfdb.rdrecord(record, start, stop).p_signal

    arrays = channels(_length(wfdb, record, header), np.float64, read, header.units)
    table = array_table(keyed(header.sig_name, arrays), options)
    table.set_rate(header.fs)
    table.advice = " For its annotations, pass --labels-from '{stem}.atr'."
    return table


def open_wfdb_annotations(path: str, options: Options, stack: ExitStack) -> SourceTable:
    """A label for each row of the record: an annotation's symbol, or else --background."""
    wfdb, record, header = _record(path)
    marks = wfdb.rdann(record, "atr")
    rows = _length(wfdb, record, header)
    samples = np.rint(marks.sample * (header.fs / (marks.fs or header.fs))).astype(np.int64)
    if len(samples) and samples.max() > rows:
        raise SourceError(f"it has an annotation at row {samples.max()} of {rows}. Is it of another record?")
    symbols = np.array(marks.symbol, object)
    is_beat = np.array([symbol in _BEATS for symbol in marks.symbol], bool)

    def read(start: int, stop: int) -> Any:
        labels = np.full(stop - start, options.background, object)
        for kind in (~is_beat, is_beat):  # Where both mark one row, the beat counts.
            inside = kind & (samples >= start) & (samples < stop)
            labels[samples[inside] - start] = symbols[inside]
        return labels

    return array_table({"label": by_rows((rows,), object, read)}, options)


def _record(path: str) -> tuple[Any, str, Any]:
    with needing("wfdb"):
        import wfdb
    record = os.path.splitext(path)[0]
    if not os.path.isfile(f"{record}.hea"):
        raise SourceError("its .hea file is not beside it. Put the whole record in one local folder.")
    return wfdb, record, wfdb.rdheader(record)


def _length(wfdb: Any, record: str, header: Any) -> int:
    return int(header.sig_len or wfdb.rdrecord(record).sig_len)
