"""Copying into a store the features that it has read in place."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from shardwin.ingest.discover import PathLike
from shardwin.ingest.report import Messages, counted
from shardwin.ingest.tasks import open_runner, results_of
from shardwin.ingest.upkeep.common import commit_by_commit, open_existing, require_complete, sorted_parts
from shardwin.ingest.write.kept import rewritten


def materialize(
    store: PathLike,
    *,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> int:
    """Turn a store that reads its sources in place into a copied one, whose later appends are copied too.

    Every row is checked as it is copied, and the sources are left alone. The same call finishes an interrupted one.
    Earlier versions, and the jobs that have them open, still need the sources.

    Args:
        store: The store's folder or URL.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for all URLs, such as {"region": "eu-west-1"}.
        quiet: Whether to print nothing.

    Returns:
        The number of sources that were copied.

    Examples:
        >>> _ = ingest("monday.npy", "index.zarr", label=-1, in_place=True, quiet=True)
        >>> materialize("index.zarr", quiet=True)
        1
    """
    with open_existing(store, storage_options) as (writer, manifest), open_runner(threads, client) as runner:
        require_complete(manifest)
        schema = manifest.schema
        settings = {
            name: value for name, value in manifest.ingest.get("settings", {}).items() if name != "in_place"
        }
        parts = [part for part in sorted_parts(writer) if part.links]
        for some in commit_by_commit(parts):
            tasks = [
                partial(rewritten, writer.storage, schema, writer.next_version, part, (), False)
                for part in some
            ]
            sizes = [part.bytes_in_place for part in some]
            copied = results_of(
                runner, "materialize", tasks, sizes, quiet=quiet, files=[len(part.links) for part in some]
            )
            writer.commit(
                schema, copied, [part.path for part in some], True, {**manifest.ingest, "settings": settings}
            )
        version = writer.next_version - 1
    sources = sum(len(part.links) for part in parts)
    Messages([], quiet).say(f"Copied {counted(sources, 'source')}. Version {version} reads none in place.")
    return sources
