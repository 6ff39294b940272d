"""Mending what a store can mend from its own files, and so without its sources."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from shardwin.errors import ShardwinWarning, listing, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.plan.records import guess_origin, is_lost
from shardwin.ingest.report import Messages
from shardwin.ingest.tasks import open_runner
from shardwin.ingest.upkeep.verify import damage_error, damaged_parts
from shardwin.io.opening import open_storage
from shardwin.io.storage import Storage
from shardwin.store.manifest import newest_copy, read_manifest, refuse_unused_settings
from shardwin.store.series import read_table
from shardwin.store.write.recovery import Repair
from shardwin.store.write.writer import StoreWriter, open_writer


def repair(
    store: PathLike,
    *,
    drop_lost: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> list[str]:
    """Mend a store without its sources: the manifest, the index, checksum tables and Zarr metadata.

    A damaged index segment is rebuilt from the parts. Then every chunk is checked, as by `verify`. Damaged rows
    can only come from their sources again, through `ingest(..., repair=True)`. A sound store is left as it is.

    Args:
        store: The store's folder or URL.
        drop_lost: Whether to leave out the parts whose index cannot be rebuilt. By default they are an error.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for a URL, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        What was mended, a sentence each.

    Raises:
        ShardwinError: Rows are damaged. All else is mended, and it names the sources to ingest again.

    Examples:
        >>> segment = max(Path("pumps.zarr/index").glob("*/c/0"))
        >>> segment.unlink()
        >>> len(repair("pumps.zarr", quiet=True))
        1
    """
    storage = open_storage(store, storage_options)
    if not newest_copy(storage):
        read_manifest(storage)  # Before the writer makes a folder at a mistyped path.
    messages = Messages([], quiet)
    with (
        open_repaired(storage, messages, drop_lost=drop_lost) as (writer, mended),
        open_runner(threads, client) as runner,
    ):
        assert writer.manifest is not None
        refuse_unused_settings(storage, writer.parts.values())
        found = damaged_parts(runner, storage, writer.manifest.schema, list(writer.parts.values()), not quiet)
        left = [(part, writer.restore(damage)) for part, damage in found]
        restored = [f"Restored {each.key}." for _, damage in found for each in damage if each.content]
    messages.note(*restored)
    if damaged := [(part, damage) for part, damage in left if damage]:
        raise damage_error(storage, [], damaged)
    if writer.manifest.metadata:
        read_table(storage, writer.manifest.metadata)
    messages.say(f"Version {writer.manifest.version} is sound.")
    return [*mended, *restored]


@contextmanager
def open_repaired(
    storage: Storage, messages: Messages, *, drop_lost: bool = False, wait: bool = False
) -> Iterator[tuple[StoreWriter, list[str]]]:
    """A writer of the store with its manifest and index mended, and what that took."""
    done = Repair(guess_origin, drop_lost)
    with open_writer(storage, repair=done, wait=wait) as writer:
        messages.note(*done.mended)
        lost = [r["name"] for part in writer.parts.values() for r in part.sources if is_lost(r)]
        if lost and done.mended:
            messages.note(
                f"The records of the sources {listing(lost, 4)} were lost with the index. The next ingest that "
                "names them reads them once more, to confirm that they are in the store."
            )
        for warning in done.warnings:
            warnings.warn(printable(warning), ShardwinWarning, stacklevel=4)
        yield writer, done.mended


@contextmanager
def open_store(
    storage: Storage, messages: Messages, dry_run: bool, repair: bool, wait: bool
) -> Iterator[StoreWriter]:
    """Yield the store's writer, opened as these flags of `ingest` ask."""
    if repair and not dry_run:
        with open_repaired(storage, messages, wait=wait) as (writer, _):
            yield writer
    else:
        with open_writer(storage, read_only=dry_run, wait=wait) as writer:
            yield writer
