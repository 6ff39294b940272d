"""Imports go one way, down the table in docs/architecture.md."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def modules():
    """Each module's path, by its name."""
    found = {}
    for folder, package in (("shardwin", "shardwin"), ("ingest", "shardwin.ingest")):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT / folder).with_suffix("").parts
            found[".".join([package, *parts]).removesuffix(".__init__")] = path
    return found


MODULES = modules()


def imports_of(path):
    """Those inside functions and those for type checking too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_only_the_dataset_needs_torch():
    modules = "shardwin, shardwin.cli, shardwin.ingest, shardwin.read.tasks, shardwin.planner"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )
