"""Freeing what only older versions of a store need."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shardwin.errors import whole_number
from shardwin.ingest.discover.files import PathLike
from shardwin.ingest.report import Messages
from shardwin.ingest.upkeep import open_existing
from shardwin.store.write.garbage import find_garbage, free
from shardwin.units import format_bytes


@dataclass(frozen=True)
class Freed:
    """What `gc` has freed, or would. Versions from `oldest` on are kept."""

    oldest: int
    bytes: int


def gc(
    store: PathLike,
    keep: int,
    *,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Freed:
    """Delete the files that only older versions need. No source is touched, and no version is made.

    A job that still reads an older version gets an error at the first file that is gone. The same call finishes an
    interrupted one.

    Args:
        store: The store's folder or URL.
        keep: How many of the newest complete versions to keep. The incomplete ones that an ingest commits on its way
            do not count, and are kept where they are newer than the oldest of these.
        dry_run: Whether only to say what would be freed.
        storage_options: Settings for a URL, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The `oldest` version that is kept, and the `bytes` that are freed.

    Example:
        >>> gc("pumps.zarr", keep=1, quiet=True).bytes > 0
        True
    """
    keep = whole_number("keep", keep, 1)
    with open_existing(store, storage_options, dry_run) as (writer, manifest):
        garbage = find_garbage(writer.storage, manifest, keep)
        if not dry_run:
            free(writer.storage, garbage)
    kept = f"versions {garbage.oldest} to {manifest.version}"
    if garbage.oldest == manifest.version:
        kept = f"version {manifest.version}"
    size = format_bytes(garbage.bytes)
    Messages([], quiet).say(
        f"Dry run: would free {size}, and keep {kept}." if dry_run else f"Freed {size}. Kept {kept}."
    )
    return Freed(garbage.oldest, garbage.bytes)
