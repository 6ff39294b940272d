"""What the commands that work on an existing store share."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardwin.errors import ShardwinError, ShardwinWarning, listing, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.upkeep.staleness import without_stale_columns
from shardwin.io.opening import open_storage
from shardwin.store.index import PartIndex
from shardwin.store.label_sets import RECORDS, label_records
from shardwin.store.manifest import Manifest, read_manifest, refuse_unused_settings
from shardwin.store.schema import DEFAULT_LABELS, Schema
from shardwin.store.series import names_as_read
from shardwin.store.write.writer import StoreWriter, open_writer

COMMIT_BYTES = 2**37
"""A long command commits its work on this many bytes of parts at a time, which is the most that a kill loses."""


@contextmanager
def open_existing(
    store: PathLike,
    storage_options: Mapping[str, Any] | None,
    read_only: bool = False,
    *,
    reads_sources: bool = False,
) -> Iterator[tuple[StoreWriter, Manifest]]:
    """Yield the store's writer and the manifest that it starts from.

    A command that `reads_sources` may need `storage_options` for them, even if the store is local.
    """
    storage = open_storage(store, storage_options)
    read_manifest(storage)  # Before the writer makes a folder at a mistyped path.
    with open_writer(storage, read_only=read_only) as writer:
        assert writer.manifest is not None
        if not reads_sources:
            refuse_unused_settings(storage, writer.parts.values())
        yield writer, writer.manifest


def require_complete(manifest: Manifest) -> None:
    if not manifest.complete:
        raise ShardwinError("The store is incomplete. Run its ingest again first, to finish it.")


def commit_with_changed_series(
    store: StoreWriter,
    new: Manifest,
    added: Sequence[PartIndex],
    removed: Sequence[str],
    series: Collection[str],
    change: str,
) -> None:
    """Commit parts with the schema and the state of `new`, where some joined `series` now have other rows.

    What functions worked out from those series is void. `change` says what happened to them, as in "lost rows".
    """
    parts = {part.path: part for part in added}
    changed = {*removed, *parts}
    stay = [part for path, part in store.parts.items() if path not in changed]
    stale = without_stale_columns(new, [*parts.values(), *stay], series=series)
    parts |= {part.path: part for part in stale}
    what = f"the series {listing(series, 3)} {change}"
    doubts = [lost_columns(new, what)] if stale else []
    records = label_records(new)
    for name in (labels.name for labels in new.schema.label_sets if series):
        if name in records and records[name]["way"] is None:
            records[name] = {**records[name], "stale": what}
        elif name not in records and name != DEFAULT_LABELS:  # An earlier release made it, in an unknown way.
            doubts.append(
                f"The labels of {name!r} were worked out before {what}. If a row's label depends on other rows, run "
                "`shardwin relabel` again with --replace."
            )
    state = {**new.ingest, **({RECORDS: records} if records else {})}
    for doubt in doubts:
        warnings.warn(printable(doubt), ShardwinWarning, stacklevel=3)
    store.commit(
        new.schema, list(parts.values()), [*removed, *(part.path for part in stale)], new.complete, state
    )


def lost_columns(manifest: Manifest, what: str) -> str:
    names = listing((column.name for column in manifest.schema.added), 4)
    return f"Rows lost their values among {names}, since {what}. Run `shardwin add-columns` again."


def sorted_parts(store: StoreWriter) -> list[PartIndex]:
    return sorted(store.parts.values(), key=lambda part: part.order)


def commit_by_commit(parts: Sequence[PartIndex]) -> Iterator[list[PartIndex]]:
    some: list[PartIndex] = []
    size = 0
    for part in parts:
        some.append(part)
        size += part.bytes
        if size >= COMMIT_BYTES or part is parts[-1]:
            yield some
            some = []
            size = 0


def named_series(
    schema: Schema, parts: Sequence[PartIndex], series: Any, advice: str = ""
) -> dict[str, list[int]]:
    """Return the indexes of the named series by the path of their part. A source's name stands for all its series."""
    names = list(series) if isinstance(series, Iterable) and not isinstance(series, str) else [series]
    if not names or not all(isinstance(name, str) for name in names):
        raise ShardwinError(f"series takes one name or several, not [{listing(names)}].{advice}")
    wanted = set(names)
    unknown = set(names)
    found = {}
    for part in parts:
        pairs = [*enumerate(part.series_names), *enumerate(names_as_read(part, schema.joined))]
        pairs += [
            (position, name) for name, positions in part.source_series().items() for position in positions
        ]
        unknown.difference_update(name for _, name in pairs)
        if positions := sorted({position for position, name in pairs if name in wanted}):
            found[part.path] = positions
    if unknown:
        there = listing(
            dict.fromkeys(name for part in parts for name in names_as_read(part, schema.joined)), 6
        )
        raise ShardwinError(
            f"There is no series {listing(sorted(unknown))}; there are {there}. `shardwin info --json` lists all."
        )
    return found
