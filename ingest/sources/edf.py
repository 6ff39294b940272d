"""EDF, EDF+ and BDF files, in physical units."""

import os
from contextlib import ExitStack
from datetime import date, datetime, time
from functools import partial
from typing import Any, cast

import numpy as np
import pyarrow as pa

from shardwin.ingest.options import Options
from shardwin.ingest.sources.label_names import LabelMap
from shardwin.ingest.sources.lazy import LazyArray, by_rows
from shardwin.ingest.sources.signals import Annotations, signals_table
from shardwin.ingest.sources.table import TEXT, Cells, Column, SourceError, SourceTable, check_size, needing

_DAY_SECONDS = 86_400


def open_edf(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = _read(path)
    if not file.signals:
        raise SourceError(
            "it has only annotations. Leave it out of the sources, and name it in --labels-from, as in "
            "'{stem}-stages.edf'."
        )
    if file.reserved.endswith("+D") and not file.is_continuous:
        raise SourceError("it is a recording with gaps (EDF+D). Give its rows their times in a --reader.")
    arrays = [_signal(signal, file.num_data_records) for signal in file.signals]
    rates = [signal.sampling_frequency for signal in file.signals]
    table = signals_table([signal.label for signal in file.signals], arrays, rates, options)
    table.begins = partial(_start, file)
    if "annotations" in options.names_in("label"):
        table.add(Column("annotations", TEXT), partial(_texts, _annotations(file, table, 0), options))
    return table


def edf_annotations(path: str, source: SourceTable) -> Annotations | None:
    """Return the annotations of one file, such as a hypnogram, in the rows of another. None means that it has none."""
    file = _read(path)
    if file.signals and not file.annotations:
        return None
    if source.rate is None:
        raise SourceError("they go by seconds, and the source states no sampling rate. Use --label-ranges.")
    delay = _seconds_between(source.begins(), _start(file)) if source.begins else 0
    annotations = _annotations(file, source, delay)
    if annotations.texts and not ((annotations.starts < source.rows) & (annotations.stops > 0)).any():
        raise SourceError(
            f"none of them lies within the recording, whose start differs from theirs by {abs(delay):g} s. Check "
            "that the two belong together, and the start in each header."
        )
    return annotations


def _read(path: str) -> Any:
    with needing("edf"):
        import edfio
    is_bdf = _check_header(path)
    if is_bdf:
        check_size(path, "Split it, or pass a --reader that yields pieces.")
    return (edfio.read_bdf if is_bdf else edfio.read_edf)(path, header_encoding="latin-1")


def _start(file: Any) -> datetime | time:
    try:
        return datetime.combine(file.startdate, file.starttime)
    except ValueError:  # The date is anonymised.
        return cast("time", file.starttime)


def _seconds_between(earlier: datetime | time, later: datetime | time) -> float:
    """Without both dates, the clocks are taken to be within half a day. A bare midnight is what says nothing."""
    if isinstance(earlier, datetime) and isinstance(later, datetime):
        return (later - earlier).total_seconds()
    if time() in (earlier, later):
        return 0
    first, second = (
        datetime.combine(date.min, each.time() if isinstance(each, datetime) else each)
        for each in (earlier, later)
    )
    return ((second - first).total_seconds() + _DAY_SECONDS / 2) % _DAY_SECONDS - _DAY_SECONDS / 2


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


def _annotations(file: Any, source: SourceTable, delay: float) -> Annotations:
    """One without a duration has one row."""
    found = file.annotations
    seconds = np.array([(onset, onset + (duration or 0)) for onset, duration, _ in found]).reshape(-1, 2)
    starts, stops = np.rint((seconds.T + delay) * source.rate).astype(np.int64)
    return Annotations(starts, np.maximum(stops, starts + 1), [text for *_, text in found])


def _texts(annotations: Annotations, options: Options, rows: range, _: list[Cells]) -> Cells:
    """Return, for each row, the text of the annotation that covers it, or else --background."""
    texts, codes = annotations.of_rows(rows, LabelMap(options).of_text)
    background = "" if options.background is None else str(options.background)
    return pa.array([background, *texts], pa.string()).take(codes + 1)
