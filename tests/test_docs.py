"""The code in the README and the docs runs, and their links lead somewhere."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin import cli
from tests.forked import Program
from tests.pages import blocks, commands, program
from tests.stores import bursts, write_store

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_A_SERVER = {"object-storage.md"}  # Its blocks run in tests/io, beside the S3 server.
WITH_COMMANDS = {"README.md", "tutorial.md", "corpus.md"}  # Those of the other pages are only parsed.


def prepare(page, folder):
    """The README starts from raw files, and the other pages from a store."""
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((rows, 8), np.float32) for rows in (6000, 4000, 5000)]
    labels = [bursts(rng, len(some), (0.04, 0.02)) for some in x]
    if page.name != "README.md":
        write_store(folder / "corpus.zarr", x, labels, chunk_rows=256)
        return
    (folder / "raw").mkdir()
    for number, (some, y) in enumerate(zip(x, labels, strict=True)):
        torch.save(torch.from_numpy(np.c_[some, y].astype(np.float32)), folder / "raw" / f"{number}.pth")


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p.read_text(), "python") and p.name not in NEEDS_A_SERVER],
    ids=lambda p: p.name,
)
def test_the_python_of_a_page_runs(page, tmp_path):
    prepare(page, tmp_path)
    text = page.read_text()
    script = program(text) if page.name in WITH_COMMANDS else "\n".join(blocks(text, "python"))
    if page.name == "tutorial.md":  # Its last block promises to need neither this process nor the store.
        last = blocks(text, "python")[-1]
        run_cleanly(script.removesuffix(last), tmp_path)
        for store in tmp_path.glob("*.zarr"):
            shutil.rmtree(store)
        script = last
    run_cleanly(script, tmp_path)


def run_cleanly(script, folder):
    status, _, errors = Program(script, folder=folder).finish()
    assert status == 0 and not re.search("ShardwinWarning|shardwin: warning", errors), errors


@pytest.mark.parametrize("name", sw.__all__)
def test_a_public_name_explains_each_argument_and_its_examples_run(name, tmp_path, monkeypatch):
    thing = inspect.unwrap(getattr(sw, name))
    members = [m for key, m in vars(thing).items() if key[0] != "_" and inspect.isfunction(m)]
    made_by_users = name not in ("Corpus", "Stats")
    for each in [thing] * (made_by_users and "Shardwin" not in name) + members:
        arguments = set(inspect.signature(each).parameters) - {"self"}
        assert each.__doc__ and [a for a in arguments if not re.search(rf"\b{a}\b", each.__doc__)] == []
    assert ">>>" in thing.__doc__
    prepare(ROOT, tmp_path)
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(thing, name, False, {"np": np, "torch": torch, "sw": sw}):
        assert not runner.run(test).failed


def test_the_commands_of_all_pages_parse():
    found = [command for page in PAGES for command in commands(page.read_text())]
    assert {cli._parser().parse_args(command).run.__module__ for command in found} >= {
        "shardwin.cli.ingest",
        "shardwin.cli.plan",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
