"""Whether the page cache can keep a store."""

import os
import re
from contextlib import suppress
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def outgrows_page_cache(stored_bytes: int) -> bool:
    """Whether it is more than half of the machine's or the container's RAM, or than other programs have left."""
    room = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is none, or it is "max".
            room.append(int(Path(limit).read_text()) // 2)
    with suppress(OSError):
        room += [
            int(kb) * 1024 for kb in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
        ]
    return stored_bytes > min(room)
