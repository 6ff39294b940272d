"""Computing a part's index again from its arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.io.storage import Storage
from shardwin.store.audit import chunk_batches, extend_digest, read_json, scan_array, sound_table
from shardwin.store.index import ArrayRecord, ColumnIndex, LabelCounter, PartIndex, TimeRanges, written_for
from shardwin.store.label_sets import with_lacking
from shardwin.store.manifest import Manifest
from shardwin.store.moments import merged, moments_of, no_moments
from shardwin.store.schema import MOMENTS, NONFINITE, TIME, Schema, column_field, label_field, moments_field
from shardwin.store.shards import FOREIGN, damaged_file, part_array, shard_key
from shardwin.store.zarr_json import part_record

_OF_COLUMNS = (column_field(""), moments_field(""))


class ColumnSums:
    """Takes a part's values in order. However they are cut, the figures are the same."""

    def __init__(self, schema: Schema, name: str) -> None:
        self.name = name
        self.rows = 0
        self._schema = schema
        self._held = schema.spec(column_field(name)).empty(0)
        self._blocks = [no_moments(1)]
        self._nonfinite = [np.empty(0, np.int64)]

    def add(self, values: NDArray[Any]) -> None:
        size = self._schema.block_rows
        self._nonfinite.append(
            np.unique((self.rows + np.flatnonzero(~np.isfinite(values))) // self._schema.chunk_rows)
        )
        self.rows += len(values)
        values = np.concatenate([self._held, values])
        whole = len(values) // size * size
        self._blocks += [moments_of(values[start : start + size, None]) for start in range(0, whole, size)]
        self._held = values[whole:]

    def by_block(self) -> NDArray[np.float64]:
        """Return the moments of each block, with the shape (blocks, 5), once all values have been added."""
        last = [moments_of(self._held[:, None])] if len(self._held) else []
        return np.stack(self._blocks + last)[1:, :, 0]

    def finish(self) -> ColumnIndex:
        total = merged(np.concatenate([no_moments(1)[None], self.by_block()[:, :, None]]))
        return ColumnIndex(self.name, total, np.unique(np.concatenate(self._nonfinite)))


def reindex(storage: Storage, manifest: Manifest, path: str, listed: Mapping[str, Any]) -> PartIndex:
    """Compute a part's index from its arrays.

    `listed` is the part's record in some segment, or empty. Where no record is left, `order` is empty.

    Features are read only if no record has their digest. Raises DamagedFileError.
    """
    schema = manifest.schema
    group = part_record(read_json(storage, f"{path}/zarr.json"))
    if group is None or group["series"] != listed.get("series", group["series"]):
        raise damaged_file(storage, f"{path}/zarr.json", "is missing or altered")
    series_rows = np.array(group["series_rows"], np.int64)
    rows = int(series_rows.sum())
    recorded = {**group.get("arrays", {}), **listed.get("arrays", {})}
    known = {array["path"]: ArrayRecord.from_json(array) for array in listed.get("arrays", {}).values()}
    for own in map(ArrayRecord.from_json, group.get("arrays", {}).values()):
        # An earlier segment may not know where the sources lie now.
        if known.get(own.path, own).digest == own.digest:
            known[own.path] = own
    names = storage.list(path)
    labels = _label_folders(storage, manifest, path, group["labels"])
    folders = {label_field(name): folder for name, folder in labels.items()}
    folders |= _column_folders(storage, manifest, path, names, group)
    arrays = {}
    in_order = [field for field in recorded if field in folders or not field.startswith(_OF_COLUMNS)]
    for field in dict.fromkeys([*in_order, *schema.fields, MOMENTS, *({NONFINITE} & set(names)), *folders]):
        place = f"{path}/{folders.get(field, field)}"
        arrays[field] = known.get(place) or _measured(storage, schema, field, place, rows)

    def scan(field: str, take: Callable[[NDArray[Any]], object]) -> None:
        if field in arrays:
            array = part_array(storage, schema, field, arrays[field], rows).unchecked()
            scan_array(array, arrays[field], lambda size: None, take)

    tables = _Tables(schema, series_rows)
    counters = {name: LabelCounter(schema.chunk_rows, schema.joined) for name in labels}
    for name, counter in counters.items():
        scan(label_field(name), counter.add)
    scan(TIME, tables.add_times)
    scan(NONFINITE, tables.add_flags)
    scan(MOMENTS, tables.add_moments)
    columns = [ColumnSums(schema, each.name) for each in schema.added if column_field(each.name) in arrays]
    for sums in columns:
        scan(column_field(sums.name), sums.add)
    origin = listed or group
    part = PartIndex(
        order=tuple(origin.get("order", ())),
        series_names=group["series"],
        series_rows=series_rows,
        arrays=arrays,
        labels={name: counter.finish() for name, counter in counters.items()},
        nonfinite_chunks=np.array(sorted(tables.nonfinite), np.int64),
        times=tables.times.finish(),
        moments=tables.moments,
        sources=origin.get("sources", ()),
        columns=tuple(sums.finish() for sums in columns),
        series_times=tables.times.by_series() if schema.joined and schema.time else None,
    )
    # The records of the sources may be from before a `relabel` that gave all of them their labels.
    for name in labels:
        if origin.get("arrays", {}).get(label_field(name), {}).get("path") != arrays[label_field(name)].path:
            part = with_lacking(part, name, ())
    return part


class _Tables:
    """The figures of an index while they are summed up. Each method takes the rows of one array in order."""

    def __init__(self, schema: Schema, series_rows: NDArray[np.int64]) -> None:
        self.times = TimeRanges(schema.block_rows, schema.time.dtype if schema.time else "int64")
        self.nonfinite: set[int] = set()
        self.moments = no_moments(schema.value_count)
        self._chunk_rows = schema.chunk_rows
        self._series_starts = np.cumsum(series_rows) - series_rows
        self._timed = 0
        self._flagged = 0

    def add_times(self, times: NDArray[Any]) -> None:
        starts = self._series_starts - self._timed
        going_on, *begun = np.split(times, starts[(starts >= 0) & (starts < len(times))])
        self.times.add(going_on)
        for series in begun:
            self.times.begin_series()
            self.times.add(series)
        self._timed += len(times)

    def add_flags(self, bits: NDArray[Any]) -> None:
        chunks = (self._flagged + np.flatnonzero(bits.any(1))) // self._chunk_rows
        self.nonfinite.update(np.unique(chunks).tolist())
        self._flagged += len(bits)

    def add_moments(self, blocks: NDArray[Any]) -> None:
        for block in blocks:  # One by one, so that they round as they did when the part was written.
            self.moments = merged(np.stack([self.moments, block]))


def _label_folders(
    storage: Storage, manifest: Manifest, path: str, named: Mapping[str, str]
) -> dict[str, str]:
    """Return the folder of each label set.

    The group that `named` them is rewritten after a commit, so a kill may have left it out of date.
    """
    folders = dict(named)
    newest = max(map(written_for, folders.values()), default=0)
    names = [name for name in storage.list(path) if name.startswith("labels")]
    later = [name for name in names if newest < written_for(name) <= manifest.version]
    for folder in sorted(later, key=written_for):
        name = read_json(storage, f"{path}/{folder}/zarr.json").get("attributes", {}).get("label_set")
        if name is None or written_for(folders.get(name, "")) == written_for(folder):
            raise damaged_file(storage, f"{path}/{folder}", "holds labels of an unknown label set")
        folders[name] = folder
    if set(folders) != {labels.name for labels in manifest.schema.label_sets}:
        raise damaged_file(storage, path, "does not have the label sets of the manifest")
    return folders


def _column_folders(
    storage: Storage, manifest: Manifest, path: str, names: Sequence[str], group: Mapping[str, Any]
) -> dict[str, str]:
    """Return the folders of the newest arrays of the added columns, by field.

    The `group` may lack those of the last commit. Other folders that it does not name hold values that were dropped.
    """
    fields = {array["path"]: field for field, array in group.get("arrays", {}).items()}
    folders = {
        field: place.rpartition("/")[2] for place, field in fields.items() if field.startswith(_OF_COLUMNS)
    }
    for folder in sorted(names, key=written_for):
        kind = f"{folder.partition('-')[0]}:"
        if kind in _OF_COLUMNS and written_for(folder) == manifest.version:
            name = read_json(storage, f"{path}/{folder}/zarr.json").get("attributes", {}).get("column")
            if name is not None and written_for(folder) > written_for(folders.get(kind + name, "")):
                folders[kind + name] = folder
    return folders


def _measured(storage: Storage, schema: Schema, field: str, path: str, rows: int) -> ArrayRecord:
    """The record of an array as it is now. Its checksum table, if the store has them, must agree."""
    array = part_array(storage, schema, field, ArrayRecord(path, 0, 0), rows).unchecked()
    digest = 0
    for _, _, checksums in chunk_batches(array):
        digest = extend_digest(digest, checksums)
    size = sum(storage.read_tail(shard_key(path, shard, array.spec), 4)[1] for shard in range(array.shards))
    record = ArrayRecord(path, size, digest)
    if schema.has_tables and not sound_table(part_array(storage, schema, field, record, rows)):
        raise damaged_file(storage, path, FOREIGN)
    return record
