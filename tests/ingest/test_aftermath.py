"""What a change to a store does to splits, series numbers and worked-out values is said, and the advice works."""

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import add_columns, ingest, relabel, remove
from tests.ingest.helpers import contents, flip_a_bit, ingested, recording, refusal, warned, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def raw(tmp_path):
    for number in range(4):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    return tmp_path / "raw"


def total(series):
    return np.cumsum(series.column(0))


def remove_the_first(store):
    with pytest.warns(sw.ShardwinWarning, match=r"new numbers to '1.npy'.* version=\d+"):
        remove(store, "0.npy", quiet=True)


def test_remove_warns_only_where_a_split_by_series_changes(raw, out):
    def validation():
        return [series.name for series in sw.open(out).split(0.5, 0.5, by="series")[1].series]

    ingest(raw, out, label=-1, quiet=True)
    before = [name for name in validation() if name != "3.npy"]
    remove(out, "3.npy", quiet=True)
    assert validation() == before
    remove_the_first(out)


@pytest.mark.parametrize("scaled", ["x", "y"])
def test_statistics_with_other_numbers(raw, out, caplog, scaled):
    ingest(raw, out, label=-1, quiet=True)
    stats = sw.open(out).stats(by="series")

    def dataset(corpus):
        target = sw.Values("0", ahead=1, normalize=stats if scaled == "y" else None)
        normalize = stats if scaled == "x" else None
        return sw.WindowDataset(corpus, sw.Window(3, target=target), 4, normalize=normalize, info=True)

    dataset(sw.open(out).select(series=["2.npy"]))
    assert not caplog.records
    remove_the_first(out)
    dataset(sw.open(out))
    assert "other numbers for '1.npy', '2.npy', '3.npy' than the statistics" in caplog.text


def test_a_state_of_a_version_with_other_numbers(raw, out, caplog):
    ingest(raw, out, label=-1, quiet=True)
    state = sw.WindowDataset(sw.open(out), 3, 4, info=True).state_dict()
    write(raw / "4.npy", recording(4))
    ingest(raw, out, quiet=True)
    sw.WindowDataset(sw.open(out), 3, 4, info=True).load_state_dict(state)
    assert not caplog.records
    remove_the_first(out)
    sw.WindowDataset(sw.open(out), 3, 4, info=True).load_state_dict(state)
    assert f"Look them up in sw.open(..., version={state['version']})" in caplog.text


def test_values_from_before_a_join_or_a_removal(raw, out):
    ingest(raw, out, label=-1, quiet=True)
    add_columns(out, features={"total": total}, quiet=True)
    warned("'total' were worked out before the series were joined", raw, out, join_series=True)
    add_columns(out, features={"total": total}, replace=True, quiet=True)
    rows = sw.open(out).read(0)
    np.testing.assert_array_equal(rows[:, 2], np.cumsum(rows[:, 0]))
    relabel(out, "late", function=lambda series: np.arange(series.rows) > 50, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="before 'all' lost rows") as caught:
        remove(out, "0.npy", quiet=True)
    assert ["`shardwin add-columns`" in str(each.message) for each in caught] == [True, False]
    assert "'late'" in str(caught[1].message)


def test_replacing_a_column_that_a_later_one_may_read(raw, out):
    ingest(raw, out, label=-1, quiet=True)
    first = {"a": total, "beside": total}
    later = {"b": lambda series: 2 * series.column("a")}
    add_columns(out, features=first, quiet=True)
    add_columns(out, features=later, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="The values of 'b' stay as they are. .* read 'a',"):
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
        assert warned("3.npy was removed from between them", raw, out).rows == [160]
    write(raw / "5.npy", recording(5))
    assert ingested(raw, out).x[-40, 0] == 5000


def test_the_way_out_when_one_source_is_gone_and_another_has_changed(raw, out):
    ingest(raw, out, label=-1, time=0, in_place=True, join_series=True, quiet=True)
    (raw / "1.npy").unlink()
    flip_a_bit(raw / "2.npy", -8)
    assert "`shardwin remove` it, in one command with" in refusal(raw / "2.npy", out, replace=True)
    with pytest.warns(sw.ShardwinWarning, match="No file can be put back"):
        remove(out, ["1.npy", "2.npy"], quiet=True)
    assert "first `shardwin remove` those after it" in refusal(raw / "2.npy", out)
    remove(out, "3.npy", quiet=True)
    ingest([raw / "2.npy", raw / "3.npy"], out, replace=True, quiet=True)
    assert contents(out).time[::40].tolist() == [0, 2000, 3000]
