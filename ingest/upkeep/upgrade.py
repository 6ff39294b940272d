"""Bringing a store to the current format, by giving each array its checksum table."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from shardwin.ingest.discover import PathLike
from shardwin.ingest.report import Messages, counted
from shardwin.ingest.tasks import Progress, open_runner, results_of
from shardwin.ingest.upkeep.common import open_existing, sorted_parts
from shardwin.ingest.upkeep.verify import damage_error
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.schema import FORMAT_VERSION, Schema
from shardwin.store.write.amend import AddedTables, add_tables
from shardwin.store.write.writer import StoreWriter


def upgrade(
    store: PathLike,
    *,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> int:
    """Bring a store to format 2, in which a swapped shard is an error and a random window is cheap to read.

    Each array that lacks a sound checksum table is read once, compared with the index, and given one. No rows are
    written again, and saved states stay valid. The same call finishes an interrupted one, and replaces a damaged
    table. Every command that writes rows or labels to a store of format 1 does this first.

    Args:
        store: The store's folder or URL.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for a URL, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The number of tables that were written.

    Raises:
        ShardwinError: Some rows are not those that were ingested. The store keeps its format until it is repaired.

    Examples:
        >>> upgrade("pumps.zarr", quiet=True)  # A new store has its tables.
        0
    """
    with open_existing(store, storage_options) as (writer, _), open_runner(threads, client) as runner:
        return _upgrade(writer, runner, quiet)


def upgrade_first(writer: StoreWriter, runner: Runner, quiet: bool) -> Manifest:
    """Upgrade a store of an earlier format before a command writes to it, and return its manifest."""
    assert writer.manifest is not None
    if writer.manifest.schema.format < FORMAT_VERSION and not writer.read_only:
        _upgrade(writer, runner, quiet)
    return writer.manifest


def _upgrade(writer: StoreWriter, runner: Runner, quiet: bool) -> int:
    assert writer.manifest is not None
    storage = writer.storage
    schema = replace(writer.manifest.schema, format=FORMAT_VERSION)
    parts = sorted_parts(writer)
    results = results_of(
        runner,
        "upgrade",
        [partial(_add_tables, storage, schema, part) for part in parts],
        [part.bytes for part in parts],
        quiet=quiet,
        files=[len(part.sources) for part in parts],
        failures=lambda done: map(str, done.problems),
    )
    damaged = [(part, done.problems) for part, done in zip(parts, results, strict=True) if done.problems]
    if damaged:
        raise damage_error(storage, [], damaged, "Then run this command again.")
    writer.describe(parts)
    if schema != writer.manifest.schema:
        writer.amend([], schema)
    written = sum(done.count for done in results)
    Messages([], quiet).say(
        f"Wrote {counted(written, 'checksum table')}. The store has format {schema.format}."
    )
    return written


def _add_tables(storage: Storage, schema: Schema, part: PartIndex, progress: Progress) -> AddedTables:
    return add_tables(storage, schema, part, progress.advance)
