"""One writer at a time."""

import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from shardwin.errors import ShardwinError, ShardwinWarning, printable
from shardwin.storage.files import opened, try_lock, unlock
from shardwin.storage.lease import leased
from shardwin.storage.protocol import Storage
from shardwin.storage.remote import RemoteStorage


def writer_lock(storage: Storage) -> AbstractContextManager[None]:
    return leased(storage) if isinstance(storage, RemoteStorage) else _folder_lock(storage)


@contextmanager
def _folder_lock(storage: Storage) -> Iterator[None]:
    """A lock on the folder itself. The kernel lets go of it when its holder dies, and it leaves no file."""
    url = printable(storage.url)
    existed = os.path.exists(storage.url)
    os.makedirs(storage.url, exist_ok=True)
    with opened(storage.url) as descriptor:
        try:
            if not try_lock(descriptor):
                raise ShardwinError(f"Another process is writing to {url}. Wait until it has ended.")
        except OSError as error:
            message = f"{url} cannot be locked ({error.strerror}). Make sure that it has no other writer."
            warnings.warn(message, ShardwinWarning, stacklevel=2)
        try:
            _refuse_links(storage.url)
            yield
        finally:
            with suppress(OSError):
                if not existed and not os.listdir(storage.url):
                    os.rmdir(storage.url)
                unlock(descriptor)


def _refuse_links(root: str) -> None:
    """Through a link, a writer would create and delete files outside the store."""
    for name in ("parts", "index", "versions"):
        folder = os.path.join(root, name)
        inside = [os.path.join(folder, each) for each in os.listdir(folder)] if os.path.isdir(folder) else []
        for path in filter(os.path.islink, [folder, *inside]):
            raise ShardwinError(
                f"{printable(path)} is a link, and is not written through. Put the folder there."
            )
