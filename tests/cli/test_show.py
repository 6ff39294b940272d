import json

import numpy as np
import pytest

from shardwin.cli import main
from shardwin.cli.preview import plot
from tests.stores import bursts, positions, write_store

X = [positions(series, 2000) for series in range(2)]
LABELS = [bursts(np.random.default_rng(series), 2000, (0.05, 0.02)) for series in range(2)]


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    """The windows that the command lists, and its figure."""
    figures = []
    save = plot.save_figure
    monkeypatch.setattr(plot, "save_figure", lambda *given: (figures.append(given[0]), save(*given)))
    monkeypatch.chdir(tmp_path)

    def show(*flags, labels=LABELS):
        write_store(tmp_path / "s", X, labels, chunk_rows=64)
        if main(["show", "s", "--json", "--window", "8", *flags]):
            return capsys.readouterr().err
        assert (tmp_path / "windows.png").stat().st_size
        return json.loads(capsys.readouterr().out), figures[0]

    return show


def rows_of(window, step=1):
    return int(window["series"][-1]), window["start"] + np.arange(8) * step


def test_each_panel_is_a_window_of_its_class_as_the_model_gets_it(show):
    windows, figure = show("--dilation", "2", "--target", "first", "--normalize", "--columns", "c2", "c0")
    assert [window["label"] for window in windows] == [0] * 4 + [1] * 4 + [2] * 4
    everything = np.concatenate(X).astype(float)
    for window, axes in zip(windows, figure.axes, strict=True):
        series, rows = rows_of(window, 2)
        assert LABELS[series][rows[0]] == window["label"]
        scaled = (X[series][rows] - everything.mean(0)) / everything.std(0)
        np.testing.assert_allclose([line.get_ydata() for line in axes.lines], scaled.T[[2, 0]], atol=1e-5)


def test_values_are_drawn_at_their_rows(show):
    windows, figure = show("--values", "c0", "--ahead", "2", "--steps", "3", "--per-class", "2")
    assert len(windows) == 2
    series, rows = rows_of(windows[1])
    expected = np.c_[9:12, X[series][rows[-1] + 2 : rows[-1] + 5, 0]]
    np.testing.assert_array_equal(figure.axes[1].lines[-1].get_xydata(), expected)


def test_of_many_classes_the_rarest_are_drawn_and_the_rest_counted(show):
    labels = [np.minimum(np.arange(2000) // 10, 14).astype("i4")] * 2
    windows, figure = show("--per-class", "1", labels=labels)
    assert [window["label"] for window in windows] == list(range(12))
    assert "3 commoner classes are not shown" in figure.get_suptitle()


def test_classes_are_chosen_among_those_that_an_epoch_has(show):
    windows, _ = show("--classes", "2", "0", "--per-class", "1")
    assert [window["label"] for window in windows] == [2, 0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--classes", "1", "--keep", "1=0"), "--classes names '1', of which an epoch has no window"),
        (("--columns", "load"), "no column 'load'"),
        (("--per-class", "99"), "at most 16"),
        (("-o", "windows.txt"), "--output takes a file that ends in"),
    ],
)
def test_refusals(show, flags, words):
    assert words in show(*flags)


@pytest.mark.parametrize("target", [(), ("--values", "c1", "--ahead", "1"), ("--min-length", "2")])
def test_each_stratum_has_a_row(show, target):
    windows, _ = show("--by", "series", "label", "--balance", "equal", "--per-class", "2", *target)
    assert len(windows) == 12
    for window in windows:
        series, rows = rows_of(window)
        assert window["label"] == [window["series"], LABELS[series][rows[-1]]]


def test_bins_are_not_taken_for_labels(show):
    edge = X[0][700, 1]
    windows, _ = show("--by", f"c1:{edge}", "--balance", "equal")
    bins = [int(X[series][rows[-1], 1] >= edge) for series, rows in map(rows_of, windows)]
    assert [window["label"] for window in windows] == bins == [0] * 4 + [1] * 4


def test_values_are_scaled_like_x(show):
    windows, figure = show("--values", "c1", "--ahead", "1", "--per-class", "1", "--normalize")
    series, rows = rows_of(windows[0])
    everything = np.concatenate(X)[:, 1].astype(float)
    expected = (X[series][rows[-1] + 1, 1] - everything.mean()) / everything.std()
    np.testing.assert_allclose(figure.axes[0].lines[-1].get_ydata(), [expected], atol=1e-5)
