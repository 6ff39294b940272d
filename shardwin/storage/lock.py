"""One writer at a time."""

import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwin.storage.bucket_lock import bucket_lock
from shardwin.storage.folder_lock import folder_lock
from shardwin.storage.lease import BusyError, new_holder
from shardwin.storage.local import LocalStorage
from shardwin.storage.protocol import Storage
from shardwin.storage.remote import RemoteStorage

_LONGEST_PAUSE_SECONDS = 5.0


@contextmanager
def writer_lock(storage: Storage, wait: bool = False) -> Iterator[None]:
    """In the block, the storage replaces and deletes files only while the lock is still ours."""
    pause = 0.1
    jitter = random.SystemRandom()  # The ranks of a job may all have seeded the usual one alike.
    with ExitStack() as stack:
        holder = stack.enter_context(new_holder())
        while True:
            try:
                if isinstance(storage, RemoteStorage):
                    stack.enter_context(bucket_lock(storage, holder))
                else:
                    assert isinstance(storage, LocalStorage)
                    stack.enter_context(folder_lock(storage, holder))
                break
            except BusyError:
                if not wait:
                    raise
            time.sleep(pause * jitter.uniform(0.5, 1))
            pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
        yield
