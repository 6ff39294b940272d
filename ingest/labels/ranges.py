"""The table of --label-ranges: which rows or times of which file have which label."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.errors import ShardwinError, listing, printable
from shardwin.ingest.discover import LabelRanges, Range, SourceFile
from shardwin.ingest.labels.classes import class_name
from shardwin.ingest.options import Options
from shardwin.ingest.report import Messages
from shardwin.ingest.sources import open_table, split_suffix
from shardwin.ingest.sources.table import (
    CellError,
    Cells,
    SourceError,
    SourceTable,
    name_key,
    series_ids,
)
from shardwin.ingest.sources.times import TimeParser
from shardwin.ingest.sources.urls import locate
from shardwin.store.schema import TimeAxis

_SHAPE = (
    "It needs the columns file and label, and either start with stop or last (row numbers), "
    "or start_time with stop_time or last_time."
)


def with_ranges(
    sources: Sequence[SourceFile], options: Options, others: int, messages: Messages
) -> list[SourceFile]:
    """Return the sources with their label ranges. The store has so many `others`, which the table may be about."""
    assert options.label_ranges
    by_file, axis = _read_table(locate(options.label_ranges, options.storage_options), options)
    known: dict[str, list[int]] = defaultdict(list)
    for i, source in enumerate(sources):
        for name in spellings(source.path, source.name):
            known[name].append(i)
    ranges: list[list[Range]] = [[] for _ in sources]
    unknown = []
    for name, some in by_file.items():
        found = known.get(name.replace("\\", "/").removeprefix("./"), []) if name else range(len(sources))
        found = [i for i in found if sources[i].name == name] or found
        if name and len(found) > 1:
            files = listing(sources[i].name for i in found)
            raise ShardwinError(f"{name!r} in --label-ranges could be any of {files}. Add its folder.")
        unknown += [] if found else [name]
        for i in found:
            ranges[i] += some
    if len(unknown) == len(by_file) and not others:
        raise ShardwinError(
            f"--label-ranges is about {listing(unknown, 4)}, and none of them is among the sources "
            f"({listing((source.name for source in sources), 4)}). Correct its column `file`."
        )
    if unknown:
        messages.note(f"--label-ranges also names {len(unknown)} other files: {listing(unknown, 4)}.")
    own = "" not in by_file or len(sources) + others == 1
    return [
        replace(s, ranges=LabelRanges(tuple(some), axis, own))
        for s, some in zip(sources, ranges, strict=True)
    ]


def spellings(path: str, name: str) -> set[str]:
    """Return the ways to name a source: its name, its path and each tail of that, with and without the suffix."""
    pieces = path.split(os.sep)
    tails = {name, *("/".join(pieces[i:]) for i in range(len(pieces)))}
    return tails | {split_suffix(tail)[0] for tail in tails}


def _read_table(path: str, options: Options) -> tuple[dict[str, list[Range]], TimeAxis | None]:
    by_file: dict[str, list[Range]] = defaultdict(list)
    axis = None
    try:
        with open_table(path, Options(label="label", footer=0)) as table:
            indexes = {name_key(column.name): i for i, column in enumerate(table.columns)}
            suffix = "time" if "starttime" in indexes else ""
            ends = [name for name in (f"stop{suffix}", f"last{suffix}") if name in indexes]
            if len(ends) != 1 or not {f"start{suffix}", "label"} <= set(indexes):
                raise SourceError(f"it has the columns {listing(c.name for c in table.columns)}. {_SHAPE}")
            wanted = [
                name for name in (f"start{suffix}", ends[0], "label", "file", "series") if name in indexes
            ]
            batches = list(table.batches([], [indexes[name] for name in wanted]))
            cells = {name: _joined([batch.cells(indexes[name]) for batch in batches]) for name in wanted}
            form = options.time_format if suffix else None
            starts, axis = _bounds(cells[wanted[0]], table, indexes[wanted[0]], form, options)
            stops, _ = _bounds(cells[ends[0]], table, indexes[ends[0]], form, options)
            texts = {name: series_ids(cells[name].tolist()) for name in wanted[2:]}
            for row, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
                if stop < start or (not suffix and (start < 0 or start % 1 or stop % 1)):
                    raise CellError(
                        row, f"{start} to {stop} is not a range of {suffix or 'row'}s. Correct it."
                    )
                if not suffix:
                    start = int(start)
                    stop = int(stop)
                if "stop" in ends[0]:  # It is exclusive, and a Range's end is not.
                    stop = np.nextafter(stop, -np.inf).item() if suffix and axis.kind == "float" else stop - 1
                series = texts["series"][row] or None if "series" in texts else None
                each = Range(start, stop, class_name(texts["label"][row]), series)
                by_file[texts["file"][row] if "file" in texts else ""].append(each)
    except SourceError as error:
        where = f", row {error.row} (from 0)" if isinstance(error, CellError) else ""
        raise ShardwinError(printable(f"--label-ranges {path}{where}: {error}")) from None
    return by_file, axis if suffix else None


def _bounds(
    cells: Cells, table: SourceTable, column: int, form: str | None, options: Options
) -> tuple[Any, TimeAxis]:
    def parsed(form: str | None) -> tuple[Any, TimeAxis]:
        parser = TimeParser(table.columns[column], form, table.decimal, lambda: [cells], options.years_from)
        return parser.parse(cells)

    try:
        return parsed(form)
    except CellError:  # The table need not spell its times as the sources do.
        return parsed(None)


def _joined(pieces: list[Cells]) -> Cells:
    return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else pa.concat_arrays(pieces)
