"""obstore, also in a process that was forked after its parent had used it.

obstore keeps one Tokio runtime in a static variable. A forked child has that runtime without its threads, and
shares its epoll instance: a request there hangs, and can make the parent's next one hang too. Nothing resets
it: not a new store, the async API or a second import. So such a child imports the package again from a copy of
the extension module, which has its own statics.
"""

import importlib
import os
import shutil
import sys
import tempfile
import threading
from contextlib import ExitStack
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import spec_from_loader
from typing import Any

from shardwin.errors import ShardwinError

_lock = threading.Lock()
_inherited = False
_originals: dict[str, str] = {}
_kept: list[object] = []
_temporary = ExitStack()


def obstore() -> Any:
    global _inherited
    with _lock:
        if _inherited:
            _import_again()
            _inherited = False
        try:
            return importlib.import_module("obstore")
        except ImportError:
            raise ShardwinError("URLs need the package obstore: pip install 'shardwin[cloud]'.") from None


def keep(inherited: object) -> None:
    """Keep what the parent process made from being freed, since its clean-up would go to the parent's runtime."""
    _kept.append(inherited)


class _CopyFinder(MetaPathFinder):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in _originals:
            return None
        return spec_from_loader(name, ExtensionFileLoader(name, _copy(_originals[name])))


def _import_again() -> None:
    modules = {name: module for name, module in sys.modules.copy().items() if name.split(".")[0] == "obstore"}
    for name, module in modules.items():
        if isinstance(loader := getattr(module, "__loader__", None), ExtensionFileLoader):
            _originals.setdefault(name, loader.path)
        del sys.modules[name]
    keep(modules)
    sys.meta_path.insert(0, finder := _CopyFinder())
    try:
        importlib.import_module("obstore")
    except (ImportError, OSError) as error:
        raise ShardwinError(
            f"obstore cannot be used after a fork, and a second copy of it could not be loaded ({error}). "
            'Give the DataLoader num_workers=0 or multiprocessing_context="spawn".'
        ) from error
    finally:
        sys.meta_path.remove(finder)
        _temporary.close()


def _copy(path: str) -> str:
    if hasattr(os, "memfd_create"):  # Only on Linux, and not in every build there, such as conda's.
        # In memory, since /tmp may forbid execution. It stays open: the loader tells libraries apart by name.
        copy = f"/proc/self/fd/{os.memfd_create('obstore')}"
    else:
        copy = os.path.join(_temporary.enter_context(tempfile.TemporaryDirectory()), os.path.basename(path))
    return shutil.copyfile(path, copy)


def _after_fork() -> None:
    global _lock, _inherited
    _lock = threading.Lock()
    _inherited = _inherited or "obstore" in sys.modules


os.register_at_fork(after_in_child=_after_fork)
