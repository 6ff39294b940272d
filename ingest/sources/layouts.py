"""A file's arrays as one table: side by side, or as the series of --series-from."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable, main_key
from shardwin.ingest.sources.lazy import Array, by_rows, stated
from shardwin.ingest.sources.stacked import groups_as_series
from shardwin.ingest.sources.table import Column, SourceError, SourceTable, name_key, numbered

Found = Mapping[str, Array | str]
"""Arrays by key. A string in the place of one says why it is not read."""

GROUPS_ADVICE = "To make a series of each, pass --series-from groups."


def array_table(found: Found, options: Options) -> SourceTable:
    if options.series_from == "groups":
        return _by_group(found, options)
    if options.series_from == "first-axis":
        return _by_first_axis(found, options)
    table = ArrayTable(found, options)
    groups = _groups(found)
    if len(groups) > 1 and len({frozenset(members) for members in groups.values()}) == 1:
        table.advice = f" Its groups {listing(groups, 3)} are alike. {GROUPS_ADVICE}"
        if not options.features and not options.drop:
            table.warnings.add(
                f"The groups {listing(groups, 3)} are alike, and are read side by side as the columns of one "
                f"series. {GROUPS_ADVICE} If they are columns, name them in --features."
            )
    return table


def named_attributes(attributes: Mapping[str, Any], prefix: str, options: Options) -> dict[str, Array | str]:
    """The single values among a group's attributes that --label or --series names, as arrays."""
    wanted = set(map(name_key, options.names_in("label", "series")))
    values = {prefix + name: np.asarray(attributes[name]) for name in attributes if name_key(name) in wanted}
    return {key: value for key, value in values.items() if value.size == 1}


def _groups(found: Found) -> dict[str, dict[str, Array | str]]:
    groups: dict[str, dict[str, Array | str]] = defaultdict(dict)
    for key, array in found.items():
        group, _, name = key.rpartition("/")
        if group:
            groups[group][name] = array
    return groups


def _by_group(found: Found, options: Options) -> SourceTable:
    """Arrays outside the groups belong to each of them. Where there are no groups, each array is one."""
    shared = {key: array for key, array in found.items() if "/" not in key}
    groups = _groups(found)
    if not groups:
        groups = {key: {"": array} for key, array in shared.items() if isinstance(array, str) or array.shape}
        shared = {key: array for key, array in shared.items() if key not in groups}
    if "" in groups:
        raise SourceError("it holds one array, and no groups. Try --series-from first-axis.")
    dropped = options.names_in("drop")
    tables = {}
    for name in (name for name in groups if name not in dropped):
        try:
            tables[name] = ArrayTable(shared | groups[name], options)
        except SourceError as error:
            raise SourceError(f"in the group {name!r}: {error}") from None
    table = groups_as_series(tables)
    table.left_out = [name for name in groups if name in dropped]
    return table


def _by_first_axis(found: Found, options: Options) -> SourceTable:
    """(series, rows, columns), or (series, rows). Arrays of (series,) and of (rows,) are repeated to fit."""
    arrays = {key: array for key, array in found.items() if not isinstance(array, str)}
    if not arrays:
        return ArrayTable(found, options)
    shape = arrays[main_key(arrays, options)].shape
    if len(shape) not in (2, 3) or not math.prod(shape):
        raise SourceError(
            f"--series-from first-axis needs (series, rows, columns), and it has shape {shape}."
        )
    count = shape[0]
    axis = len(shape) - 1 if options.transpose else 1
    length = shape[axis]
    flat = dict(found)
    for key, array in arrays.items():
        column = replace(stated(array), time_axis=None)
        own_axis = min(axis, len(array.shape) - 1)
        if array.shape[:1] == (count,) and len(array.shape) in (2, 3) and array.shape[own_axis] == length:
            width = array.shape[3 - own_axis :][:1] if len(array.shape) == 3 else ()
            read = partial(_joined_rows, array, own_axis)
        elif array.shape in ((count,), (count, 1), (length,)):
            is_time = name_key(key) in map(name_key, options.names_in("time"))
            per_row = array.shape == (length,) and (count != length or is_time)
            width = ()
            read = partial(_repeated_rows, np.asarray(array[:]).reshape(-1), length, per_row)
        else:
            continue
        flat[key] = by_rows((count * length, *width), array.dtype, read, column)
    table = ArrayTable(flat, replace(options, transpose=False))
    if length == 1 and len(shape) == 3 and not options.transpose:
        table.warnings.add(
            f"each series has one row. If {shape} is (series, channels, rows), pass --transpose."
        )
    table.id_column = table.add(Column("{item}", "int64"), lambda rows, _: numbered(rows) // length)
    return table


def _joined_rows(array: Array, axis: int, start: int, stop: int) -> NDArray[Any]:
    """Of all items end to end, in at most three reads: the end of one, some whole ones, and the start of one."""
    length = array.shape[axis]
    pieces = []
    while start < stop:
        item, row = divmod(start, length)
        items = max((stop - start) // length, 1) if row == 0 else 1
        rows = slice(row, min(row + stop - start, length))
        piece = np.asarray(array[(slice(item, item + items), *[slice(None)] * (axis - 1), rows)])
        piece = np.moveaxis(piece, axis, 1)
        pieces.append(piece.reshape(-1, *piece.shape[2:]))
        start += len(pieces[-1])
    return np.concatenate(pieces)


def _repeated_rows(values: NDArray[Any], length: int, per_row: bool, start: int, stop: int) -> NDArray[Any]:
    rows = np.arange(start, stop)
    return values[rows % length if per_row else rows // length]
