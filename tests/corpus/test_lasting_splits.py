"""A series or a group keeps its side of a split, and its number, whatever is done to its store."""

import os
import pickle
import random
from contextlib import suppress
from itertools import compress

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import gc, ingest, remove
from shardwin.io.opening import open_storage
from shardwin.store.manifest import read_version
from shardwin.store.overview import overview
from tests.ingest.conftest import unsynced  # noqa: F401
from tests.ingest.helpers import write

pytestmark = [pytest.mark.usefixtures("unsynced"), pytest.mark.filterwarnings("error:The times overlap")]

IDS = [f"m{number}" for number in range(40)]
SITES = {"id": IDS, "site": [number % 9 for number in range(len(IDS))]}
ROWS = 3

SPLITS = {
    "series": lambda corpus: corpus.split(0.7, 0.3, by="series"),
    "site": lambda corpus: corpus.split(0.5, 0.25, 0.25, group="site", seed=2),
    "folds": lambda corpus: [val for _, val in corpus.kfold(3, group="id")],
    "nested": lambda corpus: corpus.split(0.8, 0.2, by="series")[0].split(0.5, 0.5, by="series"),
    "selected": lambda corpus: corpus.select([each.metadata["site"] > 1 for each in corpus.series]).split(
        0.5, 0.5, by="series"
    ),
}


class Store:
    """A store of daily files, whose one feature counts the rows of all days. `days` has the ids in each file."""

    def __init__(self, folder, rng):
        self.folder = folder
        self.path = folder / "store"
        self.rng = rng
        self.days = {}
        self.next_day = 0
        self.append(first=True)

    def write(self, day, ids):
        self.days[day] = ids
        rows = [f"{each},{ROWS * day + row}" for each in ids for row in range(ROWS)]
        path = write(self.folder / f"raw/{day}.csv", "\n".join(["id,v", *rows]))
        os.utime(path, (0, self.rng.random()))

    def ingest(self, **options):
        ingest(self.folder / "raw", self.path, series="id", quiet=True, **options)

    def append(self, first=False):
        for _ in range(self.rng.randint(1, 2)):
            ids = self.rng.sample(IDS[: 24 + 2 * self.next_day], 16 if first else self.rng.randint(1, 6))
            self.write(self.next_day, ids)
            self.next_day += 1
        self.ingest(metadata=SITES if first else None)

    def replace(self):
        day = self.stored_day()
        ids = [*self.days[day][2:], *self.rng.sample(IDS, 2)]
        self.write(day, list(dict.fromkeys(self.rng.sample(ids, len(ids)))))
        self.ingest(replace=True)

    def remove_a_series(self):
        remove(self.path, self.rng.choice(sw.open(self.path).series).name, quiet=True)

    def remove_a_file(self):
        with suppress(sw.ShardwinError):  # It may be the only one.
            remove(self.path, f"{self.stored_day()}.csv", quiet=True)

    def stored_day(self):
        parts = read_version(open_storage(self.path))[1]
        return int(
            self.rng.choice([each["name"] for part in parts for each in part.sources]).removesuffix(".csv")
        )

    def join(self):
        self.ingest(join_series=True)

    def gc(self):
        gc(self.path, 1, quiet=True)


def sides_of(corpus):
    """By split and id, the side. A split that removals have left without rows on a side is left out."""
    found = {}
    for name, split in SPLITS.items():
        try:
            views = split(corpus)
        except sw.ShardwinError as error:
            assert "empty" in str(error) or "at least one series" in str(error)
            continue
        for side, view in enumerate(views):
            for each in view.series:
                assert found.setdefault((name, each.metadata["id"]), side) == side
    return found


def numbers_of(corpus):
    numbers = {each.name: each.index for each in corpus.series}
    assert len(set(numbers.values())) == len(numbers)
    return numbers


