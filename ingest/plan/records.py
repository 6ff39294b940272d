"""What a store keeps of each source, and whether a file still is that source."""

import filecmp
import os
from collections.abc import Mapping
from typing import Any

from shardwin.ingest.discover.files import WHOLE_DIGEST_BYTES, SourceFile, digest_of, stamp

Record = Mapping[str, Any]
"""One source, as `PartIndex.sources` keeps it."""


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
        """None if it cannot be known, since the digest of a large file is only of samples.

        A large file that was touched in its place counts as changed.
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
