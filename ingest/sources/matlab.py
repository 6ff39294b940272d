"""MATLAB's .mat files. SciPy reads objects and function handles as plain records, and runs nothing."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.hdf5 import open_hdf5
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import Array
from shardwin.ingest.sources.table import SourceTable, check_size, needing

_TURNED = "MATLAB 7.3 stores each matrix turned. For the rows that MATLAB shows, pass --transpose."
_OPAQUE = (
    "is a MATLAB object, such as a table or a datetime, or is sparse. "
    "Save plain matrices, as table2array, posixtime and full give them."
)


def open_matlab(path: str, options: Options, stack: ExitStack) -> SourceTable:
    file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    if file.peek(10).startswith(b"MATLAB 7.3"):
        table = open_hdf5(path, options, stack)
        if not options.transpose and table.rows <= len(table.columns):
            table.warnings.add(_TURNED)
        return table
    check_size(path, "Save it with -v7.3, or pass a --reader.")
    with needing("matlab"):
        from scipy.io import loadmat
    variables = {
        name: value for name, value in loadmat(file, simplify_cells=True).items() if name[:2] != "__"
    }
    return array_table(dict(_leaves(variables, "")), options)


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Array | str]]:
    """Structs and cells give keys such as "run/x" and "trials/0"."""
    if isinstance(node, np.ndarray) and node.dtype == object and node.size:
        if all(isinstance(cell, str) or not np.size(cell) for cell in node.flat):
            yield (
                key,
                np.array([cell if isinstance(cell, str) else "" for cell in node.flat]).reshape(node.shape),
            )
            return
        node = list(node.flat)
    if isinstance(node, dict | list):
        for name, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{key}/{name}" if key else str(name))
    elif type(node) is np.ndarray or np.isscalar(node):
        yield key, np.asarray(node)
    else:
        yield key, _OPAQUE