def require_kept(known, found):
    assert {key: known.setdefault(key, value) for key, value in found.items()} == found


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDWIN_LIFETIMES", 4))))
def test_nothing_moves_in_a_random_lifetime(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr("shardwin.ingest.plan.catalog.PART_FILES", rng.choice([1, 9]))
    stores = {name: Store(tmp_path / name, rng) for name in ("lab", "field")}
    known = {name: ({}, {}) for name in (*stores, "both")}
    for _ in range(10):
        corpora = {name: sw.open(store.path) for name, store in stores.items()}
        corpora["both"] = sw.concat(corpora)
        for name, corpus in corpora.items():
            sides, numbers = known[name]
            found = sides_of(corpus)
            # A selection by metadata cannot show that it would have taken a site whose series are all gone.
            if name == "both" or len({each.metadata["site"] for each in corpus.series}) < 9:
                found = {key: side for key, side in found.items() if key[0] != "selected"}
            require_kept(sides, found)
            require_kept(numbers, numbers_of(corpus))
        store = rng.choice(list(stores.values()))
        steps = [store.append, store.replace, store.remove_a_series, store.remove_a_file]
        rng.choice([*steps, *steps, store.join, store.gc])()
    for name, corpus in corpora.items():
        saved = corpus.save(tmp_path / f"saved-{name}")
        assert sides_of(saved) == sides_of(corpus) == sides_of(pickle.loads(pickle.dumps(corpus)))
        assert numbers_of(corpus).items() <= numbers_of(saved).items()
        assert len(known[name][0]) > 30


@pytest.fixture
def store(tmp_path):
    for number in range(12):
        write(tmp_path / f"raw/{number}.npy", np.full((5, 1), number, "f4"))
    ingest(tmp_path / "raw", tmp_path / "store", quiet=True)
    return tmp_path / "store"


def names(views):
    return [[each.name for each in view.series] for view in views]


def without(sides, name):
    return [[each for each in side if each != name] for side in sides]


def test_a_series_that_comes_back_has_its_number(store):
    before = sw.open(store)
    remove(store, ["0.npy", "11.npy"], quiet=True)
    ingest(write(store.parent / "raw/12.npy", np.full((5, 1), 12, "f4")), store, quiet=True)
    ingest(store.parent / "raw/0.npy", store, replace=True, quiet=True)
    after = sw.open(store)
    assert [each.index for each in after.series] == [*range(1, 11), 12, 0]
    assert [each.get("index") for each in overview(open_storage(store))["series"]][-3:] == [10, 12, 0]
    served = {
        (int(x[0, 0, 0]), int(info.series))
        for x, info in sw.WindowDataset(after, 5, 1, shuffle=False, info=True)
    }
    assert served == {(number, number) for number in (*range(11), 12)}
    for was, now in zip(*(names(each.split(0.5, 0.5, by="series")) for each in (before, after)), strict=True):
        assert set(was) - {"11.npy"} == set(now) - {"12.npy"}


def test_a_selection_may_still_name_a_removed_series(store):
    chosen = [f"{number}.npy" for number in (0, 2, 3, 5, 7, 8, 9, 11)]
    before = names(sw.open(store).select(chosen).split(0.5, 0.5, by="series"))
    remove(store, ["1.npy", "2.npy"], quiet=True)
    assert names(sw.open(store).select(chosen).split(0.5, 0.5, by="series")) == without(before, "2.npy")
    with pytest.raises(sw.ShardwinError, match=r"There is no series '2\.npy'"):
        sw.open(store).select("2.npy")


def test_a_cut_in_time_and_a_union_keep_the_turn_of_a_removed_series(store):
    def sides():
        early, late = sw.open(store).split(0.6, 0.4, by="within")
        first, second, _ = sw.open(store).split(0.4, 0.4, 0.2, by="series")
        return [names(view.split(0.5, 0.5, by="series")) for view in (early, late, first | second)]

    before = sides()
    remove(store, "0.npy", quiet=True)
    assert sides() == [without(each, "0.npy") for each in before]


def test_the_pieces_of_a_saved_series_stay_on_one_side(store, tmp_path):
    first, _, last = sw.open(store).split(rows=(2, 1, 2))
    saved = (first | last).save(tmp_path / "saved")
    before = names(sw.open(store).split(0.5, 0.5, by="series"))
    assert names(saved.split(0.5, 0.5, by="series")) == [
        [piece for name in side for piece in (name, f"{name}@3")] for side in before
    ]


def test_a_series_keeps_its_number_when_its_clock_is_set_back_at_another_row(tmp_path):
    options = {"time": "t", "time_reset": "split", "quiet": True}
    ingest(write(tmp_path / "a.csv", "t,v\n5,1\n6,2\n1,3\n2,4\n"), tmp_path / "s", **options)
    ingest(write(tmp_path / "b.csv", "t,v\n1,1\n"), tmp_path / "s", **options)
    ingest(write(tmp_path / "a.csv", "t,v\n5,1\n1,3\n2,4\n"), tmp_path / "s", replace=True, **options)
    assert numbers_of(sw.open(tmp_path / "s")) == {"a.csv": 0, "a.csv@1": 1, "b.csv": 2}


def test_the_later_series_of_a_concat_are_dealt_by_the_fractions(store, tmp_path):
    for number in range(12, 52):
        write(tmp_path / f"raw/{number}.npy", np.full((5, 1), number, "f4"))
    ingest(tmp_path / "raw", store, quiet=True)
    both = sw.concat({"a": sw.open(store), "b": sw.from_arrays([np.zeros((5, 1), "f4")] * 8)})
    assert [len(view.series) for view in both.split(0.75, 0.25, by="series")] == [45, 15]


@pytest.mark.parametrize(
    "cut",
    [
        lambda corpus: corpus.split(0.8, 0.2, by="within"),
        lambda corpus: corpus.split(rows=(None, 20)),
        lambda corpus: corpus.kfold(2, by="within"),
        lambda corpus: corpus.kfold(1, by="within", walk_forward=True),
    ],
)
def test_a_cut_within_each_series_warns_where_times_overlap_across_it(cut):
    def corpus(*starts):
        return sw.from_arrays([np.zeros(100)] * 2, time=[start + np.arange(100) for start in starts])

    cut(corpus(0, 0))
    cut(corpus(0, 100))
    with pytest.warns(
        sw.ShardwinWarning, match=r"'0' is after it from \d+ on, but '1' is before it"
    ) as caught:
        cut(corpus(0, 10))
    assert [each.filename for each in caught] == [__file__]


def test_a_gap_that_covers_the_overlap_is_enough():
    corpus = sw.from_arrays([np.zeros(100)] * 2, time=[np.arange(100), 10 + np.arange(100)])
    assert [view.rows for view in corpus.split(0.8, 0.2, by="within", gap=10)] == [160, 20]


@pytest.fixture
def folders(tmp_path):
    for number in range(24):
        write(tmp_path / f"raw/{'xy'[number % 2]}/{number}.npy", np.full((5, 1), number, "f4"))
    ingest(tmp_path / "raw", tmp_path / "store", quiet=True)
    return tmp_path / "store"


def test_a_selection_of_a_folder_keeps_its_split(folders):
    def splits():
        corpus = sw.open(folders)
        chosen = corpus.select([each for each in corpus.series if each.name.startswith("x/")])
        return [names(chosen.split(0.6, 0.4, by="series", seed=seed)) for seed in range(8)]

    before = splits()
    remove(folders, ["x/2.npy", "y/3.npy"], quiet=True)
    assert splits() == [[[name for name in side if name != "x/2.npy"] for side in split] for split in before]


@pytest.mark.parametrize("as_mask", [False, True])
def test_a_state_of_a_selection_that_has_grown_resumes(tmp_path, folders, as_mask):
    def script():
        corpus = sw.open(folders)
        mask = [each.name.startswith("x/") for each in corpus.series]
        chosen = corpus.select(mask if as_mask else list(compress(corpus.series, mask)))
        return sw.WindowDataset(chosen.split(0.6, 0.4, by="series")[0], 2, 4)

    next(batches := iter(data := script()))
    state = data.state_dict()
    write(tmp_path / "raw/x/24.npy", np.full((5, 1), 24, "f4"))
    ingest(tmp_path / "raw", folders, quiet=True)
    (resumed := script()).load_state_dict(state)
    assert [x.tolist() for x in resumed] == [x.tolist() for x in batches]


@pytest.mark.parametrize("how", [{"by": "series"}, {"group": "id"}])
def test_an_id_that_files_spell_differently_stays_on_one_side(tmp_path, how):
    for day, form in enumerate(("North {}", "north_{:03}", "NORTH-{}")):
        write(tmp_path / f"raw/{day}.csv", "id,v\n" + "".join(f"{form.format(i)},{i}\n" for i in range(10)))
    ingest(tmp_path / "raw", tmp_path / "store", series="id", quiet=True)
    sides = sw.open(tmp_path / "store").split(0.5, 0.5, **how)
    one, other = ({side.read(each).item() for each in side.series} for side in sides)
    assert one.isdisjoint(other) and len(one) == len(other) == 5
