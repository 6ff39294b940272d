"""A resume gives the unbroken run, or an error whose advice gives it."""

import json
import os
import re
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.ingest import ingest, remove
from tests.cases import same
from tests.stores import positions


def add_day(folder, day, ids="ab", **options):
    (folder / "raw").mkdir(exist_ok=True)
    rows = [f"{s},{40 * day + i},{ord(s) * 1000 + 40 * day + i},{i % 2}" for s in ids for i in range(40)]
    (folder / "raw" / f"{day}.csv").write_text("\n".join(["id,t,v,y", *rows]))
    roles = {"series": "id", "time": "t", "label": "y", "join_series": True}
    ingest(folder / "raw" / f"{day}.csv", folder / "store", quiet=True, **roles, **options)


def interrupted(data):
    """Return the state after a batch, and the rest of that epoch with the next."""
    batches = iter(data)
    next(batches)
    return data.state_dict(), [*batches, *data]


def resumed(data, state):
    data.load_state_dict(state)
    return [*data, *data]


def as_released(state):
    identity = json.loads(state["identity"])
    names = ("ranks", "workers", "batch_size", "drop_last", "lanes", "done")
    return {key: state[key] for key in ("epoch", "version", "group_chunks")} | {
        "shardwin_state": 1,
        "legs": [dict(zip(names, leg, strict=True)) for leg in state["legs"]],
        "identity": {name: value for name, value in identity.items() if name not in ("normalize", "Static")},
    }


def windows(view, window=4, **options):
    return sw.WindowDataset(view, window, 16, **options)


MUST_GO_BACK = {
    "fold": lambda corpus: windows(next(iter(corpus.kfold(4)))[0]),
    "time": lambda corpus: windows(corpus.split(0.7, 0.3, by="time")[0]),
    "statistics": lambda corpus: windows(corpus, normalize=corpus.stats()),
    "target statistics": lambda corpus: windows(
        corpus, sw.Window(4, target=sw.Values("v", ahead=1, normalize=corpus.stats()))
    ),
    "computed": lambda corpus: windows(corpus.select(series=list(range(len(corpus.series) - 1)))),
    "concat": lambda corpus: windows(sw.concat({"one": corpus})),
}
CAN_GO_ON = {
    "whole": windows,
    "date": lambda corpus: windows(corpus.split(at=[50])[0]),
    "named": lambda corpus: windows(corpus.select(series=[0])),
}


