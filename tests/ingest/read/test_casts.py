"""Text is float32 unless that would change what it says."""

import numpy as np
import pytest

from shardwin.ingest import ingest
from tests.ingest.helpers import contents, files_of, ingested, refusal, warned, write

ROWS = np.arange(600)
METER = 12345678 + ROWS / 8
NEED_FLOAT64 = {
    "meter": METER,
    "meter that drops out": np.where(ROWS % 20, METER, 0),
    "interleaved meters": METER + ROWS % 3 * 1e6,
    "meter that starts late": np.where(ROWS < 520, np.nan, METER),
    "seconds": 1940000000.125 + ROWS * 300,
    "latitude": 48.1234567 + ROWS * 1e-7,
    "count": np.full(3, 16777217.0),
    "huge": np.array([1, 1e60]),
}


def table(path, values):
    return write(path, "v,n\n" + "".join(f"{value!r},{n}\n" for n, value in enumerate(values.tolist())))


@pytest.mark.parametrize("name", NEED_FLOAT64)
def test_text_that_needs_float64(here, name):
    got = ingested(table(here / "a.csv", NEED_FLOAT64[name]), "s")
    np.testing.assert_array_equal(got.x[:, 0], NEED_FLOAT64[name], strict=True)


def test_ordinary_text_stays_float32(here):
    noise = np.random.default_rng(0).normal(size=600)
    for number, values in enumerate([noise, 1013 + noise, 1 - 0.9**ROWS, 0.1 + noise * 1e-16]):
        assert ingested(table(here / f"{number}.csv", values), str(number)).x.dtype == np.float32


@pytest.mark.usefixtures("part_per_file", "unsynced")
def test_a_file_that_the_survey_passes_over_needs_it(here, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.survey.SURVEYED_FILES", 1)
    files = [ROWS / 10, ROWS / 5, ROWS / 3, METER]
    for number, values in enumerate(files):
        table(here / f"raw/{number}.csv", values)
    report = ingest("raw", "s", quiet=True, threads=1)
    assert (len(report.ingested), report.rows, contents("s").complete) == (4, 2400, True)
    np.testing.assert_array_equal(contents("s").x[:, 0], np.concatenate(files))


def test_an_append_is_not_flattened_unasked(here):
    ingested(table(here / "a.csv", ROWS / 10), "s")
    before = files_of(here / "s")
    meter = table(here / "b.csv", METER)
    assert "new store with --dtype float64, or pass --dtype float32" in refusal(meter, "s")
    assert files_of(here / "s").keys() == before.keys()
    assert ingested(["a.csv", meter], "2", dtype="float64").x[601, 0] == METER[1]
    assert warned("'v' lose digits", meter, "s", dtype="float32").rows == [600, 600]


def test_a_large_volume_does_not_stop_an_append(here):
    ingested(table(here / "a.csv", ROWS * 1e3), "s")
    assert warned("lose digits", table(here / "b.csv", np.array([5e6, 20_000_001])), "s").rows == [600, 2]
