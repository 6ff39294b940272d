"""What a change to a store does to splits, series numbers and worked-out values is said, and the advice works."""

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import add_columns, ingest, relabel, remove
from tests.ingest.helpers import contents, flip_a_bit, ingested, recording, refusal, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def raw(tmp_path):
    for number in range(4):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


def total(series):
    return np.cumsum(series.column(0))


def steps_in_windows(corpus, **options):
    """The steps between the rows of all windows. Those of one recording, and of one after another, are 1 and 961."""
    batches = sw.WindowDataset(corpus, sw.Window(3, target=None, **options), 64, shuffle=False)
    return [step for x in batches for step in x[:, :, 0].diff(dim=1).flatten().tolist()]


@pytest.mark.parametrize("join", ["at once", "late"])
@pytest.mark.parametrize("time", [None, 1])
def test_no_window_crosses_a_removed_file(raw, out, tmp_path, join, time):
    for number in range(4):
        write(raw / f"{number}.npy", np.abs(recording(number)))
    ingest(raw, out, label=-1, time=time, join_series=join == "at once", quiet=True)
    remove(out, "1.npy", quiet=True)
    ingest(raw, out, join_series=True, quiet=True)
    corpus = sw.open(out)
    assert [each.ranges for each in corpus.series] == [(range(40), range(40, 120))]
    early, late = corpus.split(0.25, 0.75, context=True)
    views = [corpus, early | late, sw.concat({"a": corpus}), corpus.save(tmp_path / "saved")]
    for view in views:
        steps = steps_in_windows(view)
        assert set(steps) == {1, 961} and len(steps) == 2 * (38 + 78)
    for view in (late, *(side for fold in corpus.kfold(4, context=True) for side in fold)):
        assert set(steps_in_windows(view)) <= {1, 961}


def test_no_value_is_worked_out_across_a_removed_file(raw, out):
    def following(series):
        return np.append(series.column(0)[1:], np.nan)

    ingest(raw, out, label=-1, join_series=True, quiet=True)
    remove(out, "1.npy", quiet=True)
    looked_up = sw.open(out).select(columns=0)
    add_columns(out, targets={"next": following, "same": looked_up}, quiet=True)
    relabel(out, "first", function=lambda series: np.arange(series.rows) == 0, quiet=True)
    corpus = sw.open(out)
    frame = corpus.to_pandas(0)
    values = corpus.read(0)[:, 0]
    np.testing.assert_array_equal(frame["next"], np.r_[values[1:40], np.nan, values[41:], np.nan])
    np.testing.assert_array_equal(frame["same"], values)
    assert corpus.runs(True, name="first").start.tolist() == [0, 40]


def test_a_hole_stays_in_its_place(raw, out):
    def ranges():
        return [len(each) for each in sw.open(out).series[0].ranges]

    ingest(raw, out, label=-1, join_series=True, quiet=True)
    remove(out, "2.npy", quiet=True)
    write(raw / "1.npy", recording(1, rows=7))
    ingest(raw, out, replace=True, quiet=True)
    assert ranges() == [47, 40]
    remove(out, "1.npy", quiet=True)
    assert ranges() == [40, 40]
    remove(out, "0.npy", quiet=True)
    assert ranges() == [40]


def test_only_the_series_that_lost_rows_has_a_hole(tmp_path, out):
    for day in range(3):
        write(tmp_path / f"raw/{day}.csv", f"id,v\na,{day}\nb,{day}\nc,{day}\n")
    ingest(tmp_path / "raw", out, series="id", join_series=True, quiet=True)
    remove(out, "1.csv#b", quiet=True)
    assert [len(each.ranges) for each in sw.open(out).series] == [1, 2, 1]


def test_replacing_a_column_that_a_later_one_may_read(raw, out):
    ingest(raw, out, label=-1, quiet=True)
    first = {"a": total, "beside": total}
    later = {"b": lambda series: 2 * series.column("a")}
    add_columns(out, features=first, quiet=True)
    add_columns(out, features=later, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="The values of 'b' were worked out from 'a', and are gone"):
        add_columns(out, features={"a": total}, replace=True, quiet=True)
    add_columns(out, features={"a": lambda series: series.column(0)} | later, replace=True, quiet=True)
    rows = sw.open(out).read(1)
    np.testing.assert_array_equal(rows[:, 4], 2 * rows[:, 0])


@pytest.mark.parametrize("comes_back", [False, True])
def test_an_append_after_the_last_file_was_removed(raw, out, comes_back):
    ingest(raw, out, label=-1, join_series=True, quiet=True)
    remove(out, "3.npy", quiet=True)
    write(raw / "4.npy", recording(4))
    if comes_back:
        write(raw / "3.npy", recording(9))
        assert ingested(raw, out).x[::40, 0].tolist() == [0, 1000, 2000, 9000, 4000]
    else:
        assert ingested(raw, out).rows == [160]
    assert len(sw.open(out).series[0].ranges) == 2 - comes_back
    write(raw / "5.npy", recording(5))
    assert ingested(raw, out).x[-40, 0] == 5000


def test_the_way_out_when_one_source_is_gone_and_another_has_changed(raw, out):
    ingest(raw, out, label=-1, time=0, in_place=True, join_series=True, quiet=True)
    (raw / "1.npy").unlink()
    flip_a_bit(raw / "2.npy", -8)
    assert "`shardwin remove` it, in one command with" in refusal(raw / "2.npy", out, replace=True)
    remove(out, ["1.npy", "2.npy"], quiet=True)
    assert "first `shardwin remove` those after it" in refusal(raw / "2.npy", out)
    remove(out, "3.npy", quiet=True)
    ingest([raw / "2.npy", raw / "3.npy"], out, replace=True, quiet=True)
    assert contents(out).time[::40].tolist() == [0, 2000, 3000]
    assert sw.open(out).series[0].ranges == (range(40), range(40, 120))
