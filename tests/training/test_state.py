"""What a state holds, what it refuses, and that a stored one keeps its meaning."""

import json
from functools import partial

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.ingest import ingest
from tests.runs import RESIDENT, dataset, plain, small_store, windows
from tests.stores import bursts, positions

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return sw.open(small_store(tmp_path_factory.mktemp("store")))


def state_after(data, steps):
    plain(data, steps)
    return data.state_dict()


def resumed(data, state):
    data.load_state_dict(state)
    return data


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"window": 13}, "window length was 12 and is 13"),
        ({"window": sw.Window(12, stride=2)}, "window stride was 1 and is 2"),
        ({"window": sw.Window(12, dilation=2)}, "window dilation was 1 and is 2"),
        (
            {"window": sw.Window(12, target=sw.Label("first"))},
            "window target was .*'last'.* and is .*'first'",
        ),
        ({"window": sw.Window(12, nan="drop")}, "window nan was 'error' and is 'drop'"),
        ({"window": sw.Window(12, layout="flat")}, "window layout was 'time' and is 'flat'"),
        ({"balance": None}, "balance was"),
        ({"balance": sw.Balance("equal", read_fraction=0.5)}, "read_fraction was 1.0 and is 0.5"),
        ({"seed": 1}, "seed was 0 and is 1"),
        ({"shuffle": False}, "shuffle was 'global' and is False"),
    ],
)
def test_other_rules_are_refused_by_name_and_change_nothing(corpus, change, named):
    state, data = state_after(dataset(corpus), 3), dataset(corpus, **change)
    before = data.state_dict()
    with pytest.raises(sw.ShardwinError, match=named):
        data.load_state_dict(state)
    assert data.state_dict() == before


def test_other_data_is_refused_by_name(corpus, tmp_path):
    state = state_after(dataset(corpus), 3)
    others = {
        "view was 7312 rows of 5 series": corpus.select(series=[0, 4]),
        "columns was 32": corpus.select(columns=slice(8)),
        "data was 7312 rows": sw.open(small_store(tmp_path, (2100, 700, 1500, 11, 3000))),
    }
    for named, other in others.items():
        with pytest.raises(sw.ShardwinError, match=named.replace("was ", "was '")):
            dataset(other).load_state_dict(state)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda state: None,
        lambda state: {},
        lambda state: json.dumps(state),
        lambda state: {"loader": state},
        lambda state: state | {"epoch": -1},
        lambda state: state | {"group_chunks": None},
        lambda state: state | {"legs": [[1]]},
        lambda state: state | {"legs": [[*state["legs"][0][:-1], 1.5]]},
        lambda state: state | {"legs": [[*state["legs"][0][:-1], 10**6]]},
        lambda state: state | {"legs": [[2, *state["legs"][0][1:-1], 10**6]]},
    ],
)
def test_what_is_not_a_state_is_refused(corpus, spoil):
    with pytest.raises(sw.ShardwinError, match="unchanged"):
        dataset(corpus).load_state_dict(spoil(state_after(dataset(corpus), 3)))


def test_a_newer_format_is_refused(corpus):
    with pytest.raises(sw.ShardwinError, match=r"format 99.*Upgrade"):
        dataset(corpus).load_state_dict(dataset(corpus).state_dict() | {"shardwin_state": 99})


def test_a_rest_that_the_ranks_cannot_share_names_drop_last(corpus):
    data = dataset(corpus, 4)
    state = state_after(data, len(data) - 1)
    with pytest.raises(sw.ShardwinError, match=r"left of epoch 0 cannot give 5 ranks.*drop_last"):
        plain(resumed(dataset(corpus, 4, rank=0, world_size=5), state))
    data = resumed(dataset(corpus, 4, rank=0, world_size=5, drop_last=True), state)
    assert plain(data) == [] and len(plain(data)) == len(data)


def test_set_epoch_keeps_a_loaded_place_and_warns_when_it_goes_back(corpus):
    data = dataset(corpus)
    data.set_epoch(2)
    state, whole = state_after(data, 5), plain(data)
    data = resumed(dataset(corpus), state)
    data.set_epoch(2)
    assert data.state_dict() == state and plain(data, 1) == whole[5:6] and plain(data) == whole[5:]
    with pytest.warns(sw.ShardwinWarning, match=r"set_epoch\(0\) discards the position in epoch 2"):
        resumed(data, state).set_epoch(0)


def test_a_state_that_would_count_prefetched_batches_is_refused(corpus):
    data = dataset(corpus)
    with sw.Prefetcher(data.loader(), "cpu") as ahead:
        batches = iter(ahead)
        next(batches)
        with pytest.raises(sw.ShardwinError, match=r"state_dict\(\) of the Prefetcher"):
            data.state_dict()
        assert ahead.state_dict()["legs"][0][-1] == 1
    batches = iter(DataLoader(data, batch_size=None, num_workers=1))
    next(batches)
    with pytest.raises(sw.ShardwinError, match=r"data\.loader\(num_workers"):
        data.state_dict()


def test_a_state_stays_small_after_many_moves_on_a_wide_corpus():
    x = [positions(0, 30, 2000)] * 300
    make = partial(dataset, sw.from_arrays(x), window=2, balance=None, memory=RESIDENT, rank=0)
    state = make(world_size=1).state_dict()
    for ranks in range(1, 21):
        data = resumed(make(world_size=ranks), state)
        next(iter(data))
        state = data.state_dict()
    assert len(state["legs"]) == 20 and len(json.dumps(state)) < 3000


def add_files(folder, numbers, out):
    for number in numbers:
        labels = bursts(np.random.default_rng(number), 1500, (0.2, 0.1))
        np.save(folder / f"{number}.npy", np.column_stack([positions(number, 1500, 16), labels]).astype("f4"))
    ingest([folder / f"{n}.npy" for n in numbers], out, label=-1, chunk_rows=16, codec="none", quiet=True)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_a_store_that_has_grown_is_resumed_at_the_version_of_the_state(tmp_path, options):
    def loader():
        train, _ = sw.open(tmp_path / "store").split(0.8, 0.2, by="within")
        return dataset(train, memory="250kB").loader(**options)

    add_files(tmp_path, [0, 1], tmp_path / "store")
    before = loader()
    state, first, second = state_after(before, 4), plain(before), plain(before)
    add_files(tmp_path, [2], tmp_path / "store")
    grown = loader()
    assert {series for series, _ in windows(plain(grown))} == {0, 1, 2}
    grown.load_state_dict(state)
    assert len(grown) == len(first) and plain(grown) == first[4:] and plain(grown) == second
    assert grown.state_dict() == before.state_dict()


def test_the_same_data_under_another_version_number_is_accepted(corpus):
    data = dataset(corpus)
    state, whole = state_after(data, 3) | {"version": 7}, plain(data)
    assert plain(resumed(dataset(corpus), state)) == whole[3:]
    with pytest.raises(sw.ShardwinError, match=r"seed was 0 and is 1.*version 7"):
        dataset(corpus, seed=1).load_state_dict(state)
