"""What release 73a3235 stored opens whole: its stores, statistics and pickles, and its states in each order."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardwin as sw
from shardwin.ingest import verify
from tests.released import record_73a3235 as recorded

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

RELEASE = Path(__file__).parent / "73a3235"
RESULTS = json.loads((RELEASE / "results.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return Path(shutil.copytree(RELEASE, tmp_path_factory.mktemp("released") / "copy"))


@pytest.fixture(scope="module")
def corpora(folder):
    return recorded.views(folder)


@pytest.fixture(scope="module")
def objects(folder):
    content = (folder / "objects.pickle").read_bytes()
    return pickle.loads(content.replace(recorded.FOLDER_IN_PICKLES.encode(), str(folder).encode()))


@pytest.mark.parametrize("name", recorded.STORES)
def test_the_stores_are_sound(folder, name):
    assert verify(folder / name, quiet=True).complete


@pytest.mark.parametrize("name", RESULTS["rows"])
def test_opened_and_pickled_views_have_their_rows(corpora, objects, name):
    assert recorded.in_order(corpora[name]) == RESULTS["rows"][name]
    assert recorded.in_order(objects["views"][name]) == RESULTS["rows"][name]


@pytest.mark.parametrize("case", RESULTS["resumes"], ids=lambda case: str(case[:4]))
def test_a_state_leaves_the_same_windows(corpora, case):
    store, name, shuffle, balance, state, left = case
    arguments = corpora[store], name, recorded.SHUFFLES[shuffle], recorded.BALANCES[balance]
    assert recorded.windows_left(*arguments, state) == left


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", RESULTS["resumes"][::16], ids=lambda case: str(case[:4]))
def test_a_state_in_a_distributed_checkpoint_opens_as_the_changelog_says(corpora, case, tmp_path):
    store, name, shuffle, balance, state, left = case
    dcp.save({"data": state}, checkpoint_id=tmp_path / "old")
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    arguments = corpora[store], name, recorded.SHUFFLES[shuffle], recorded.BALANCES[balance]
    assert recorded.windows_left(*arguments, torch.load(tmp_path / "old.pt")["data"]) == left


@pytest.mark.parametrize("name", ["stats", "stats-by-series"])
def test_saved_and_pickled_statistics(corpora, objects, folder, name):
    for stats in (sw.Stats.load(folder / f"{name}.json"), objects[name]):
        assert recorded.in_order(corpora["copied"], normalize=stats) == RESULTS[name]


def test_pickled_settings(objects, folder):
    assert objects["settings"] == recorded.settings(objects["stats"])
    allowed = [sw.Window, sw.Label, sw.Values, sw.Times, sw.Static, sw.Balance, sw.Bins, sw.Shuffle]
    with torch.serialization.safe_globals(allowed):
        assert torch.load(folder / "settings.pt", weights_only=True) == recorded.settings(None)


def test_settings_load_with_weights_only_whichever_was_imported_first(folder):
    code = """import shardwin as sw, sys, torch
with torch.serialization.safe_globals([sw.Window, sw.Label, sw.Values, sw.Times, sw.Static, sw.Balance, sw.Bins]):
    assert torch.load(sys.argv[1], weights_only=True)["shuffle"] == sw.Shuffle(per_visit=5)"""
    subprocess.run([sys.executable, "-c", code, folder / "settings.pt"], check=True)


def test_a_corpus_is_pickled_as_its_address_and_opened_on_first_use(corpora, folder, tmp_path):
    for name, corpus in corpora.items():
        assert recorded.in_order(pickle.loads(pickle.dumps(corpus))) == RESULTS["rows"][name]
    store = shutil.copytree(folder / "copied", tmp_path / "store")
    pickled = pickle.dumps(sw.open(store))
    assert b"PartIndex" not in pickled
    shutil.rmtree(store)
    corpus = pickle.loads(pickle.dumps(pickle.loads(pickled)))
    shutil.copytree(folder / "compressed", store)
    with pytest.raises(sw.ShardwinError, match="another store"):
        corpus.read(0)
