"""What a pickle holds of a corpus: where its rows lie, and which of them it has.

A store is named by its address and its version, and a mapped array by its file. Other arrays are pickled whole.
"""

from typing import Any

from shardwin.corpus.view import Spans, View
from shardwin.errors import ShardwinError, printable
from shardwin.store.checksum import crc32c
from shardwin.store.read.aligned import ConcatSnapshot
from shardwin.store.read.arrays import ArrayPart, MappedFile, portable, unpickled
from shardwin.store.read.snapshot import Snapshot, open_snapshot

FORMAT_VERSION = 1

Packed = dict[str, Any]


def pack(view: Any) -> Packed:
    """Return a view as plain data. It may also be the record of a view that an earlier release pickled."""
    spans = view.spans
    return {
        "shardwin_corpus": FORMAT_VERSION,
        "source": _pack_source(view.snapshot),
        "spans": (spans.series, spans.starts, spans.stops, getattr(spans, "context", None)),
        "columns": view.columns,
        "steps": view.steps,
        "gone": sorted(getattr(view, "gone", ())),
    }


def unpack(packed: Packed) -> View:
    """Return the view that `pack` was given. Its stores are opened again."""
    if packed["shardwin_corpus"] > FORMAT_VERSION:
        raise ShardwinError("This corpus was pickled by a newer release of shardwin. Upgrade shardwin.")
    snapshot = _unpack_source(packed["source"])
    gone = frozenset(packed.get("gone", ()))
    return View(snapshot, Spans(*packed["spans"]), packed["columns"], packed["steps"], gone)


def _pack_source(snapshot: Any) -> Packed:
    if original := getattr(snapshot, "original", None):
        return _pack_source(original) | {"names": (snapshot.schema.columns, snapshot.schema.targets)}
    if snapshot.storage:
        return {"storage": snapshot.storage, "version": snapshot.version, "parts": _parts_checksum(snapshot)}
    source = {"schema": snapshot.schema, "metadata": getattr(snapshot, "metadata", None)}
    if hasattr(snapshot, "members"):
        return source | {"members": {name: _pack_source(each) for name, each in snapshot.members.items()}}
    return source | {"series": [_pack_arrays(part) for part in snapshot.parts]}


def _pack_arrays(part: Any) -> Packed:
    files = getattr(part, "files", {})
    fields = {field: portable(rows, files.get(field)) for field, rows in part.fields.items()}
    return {"name": part.series_names[0], "fields": fields, "echoes": part.echoes, "mapped": list(files)}


def _unpack_source(source: Packed) -> Snapshot:
    if names := source.get("names"):
        return _unpack_source(source | {"names": None}).renamed(*names)
    if "storage" in source:
        snapshot = open_snapshot(source["storage"], source["version"])
        if _parts_checksum(snapshot) != source["parts"]:
            raise ShardwinError(
                f"This corpus was pickled from another store than the one that is now at "
                f"{printable(source['storage'].url)}. Put that store back, or open this one with sw.open."
            )
        return snapshot
    if "members" in source:
        members = {name: _unpack_source(each) for name, each in source["members"].items()}
        return ConcatSnapshot(members, source["schema"], source["metadata"])
    parts = [_unpack_arrays(source, series) for series in source["series"]]
    return Snapshot(source["schema"], parts, parts, metadata=source["metadata"])


def _unpack_arrays(source: Packed, series: Packed) -> ArrayPart:
    fields = {field: unpickled(rows) for field, rows in series["fields"].items()}
    files = dict.fromkeys(series["mapped"], MappedFile())
    return ArrayPart(source["schema"], series["name"], fields, series["echoes"], files)


def _parts_checksum(snapshot: Any) -> int:
    """Return a checksum of the random names of a store's parts. The first release kept them in `summaries`."""
    indexes = getattr(snapshot, "indexes", None) or snapshot.summaries
    return crc32c(" ".join(sorted(index.path for index in indexes)).encode())
