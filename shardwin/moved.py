"""The names under which releases have pickled their classes. A trainer's checkpoint holds such pickles."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

MOVED = {
    "shardwin.plan.balance": "shardwin.select.balance",
    "shardwin.plan.window": "shardwin.select.window",
    "shardwin.read.planner": "shardwin.planner",
    "shardwin.store.access": "shardwin.storage.access",
    "shardwin.store.array_part": "shardwin.parts.array_part",
    "shardwin.store.cache": "shardwin.storage.cache",
    "shardwin.store.corpus": "shardwin.corpus.corpus",
    "shardwin.store.remote": "shardwin.storage.remote",
    "shardwin.store.snapshot": "shardwin.parts.snapshot",
    "shardwin.store.spans": "shardwin.corpus.spans",
    "shardwin.store.stats": "shardwin.corpus.stats",
    "shardwin.store.storage": "shardwin.storage.local",
    "shardwin.stream.batches": "shardwin.batch.info",
}


class _Alias(ModuleType):
    """An old module. It imports the new one only when asked for a name, since some of them need torch."""

    def __getattr__(self, name: str) -> Any:
        new = MOVED.get(self.__name__)
        # Tools look for names such as __file__ in every module, which must not import anything.
        if new is None or (name.startswith("__") and new not in sys.modules):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(import_module(new), name)


def keep_released_names(*classes: type) -> None:
    """Make the old modules importable, and go on pickling `classes` under them.

    `torch.load(weights_only=True)` knows a class that the user has allowed only by its module's name.
    """
    for old in ("shardwin.plan", "shardwin.stream", *MOVED):
        sys.modules[old] = _Alias(old)
    released = {new: old for old, new in MOVED.items()}
    for cls in classes:
        cls.__module__ = released[cls.__module__]
