"""The manifest that a writer starts from: the root's, or a copy where the root is damaged or too old."""

import warnings
from contextlib import suppress

from shardwin.errors import DamagedStoreError, ShardwinError, ShardwinWarning, listing, printable
from shardwin.storage.local import DRAFT
from shardwin.storage.protocol import Storage
from shardwin.store.history import newest_copy, overtaken_error
from shardwin.store.manifest import Manifest, NoStoreError, read_copy, read_manifest, read_parts, version_key
from shardwin.store.write.commit import absent_arrays
from shardwin.store.write.rebuild import Repair


def current_manifest(storage: Storage, repair: Repair | None, read_only: bool) -> Manifest | None:
    """None where a store can be made."""
    newest = newest_copy(storage)
    try:
        root = read_manifest(storage)
    except NoStoreError:
        if not (repair and newest):
            refuse_other_folder(storage, ())
            return None
        return _restore(storage, newest, repair)
    except DamagedStoreError:
        if not repair:
            raise
        return _restore(storage, max(newest, 1), repair)
    if repair and newest == root.version and _is_foreign(storage, root):
        return _restore(storage, newest, repair)
    if newest <= root.version:
        return root
    if root.schema.format == 1 and newest == root.version + 1:
        return _after_first_release(storage, root, read_only)
    if not repair:
        raise overtaken_error(storage, root.version, newest)
    return _restore(storage, newest, repair)


def refuse_other_folder(storage: Storage, signs: tuple[str, ...] = ("zarr.json", "versions")) -> None:
    """A folder is written to if it is empty, or has one of these `signs` of a store."""
    others = [name for name in storage.list("") if not DRAFT.fullmatch(name) and name != "lost+found"]
    if others and not set(signs) & set(others):
        raise ShardwinError(
            f"{printable(storage.url)} is not a shardwin store, and holds {listing(others, 4)}. "
            "It is left alone: name a new or empty folder."
        )


def _restore(storage: Storage, version: int, repair: Repair) -> Manifest:
    manifest = read_copy(storage, version)
    storage.replace("zarr.json", storage.read(version_key(version)))
    repair.mended.append(f"Restored zarr.json from the copy of version {version}.")
    return manifest


def _after_first_release(storage: Storage, root: Manifest, read_only: bool) -> Manifest:
    """It wrote the copy before the root, so one more version may be a commit that a kill cut short.

    If all of it is there it is taken, since it may as well have been committed.
    """
    with suppress(DamagedStoreError):
        copy = read_copy(storage, root.version + 1)
        if _is_whole(storage, copy):
            if not read_only:
                storage.replace("zarr.json", storage.read(version_key(copy.version)))
            message = f"zarr.json of {storage.url} had version {root.version}. Going on from {copy.version}."
            warnings.warn(printable(message), ShardwinWarning, stacklevel=2)
            return copy
    return root


def _is_foreign(storage: Storage, root: Manifest) -> bool:
    with suppress(DamagedStoreError):
        return read_copy(storage, root.version).segments != root.segments and not _is_whole(storage, root)
    return False


def _is_whole(storage: Storage, manifest: Manifest) -> bool:
    with suppress(DamagedStoreError):
        parts = read_parts(storage, manifest)
        arrays = [(part, field) for part in parts for field in part.arrays]
        return not absent_arrays(storage, manifest.schema, arrays)
    return False
