"""Stores for tests, written without ingest, whose values say where they came from."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np

from shardwin.io.local import LocalStorage
from shardwin.store.manifest import Manifest
from shardwin.store.schema import DEFAULT_LABELS, LabelSet, Schema, TimeAxis, label_field
from shardwin.store.write.commit import commit, write_segment
from shardwin.store.write.part_writer import PartWriter


class _Unsynced(LocalStorage):
    """Waiting for the disk would take most of the tests' time."""

    @contextmanager
    def create(self, key):
        path = Path(self.url, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            yield file


def positions(series, rows, columns=3):
    """Feature rows whose value is series * 100,000 + row + column / 8, exact in float32 for 20 series."""
    return (series * 100_000 + np.arange(rows)[:, None] + np.arange(columns) / 8).astype(np.float32)


def bursts(rng, rows, shares=(0.02, 0.01), length=20):
    """Class 0, with about `shares` of the rows in bursts of classes 1, 2, ..."""
    labels = np.zeros(rows, np.int32)
    for label, share in enumerate(shares, 1):
        for start in rng.integers(0, rows, max(round(rows * share / length), 1)):
            labels[start : start + rng.integers(length // 2, length * 3 // 2 + 1)] = label
    return labels


def write_store(path, x, labels=None, time=None, targets=None, mask=None, *, per_part=1, **layout):
    """A store of the series in the list `x`; the other lists run beside it.

    `layout` goes to the schema: `format=1` makes a store without checksum tables.
    """
    fields = {
        "features": x,
        label_field(DEFAULT_LABELS): labels,
        "time": time,
        "targets": targets,
        "mask": mask,
    }
    settings = {"chunk_rows": 16, "block_rows": 4 * layout.get("chunk_rows", 16), "chunks_per_shard": 8}
    if labels is not None:
        classes = range(max(int(some.max(initial=0)) for some in labels) + 1)
        settings["label_sets"] = (LabelSet(DEFAULT_LABELS, tuple(classes)),)
    if time is not None:
        settings["time"] = TimeAxis("time", "float" if time[0].dtype.kind == "f" else "int")
    if targets is not None:
        settings["targets"] = tuple(f"t{i}" for i in range(targets[0].shape[1]))
        settings["target_dtype"] = targets[0].dtype.name
    if mask is not None:
        settings["mask_shape"] = mask[0].shape[1:]
    schema = Schema(tuple(f"c{i}" for i in range(x[0].shape[1])), x[0].dtype.name, **settings | layout)
    storage, parts = _Unsynced(path), []
    for first in range(0, len(x), per_part):
        with PartWriter(storage, schema) as writer:
            for i in range(first, min(first + per_part, len(x))):
                writer.begin_series(f"s{i}")
                writer.append({field: fields[field][i] for field in schema.fields})
            parts.append(writer.finish((0, first)))
    commit(storage, Manifest(1, schema, (write_segment(storage, parts),)))
    if schema.format == 1:
        drop_tables(path)
    return path


def drop_tables(store):
    """Format 1 has no checksum tables, and today's writers always write them."""
    for table in Path(store).glob("parts/*/*/checksums"):
        table.unlink()
