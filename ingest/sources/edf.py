"""EDF, EDF+ and BDF files, in physical units."""

import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import LazyArray, by_rows, keyed
from shardwin.ingest.sources.table import (
    TEXT,
    CellError,
    Cells,
    Column,
    SourceError,
    SourceTable,
    check_size,
    first_true,
    needing,
)


def open_edf(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("edf"):
        import edfio
    is_bdf = _check_header(path)
    if is_bdf:
        check_size(path, "Split it, or pass a --reader that yields pieces.")
    file: Any = (edfio.read_bdf if is_bdf else edfio.read_edf)(path, header_encoding="latin-1")
    if file.reserved.endswith("+D") and not file.is_continuous:
        raise SourceError("it is a recording with gaps (EDF+D). Give its rows their times in a --reader.")
    arrays = [_signal(signal, file.num_data_records) for signal in file.signals]
    table = array_table(keyed([signal.label for signal in file.signals], arrays), options)
    rate = next(
        s.sampling_frequency for s, a in zip(file.signals, arrays, strict=True) if a.shape[0] == table.rows
    )
    table.set_rate(rate)
    if "annotations" in options.names_in("label"):
        table.add(Column("annotations", TEXT), partial(_annotations, file.annotations, rate, options))
    return table


def _check_header(path: str) -> bool:
    """Whether it is BDF. edfio would read a file that is cut short, with only a warning."""
    with open(path, "rb") as file:
        head = file.read(256)
        count = int(head[252:256])
        file.seek(256 + 216 * count)
        samples = sum(int(file.read(8)) for _ in range(count))
    is_bdf = head.startswith(b"\xffBIOSEMI")
    if os.path.getsize(path) < 256 * (count + 1) + int(head[236:244]) * samples * (2 + is_bdf):
        raise SourceError("it is cut short. Copy or save it again.")
    return is_bdf


def _signal(signal: Any, records: int) -> LazyArray:
    rate = signal.sampling_frequency
    shape = (records * signal.samples_per_data_record,)
    column = Column("", "", unit=signal.physical_dimension or None)
    return by_rows(
        shape, np.float64, lambda start, stop: signal.get_data_slice(start / rate, stop / rate), column
    )


def _annotations(annotations: Any, rate: float, options: Options, rows: range, _: list[Cells]) -> Cells:
    """Return, for each row, the text of the annotation that covers it, or else --background."""
    labels = np.full(len(rows), "", object)
    skipped = set(map(str, options.unlabeled))
    for onset, duration, text in annotations:
        first = round(onset * rate) - rows.start
        stop = max(round((onset + (duration or 0)) * rate) - rows.start, first + 1)
        covered = slice(max(first, 0), max(stop, 0))
        if text in skipped:
            continue
        if (clash := (labels[covered] != "") & (labels[covered] != text)).any():
            problem = f"{text!r} overlaps another annotation here. Name the one to leave out in --unlabeled."
            raise CellError(covered.start + first_true(clash), problem)
        labels[covered] = text
    labels[labels == ""] = "" if options.background is None else str(options.background)
    return pa.array(labels, pa.string())
