"""Dropping series from a store in a new version, and freeing what only older versions need."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardwin.errors import ShardwinError, listing, whole_number
from shardwin.ingest.discover import PathLike
from shardwin.ingest.report import Messages, counted
from shardwin.ingest.tasks import open_runner, results_of
from shardwin.ingest.upkeep.common import (
    commit_with_changed_series,
    named_series,
    open_existing,
    require_complete,
    sorted_parts,
)
from shardwin.ingest.upkeep.upgrade import upgrade_first
from shardwin.ingest.write.kept import rewritten
from shardwin.store.damage import command
from shardwin.store.index import PartIndex
from shardwin.store.series import names_as_read
from shardwin.store.write.garbage import find_garbage, free
from shardwin.util.units import format_bytes

Places = Mapping[str, Sequence[int]]
"""By the path of a part, the indexes of some of its series."""


def remove(
    store: PathLike,
    series: str | Iterable[str],
    *,
    dry_run: bool = False,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> list[str]:
    """Drop series from a store, as one new version. Their rows stay on disk until `gc` frees the earlier versions.

    No source is touched, and a later ingest of their folder leaves them out. A part that also holds other series is
    written again. The other series keep their numbers, and their sides of a split. No window crosses the place of a
    file that is taken out of a joined series.

    Args:
        store: The store's folder or URL.
        series: One name or several. The name of a source stands for all its rows.
        dry_run: Whether only to say what would be dropped.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for all URLs, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The names of the series that lose rows.

    Examples:
        >>> np.save("tuesday.npy", [[2.5, 8, 0]])
        >>> _ = ingest("tuesday.npy", "pumps.zarr", quiet=True)
        >>> remove("pumps.zarr", "tuesday.npy", quiet=True)
        ['tuesday.npy']
    """
    with (
        open_existing(store, storage_options, dry_run) as (writer, manifest),
        open_runner(threads, client) as runner,
    ):
        require_complete(manifest)
        manifest = upgrade_first(writer, runner, quiet)
        schema = manifest.schema
        parts = sorted_parts(writer)
        dropped = named_series(schema, parts, series)
        touched = [part for part in parts if part.path in dropped]
        shared = [part for part in touched if len(dropped[part.path]) < len(part.series_names)]
        if len(touched) == len(parts) and not shared:
            raise ShardwinError("That would leave the store without a series. Delete its folder instead.")
        if not dry_run:
            task = partial(rewritten, writer.storage, schema, writer.next_version)
            tasks = [partial(task, part, set(dropped[part.path]), bool(part.links)) for part in shared]
            files = [len(part.sources) for part in shared]
            rest = results_of(
                runner, "remove", tasks, [part.bytes for part in shared], quiet=quiet, files=files
            )
            removed = [*manifest.ingest.get("removed", ()), *_whole_sources(touched, dropped)]
            new = replace(manifest, ingest={**manifest.ingest, "removed": removed})
            shortened = _shortened(parts, dropped) if schema.joined else []
            commit_with_changed_series(writer, new, rest, list(dropped), shortened, "lost rows")
    pairs = ((names_as_read(part, schema.joined), dropped[part.path]) for part in touched)
    names = list(dict.fromkeys(own[position] for own, positions in pairs for position in positions))
    rows = sum(int(part.series_rows[dropped[part.path]].sum()) for part in touched)
    what = f"{counted(rows, 'row')} of {listing(names, 6)}"
    freeing = f"`{command('gc', writer.storage)} --keep 1` frees them."
    Messages([], quiet).say(
        f"Dry run: would remove {what}."
        if dry_run
        else f"Removed {what}: version {manifest.version + 1}. {freeing}"
    )
    return names


def _whole_sources(parts: Sequence[PartIndex], dropped: Places) -> list[dict[str, Any]]:
    """Return the records by which ingest knows the sources that lose all their series."""
    return [
        {key: record[key] for key in ("name", "size", "digest")}
        for part in parts
        for record, positions in zip(part.sources, part.source_series().values(), strict=True)
        if set(positions) <= set(dropped[part.path])
    ]


def _shortened(parts: Sequence[PartIndex], dropped: Places) -> list[str]:
    """Return the joined series that lose some of their rows, but not all."""
    losing: dict[str, None] = {}
    staying = set()
    for part in parts:
        own = set(dropped.get(part.path, ()))
        for position, name in enumerate(names_as_read(part, joined=True)):
            if position in own:
                losing[name] = None
            else:
                staying.add(name)
    return [name for name in losing if name in staying]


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

    Examples:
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
