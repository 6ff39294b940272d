"""The copies of the manifests under versions/, which show a root that has been put back in time."""

import warnings
from contextlib import suppress

from shardwin.errors import ShardwinWarning
from shardwin.storage.protocol import MISSING, Storage, unreadable
from shardwin.store.damage import Damage, DamagedFileError, command
from shardwin.store.manifest import read_manifest, version_key


def newest_copy(storage: Storage) -> int:
    """The highest version that has a copy, or 0."""
    try:
        numbers = sorted((int(name) for name in storage.list("versions") if name.isdecimal()), reverse=True)
        return next((number for number in numbers if _has_copy(storage, number)), 0)
    except NotADirectoryError:
        return 0
    except OSError as error:
        raise unreadable(storage, "versions", error) from error


def warn_if_overtaken(storage: Storage, version: int) -> None:
    """For a reader that has just found `version` in the root. It costs one read if all is well."""
    with suppress(OSError):  # A bucket that may not be listed refuses to say that an object is absent.
        if _has_copy(storage, version + 1) and read_manifest(storage).version == version:
            error = overtaken_error(storage, version, newest_copy(storage))
            warnings.warn(str(error), ShardwinWarning, stacklevel=4)


def overtaken_error(storage: Storage, version: int, newest: int) -> DamagedFileError:
    """A copy is written after its root, so the later versions were committed."""
    return DamagedFileError.of(
        storage,
        Damage("zarr.json", f"has version {version}, but the store has versions up to {newest}"),
        "An older file was copied over it, or a commit of an earlier release was cut short. "
        f"`{command('repair', storage)}` goes on from the newest.",
    )


def _has_copy(storage: Storage, version: int) -> bool:
    with suppress(*MISSING):
        storage.read(version_key(version))
        return True
    return False
