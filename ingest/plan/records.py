"""What a store keeps of each source, whether a file still is that source, and which sources are copies."""

import filecmp
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwin.errors import ShardwinWarning
from shardwin.ingest.discover import WHOLE_DIGEST_BYTES, SourceFile, digest_of, real_path, stamp
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.series import natural_rank

Record = Mapping[str, Any]
"""One source, as `PartIndex.sources` keeps it."""

# A file's name, and then what --series or --time-reset added.
_SERIES = re.compile(r"(.*?\.\w+)(#.*|@\d+)?|([^#]*)(#.*)", re.DOTALL)
_URL_AS_PATH = re.compile(r"^/(\w+):/")

_SHOWN = 4


def lost_record(path: str, name: str, series: int, reordered: bool) -> Record:
    """Stands for a record that was lost with an index segment. It says nothing about the file's content."""
    unknown = {"size": -1, "modified": 0, "digest": None, "labels": None, "meaning": None}
    return {"path": path, "name": name, **unknown, "reordered": reordered, "series": series}


def is_lost(record: Record) -> bool:
    return record["digest"] is None


class Contents:
    """Compares files with records, and reads each file at most once for its digest."""

    def __init__(self) -> None:
        self._digests: dict[str, int | None] = {}

    def digest(self, source: SourceFile) -> int | None:
        if source.path not in self._digests:
            try:
                self._digests[source.path] = digest_of(source.path)
            except OSError:
                self._digests[source.path] = None
        return self._digests[source.path]

    def same(self, source: SourceFile, record: Record) -> bool | None:
        """Whether a file has the record's contents.

        None means unknown, since a large file's digest is made of samples.

        A large file that was touched where it lies counts as changed.
        """
        large = source.size > WHOLE_DIGEST_BYTES
        touched = source.modified != record["modified"]
        if source.size != record["size"]:
            return False
        if source.path == record["path"] and (large or not touched):
            return not touched
        if self.digest(source) != record["digest"]:
            return False
        return same_as_original(source.path, record) if large and touched else True


def same_as_original(path: str, record: Record) -> bool | None:
    """Byte for byte, if both are local files and the record's is as it was."""
    original = record["path"]
    local = os.path.isfile(path) and os.path.isfile(original)
    if local and stamp(original) == (record["size"], record["modified"]):
        return filecmp.cmp(path, original, shallow=False)
    return None


def same_rows(old: Record, new: Record) -> bool:
    """Whether two records of a source show that it gave the same rows."""
    sampled = ("modified",) if new["size"] > WHOLE_DIGEST_BYTES else ()
    return all(old[key] == new[key] for key in ("size", "digest", "meaning", *sampled))


def guess_origin(part: PartIndex, manifests: Sequence[Manifest]) -> PartIndex:
    """Return the part with the sources and the order that the names of its series suggest.

    One of `manifests` added the part. The parts of one command lie in the order of their first files.
    """
    state = manifests[-1].ingest
    if len({manifest.ingest.get("batch") for manifest in manifests}) > 1:
        warnings.warn(
            "The order in which several commands added their sources was lost with the index. Those sources are "
            "now in the order of their names, and a saved state is refused if that is another order.",
            ShardwinWarning,
            stacklevel=1,
        )
    root = _URL_AS_PATH.sub(r"\1://", state.get("root", ""))
    files = Counter(map(_file_of, part.series_names))
    by_id = {_file_of(name) for name in part.series_names if name.startswith(f"{_file_of(name)}#")}
    sources = [
        lost_record(real_path(f"{root}/{name}"), name, count, name in by_id) for name, count in files.items()
    ]
    return replace(part, order=(state.get("batch", 0), *natural_rank(sources[0]["name"])), sources=sources)


def _file_of(series: str) -> str:
    match = _SERIES.fullmatch(series)
    return (match[1] or match[3]) if match else series


def twin_warnings(parts: Iterable[PartIndex], ingested: Collection[str]) -> list[str]:
    """Return warnings about just `ingested` sources that have the same contents as another."""
    records = [record for part in sorted(parts, key=lambda part: part.order) for record in part.sources]
    firsts: dict[tuple[int, int, int], Record] = {}
    pairs: list[str] = []
    for record in sorted(records, key=lambda record: record["path"] in ingested):
        first = firsts.setdefault((record["size"], record["digest"], record["meaning"]), record)
        suspect = first is not record and record["path"] in ingested and len(pairs) <= _SHOWN
        # Among many files of one size, some digests are equal by chance.
        if suspect and same_as_original(record["path"], first) is not False:
            pairs.append(f"{record['name']!r} and {first['name']!r}")
    if not pairs:
        return []
    shown = "; ".join(pairs[:_SHOWN]) + "; and more" * (len(pairs) > _SHOWN)
    return [
        f"Some sources have the same contents, so their rows are in the store twice: {shown}. "
        "To train on one of each, leave the other out with `corpus.select(series=...)`."
    ]
