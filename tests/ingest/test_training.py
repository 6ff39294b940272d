"""Training on each kind of store gives the batches of a plain store with the same series."""

import json
import pickle

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import add_columns, ingest
from tests.cases import same
from tests.ingest.helpers import write
from tests.runs import RESIDENT, ROLLING, dataset, plain, windows
from tests.stores import bursts, positions

DAYS = 3
ROWS = 811
KINDS = ["in place", "joined", "joined, in place", "added", "joined, in place, added"]
ORDERS = [True, False, "global", sw.Shuffle(per_visit=4)]
FLAGS = {"series": 0, "time": 1, "label": -1, "chunk_rows": 64, "quiet": True}


def table(series, days=DAYS):
    """Columns: an id, the time, 32 features, their added sum and a label. Time leaps between the days."""
    rows = np.arange(days * ROWS)
    x = positions(series, len(rows), 32)
    labels = bursts(np.random.default_rng(series), len(rows), (0.06, 0.04))
    time = rows + 1000 * (rows // ROWS)
    return np.c_[np.full(len(rows), series), time, x, x[:, 0] + x[:, 1], labels].astype(np.float32)


def first_two(series):
    return series.column(0) + series.column(1)


def write_sources(raw, kind, days=DAYS):
    tables = [table(series, days) for series in range(3)]
    if "joined" in kind:
        tables = [np.concatenate([own[day * ROWS :][:ROWS] for own in tables]) for day in range(days)]
    for number, rows in enumerate(tables):
        write(raw / f"{number}.npy", rows)


def make_store(folder, kind, raw=None, **options):
    write_sources(folder / "raw", kind)
    store = folder / "store"
    flags = {
        "join_series": "joined" in kind,
        "in_place": "in place" in kind,
        "drop": 34 if "added" in kind else None,
    }
    with pytest.MonkeyPatch.context() as patch:
        if "joined" in kind:
            patch.setattr("shardwin.ingest.plan.catalog.PART_FILES", 2)
        ingest(raw or folder / "raw", store, codec="none", **FLAGS, **flags, **options)
    if "added" in kind:
        add_columns(store, features={"34": first_two}, quiet=True, **options)
    return store


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    return {kind: make_store(tmp_path_factory.mktemp("kind"), kind) for kind in ["plain", *KINDS]}


def train(store, **options):
    """As a spawned worker gets it."""
    return pickle.loads(pickle.dumps(sw.open(store, **options).split(0.8, 0.2, by="within")[0]))


def assert_trains_alike(ours, theirs, shuffle):
    options = {"shuffle": shuffle, "window": sw.Window(12, stride=7, max_gap=5)}
    for more in ({"memory": RESIDENT}, {"rank": 1, "world_size": 2}):
        assert plain(dataset(ours, **options, **more)) == plain(dataset(theirs, **options, **more))
    expected = plain(dataset(theirs, **options))
    first, second = (dataset(ours, **options) for _ in range(2))
    begun = plain(first, 3)
    second.load_state_dict(state := first.state_dict())
    assert begun + plain(second) == expected
    other = dataset(ours, 7, memory="600kB", **options)
    other.load_state_dict(state)
    assert windows(begun + plain(other)) == windows(expected)


@pytest.mark.parametrize("shuffle", ORDERS, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_orders_ranks_and_states(stores, kind, shuffle, monkeypatch):
    past_the_page_cache = (KINDS.index(kind) + ORDERS.index(shuffle)) % 2
    monkeypatch.setattr("shardwin.store.read.snapshot.outgrows_page_cache", lambda size: past_the_page_cache)
    assert_trains_alike(train(stores[kind]), train(stores["plain"]), shuffle)


def test_sources_in_a_bucket(stores, tmp_path, s3):
    kind = KINDS[-1]
    write_sources(tmp_path / "raw", kind)
    s3.upload(tmp_path)
    store = make_store(tmp_path, kind, f"{s3.url}/raw", storage_options=s3.options)
    ours = sw.open(store, storage_options=s3.options).split(0.8, 0.2, by="within")[0]
    for shuffle in ORDERS:
        options = {"shuffle": shuffle, "window": sw.Window(12, stride=23), "rank": 1, "world_size": 2}
        assert plain(dataset(ours, **options)) == plain(dataset(train(stores["plain"]), **options))


def test_workers(stores):
    ours, theirs = (dataset(train(stores[kind]), memory=ROLLING) for kind in (KINDS[-1], "plain"))
    assert plain(ours.loader(num_workers=2)) == plain(theirs.loader(num_workers=2))


def test_a_state_keeps_its_version_while_rows_and_columns_are_added(tmp_path):
    store = make_store(tmp_path, "joined, in place")
    expected = plain(dataset(train(store)))
    begun = plain(first := dataset(train(store)), 3)
    write(tmp_path / "raw/3.npy", table(0, DAYS + 1)[-ROWS:])
    ingest(tmp_path / "raw", store, quiet=True)
    add_columns(store, targets={"sum": first_two}, quiet=True)
    state = first.state_dict()
    with pytest.raises(sw.ShardwinError, match=f"the split now puts other rows.* version={state['version']}"):
        dataset(train(store)).load_state_dict(state)
    second = dataset(train(store, version=state["version"]))
    second.load_state_dict(state)
    assert begun + plain(second) == expected


@pytest.mark.parametrize("kind", ["joined", "joined, in place, added"])
def test_plan_bench_and_save(stores, kind, tmp_path, capsys):
    plans = []
    for store in (stores[kind], stores["plain"]):
        assert main(["plan", str(store), "--window", "12", "--balance", "equal", "--json"]) == 0
        plans.append(json.loads(capsys.readouterr().out))
    for key in ("windows", "kept", "variety"):
        assert plans[0][key] == plans[1][key]
    assert main(["bench", str(stores[kind]), "--window", "12", "--seconds", "0.1"]) == 0
    saved = sw.open(stores[kind]).save(tmp_path / "saved")
    assert plain(dataset(saved, shuffle=False)) == plain(dataset(stores["plain"], shuffle=False))


@pytest.fixture(scope="module")
def reversed_columns(stores, tmp_path_factory):
    corpus = sw.open(stores["plain"])
    return corpus.select(series=0, columns=corpus.columns[::-1]).save(
        tmp_path_factory.mktemp("other") / "store"
    )


@pytest.mark.parametrize("shuffle", ORDERS, ids=str)
@pytest.mark.parametrize("first", [True, False])
def test_outputs_strata_and_mixtures(stores, reversed_columns, first, shuffle):
    """The first corpus of a mixture decides the order of its columns, and the rows of the others are converted."""

    def epoch(kind, memory):
        before, _, after = sw.open(stores[kind]).split(0.4, 0.2, 0.4, by="within", context=True)
        members = [("own", before | after), ("other", reversed_columns)]
        corpus = sw.concat(dict(members if first else members[::-1]))
        target = {"class": sw.Label("max"), "next": sw.Values("34", ahead=1, steps=3), "time": sw.Times()}
        window = sw.Window(12, stride=7, min_length=4, max_gap=5, target=target)
        balance = sw.Balance("equal", by=["corpus", sw.Bins("34", [500])], windows=400 if shuffle else None)
        options = {"balance": balance, "shuffle": shuffle, "memory": memory, "info": True}
        return list(sw.WindowDataset(corpus, window, 16, **options))

    for memory in ("900kB", RESIDENT):
        assert same(epoch(KINDS[-1], memory), epoch("plain", memory))


@pytest.mark.parametrize("kind", KINDS)
def test_looking_at_the_data(stores, kind, tmp_path):
    ours, theirs = (sw.open(stores[each]) for each in (kind, "plain"))
    for table_of in (sw.Corpus.runs, sw.Corpus.time_ranges):
        assert table_of(ours).drop(columns="series").equals(table_of(theirs).drop(columns="series"))
    drawn = [
        corpus.select(columns="34").plot(1, 700, 900).axes[0].lines[0].get_xydata()
        for corpus in (ours, theirs)
    ]
    np.testing.assert_array_equal(*drawn)
    for by in (None, "series"):
        np.testing.assert_allclose(ours.stats(by).std, theirs.stats(by).std, rtol=1e-6)
    assert main(["show", str(stores[kind]), "--window", "12", "-o", str(tmp_path / "windows.png")]) == 0
    assert (tmp_path / "windows.png").stat().st_size
