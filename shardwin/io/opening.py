"""The storage that a path or a URL names."""

import os
import re
from collections.abc import Mapping
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.io.access import SCHEMES, Access, is_url
from shardwin.io.cache import DiskCache
from shardwin.io.local import LocalStorage
from shardwin.io.remote import RemoteStorage
from shardwin.io.storage import Storage
from shardwin.util.units import parse_bytes

_SMALLEST_CACHE = 10**5


def open_storage(path: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Storage:
    if not isinstance(path, str | os.PathLike):
        raise ShardwinError(f"A store is named by a path or a URL, not by {path!r}.")
    if is_url(path):
        return RemoteStorage(str(path), options)
    if re.match(rf"({'|'.join(SCHEMES)}):/", os.fspath(path)):
        raise ShardwinError(
            "A URL has two slashes after its scheme, and pathlib drops one. Pass it as a str."
        )
    storage = LocalStorage(path)
    if options:
        storage.access = Access.of(options)
    return storage


def refuse_bucket_settings(storage: Storage) -> None:
    """Raise if a local store, none of whose sources is read from a bucket, was given settings for one."""
    if isinstance(storage, LocalStorage) and (storage.access or storage.source_cache):
        setting = "storage_options are" if storage.access else "cache= is"
        raise ShardwinError(
            f"{setting} for URLs, but {printable(storage.url)} is a local path. Leave it out."
        )


def add_cache(storage: Storage, directory: object, size: object) -> None:
    if not isinstance(directory, str | os.PathLike) or is_url(directory) or size is None:
        raise ShardwinError(
            'A cache needs a local folder and a limit, as in cache="/scratch", cache_size="500GB".'
        )
    if (limit := parse_bytes("cache_size", size)) < _SMALLEST_CACHE:
        raise ShardwinError(
            f'cache_size={size!r} is too small. A number counts bytes; write a size like "500GB".'
        )
    if isinstance(storage, RemoteStorage):
        storage.cache = DiskCache.open(directory, limit, storage.bucket.endpoint + storage.url)
    elif isinstance(storage, LocalStorage):
        storage.source_cache = DiskCache.open(directory, limit, storage.url)
