"""Unions, splits at rows and by group, context and folds."""

import pickle

import numpy as np
import pandas
import pytest

import shardwin as sw
from shardwin.corpus.replay import at_version
from shardwin.ingest import ingest
from tests.stores import positions, write_store


def corpus_of(*lengths, **options):
    x = [positions(i, rows, 1) for i, rows in enumerate(lengths)]
    return sw.from_arrays(x, columns=["v"], **options)


def rows_of(view):
    return {series.index * 100_000 + row for series in view.series for rows in series.ranges for row in rows}


def served(view, window):
    """The rows that show in x, and those in y. Padding is left out."""
    try:
        batches = list(sw.WindowDataset(view, window, 10_000, shuffle=False, info=True))
    except sw.ShardwinError as error:
        assert "longest series" in str(error)
        return set(), set()
    ((x, y, info),) = batches
    x = x[info.mask] if window.min_length else x
    return set(x.long().ravel().tolist()), set(y.long().ravel().tolist())


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.filterwarnings("ignore:The times overlap")
def test_no_validation_target_is_a_row_of_a_training_window(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(60, 200, 6)
    time = [rng.integers(100) + rng.integers(1, 4, rows).cumsum() for rows in lengths]
    corpus = corpus_of(*lengths, time=time, metadata={"subject": list("aabbcd")})
    context = set()
    if seed % 5 == 0:
        first, second, third = corpus.split(0.4, 0.2, 0.4, by="within", context=True)
        corpus = first | third
        context = rows_of(second)
    by = ["time", "within", "series"][seed % 3]
    options = {"group": "subject", "seed": seed}
    if by != "series":
        options = {"gap": [0, 4, 6.0][rng.integers(3)], "context": rng.random() < 0.6}
    walk_forward = by != "series" and rng.random() < 0.4
    folds = list(corpus.kfold(3, by, walk_forward=walk_forward, **options))
    each = rng.random() < 0.3
    target = sw.Values("v", ahead=int(rng.integers(1, 4)), steps="each" if each else 3, allow_overlap=each)
    window = sw.Window(8, dilation=int(rng.integers(1, 3)), target=target, min_length=None if each else 2)
    scored = set()
    for train, val in [*folds, corpus.split(0.7, 0.3, by=by, **options)]:
        inputs, learned = served(train, window)
        targets = served(val, window)[1]
        assert inputs and not targets & (inputs | learned)
        assert learned <= rows_of(train) and targets <= rows_of(val) and not rows_of(train) & rows_of(val)
        assert inputs <= rows_of(train) | context
        scored |= targets
    assert scored
    blocks = [rows_of(val) for _, val in folds]
    assert sum(map(len, blocks)) == len(set.union(*blocks)) and (
        walk_forward or set.union(*blocks) == rows_of(corpus)
    )


def ranges(view):
    return [(rows.start, rows.stop) for series in view.series for rows in series.ranges]


@pytest.mark.parametrize("by", ["time", "within"])
@pytest.mark.parametrize("gap", [5, 10.0])
def test_folds_in_time_are_purged_on_both_sides(by, gap):
    corpus = corpus_of(120, time=[np.arange(120) * 2])
    assert [(ranges(train), ranges(val)) for train, val in corpus.kfold(3, by, gap=gap)] == [
        ([(45, 120)], [(0, 40)]),
        ([(0, 35), (85, 120)], [(40, 80)]),
        ([(0, 75)], [(80, 120)]),
    ]
    assert [
        (ranges(train), ranges(val)) for train, val in corpus.kfold(2, by, gap=gap, walk_forward=True)
    ] == [
        ([(0, 35)], [(40, 80)]),
        ([(0, 75)], [(80, 120)]),
    ]


def test_walking_forward_never_trains_on_a_later_time_of_any_series():
    time = [np.arange(100), np.arange(50, 200), np.arange(20)]
    corpus = corpus_of(100, 150, 20, time=time)
    for train, val in corpus.kfold(3, walk_forward=True, gap=3.0):
        early, late = (
            [time[row // 100_000][row % 100_000] for row in rows_of(view)] for view in (train, val)
        )
        assert max(early) + 4 == min(late)


def test_folds_by_group_hold_each_subject_out_once():
    subjects = [1, 2, 1, 3, 4, 5, 2, 6]
    corpus = corpus_of(*[10] * 8, metadata={"subject": subjects})
    held = []
    for train, val in corpus.kfold(3, group="subject"):
        left, out = ({series.metadata["subject"] for series in view.series} for view in (train, val))
        assert len(out) == 2 and not left & out and train.rows + val.rows == 80
        held += out
    assert sorted(held) == [1, 2, 3, 4, 5, 6]


def test_exact_rows():
    corpus = corpus_of(100, 60)
    assert list(map(ranges, corpus.split(rows=(30, 10)))) == [[(0, 30)] * 2, [(30, 40)] * 2]
    assert list(map(ranges, corpus.split(rows=(None, 5), gap=2))) == [
        [(0, 93), (0, 53)],
        [(95, 100), (55, 60)],
    ]


def test_context_gives_every_row_its_forecast_and_stays_out_of_the_statistics():
    _, val, test = corpus_of(200).split(rows=(100, 48, 48), context=True)
    window = sw.Window(30, stride=12, target=sw.Values("v", ahead=1, steps=12))
    assert served(test, window) == (set(range(118, 184)), set(range(148, 196)))
    assert (val.rows, val.stats().min[0], val.read(0)[0, 0]) == (48, 100, 100)
    assert served(test.split(0.5, 0.5)[0], sw.Window(4, target=window.target))[0] == set(range(148, 160))


def test_selecting_times_also_narrows_the_context():
    late = corpus_of(100, time=[np.arange(100)]).split(0.5, 0.5, context=True)[1]
    window = sw.Window(20, target=sw.Values("v", ahead=1))
    assert served(late.select(start=40, stop=90), window) == (set(range(40, 89)), set(range(60, 90)))
    assert served(late.select(stop=90), window) == (set(range(30, 89)), set(range(50, 90)))


def test_a_union_is_a_view_like_any_other(tmp_path):
    labels = [np.arange(100, dtype=np.int32) // 50] * 2
    corpus = sw.open(write_store(tmp_path, [positions(i, 100, 1) for i in range(2)], labels))
    first, second, third = corpus.split(rows=(20, 50, 30))
    both = third | first
    assert ranges(first | second | first) == [(0, 70)] * 2 and ranges(both) == [(0, 20), (70, 100)] * 2
    assert (both.rows, both.class_counts, len(both.series)) == (100, [40, 60], 2) and "in 2 series" in repr(
        both
    )
    assert both.read("s0", 18, 22).ravel().tolist() == [18, 19, 70, 71]
    assert both.stats("series").mean.ravel().tolist() == [54.5, 100_054.5]
    assert ranges(both.select(series=1).split(0.6, 0.4, by="within")[0]) == [(0, 20), (70, 80)]
    fold = list(both.kfold(2, "within", context=True))[1][1]
    for view in (both, fold | first):
        assert ranges(sw.Corpus(at_version(view._view, 1))) == ranges(view)
        assert ranges(pickle.loads(pickle.dumps(view)) | first) == ranges(view)


def test_a_state_knows_the_context():
    first, second = (
        sw.WindowDataset(corpus_of(100).split(0.5, 0.5, context=context)[1], 1, 8)
        for context in (False, True)
    )
    with pytest.raises(sw.ShardwinError, match="view was"):
        second.load_state_dict(first.state_dict())


def test_a_data_frame_has_times_in_the_zone_and_labels_as_they_were_written(tmp_path):
    times = pandas.date_range("2024-03-31", periods=6, freq="h", tz="Europe/Berlin", unit="ns")
    given = pandas.DataFrame(
        {"at": times, "v": np.arange(6, dtype="f"), "w": 2.0, "state": list("ba") * 2 + [None, "a"]}
    )
    given.to_parquet(tmp_path / "a.parquet")
    ingest(tmp_path / "a.parquet", tmp_path / "s", time="at", label="state", targets="w", quiet=True)
    corpus = sw.open(tmp_path / "s")
    frame = corpus.split(rows=(1, None))[1].to_pandas(0, 1)
    assert list(frame) == ["at", "v", "w", "label"] and frame.index.tolist() == [2, 3, 4, 5]
    assert (
        frame["at"].tolist() == list(times[2:])
        and str(frame["at"].dt.tz) == corpus.time_zone == "Europe/Berlin"
    )
    assert frame["label"].isna().tolist() == [False, False, True, False] and frame["label"][2] == "b"
    assert frame["v"].tolist() == [2, 3, 4, 5] and corpus.to_pandas(0, 2, 2).empty
    x = np.zeros((3, 1))
    frame = sw.from_arrays(x, [0, 1, 1], mask=[1, 0, 1], columns=["label"]).to_pandas(0)
    frame.iloc[0, 0] = 7
    assert list(frame) == ["label", "label_", "mask"] and not x.any()


TWO = corpus_of(50, 20, metadata={"site": ["a", None]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TWO.split(rows=(10, 20)), "takes 30 rows of each series, but '1' has 20"),
        (lambda: TWO.split(rows=(None, None)), "one may be None"),
        (lambda: TWO.split(rows=10), "two or more views"),
        (lambda: TWO.split(rows=(0.5, 0.5)), "Each of rows must be a whole number"),
        (lambda: TWO.split(0.5, 0.5, rows=(5, 5)), "takes no fractions"),
        (lambda: TWO.split(10, 5), "pass rows="),
        (lambda: TWO.split(0.5, 0.5, by="series", context=True), "context has no meaning"),
        (lambda: TWO.split(0.5, 0.5, group="site"), "needs 'site' of each series, and '1' lacks it"),
        (lambda: TWO.kfold(1), "k must be a whole number of at least 2"),
        (lambda: TWO.kfold(3, "series"), "each fold needs one of the series"),
        (lambda: TWO.kfold(2, "within", gap=30), "Lower k or gap"),
        (lambda: TWO.kfold(2, "series", walk_forward=True), "walk_forward follows time"),
        (lambda: TWO | corpus_of(50, 20), "use sw.concat"),
        (lambda: (c := sw.from_arrays(np.zeros((9, 2)))) | c.select(columns=0), "same columns"),
    ],
)
def test_the_reason_is_given(call, message):
    with pytest.raises(sw.ShardwinError, match=message):
        call()
