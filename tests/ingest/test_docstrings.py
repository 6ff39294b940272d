"""The public docstrings explain every argument, and their examples run."""

import doctest
import inspect
from pathlib import Path

import numpy as np
import pytest

from shardwin.ingest import (
    IngestError,
    IngestReport,
    add_columns,
    gc,
    ingest,
    materialize,
    relabel,
    remove,
    repair,
    upgrade,
    verify,
)

FUNCTIONS = (ingest, relabel, verify, repair, upgrade, add_columns, materialize, remove, gc)


@pytest.mark.parametrize("public", [*FUNCTIONS, IngestReport])
def test_every_argument_is_explained(public):
    assert [name for name in inspect.signature(public).parameters if f" {name}: " not in public.__doc__] == []


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The first example makes the store that the others use.
    for public in (*FUNCTIONS, IngestReport, IngestError):
        example = doctest.DocTestParser().get_doctest(
            public.__doc__, globals() | {"np": np, "Path": Path}, public.__name__, None, 0
        )
        result = doctest.DocTestRunner(verbose=False).run(example)
        assert result.attempted and not result.failed
