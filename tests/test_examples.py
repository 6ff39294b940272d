"""Each example is run as a script, and what it prints or writes is checked."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.runs import EXAMPLES, example


@pytest.fixture
def run(monkeypatch, capsys):
    """In this process, which has torch imported already."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with torch.random.fork_rng():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def figures(pattern, text):
    """The numbers that stand for # in `pattern`, wherever it is found."""
    found = re.findall(pattern.replace("#", r"(\d[\d,]*\.?\d*)"), text)
    assert found, text
    return [float(number.replace(",", "")) for number in found]


def test_main_job(run, caplog):
    text = run("main_job.py")
    assert not caplog.records
    assert "Ingested 16 sources, 1,600,000 rows" in text
    assert re.search(r"Each epoch takes \[(\d+), \1, \1\]", text)
    for figure in ("recall #", "precision #"):
        assert len(figures(figure, text)) == 3 and min(figures(figure, text)) > 0.8
    assert figures("The loader alone: # windows/s", text)[0] > 0


def test_pump(run, real):
    text = run("pump.py", real / "skab")
    assert "34 series, 37,401 rows; windows: 22,192 normal, 13,067 faulty" in text
    assert len(figures(r"\.csv: accuracy #", text)) == 9
    model, *constant = figures("accuracy #, F1", text)
    assert model > max(constant) + 0.1


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_wide_matrix():
    program = """if True:
        import re, runpy, sys
        from shardwin import WindowDataset

        def memory(name):
            with open("/proc/self/status") as status:
                return int(re.search(name + r":\\s+(\\d+)", status.read())[1]) * 1024

        before = memory("VmRSS")
        runpy.run_path(sys.argv[1])
        print("Grew by", memory("VmHWM") - before)
    """
    command = [sys.executable, "-W", "error", "-c", program, EXAMPLES / "wide_matrix.py"]
    text = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "(64, 16, 2000, 1)" in text and "99,985 windows in 1,563 batches" in text
    matrix, batch = 100_000 * 2_000 * 4, 64 * 16 * 2_000 * 4
    assert matrix < figures("Grew by #", text)[0] < matrix + 10 * batch


def test_mlp_and_rnn(run):
    text = run("mlp_and_rnn.py")
    assert "MLP: x (256, 32), y (256, 1), mask (256, 8)" in text
    assert "RNN: x (256, 16, 4), y (256, 16, 1), mask (256, 16)" in text
    # The targets' variance is 2, and one that slipped through the mask would add about a million.
    assert max(figures("MSE #", text)) < 0.02


def test_wide_rows(run):
    text = run("wide_rows.py")
    assert "x (50, 9600), y (50, 400), torch.float32" in text
    first, *later = figures("# bytes read", text)
    assert 40e6 <= first < 42e6 and later == [0, 0]
    assert figures("loss #", text)[-1] < 0.3


def test_fits_on_gpu(run):
    text, gpu = run("fits_on_gpu.py"), torch.cuda.is_available()
    assert ("There is no GPU here" in text) != gpu and f"Epoch 2 on {'cuda' if gpu else 'cpu'}" in text
    assert figures("# bytes read", text)[1:] == [0, 0]
    assert figures("loss #", text)[-1] < 0.02  # The noise alone gives 0.01.


def test_numpy_consumer(run):
    text = run("numpy_consumer.py")
    assert text.count("on 20,000 windows, ndarray") == 2 and min(figures("accuracy #", text)) > 0.95


def test_long_horizon(run):
    text = run("long_horizon.py")
    assert "Test: 2,785 windows" in text and max(figures("MSE #", text)) < 0.1  # The noise alone gives 0.065.


def test_long_horizon_equals_naive_slicing_of_the_protocol():
    job = example("long_horizon")
    table = job.make_table()
    values = table[job.COLUMNS].to_numpy()
    values = (values - values[:8640].mean(0)) / values[:8640].std(0)
    dates = table["date"].dt
    marks = np.stack([dates.month, dates.day, dates.day_of_week, dates.hour], axis=1)
    borders = [(0, 8640), (8640 - 96, 11_520), (11_520 - 96, 14_400)]
    for data, (first, stop) in zip(job.datasets(table), borders, strict=True):
        starts = np.arange(first, stop - 96 - 96 + 1)
        assert data.counts().kept == [len(starts)]
        if not first:
            continue
        assert len(starts) == 2880 - 96 + 1
        inputs, outputs = starts[:, None] + np.arange(96), starts[:, None] + np.arange(96 - 48, 96 + 96)
        xs, ys = zip(*data, strict=True)
        np.testing.assert_allclose(torch.cat(xs), values[inputs], atol=1e-6)
        for name, expected in (("y", values[outputs]), ("x_mark", marks[inputs]), ("y_mark", marks[outputs])):
            np.testing.assert_allclose(torch.cat([y[name] for y in ys]), expected, atol=1e-6)


def test_mixture(run, caplog):
    text = run("mixture.py")
    assert figures("# draws", text) == [1000, 9000] and "200 steps" in text and not caplog.records
    assert figures("# padded", text)[0] > 8000 and figures("loss #", text)[0] < 0.1


def test_beats_by_subject(run):
    text = run("beats_by_subject.py")
    assert text.count("12 strata of 100 windows") == 4 and min(figures("recall #", text)) > 0.95
    assert sorted("".join(map("".join, re.findall(r"on (\w) and (\w)", text)))) == list("abcdefgh")


def test_walk_forward(run, tmp_path):
    text = run("walk_forward.py")
    assert figures("# predictions", text) == [1000] * 3 and min(figures("correlation #", text)) > 0.5
    job = example("walk_forward")
    prices = job.make_prices(1200)
    frame = job.predictions(prices, tmp_path)
    joined = frame.merge(prices, on=["symbol", "time"], validate="one_to_one")
    assert len(joined) == 1800 and str(frame["time"].dt.tz) == "America/New_York"
    np.testing.assert_allclose(joined["actual"], joined["return"], rtol=1e-6)
