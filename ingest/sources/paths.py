"""What a source's path says: its suffix, the columns in its folders' names, and where its labels lie."""

import os
import string
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from shardwin.errors import printable
from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import TEXT, Cells, Column, SourceTable, name_key

PACKED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def split_suffix(name: str) -> tuple[str, str]:
    """The stem and the format's suffix: ("a", ".csv") for "a.CSV.gz"."""
    stem, suffix = os.path.splitext(name)
    if suffix.lower() in PACKED:
        stem, suffix = os.path.splitext(stem)
    return stem, suffix.lower()


class _Placeholders(string.Formatter):
    """The values of a pattern's placeholders.

    As in a shell, {name/old/new} replaces the first `old`. Where there is none it stays, and names no file.
    """

    def get_field(self, field_name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, *change = field_name.split("/")
        if not change:
            return super().get_field(field_name, args, kwargs)
        old, new = change
        value = kwargs[name]
        return value.replace(old, new, 1) if old in value else f"{{{field_name}}}", name


def filled(pattern: str, path: str) -> str:
    """Return `pattern` with its placeholders taken from `path`. Raise what `str.format` raises."""
    folder, name = os.path.split(path)
    stem = split_suffix(name)[0]
    return _Placeholders().format(pattern, stem=stem, name=name, dir=folder, parent=os.path.basename(folder))


def path_values(path: str, options: Options) -> dict[str, str]:
    """Return the values of a path that flags name: {stem}, {parent}, and `id` under a Hive folder like `id=a`."""
    wanted = set(map(name_key, options.names_in("label", "time", "series", "features", "targets", "drop")))
    values: dict[str, str] = {name: filled(name, path) for name in ("{stem}", "{parent}") if name in wanted}
    for folder in os.path.dirname(path).split("/"):
        name, equals, value = folder.partition("=")
        if equals:
            values[unquote(name)] = "" if value == _HIVE_NULL else unquote(value)
    return {name: value for name, value in values.items() if name_key(name) in wanted}


def add_path_columns(table: SourceTable, path: str, options: Options) -> None:
    found = path_values(path, options)
    own = (
        {name_key(name) for column in table.columns for name in (column.name, column.key or "")}
        if found
        else ()
    )
    as_numbers = set(map(name_key, options.names_in("features", "targets")))
    for name, value in found.items():
        if name_key(name) in own:
            continue
        number = _number(value) if name_key(name) in as_numbers else None
        constant = printable(value) if number is None else number
        table.add(Column(name, TEXT if number is None else "float64"), partial(_constant, constant))


def _number(text: str) -> float | None:
    try:
        return float(text or "nan")
    except ValueError:
        return None


def _constant(value: str | float, rows: range, _: list[Cells]) -> Cells:
    return pa.repeat(value, len(rows)) if isinstance(value, str) else np.full(len(rows), value)
