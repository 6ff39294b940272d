"""The .ts files of aeon and sktime, and the .tsf files of the Monash archive.

Both have a header of lines that begin with @, and after "@data" a series in each line, whose parts colons separate.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import is_number
from shardwin.ingest.sources.table import DATETIME, TEXT, SourceError, SourceTable
from shardwin.ingest.sources.text.series_lines import (
    VALUE,
    as_lists,
    lines_of,
    numbered_blocks,
    text_list_table,
)

Header = list[tuple[str, list[str]]]
"""Each line's tag in lower case, and the words after it."""

Line = tuple[int, str]

_DTYPES = {"string": TEXT, "numeric": "float64", "date": DATETIME}
_PAIR = re.compile(r"\(([^()]*),([^(),]*)\)")
_CLOCK = re.compile(r"(?<=\d{4}-\d\d-\d\d \d\d):(\d\d):(?=\d\d:)")


def open_ts(path: str, options: Options, stack: ExitStack) -> SourceTable:
    """Open a .ts file. Its channels are the columns "0", "1"..., and it may have "time", and "label" or "target"."""
    header = _header(path, options)
    said = {tag for tag, words in header if words[:1] and words[0].lower() == "true"}
    last = "label" if "classlabel" in said else "target" if "targetlabel" in said else None
    channels: list[int] = []

    def batch(lines: Sequence[Line]) -> Any:
        numbers = [number for number, _ in lines]
        parts = [
            re.split(r":(?![^(]*\))", text) if "timestamps" in said else text.split(":") for _, text in lines
        ]
        channels[:] = channels or range(len(parts[0]) - bool(last))
        _check_parts(numbers, parts, max(len(channels), 1) + bool(last))
        texts = [[line[channel] for line in parts] for channel in channels]
        others: dict[str, Any] = {last: [line[-1].strip() for line in parts]} if last else {}
        if "timestamps" in said:
            times, texts = _without_times(numbers, texts)
            others = {"time": times} | others
        values = {str(channel): _numbers(texts[channel], numbers, options) for channel in channels}
        lengths = [each.value_lengths().to_numpy() for each in values.values()]
        if any(
            uneven := [number for number, *own in zip(numbers, *lengths, strict=True) if len(set(own)) > 1]
        ):
            raise SourceError(
                f"the channels in line {uneven[0]} differ in length. Resample them in a --reader."
            )
        return pa.record_batch(values | others)

    table = text_list_table(path, lambda: map(batch, _data(path, options)), options)
    for index, column in enumerate(table.columns):
        if column.name == "target":  # As a feature, it would give the answer away.
            table.columns[index] = replace(column, dtype="float64", index=True)
        elif column.name == "time" and column.dtype == TEXT:
            first = _PAIR.search(next(_data(path, options))[0][1])
            table.columns[index] = replace(
                column, dtype=TEXT if first and is_number(first[1]) else DATETIME, index=True
            )
    return table


def open_tsf(path: str, options: Options, stack: ExitStack) -> SourceTable:
    """Open a .tsf file. Its columns are its attributes and "value", and `series_name` names the series."""
    header = _header(path, options)
    kinds = {words[0]: words[-1] for tag, words in header if tag == "attribute" and words}
    table = text_list_table(path, partial(_tsf_batches, path, list(kinds), options), options)
    for index, (name, kind) in enumerate(kinds.items()):
        table.columns[index] = replace(table.columns[index], dtype=_DTYPES.get(kind, TEXT), index=True)
        if name == "series_name":
            table.id_column = index
    table.freq = next((" ".join(words) for tag, words in header if tag == "frequency"), None)
    return table


def _tsf_batches(path: str, attributes: Sequence[str], options: Options) -> Iterator[Any]:
    seen: set[str] = set()
    for lines in _data(path, options):
        numbers = [number for number, _ in lines]
        parts = [text.split(":") for _, text in lines]
        if len(parts[0]) > len(attributes) + 1:  # A clock should have dashes, but some programs write colons.
            parts = [_CLOCK.sub(r"-\1-", text, count=1).split(":") for _, text in lines]
        _check_parts(numbers, parts, len(attributes) + 1)
        columns = {name: [line[index] for line in parts] for index, name in enumerate(attributes)}
        for number, name in zip(numbers, columns.get("series_name", ()), strict=False):
            if name in seen:
                raise SourceError(f"line {number} has a second series called {name!r}. Rename one.")
            seen.add(name)
        yield pa.record_batch(columns | {VALUE: _numbers([line[-1] for line in parts], numbers, options)})


def _lines(path: str, options: Options) -> Iterator[list[Line]]:
    """Yield blocks of the lines that are neither blank nor comments."""
    for first, block in numbered_blocks(path, options, False):
        numbered = enumerate(map(str.strip, lines_of(block)), first)
        yield [(number, text) for number, text in numbered if text and not text.startswith(("#", "%"))]


def _header(path: str, options: Options) -> Header:
    header: Header = []
    for number, text in (line for block in _lines(path, options) for line in block):
        if not text.startswith("@"):
            raise SourceError(
                f"line {number} comes before '@data', and has no @. If the file is a table, name it .csv."
            )
        tag, *words = text.split()
        if tag.lower() == "@data":
            return header
        header.append((tag[1:].lower(), words))
    raise SourceError("it has no line '@data'. Copy or save it again.")


def _data(path: str, options: Options) -> Iterator[list[Line]]:
    blocks = ([line for line in block if not line[1].startswith("@")] for block in _lines(path, options))
    return filter(None, blocks)


def _check_parts(numbers: Sequence[int], parts: Sequence[Sequence[str]], count: int) -> None:
    for number, line in zip(numbers, parts, strict=True):
        if len(line) != count:
            raise SourceError(
                f"line {number} has {len(line)} parts between colons, and should have {count}. Correct it."
            )


def _numbers(texts: Sequence[str], lines: Sequence[int], options: Options) -> Any:
    import pyarrow.compute as pc

    cells = pc.split_pattern(pa.array([text.replace("?", "nan").rstrip(",") for text in texts]), ",")
    return as_lists(cells, lines, ".", options)


def _without_times(
    numbers: Sequence[int], channels: Sequence[Sequence[str]]
) -> tuple[list[list[str]], list[list[str]]]:
    """Split lines of "(time,value)" into their times, which all channels must share, and each channel's values."""
    pairs = [[_PAIR.findall(text) for text in channel] for channel in channels]
    times = [[[time for time, _ in line] for line in channel] for channel in pairs]
    for number, first, *others in zip(numbers, *times, strict=True):
        if not first or any(other != first for other in others):
            raise SourceError(
                f"the channels in line {number} do not share their times. Align them in a --reader."
            )
    return times[0], [[",".join(value for _, value in line) for line in channel] for channel in pairs]
