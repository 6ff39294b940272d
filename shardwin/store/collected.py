"""The note that `gc` leaves, so that a version which it has freed is not taken for a damaged one."""

import json
from contextlib import suppress

from shardwin.storage.protocol import Storage

COLLECTED = "versions/collected"
"""A group whose attribute `oldest` is the oldest version that is kept."""


def oldest_kept(storage: Storage) -> int:
    """Without a readable note, a freed version still fails at the first file that it lacks."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return int(json.loads(storage.read(f"{COLLECTED}/zarr.json"))["attributes"]["oldest"])
    return 1


def advice_if_collected(storage: Storage) -> str:
    """For a reader that misses a file."""
    if (oldest := oldest_kept(storage)) == 1:
        return ""
    return f"`shardwin gc` has freed the versions before {oldest}: if this is one of them, open the store again. "
