"""Checking a store or some of its series, part by part in parallel."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

from shardwin.errors import DamagedStoreError, listing, printable
from shardwin.ingest.discover import PathLike
from shardwin.ingest.tasks import Progress, open_runner, results_of
from shardwin.ingest.upkeep.common import named_series
from shardwin.io.opening import open_storage
from shardwin.io.storage import LOCK, Storage
from shardwin.io.tasks import Runner
from shardwin.store.audit import audit_part, audit_root, read_json
from shardwin.store.damage import Damage, command
from shardwin.store.index import PartIndex
from shardwin.store.linked_array import GONE
from shardwin.store.manifest import newest_copy, overtaken_error, read_version
from shardwin.store.schema import Schema
from shardwin.store.series import read_table

PartRows = Mapping[str, Sequence[tuple[int, int]]]
"""By the path of a part, the only rows of it to check."""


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
    series: str | Iterable[str] | None = None,
    threads: int | None = None,
    client: Any = None,
    storage_options: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Verified:
    """Read every chunk of the current version, and compare it with its checksum and with the index.

    A source that is read in place is compared whole.

    Args:
        store: The store's folder or URL.
        series: Check only the chunks of these series. The name of a source stands for all its series. In a
            store of format 1, the whole parts that hold them are checked.
        threads: Tasks at a time. By default one more than there are cores, up to 8.
        client: A `distributed.Client` to run the tasks on.
        storage_options: Settings for a URL, such as {"region": "eu-west-1"}.
        quiet: Whether to show no progress bar.

    Returns:
        The `version`, the `parts` and `bytes` that were checked, and whether its ingest is `complete`.

    Raises:
        ShardwinError: The store is damaged. It says how to repair it.

    Examples:
        >>> verify("pumps.zarr", quiet=True).complete
        True
        >>> verify("pumps.zarr", series="monday.npy", quiet=True).parts
        1
    """
    storage = open_storage(store, storage_options)
    newest = newest_copy(storage)  # First, so that a writer's commit cannot make the root seem old.
    manifest, parts = read_version(storage)
    if newest > manifest.version:
        raise overtaken_error(storage, manifest.version, newest)
    spans: PartRows = {}
    if series is not None:
        named = _spans_of(manifest.schema, parts, series)
        parts = [part for part in parts if part.path in named]
        if manifest.schema.has_tables:  # Without them, only a whole array shows a swapped shard.
            spans = {p.path: named[p.path] for p in parts if len(named[p.path]) < len(p.series_names)}
    above_parts = audit_root(storage, manifest, owed=bool(read_json(storage, LOCK)))
    if manifest.metadata:
        read_table(storage, manifest.metadata)
    with open_runner(threads, client) as runner:
        damaged = damaged_parts(runner, storage, manifest.schema, parts, not quiet, spans)
    if above_parts or damaged:
        raise damage_error(storage, above_parts, damaged)
    return Verified(
        manifest.version, len(parts), sum(_bytes(part, spans) for part in parts), manifest.complete
    )


def damaged_parts(
    runner: Runner,
    storage: Storage,
    schema: Schema,
    parts: Sequence[PartIndex],
    show_bar: bool,
    spans: PartRows | None = None,
) -> list[tuple[PartIndex, list[Damage]]]:
    spans = spans or {}
    tasks = [partial(_audit, storage, schema, part, spans.get(part.path)) for part in parts]
    found = results_of(
        runner,
        "verify",
        tasks,
        [_bytes(part, spans) for part in parts],
        quiet=not show_bar,
        files=[len(part.sources) for part in parts],
        failures=lambda damage: map(str, damage),
    )
    damaged = [(part, damage) for part, damage in zip(parts, found, strict=True) if damage]
    return sorted(damaged, key=lambda pair: pair[0].order)


def damage_error(
    storage: Storage,
    above_parts: Sequence[Damage],
    damaged: Sequence[tuple[PartIndex, list[Damage]]],
    *more: str,
) -> DamagedStoreError:
    """Return an error that lists the damage, and says how to repair it."""
    found = [*above_parts, *(each for _, some in damaged for each in some)]
    lines = [f"The store {storage.url} is damaged:", *(f"  {each}" for each in found)]
    in_rows = [
        part for part, some in damaged if any(each.content is None and each.source is None for each in some)
    ]
    in_sources = [each for each in found if each.source is not None]
    sources = [record["path"] for part in in_rows for record in part.sources]
    if any(each.content is not None for each in found):
        what = (
            "To mend the metadata and tables" if in_rows or in_sources else "The rows are sound. To repair it"
        )
        lines.append(f"{what}: {command('repair', storage)}")
    if sourceless := [part.path for part in in_rows if not part.sources]:
        lines.append(f"No source files are known for {listing(sourceless)}. Restore those from a copy.")
    if sources:
        lines += ["Source files to ingest again:", *(f"  {source}" for source in sources)]
        lines.append(f"To repair it: {_ingest_command(sources, storage)} --repair")
    if any(each.problem == GONE for each in in_sources):
        lines.append("Put back the sources that are gone, or drop them with `shardwin remove`.")
        lines.append(f"If they have moved: {_ingest_command(['NEW_PLACE'], storage)}")
    if changed := [each.key for each in in_sources if each.problem != GONE]:
        lines.append(
            f"To take the changed sources as they are: {_ingest_command(changed, storage)} --replace"
        )
    return DamagedStoreError("\n".join(map(printable, [*lines, *more])))


def _ingest_command(sources: Sequence[str], storage: Storage) -> str:
    return f"shardwin ingest {shlex.join(sources) if len(sources) <= 3 else 'SOURCES'} -o {shlex.quote(storage.url)}"


def _audit(
    storage: Storage,
    schema: Schema,
    part: PartIndex,
    spans: Sequence[tuple[int, int]] | None,
    progress: Progress,
) -> list[Damage]:
    return audit_part(storage, schema, part, progress.advance, spans)


def _spans_of(schema: Schema, parts: Sequence[PartIndex], series: Any) -> PartRows:
    """Return the part rows of each named series, in order."""
    named = named_series(schema, parts, series, " Leave it out for all.")
    spans = {}
    for part in (part for part in parts if part.path in named):
        edges = [0, *accumulate(part.series_rows.tolist())]
        spans[part.path] = [(edges[position], edges[position + 1]) for position in named[part.path]]
    return spans


def _bytes(part: PartIndex, spans: PartRows) -> int:
    """The share of the stored bytes that belongs to the rows to check."""
    rows = sum(stop - start for start, stop in spans.get(part.path, [(0, part.rows)]))
    return part.bytes * rows // max(part.rows, 1)
