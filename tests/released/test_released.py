"""The stores, states, statistics and pickles of a release give the batches that they gave then, bit for bit."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardwin as sw
from shardwin.ingest import verify
from tests.released import programs
from tests.released.record import STORE_IN_PICKLES

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RELEASE = Path(__file__).parent / "e477045"
RESULTS = json.loads((RELEASE / "results.json").read_text())


@pytest.fixture(autouse=True)
def upgraded_programs(monkeypatch):
    """The changelog's step for a program that wants its old order: True was what "once" is now."""
    make = programs.dataset
    monkeypatch.setattr(
        programs,
        "dataset",
        lambda corpus, shuffle=True, **rest: make(corpus, shuffle=shuffle and "once", **rest),
    )


@pytest.fixture(scope="module")
def corpus():
    return sw.open(RELEASE / "store")


@pytest.fixture(scope="module")
def objects():
    content = (RELEASE / "objects.pickle").read_bytes()
    return pickle.loads(content.replace(STORE_IN_PICKLES.encode(), str(RELEASE / "store").encode()))


def test_the_store_is_sound():
    assert verify(RELEASE / "store", quiet=True).complete


@pytest.mark.parametrize("case", RESULTS["epochs"], ids=lambda case: str(case[:4]))
def test_epochs(corpus, case):
    source, name, memory, ranks, digests = case
    corpus = corpus if source == "store" else programs.from_arrays()
    assert programs.two_epochs(corpus, name, memory, ranks) == digests


def test_every_value_of_memory_gives_its_released_order(corpus):
    assert programs.over_memory(corpus) == RESULTS["memory"]


@pytest.mark.parametrize("case", RESULTS["resumes"], ids=lambda case: str(case[:2]))
def test_states_resume_and_are_written_alike(corpus, case):
    name, shuffle, state, digests = case
    assert programs.resumed(corpus, name, shuffle, state) == digests
    assert programs.interrupted(corpus, name, shuffle)["legs"] == [
        list(leg.values()) for leg in state["legs"]
    ]


def test_the_statistics_file(corpus):
    stats = sw.Stats.load(RELEASE / "stats.json")
    assert programs.with_settings(corpus, stats, programs.settings()) == RESULTS["pickles"]["whole"]


@pytest.mark.parametrize("name", RESULTS["pickles"])
def test_pickled_corpora_statistics_and_settings(objects, name):
    assert programs.with_settings(objects[name], objects["stats"], objects) == RESULTS["pickles"][name]


def test_pickled_objects_are_those_of_today(objects, corpus):
    data = programs.dataset(corpus)
    assert {name: objects[name] for name in programs.settings()} == programs.settings()
    assert objects["counts"] == data.counts()
    assert torch.equal(objects["info"].start, next(iter(data))[2].start)
    assert objects["split"].series == programs.views(corpus)["split"].series
    assert objects["split"].split(0.5, 0.5)[0].stats().columns == tuple(objects["split"].columns)


def test_a_pickle_loads_before_shardwin_is_imported():
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", code, RELEASE / "objects.pickle"], check=True)


def test_a_checkpoint_loads_with_weights_only_if_the_classes_are_allowed():
    """torch knows an allowed class by its module's name."""
    allowed = [sw.Window, sw.Label, sw.Values, sw.Balance, type(sw.Window(1).target)]
    with torch.serialization.safe_globals(allowed):
        assert torch.load(RELEASE / "settings.pt", weights_only=True) == programs.settings()
