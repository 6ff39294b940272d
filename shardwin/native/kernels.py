"""The compiled modules of `native/`. Each is None where it was not built, and plain code then gives the same."""

from importlib import import_module
from typing import Any


def _load(name: str) -> Any:
    try:
        return import_module(f"shardwin.native._{name}")
    except ImportError:
        return None


engine = _load("engine")
moments = _load("moments")


def described() -> str:
    """Say which modules are compiled, for `shardwin --version`."""
    modules = {"engine": engine, "moments": moments}
    absent = [name for name, module in modules.items() if module is None]
    if not absent:
        return "native modules in use"
    which = "native modules" if len(absent) == len(modules) else f"native modules {', '.join(absent)}"
    return f"{which} not built, so slower plain code is in use"
