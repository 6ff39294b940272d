"""What a store keeps of each source, whether a file still is that source, and which sources are copies."""

import filecmp
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwin.errors import ShardwinWarning
from shardwin.ingest.discover import WHOLE_DIGEST_BYTES, SourceFile, digest_of, real_path, stamp
from shardwin.store.checksum import crc32c
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest
from shardwin.store.series import natural_rank

Record = Mapping[str, Any]
"""One source, as `PartIndex.sources` keeps it."""

# A file's name, and then what --series or --time-reset added.
_SERIES = re.compile(r"(.*?\.\w+)(#.*|@\d+)?|([^#]*)(#.*)", re.DOTALL)
_URL_AS_PATH = re.compile(r"^/(\w+):/")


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


def has_grown(source: SourceFile, record: Record) -> bool:
    """Whether a file is known to begin with the record's contents."""
    if (
        not record["size"] < source.size
        or record["size"] > WHOLE_DIGEST_BYTES
        or not os.path.isfile(source.path)
    ):
        return False
    with open(source.path, "rb") as file:
        return bool(crc32c(file.read(record["size"])) == record["digest"])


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
