"""Opening the pickles of earlier releases, which name classes by the modules that they had then.

A trainer's checkpoint may hold settings, statistics or a corpus. Their classes are found where they are now. Any other
class of a module that is gone becomes a plain record, from which a corpus takes its address and its rows.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FORMER_MODULES = (
    *("background", "batch", "description", "device", "metrics", "notices", "order", "parts", "pipeline"),
    *("planner", "processes", "read", "resume", "select", "settings", "storage", "stream", "tasks"),
    *("threads", "corpus.aligned", "corpus.spans", "store.access", "store.array_part", "store.cache"),
    *("store.corpus", "store.remote", "store.series_table", "store.snapshot", "store.spans", "store.stats"),
    "store.storage",
)

_FORMER_TUPLES = (
    "ArrayRead",
    "FetchedUnits",
    "LabelRuns",
    "PartRows",
    "SeriesOrigin",
    "StoredRows",
    "UnitRange",
)

_MODULE_TODAY = {
    "Access": "io.access",
    "DiskCache": "io.cache",
    "LocalStorage": "io.local",
    "RemoteStorage": "io.remote",
    "map_again": "store.read.arrays",
    "Corpus": "corpus.corpus",
    "Stats": "corpus.stats",
    "Bins": "plan.balance",
    "Static": "plan.window",
    "Times": "plan.window",
    "Shuffle": "plan.settings",
    "WindowCounts": "plan.planner",
    **dict.fromkeys(("Info", "TimedInfo", "MaskedInfo", "TimedMaskedInfo", "MaskedValues"), "engine.info"),
}

_FORMER_SETTINGS = {
    "Bins": "select.balance",
    "Static": "select.window",
    "Times": "select.window",
    "Shuffle": "settings",
    "Stats": "store.stats",
}


class _Record:
    """An object of a class that is gone. It keeps the attributes that were pickled."""

    def __new__(cls, *arguments: object) -> "_Record":
        return super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _TupleRecord(tuple[object, ...]):
    """A named tuple of a class that is gone."""

    def __new__(cls, *fields: object) -> "_TupleRecord":
        return super().__new__(cls, fields)


def _find(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)  # Tools look for names such as __file__ in every module.
    name = name.removeprefix("_")
    if name not in _MODULE_TODAY:
        return _TupleRecord if name in _FORMER_TUPLES else _Record
    return getattr(import_module(f"shardwin.{_MODULE_TODAY[name]}"), name)


class _FormerModules(Loader):
    """An import hook that makes each former module, and any module below one, when a pickle names it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if f"{name}.".startswith(tuple(f"shardwin.{former}." for former in _FORMER_MODULES)):
            return ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _find


def find_former_modules() -> None:
    sys.meta_path.append(_FormerModules())


def allow_former_settings() -> None:
    """Tell `torch.load(weights_only=True)`, which imports nothing, the former names of the settings' classes."""
    if serialization := sys.modules.get("torch.serialization"):
        names = _FORMER_SETTINGS.items()
        serialization.add_safe_globals([(_find(name), f"shardwin.{module}.{name}") for name, module in names])
