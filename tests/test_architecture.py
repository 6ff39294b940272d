"""The imports follow the table in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
STORE = {"store", "numpy", "zarr", "numcodecs", "fastcrc", "obstore"}
READ = STORE | {"plan", "read", "dask", "distributed"}
STREAM = READ | {"stream", "torch"}
ALLOWED = {
    "shardwin/plan": {"plan", "numpy"},
    "shardwin/store": STORE,
    "shardwin/read": READ,
    "shardwin/stream": STREAM,
    "shardwin/monitor": STREAM | {"monitor", "bokeh", "matplotlib", "tornado"},
    "ingest": STORE
    | {"ingest", "read.runner", "read.metrics", "dask", "distributed", "pyarrow", "h5py", "tqdm"},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_what_lies_below_it(folder):
    shared = {path.stem for path in (ROOT / "shardwin").glob("*.py")} | sys.stdlib_module_names
    found = {
        (path.name, name.removeprefix("shardwin."))
        for path in (ROOT / folder).rglob("*.py")
        for name in imports_of(path)
    }
    allowed = tuple(f"{name}." for name in ALLOWED[folder] | shared)
    assert found and [(file, name) for file, name in found if not f"{name}.".startswith(allowed)] == []


def test_only_the_dataset_needs_torch():
    modules = "shardwin, shardwin.cli, shardwin.ingest, shardwin.read.tasks, shardwin.read.planner"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )
