"""Checking a whole store, part by part in parallel."""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardwin.errors import DamagedStoreError, printable
from shardwin.ingest.discovery import PathLike
from shardwin.ingest.watch import Watch, open_runner, run_all
from shardwin.storage.opening import open_storage
from shardwin.storage.protocol import Storage
from shardwin.store.audit import audit_part, audit_root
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

    Damage is a ShardwinError that lists it, and names the source files to ingest again with `repair=True`.
    """
    storage = open_storage(store, storage_options)
    manifest = read_manifest(storage)
    parts = read_parts(storage, manifest)
    with open_runner(threads, client) as runner:
        damaged = damaged_parts(runner, storage, manifest.schema, parts, not quiet)
    problems = audit_root(storage, manifest) + [problem for _, some in damaged for problem in some]
    if problems:
        sources = [record["path"] for part, _ in damaged for record in part.sources]
        raise DamagedStoreError("\n".join(map(printable, _message(storage.url, problems, sources))))
    return Verified(manifest.version, len(parts), sum(map(_size, parts)), manifest.complete)


def damaged_parts(
    runner: Runner, storage: Storage, schema: Schema, parts: Sequence[PartIndex], progress: bool
) -> list[tuple[PartIndex, list[str]]]:
    def call(part: PartIndex) -> partial[list[str]]:
        return partial(_audit, storage, schema, part)

    with closing(run_all(runner, "verify", parts, call, _size, progress)) as rounds:
        damaged = [(part, problems) for ended in rounds for part, problems in ended if problems]
    return sorted(damaged, key=lambda pair: pair[0].order)


def _audit(storage: Storage, schema: Schema, part: PartIndex, watch: Watch) -> list[str]:
    return audit_part(storage, schema, part, watch.advance)


def _size(part: PartIndex) -> int:
    return sum(array.bytes for array in part.arrays.values())


def _message(url: str, problems: Sequence[str], sources: Sequence[str]) -> list[str]:
    lines = [f"The store {url} is damaged:", *(f"  {problem}" for problem in problems)]
    if sources:
        lines += ["Source files to ingest again:", *(f"  {source}" for source in sources)]
    named = shlex.join(sources) if 0 < len(sources) <= 3 else "SOURCES"
    return [*lines, f"To repair it: shardwin ingest {named} -o {shlex.quote(url)} --repair"]
