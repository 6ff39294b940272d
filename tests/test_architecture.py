"""Imports go one way, down the table in docs/architecture.md."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter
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


def test_no_import_goes_in_a_circle():
    graph = {name: {each for each in imports_of(path) if each in MODULES} for name, path in MODULES.items()}
    graph["shardwin"] = {"shardwin.pickles"}  # It imports the public names only when they are first used.
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_each_layer_imports_only_those_before_it():
    page = (ROOT / "docs" / "architecture.md").read_text()
    table = page.partition("## Packages")[2].partition("\n## ")[0]
    layers = [name for row in re.findall(r"(?m)^\| (.*?) \|", table) for name in re.findall(r"`(\w+)", row)]

    def layer(module):
        return layers.index(module.split(".")[1])

    upward = [
        (name, imported)
        for name, path in MODULES.items()
        for imported in imports_of(path)
        if name != "shardwin" and imported in MODULES.keys() - {"shardwin"} and layer(imported) > layer(name)
    ]
    assert upward == []


def test_an_order_does_no_io():
    ours = (
        "errors",
        "native",
        "util",
        "plan.orders",
        "plan.groups",
        "plan.memory",
        "plan.settings",
        "plan.thinning",
    )
    allowed = ("numpy", *(f"shardwin.{name}" for name in ours))
    allowed += ("abc", "bisect", "collections", "dataclasses", "functools", "itertools", "math", "typing")
    found = {
        name for path in (ROOT / "shardwin" / "plan" / "orders").glob("*.py") for name in imports_of(path)
    }
    assert found and [name for name in found if not name.startswith(allowed)] == []


def test_a_name_is_of_one_class():
    nodes = [node for path in MODULES.values() for node in ast.walk(ast.parse(path.read_text()))]
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_only_the_dataset_needs_torch():
    modules = "shardwin, shardwin.cli, shardwin.ingest, shardwin.engine.feed, shardwin.plan.planner"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('torch' in sys.modules)"], check=True
    )
