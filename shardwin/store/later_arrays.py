"""The names of arrays that are written after their part. Each carries the version that it was written for."""

import re
import uuid

from shardwin.store.index import PartIndex

_NAME = re.compile(r"(?:labels|column|moments)-(\d+)-[0-9a-f]+")


def later_path(part: PartIndex, kind: str, version: int) -> str:
    return f"{part.path}/{kind}-{version}-{uuid.uuid4().hex[:8]}"


def written_for(folder: str) -> int:
    """The version in the name of an array's folder; 0 for all that were written with their part."""
    match = _NAME.fullmatch(folder)
    return int(match[1]) if match else 0
