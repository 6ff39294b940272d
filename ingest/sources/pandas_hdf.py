"""The HDF5 files of pandas's `to_hdf`, in its fixed format and its table format.

pandas reads them with PyTables, which unpickles attributes as it opens a file. So they are read with h5py, and
their pickles as plain records.
"""

import io
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable
from shardwin.ingest.sources.arrow import known_zone
from shardwin.ingest.sources.cf import text_of
from shardwin.ingest.sources.layouts import GROUPS_ADVICE, Found, groups_as_series
from shardwin.ingest.sources.lazy import Array, LazyArray, by_rows, channels
from shardwin.ingest.sources.pickles import Inert, NumpyRef, load
from shardwin.ingest.sources.table import Column, SourceError, SourceTable

_Columns = Iterator[tuple[str, Array | str]]

_OTHERWISE = "Save the frame with to_parquet."


def frames_table(frames: Mapping[str, Any], found: Found, options: Options) -> SourceTable:
    """Return the table of pandas's data frames.

    `frames` are the groups that pandas wrote, and `found` all the file's datasets, checked.
    """
    dropped = options.names_in("drop")
    # The categories of a column are a frame of their own.
    keys = [key for key in frames if "/meta/" not in key and key not in dropped]
    if len(keys) != 1 and options.series_from != "groups":
        raise SourceError(f"it has the frames {listing(keys)}. Name all but one in --drop. {GROUPS_ADVICE}")
    tables: dict[str, SourceTable] = {}
    for key in keys:
        datasets = {
            name.removeprefix(f"{key}/"): each for name, each in found.items() if name.startswith(f"{key}/")
        }
        for name, dataset in datasets.items():
            if isinstance(dataset, str) and "/_i_" not in f"/{name}":  # Those are PyTables's search indexes.
                raise SourceError(f"{key}/{name} {dataset}")
        columns = list((_of_table if "table" in datasets else _of_fixed)(frames[key], datasets))
        if len(dict(columns)) < len(columns):
            raise SourceError("two of its columns have the same name. Rename one.")
        tables[key] = ArrayTable(dict(columns), options)
    table = groups_as_series(tables) if options.series_from == "groups" else tables[keys[0]]
    table.left_out = [key for key in frames if key in dropped]
    return table


def _of_fixed(group: Any, datasets: Mapping[str, Any]) -> _Columns:
    if "values" in datasets:  # A series.
        name = _attribute(group, "name")
        yield "0" if name is None else str(name), _blocks(datasets["values"], 1)[0]
        yield from _fixed_index(group, datasets, "index")
        return
    columns: dict[str, Array | str] = {}
    for block in range(int(group.attrs["nblocks"])):
        names = _names(group, datasets, f"block{block}_items")
        columns |= zip(names, _blocks(datasets[f"block{block}_values"], len(names)), strict=True)
    yield from ((name, columns[name]) for name in _names(group, datasets, "axis0"))
    yield from _fixed_index(group, datasets, "axis1")


def _levels(group: Any, datasets: Mapping[str, Any], axis: str) -> Iterator[tuple[Any, Array]]:
    """Yield each level of an index: the dataset that describes it, and its value for each row."""
    if _attribute(group, f"{axis}_variety") != "multi":
        yield datasets[axis], _values(datasets[axis])
        return
    for level in range(int(group.attrs[f"{axis}_nlevels"])):
        dataset = datasets[f"{axis}_level{level}"]
        codes = datasets[f"{axis}_label{level}"][:]
        if (codes < 0).any():
            raise SourceError(f"its index has missing values. {_OTHERWISE}")
        yield dataset, np.asarray(_values(dataset)[:])[codes]


def _names(group: Any, datasets: Mapping[str, Any], axis: str) -> list[str]:
    levels = [np.asarray(values[:]).tolist() for _, values in _levels(group, datasets, axis)]
    return [_name(name) for name in zip(*levels, strict=True)]


def _name(name: Any) -> str:
    parts = name if isinstance(name, tuple) else (name,)
    return " ".join(
        part.decode(errors="replace") if isinstance(part, bytes) else str(part) for part in parts
    ).strip()


def _fixed_index(group: Any, datasets: Mapping[str, Any], axis: str) -> _Columns:
    for level, (dataset, values) in enumerate(_levels(group, datasets, axis)):
        name = _attribute(dataset, "name")
        typed = _typed(values, _attribute(dataset, "kind"), _attribute(dataset, "tz"), index=True)
        yield f"__index_level_{level}__" if name is None else str(name), typed


