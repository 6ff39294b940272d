"""The compiled modules of `native/`. Each is None where it was not built, and plain code then gives the same."""

from importlib import import_module
from typing import Any


def _load(name: str) -> Any:
    try:
        return import_module(f"shardwin.native._{name}")
    except ImportError:
        return None


find = _load("find")
read = _load("read")
gather = _load("gather")
moments = _load("moments")
