"""The stores of release 73a3235 keep the split and the numbers that it gave them, also when they are changed."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import shardwin as sw
from shardwin.ingest import gc, ingest, remove
from tests.released import record_splits as recorded

RELEASE = Path(__file__).parent / "73a3235-splits"
SPLITS = json.loads((RELEASE / "splits.json").read_text())


@pytest.fixture(scope="module", params=["as released", "changed"])
def views(request, tmp_path_factory):
    if request.param == "as released":
        return recorded.views(RELEASE)
    folder = Path(shutil.copytree(RELEASE, tmp_path_factory.mktemp("released") / "copy"))
    for name in recorded.STORES:
        remove(folder / name, "0.csv", quiet=True)
        ingest(recorded.write_file(folder / "raw", 9, "xyz"), folder / name, quiet=True)
        gc(folder / name, 1, quiet=True)
    return recorded.views(folder)


@pytest.mark.parametrize(("name", "how", "before"), SPLITS, ids=[f"{name} {how}" for name, how, _ in SPLITS])
def test_each_series_has_its_side_and_its_number(views, name, how, before):
    if name in ("ids", "concat") and "group" not in how:
        with pytest.raises(sw.ShardwinError, match=r"both sides.* group='id'.* group=False"):
            recorded.sides(views[name], **how)
        how = how | {"group": False}
    earlier = set().union(*before)
    present = {each.name for each in views[name].series}
    assert len(earlier & present) >= len(earlier) - 3
    for was, now in zip(before, recorded.sides(views[name], **how), strict=True):
        assert {key: was[key] for key in was.keys() & present} == {
            key: now[key] for key in now.keys() & earlier
        }


def test_a_hole_ends_the_windows_from_the_next_version_on(tmp_path):
    def steps():
        x = torch.cat(list(sw.WindowDataset(sw.open(store).select("a"), 2, 64, shuffle=False)))
        return set(x.diff(dim=1).flatten().tolist())

    store = shutil.copytree(RELEASE / "joined", tmp_path / "joined")
    assert steps() == {1, 5}  # A saved state needs the windows that it had.
    ingest(recorded.write_file(tmp_path / "raw", 8, "a"), store, quiet=True)
    assert steps() == {1}