def _blocks(dataset: Any, width: int) -> list[Array | str]:
    """The columns of a block, which has one dtype."""
    values = _values(dataset)
    if len(values.shape) == 2 and not dataset.attrs.get("transposed"):
        values = np.asarray(values[:]).T
    rows = values.shape[0]
    arrays = channels(
        rows, values.dtype, lambda a, b: np.asarray(values[a:b]).reshape(b - a, width), [""] * width
    )
    return [_typed(array, _attribute(dataset, "value_type"), _attribute(dataset, "tz")) for array in arrays]


def _values(dataset: Any) -> Array:
    if "shape" in dataset.attrs:  # An empty array, of which pandas writes one made-up value.
        raise SourceError("it has no rows.")
    if _attribute(dataset, "PSEUDOATOM") != "object":
        return _blanked(dataset, _attribute(dataset, "nan_rep"))
    content, _ = load(io.BytesIO(dataset[0].tobytes()))
    objects = content.array if isinstance(content, NumpyRef) else content
    objects = np.array(objects, object)
    objects[objects != objects] = None
    return np.asarray(objects)


def _of_table(group: Any, datasets: Mapping[str, Any]) -> _Columns:
    table = datasets["table"]
    info = _attribute(group, "info")
    levels = _attribute(group, "levels")
    levels = levels if isinstance(levels, list) else []
    records = lru_cache(maxsize=1)(lambda start, stop: table[start:stop])

    def field_rows(field: str, position: int, start: int, stop: int) -> Any:
        return records(start, stop)[field].reshape(stop - start, -1)[:, position]

    def column(field: str, position: int, kind: Any, index: bool) -> Array | str:
        array: Array = by_rows(table.shape, table.dtype[field].base, partial(field_rows, field, position))
        array = _blanked(array, _attribute(table, f"{field}_nan_rep") or _attribute(group, "nan_rep"))
        if _attribute(table, f"{field}_meta") == "category":
            categories = datasets[f"meta/{field}/meta/table"][:]["values"]
            array = np.array([*categories.tolist(), None], object)[array[:]]
        return _typed(array, kind, info.get(field, {}).get("tz"), index)

    columns = {}
    for field in _attribute(group, "values_cols"):
        for position, name in enumerate(_attribute(table, f"{field}_kind")):
            columns[_name(name)] = column(
                field, position, _attribute(table, f"{field}_dtype"), name in levels
            )
    names = [_name(name) for name in _attribute(group, "non_index_axes")[0][1]]
    # As in a Parquet file, the index comes last.
    yield from ((name, columns[name]) for name in sorted(names, key=lambda name: name in levels))
    if not levels:
        name = info.get("index", {}).get("index_name")
        yield (
            "__index_level_0__" if name is None else str(name),
            column("index", 0, _attribute(table, "index_kind"), True),
        )


def _blanked(array: Array, marker: str | None) -> Array:
    """pandas writes a word of its own, or of the user's choice, where text is missing."""
    if array.dtype.kind != "S" or not marker:
        return array

    def read(rows: Any) -> Any:
        texts = np.asarray(array[rows])
        return np.where(texts == marker.encode(), b"", texts)

    return LazyArray(array.shape, array.dtype, read)


def _typed(array: Array, kind: Any, zone: Any, index: bool = False) -> Array | str:
    """Times are stored as whole numbers."""
    dtype = array.dtype
    if time := re.match(r"(datetime64|timedelta64)(?:\[(\w+))?", kind if isinstance(kind, str) else ""):
        dtype = np.dtype(f"{time[1]}[{time[2] or 'ns'}]")
    name = _zone(zone)
    if zone is not None and name is None:
        return f"has a time zone that is not known here. {_OTHERWISE}"
    column = Column("", "", index=index, zone=name)
    return LazyArray(
        array.shape, dtype, lambda rows: np.asarray(array[rows]).astype(dtype, copy=False), column
    )


def _zone(zone: Any) -> str | None:
    """Return the name of a zone, from text or from a pickled zone of zoneinfo, pytz or datetime."""
    if not isinstance(zone, Inert):
        return known_zone(zone)
    if zone.name == "pytz._UTC":
        return "UTC"
    first = zone.arguments[0] if zone.arguments else None
    if zone.name == "datetime.timezone" and isinstance(first, Inert):
        minutes = first.arguments[0] * 1440 + first.arguments[1] // 60
        return f"{'-+'[minutes > 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"
    return known_zone(first)


def _attribute(node: Any, name: str) -> Any:
    """PyTables writes a str in UTF-8, and all that is no str or number as a pickle in ASCII."""
    if name not in node.attrs:
        return None
    value = node.attrs[name]
    if (
        isinstance(value, bytes)
        and value.endswith(b".")
        and node.attrs.get_id(name).get_type().get_cset() == 0
    ):
        return load(io.BytesIO(value), lenient=True)[0]
    return text_of(value)
