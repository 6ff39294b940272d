"""`runs`, `time_ranges` and `plot` against plain loops over the rows."""

import io
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import shardwin as sw
from shardwin.corpus.drawing import MOST_STRETCHES, outline
from shardwin.ingest import ingest
from shardwin.store.read.parts import StoredPart
from tests.stores import bursts, write_store


@pytest.fixture(autouse=True)
def no_figures_left():
    yield
    pyplot.close("all")


def naive_runs(view, labels, times):
    for series in view.series:
        place = 0
        for rows in series.ranges:
            for label, run in groupby(rows, labels[series.index].__getitem__):
                run = list(run)
                first, last = times[series.index][[run[0], run[-1]]]
                yield series.name, label, place, place + len(run), len(run), first, last
                place += len(run)


@pytest.mark.parametrize("seed", range(12))
def test_runs_and_time_ranges_are_those_of_a_plain_loop(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(30, 400, 4)
    labels = [
        rng.integers(-1, 3, rows).repeat(rng.choice([1, 3, 70], rows))[:rows].astype("i4") for rows in lengths
    ]
    labels[0][:3] = 0, 1, 2
    times = [rng.integers(0, 4, rows).cumsum() for rows in lengths]
    x = [np.zeros((rows, 1), "f4") for rows in lengths]
    corpus = sw.open(
        write_store(tmp_path, x, labels, times, per_part=1 + seed % 3, chunk_rows=8, block_rows=32)
    )
    early, middle, late = corpus.split(0.3, 0.3, 0.4, by="within")
    for view in (corpus, middle, early | late):
        expected = list(naive_runs(view, labels, times))
        for label in (None, 0, 1, 2):
            found = view.runs(label)
            found["label"] = found["label"].cat.codes
            assert list(found.itertuples(index=False)) == [run for run in expected if label in (None, run[1])]
        assert list(view.time_ranges().itertuples(index=False)) == [
            (series.name, series.rows, *times[series.index][[series.start, series.ranges[-1][-1]]])
            for series in view.series
        ]


def test_labels_are_as_written_and_times_in_the_zone(tmp_path):
    when = pd.date_range("2024-03-31 01:00", periods=4, freq="h", tz="Europe/Berlin")
    pd.DataFrame({"t": when, "a": 1.0, "state": ["ok", "hot", "hot", "ok"]}).to_parquet(
        tmp_path / "a.parquet"
    )
    ingest(tmp_path / "a.parquet", tmp_path / "s", label="state", time="t", quiet=True)
    (run,) = sw.open(tmp_path / "s").runs("hot").itertuples()
    assert (run.label, str(run.first_time), run.last_time) == ("hot", "2024-03-31 03:00:00+02:00", when[2])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda corpus: corpus.runs("1"), "no label '1'. The labels are 0, 1"),
        (lambda corpus: corpus.runs(name="other"), "no label set 'other'"),
        (lambda corpus: corpus.time_ranges(), "needs times"),
        (lambda corpus: corpus.plot(0, 10, 20), "the series has 4"),
        (lambda corpus: corpus.plot("a"), "no series 'a'"),
    ],
)
def test_what_is_not_there_is_named(call, words):
    with pytest.raises(sw.ShardwinError, match=words):
        call(sw.from_arrays(np.zeros(4), labels=[0, 1, 1, 0]))


@pytest.mark.parametrize("rows", [500, 3000, 90_000])
def test_an_outline_has_the_extremes_of_each_stretch(tmp_path, rows):
    x = np.random.default_rng(0).standard_normal((rows, 3), "f4")
    x[50:150, 0] = np.nan
    x[7, 2] = np.inf
    corpus = sw.open(write_store(tmp_path, [x], chunk_rows=16, block_rows=32))
    early, _, late = corpus.split(0.41, 0.1, 0.49)
    view = early | late
    shown = np.where(np.isfinite(x), x, np.nan)[np.concatenate(view.series[0].ranges)][:, [2, 0]]
    edges, lows, highs = outline(view._view.snapshot, view._view.spans, [2, 0])
    assert edges[-1] == len(shown) and min(len(shown), 128) <= len(lows) <= MOST_STRETCHES + 6
    np.testing.assert_array_equal(lows, np.fmin.reduceat(shown, edges[:-1]))
    np.testing.assert_array_equal(highs, np.fmax.reduceat(shown, edges[:-1]))


def test_only_what_is_drawn_is_read(tmp_path, monkeypatch):
    labels = bursts(np.random.default_rng(0), 50_000)
    corpus = sw.open(
        write_store(tmp_path, [np.zeros((50_000, 2), "f4")], [labels], chunk_rows=64, block_rows=128)
    )
    read = StoredPart.read
    rows = []

    def counted(part, field, start, stop, cost=None):
        rows.append((stop - start) * (field == "features"))
        return read(part, field, start, stop, cost)

    monkeypatch.setattr(StoredPart, "read", counted)
    corpus.runs(1)
    corpus.plot(0, 1000, 1300)
    assert sum(rows) == 300
    corpus.plot()
    assert sum(rows) == 300 + 50_000 % 128


def test_a_plot_has_the_values_and_shades_the_rare_runs():
    x = np.arange(1000.0).reshape(100, 10)
    labels = np.array(["ok"] * 100, object)
    labels[20:25] = labels[40:41] = "_$hot$^"
    labels[30:33] = None
    figure = sw.from_arrays(x, labels, time=np.arange(100) * 5).plot(0, 22, 500)
    assert len(figure.axes) == 8 and "8 of 10 columns" in figure.get_suptitle()
    np.testing.assert_array_equal(figure.axes[3].lines[0].get_xydata(), np.c_[22:100, x[22:, 3]])
    shaded = [
        [(path.vertices[:, 0].min() + 0.5, path.vertices[:, 0].max() + 0.5) for path in bars.get_paths()]
        for bars in figure.axes[0].collections
    ]
    assert shaded == [[(30, 33)], [(22, 25), (40, 41)]]
    assert [text.get_text().strip() for text in figure.legends[0].get_texts()] == [
        "ok",
        "no label",
        r"_\$hot\$^",
    ]
    (top,) = figure.axes[0].child_axes
    assert [text.get_text() for text in top.get_xticklabels()] == [str(5 * row) for row in top.get_xticks()]
    figure.savefig(io.BytesIO())


def test_classes_beyond_the_colours_are_counted():
    figure = sw.from_arrays(np.zeros(400), np.arange(400) // 10).plot()
    assert figure.legends[0].get_texts()[-1].get_text() == " 31 other labels"
