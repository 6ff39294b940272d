"""What the commands that work on an existing store share."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.discover import PathLike
from shardwin.io.opening import open_storage
from shardwin.store.index import PartIndex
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


def stale_results(schema: Schema, when: str) -> Iterator[str]:
    """Warnings about what functions have worked out from whole series, which are now others."""
    results = {
        "add-columns": [column.name for column in schema.added],
        "relabel": [labels.name for labels in schema.label_sets if labels.name != DEFAULT_LABELS],
    }
    for name, stored in results.items():
        if stored:
            yield (
                f"The values of {listing(stored, 4)} were worked out {when}. If a row's value depends on other rows, "
                f"run `shardwin {name}` again with --replace."
            )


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