@pytest.fixture(scope="module")
def grown(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grown")
    for day in range(2):
        add_day(folder, day)
    before = sw.open(folder / "store")
    add_day(folder, 2, "abc")
    return before, sw.open(folder / "store")


@pytest.mark.parametrize("name", MUST_GO_BACK)
def test_the_error_gives_the_line_that_mends_the_script(grown, name):
    script = MUST_GO_BACK[name]
    state, rest = interrupted(script(grown[0]))
    with pytest.raises(sw.ShardwinError, match="open it with") as raised:
        script(grown[1]).load_state_dict(state)
    line = re.search(r"sw\.open\(.*?version=\d+\)", str(raised.value))[0]
    assert same(resumed(script(eval(line)), state), rest)


@pytest.mark.parametrize("name", ["fold", "statistics"])
def test_a_released_state_is_checked_as_far_as_it_can_be(grown, name):
    state, rest = interrupted(MUST_GO_BACK[name](grown[0]))
    assert same(resumed(MUST_GO_BACK[name](grown[0]), as_released(state)), rest)
    with pytest.raises(sw.ShardwinError, match=r"version=\d"):
        MUST_GO_BACK[name](grown[1]).load_state_dict(as_released(state))


@pytest.mark.parametrize("name", CAN_GO_ON)
def test_growth_that_changes_nothing_else_gives_the_unbroken_run(grown, name):
    stats = grown[0].stats()
    state, rest = interrupted(CAN_GO_ON[name](grown[0]))
    assert same(resumed(CAN_GO_ON[name](grown[1]), state), rest)
    state, rest = interrupted(windows(grown[0], normalize=stats))
    assert same(resumed(windows(grown[1], normalize=stats), as_released(state)), rest)


def test_a_store_that_rolls_on_at_the_same_length_is_refused(tmp_path):
    for day in range(3):
        add_day(tmp_path, day)
    state, _ = interrupted(MUST_GO_BACK["fold"](sw.open(tmp_path / "store")))
    remove(tmp_path / "store", "0.csv", quiet=True)
    add_day(tmp_path, 3)
    with pytest.raises(sw.ShardwinError, match="the split"):
        MUST_GO_BACK["fold"](sw.open(tmp_path / "store")).load_state_dict(state)


def test_other_metadata_is_refused(tmp_path):
    def script(areas):
        ingest(tmp_path / "raw", tmp_path / "s", metadata={"file": ["0", "1"], "area": areas}, quiet=True)
        return windows(sw.open(tmp_path / "s"), sw.Window(4, target=sw.Static("area")))

    (tmp_path / "raw").mkdir()
    for number in range(2):
        np.save(tmp_path / "raw" / f"{number}.npy", positions(number, 30))
    state, _ = interrupted(script([1, 2]))
    data = script([10, 20])
    for each in (state, as_released(state)):
        with pytest.raises(sw.ShardwinError, match=r"metadata.*version=\d"):
            data.load_state_dict(each)


@pytest.mark.parametrize("taken", [0, 2])
def test_a_released_state_finishes_its_epoch_with_the_windows_whose_last_row_has_a_label(taken):
    labels = np.where(np.arange(300) % 3, np.nan, np.arange(300) % 2)
    corpus = sw.from_arrays(positions(0, 300), labels)
    # The release gave Label("each") the windows and the order of Label("last").
    old = windows(corpus, info=True)
    batches = iter(old)
    list(islice(batches, taken))
    state = as_released(old.state_dict())
    state["identity"]["window target"]["at"] = "each"
    rest = [info.start for *_, info in batches]

    first, second = (windows(corpus, sw.Window(4, target=sw.Label("each")), info=True) for _ in range(2))
    first.load_state_dict(state)
    served = [next(iter(first))]
    second.load_state_dict(first.state_dict())
    served += second
    starts = torch.cat([info.start for *_, info in served])
    assert torch.equal(starts, torch.cat(rest)) if taken else len(starts) == 297
    assert sum(len(x) for x, *_ in second) == 297


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_holds_a_position_in_mid_epoch(tmp_path):
    corpus = sw.from_arrays(positions(0, 300))
    first, moved, fresh = (sw.WindowDataset(corpus, 4, size) for size in (16, 8, 8))
    moved.load_state_dict(interrupted(first)[0])
    batches = iter(moved)
    next(batches)
    dcp.save({"data": moved}, checkpoint_id=tmp_path)
    dcp.load({"data": fresh}, checkpoint_id=tmp_path)
    assert same(list(fresh), list(batches))
    dcp.load({"data": (other := sw.WindowDataset(corpus, 4, 8))}, checkpoint_id=tmp_path)
    assert len(other.state_dict()["legs"]) == 2
    with pytest.raises(sw.ShardwinError, match="min_length"):
        padded = sw.WindowDataset(corpus, sw.Window(4, min_length=4), 8, info=True)
        dcp.load({"data": padded}, checkpoint_id=tmp_path)


@pytest.mark.filterwarnings("ignore:This process")
def test_an_open_iterator_raises_after_a_fork_and_the_advice_works():
    data = sw.WindowDataset(sw.from_arrays(positions(0, 300)), 4, 8)
    batches = iter(data)
    next(batches)
    state = data.state_dict()
    if not (child := os.fork()):
        status = 1
        try:
            with pytest.raises(sw.ShardwinError, match="forked"):
                next(batches)
            data.load_state_dict(state)
            status = len(list(data)) != len(data) - 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and len(list(batches)) == len(data) - 1


def test_use_as_a_map_style_dataset_says_what_to_do():
    data = sw.WindowDataset(sw.from_arrays(positions(0, 30)), 4, 8, rank=0, world_size=3)
    assert "rank 0 of 3 gets 9" in repr(data) and data.__class__ is sw.WindowDataset
    for misuse in (
        lambda: data[0],
        lambda: DataLoader(data, shuffle=True),
        lambda: DataLoader(data, sampler=[0]),
        lambda: data.loader(shuffle=True),
    ):
        with pytest.raises(sw.ShardwinError, match=r"data\.indexed\(\)"):
            misuse()
