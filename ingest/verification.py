"""Checking a whole store, part by part in parallel."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardwin.errors import DamagedStoreError, printable
from shardwin.ingest.discover.files import PathLike
from shardwin.ingest.tasks import Progress, open_runner, results_of
from shardwin.storage.opening import open_storage
from shardwin.storage.protocol import Storage
from shardwin.store.audit import BAD_TABLE, audit_part, audit_root
from shardwin.store.index import PartIndex
from shardwin.store.manifest import read_manifest, read_parts
from shardwin.store.schema import Schema
from shardwin.tasks.runner import Runner


@dataclass(frozen=True)
class Verified:
    """A store that is sound."""

    version: int
    parts: int
    bytes: int
    complete: bool


def verify(
    store: PathLike,
    *,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Verified:
    """Read every chunk of the current version, and compare it with its checksum and with the index.

    Args:
        store: The store's folder or URL.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for a URL, such as {"region": "eu-west-1"}.
        quiet: Whether to show no progress bar.

    Returns:
        The `version`, the `parts` and `bytes` that were checked, and whether its ingest is `complete`.

    Raises:
        ShardwinError: The store is damaged. It names the sources to ingest again with `repair=True`.

    Example:
        >>> verify("pumps.zarr", quiet=True).complete
        True
    """
    storage = open_storage(store, storage_options)
    manifest = read_manifest(storage)
    parts = read_parts(storage, manifest)
    with open_runner(threads, client) as runner:
        damaged = damaged_parts(runner, storage, manifest.schema, parts, not quiet)
    problems = audit_root(storage, manifest)
    if problems or damaged:
        raise damage_error(storage.url, problems, damaged)
    return Verified(manifest.version, len(parts), sum(part.bytes for part in parts), manifest.complete)


def damaged_parts(
    runner: Runner, storage: Storage, schema: Schema, parts: Sequence[PartIndex], show_bar: bool
) -> list[tuple[PartIndex, list[str]]]:
    tasks = [partial(_audit, storage, schema, part) for part in parts]
    found = results_of(runner, "verify", tasks, [part.bytes for part in parts] if show_bar else None)
    damaged = [(part, problems) for part, problems in zip(parts, found, strict=True) if problems]
    return sorted(damaged, key=lambda pair: pair[0].order)


def _audit(storage: Storage, schema: Schema, part: PartIndex, progress: Progress) -> list[str]:
    return audit_part(storage, schema, part, progress.advance)


def damage_error(
    url: str, above_parts: Sequence[str], damaged: Sequence[tuple[PartIndex, list[str]]], *more: str
) -> DamagedStoreError:
    """It lists the problems, and says how to repair them."""
    problems = [*above_parts, *(problem for _, some in damaged for problem in some)]
    lines = [f"The store {url} is damaged:", *(f"  {problem}" for problem in problems)]
    if all(problem.endswith(BAD_TABLE) for problem in problems):
        lines.append(f"The rows are sound. To write the tables again: shardwin upgrade {shlex.quote(url)}")
    else:
        sources = [record["path"] for part, _ in damaged for record in part.sources]
        if sources:
            lines += ["Source files to ingest again:", *(f"  {source}" for source in sources)]
        named = shlex.join(sources) if 0 < len(sources) <= 3 else "SOURCES"
        lines.append(f"To repair it: shardwin ingest {named} -o {shlex.quote(url)} --repair")
    return DamagedStoreError("\n".join(map(printable, [*lines, *more])))
