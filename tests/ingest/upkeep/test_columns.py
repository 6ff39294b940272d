"""Added columns against the same columns in plain arrays."""

import shutil
import tracemalloc

import numpy as np
import pytest
from distributed import Client, LocalCluster

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import add_columns, ingest, materialize, relabel, remove, repair, verify
from tests.ingest.helpers import (
    assert_same,
    contents,
    files_of,
    flip_a_bit,
    ingested,
    recording,
    warned,
    windows_of,
    write,
)

pytestmark = pytest.mark.usefixtures("unsynced")


def table(number, rows=900):
    """20 features, a target and a label."""
    values = np.random.default_rng(number).integers(0, 99, (rows, 22)).astype(np.float32)
    values[:, -1] %= 3
    values[300 + number, 4] = np.nan
    return values


def step(series):
    return np.diff(series.column(0), prepend=np.nan)


def in_pieces(series):
    for start in range(0, series.rows, 77):
        yield series.read(start, start + 77).sum(1)


def next_label(series):
    return np.append(series.labels()[1:], np.nan)


FUNCTIONS = {"features": {"step": step, "sum": in_pieces}, "targets": {"next": next_label}}


def as_arrays(tables, unfilled=()):
    x = [
        np.c_[t[:, :20], np.diff(t[:, 0], prepend=np.nan), t[:, :20].sum(1)].astype(np.float32)
        for t in tables
    ]
    y = [np.c_[t[:, 20], np.append(t[1:, -1], np.nan)].astype(np.float32) for t in tables]
    for series in unfilled:
        x[series][:, 20:] = y[series][:, 1:] = np.nan
    return sw.from_arrays(x, [t[:, -1] for t in tables], y)


def assert_reads_as(corpus, expected):
    for ours, theirs in zip(*(each.split(0.7, 0.3, by="within") for each in (corpus, expected)), strict=True):
        np.testing.assert_allclose(ours.stats().std, theirs.stats().std)
    for window in (
        sw.Window(9, stride=5, nan="drop", target=sw.Values(ahead=1)),
        sw.Window(9, stride=9, nan="keep"),
    ):
        wanted = windows_of(expected, window)
        for options in ({}, {"memory": "450kB"}, {"memory": "450kB", "shuffle": "global"}):
            assert windows_of(corpus, window, **options) == wanted


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.survey.default_block_rows", lambda chunk_rows: 4 * chunk_rows)
    for number in range(2):
        write(tmp_path / f"raw/{number}.npy", table(number))
    return tmp_path / "raw"


@pytest.mark.parametrize("layout", [{"codec": "none"}, {"codec": "zstd"}, {"in_place": True}], ids=str)
def test_they_read_like_any_other_also_after_an_append(raw, out, layout):
    old = ingested(raw, out, label=-1, targets=20, chunk_rows=32, **layout)
    before = {name: time for name, time in files_of(out / "parts").items() if name.count("/") > 1}
    assert add_columns(out, quiet=True, **FUNCTIONS) == 1800
    assert before.items() <= files_of(out / "parts").items()
    assert sw.open(out).columns[19:] == ["19", "step", "sum"]
    assert_same(contents(out, old.version), old)

    write(raw / "2.npy", table(2))
    assert "add-columns" in ingested(raw, out).notes
    tables = [table(number) for number in range(3)]
    assert_reads_as(sw.open(out), as_arrays(tables, unfilled=[2]))
    with pytest.raises(sw.ShardwinError, match=r"'2\.npy', row 0, column 'sum'"):
        sw.WindowDataset(sw.open(out).select(series="2.npy", columns=["0", "sum"]), 9, 8)
    assert len(windows_of(sw.open(out).select(columns="0"), 9)) == 3 * 892

    before = {name: time for name, time in files_of(out / "parts").items() if name.count("/") > 1}
    assert (add_columns(out, quiet=True, **FUNCTIONS), add_columns(out, quiet=True, **FUNCTIONS)) == (900, 0)
    assert before.items() <= files_of(out / "parts").items()
    assert_reads_as(sw.open(out), as_arrays(tables))
    assert verify(out, quiet=True).complete


@pytest.mark.parametrize("in_place", [False, True])
def test_the_compiled_reader_puts_them_side_by_side(raw, out, in_place, monkeypatch):
    pytest.importorskip("shardwin.native._engine")
    ingest(raw, out, label=-1, targets=20, chunk_rows=32, codec="none", in_place=in_place, quiet=True)
    add_columns(out, quiet=True, **FUNCTIONS)
    monkeypatch.setattr("shardwin.store.read.copying._copy_with_numpy", None)
    window = sw.Window(800, stride=800, nan="keep", target=None)
    (x,) = sw.WindowDataset(sw.open(out), window, 2, shuffle=False)
    np.testing.assert_array_equal(x[1], as_arrays([table(1)]).read(0, 0, 800))


def test_a_function_sees_the_columns_that_it_first_saw(raw, out):
    def width(series):
        return np.full(series.rows, series.read().shape[1])

    ingest(raw, out, features=[0, 1], quiet=True)
    add_columns(out, features={"a": width, "b": width}, quiet=True)
    add_columns(out, features={"c": width}, quiet=True)
    ingest(write(raw / "2.npy", table(2)), out, quiet=True)
    with pytest.raises(sw.ShardwinError, match="no 'a', 'b' yet"):
        add_columns(out, features={"c": width}, quiet=True)
    add_columns(out, features=dict.fromkeys("dcba", width), quiet=True)
    assert np.unique(contents(out).x[:, 2:], axis=0).tolist() == [[2, 2, 4, 5]]
    with pytest.warns(sw.ShardwinWarning, match="'c', 'd' were worked out from 'b'"):
        add_columns(out, features={"b": lambda series: -width(series)}, replace=True, quiet=True)
    add_columns(out, features=dict.fromkeys("cd", width), quiet=True)
    assert np.unique(contents(out).x[:, 2:], axis=0).tolist() == [[2, -2, 4, 5]]


def test_replacing_a_column_takes_away_only_the_values_that_came_from_it(raw, out):
    def twice(name):
        return lambda series: 2 * series.column(name)

    ingest(raw, out, features=[0, 1], quiet=True)
    for name, source in (("a", "0"), ("b", "a"), ("c", "b"), ("apart", "1")):
        add_columns(out, features={name: twice(source)}, quiet=True)
    with pytest.warns(sw.ShardwinWarning, match="'b', 'c' were worked out from 'a'"):
        add_columns(out, features={"a": twice("1")}, replace=True, quiet=True)
    with pytest.raises(sw.ShardwinError, match="run the `shardwin add-columns` that added it again"):
        sw.WindowDataset(sw.open(out), 9, 8)
    assert np.isfinite(contents(out).x).all(axis=0).tolist() == [True, True, True, False, False, True]
    add_columns(out, features={"b": twice("a"), "c": twice("b")}, quiet=True)
    x = contents(out).x
    np.testing.assert_array_equal(x[:, 2:], x[:, 1:2] * [2, 4, 8, 2])
    assert verify(out, quiet=True).complete


OF_WHOLE_SERIES = {
    "following": lambda v: np.append(v[1:], np.nan),
    "far_ahead": lambda v: np.append(v[25:], np.full(25, np.nan))[: len(v)],
    "centred": lambda v: v - v.mean(),
    "running": np.cumsum,
}


def write_day(folder, day, ids):
    rows = [f"{name},{10 * day + i},{(7 * day + i * ord(name)) % 13}" for name in ids for i in range(10)]
    write(folder / f"{day}.csv", "\n".join(["id,t,v", *rows]))


def add_all(store, names=tuple(OF_WHOLE_SERIES)):
    functions = {name: lambda series, name=name: OF_WHOLE_SERIES[name](series.column("v")) for name in names}
    return add_columns(store, targets=functions, quiet=True)


def assert_up_to_date(store):
    corpus = sw.open(store)
    for series in corpus.series:
        frame = corpus.to_pandas(series)
        for name, function in OF_WHOLE_SERIES.items():
            np.testing.assert_array_equal(frame[name], function(frame["v"].to_numpy()).astype(np.float32))


def test_earlier_rows_of_a_joined_series_follow_each_append(tmp_path, out):
    for day, ids in enumerate(["abc", "ab", "c", "bd", "ac"]):
        write_day(tmp_path / "days", day, ids)
        ingest(tmp_path / "days", out, series="id", time="t", join_series=True, quiet=True)
        add_all(out)
        assert_up_to_date(out)
    assert add_all(out) == 0 and verify(out, quiet=True).complete


@pytest.mark.parametrize(("name", "rows"), [("running", 20), ("following", 40), ("centred", 80)])
def test_an_append_writes_only_the_parts_whose_values_change(tmp_path, out, name, rows):
    for day in range(4):
        write_day(tmp_path / "days", day, "ab")
        ingest(tmp_path / "days", out, series="id", time="t", join_series=True, quiet=True)
        written = add_all(out, [name])
    assert written == rows


def test_functions_read_labels_as_they_were_written(tmp_path, out):
    write(tmp_path / "a.csv", "v,state\n1,ok\n2,leak\n3,\n")
    ingest(tmp_path / "a.csv", out, label="state", quiet=True)
    relabel(
        out,
        "sign",
        function=lambda s: [{"ok": -1, "leak": 5}.get(each, np.nan) for each in s.labels()],
        quiet=True,
    )
    add_columns(out, targets={"twice": lambda series: 2 * series.labels("sign")}, quiet=True)
    np.testing.assert_array_equal(contents(out).fields["targets"][:, 0], [-2, 10, np.nan])
    with pytest.warns(sw.ShardwinWarning, match="Rows lost their values"):
        relabel(
            out, "sign", function=lambda s: s.labels("sign") < s.column("twice"), replace=True, quiet=True
        )
    assert contents(out).sets["sign"] == [False, True, False]
    with pytest.raises(sw.ShardwinError, match="no label set 'typo'; the store has 'default', 'sign'"):
        relabel(out, "other", function=lambda series: series.labels("typo"), quiet=True)


def test_values_that_would_be_flattened_can_be_added_without_their_offset(raw, out):
    ingest(raw, out, features=0, quiet=True)
    add_columns(out, features={"clock": lambda s: (1.7e9 + np.arange(s.rows) / 7) - 1.7e9}, quiet=True)
    assert len(np.unique(sw.open(out).read(0)[:, 1])) == 900


def test_beside_whole_numbers_they_are_floats(tmp_path, out):
    ingest(write(tmp_path / "a.npy", np.arange(6, dtype=np.int16)), out, quiet=True)
    add_columns(out, features={"half": lambda series: series.column(0) / 2}, quiet=True)
    assert sw.open(out).read(0, 5).tolist() == [[5, 2.5]] and contents(out).x.dtype == np.float32
    ingest(write(tmp_path / "b.npy", np.array([2**60 + 1])), tmp_path / "long", quiet=True)
    with pytest.raises(sw.ShardwinError, match="lose digits"):
        add_columns(tmp_path / "long", features={"half": lambda series: [0.5]})


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "Name a column"),
        ({"features": [step]}, "is a dict"),
        ({"features": {"a": 1}}, "names and functions"),
        ({"features": {"0": step}}, "came from the sources"),
        ({"features": {"a": step}, "targets": {"a": step}}, "cannot be among the targets"),
        (
            {"features": {"a": lambda s: s.read()}},
            r"'a' of 0.npy: the function must return 900 numbers.*\(900, 22\)",
        ),
        ({"features": {"a": lambda s: iter([np.zeros(5)])}}, "yields 5"),
        ({"features": {"a": lambda s: iter([np.zeros(500)] * 2)}}, "yields more"),
        ({"features": {"a": lambda s: ["x"] * s.rows}}, "must return numbers"),
        ({"features": {"a": lambda s: np.full(s.rows, 1e300)}}, "row 0 .* does not fit"),
        ({"features": {"a": lambda s: np.full(s.rows, 2**24 + 1)}}, "does not fit"),
        (
            {"features": {"a": lambda s: 1.7e9 + np.arange(s.rows) / 7}},
            "'a' of 0.npy: .* round away the steps",
        ),
        ({"features": {"a": lambda s: s.column("typo")}}, "no column 'typo'"),
        ({"features": {"a": lambda s: s.time()}}, "has no time"),
    ],
)
def test_a_bad_call_changes_nothing(raw, out, keywords, words):
    ingest(raw, out, quiet=True)
    before = files_of(out)
    with pytest.raises(sw.ShardwinError, match=words):
        add_columns(out, quiet=True, **keywords)
    assert files_of(out) == before


def test_a_column_of_a_wide_series_takes_little_memory(tmp_path, out, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.upkeep.functions._SLAB_BYTES", 2**19)
    ingest(write(tmp_path / "a.npy", np.ones((20_000, 200), np.float32)), out, quiet=True)
    tracemalloc.start()
    add_columns(out, features={"step": step}, quiet=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6  # The series has 16 MB.


def test_they_outlast_the_rewriting_of_their_part_unless_its_rows_change(raw, out):
    write(raw / "2.npy", table(2))
    ingest(raw, out, label=-1, targets=20, in_place=True, quiet=True)
    add_columns(out, quiet=True, **FUNCTIONS)
    remove(out, "1.npy", quiet=True)
    materialize(out, quiet=True)
    flip_a_bit(max(out.glob("parts/*/features/c/0/0")), 9)
    ingest(raw, out, repair=True, quiet=True)
    shutil.rmtree(out / "index")
    repair(out, quiet=True)
    np.testing.assert_array_equal(sw.open(out).read(1), as_arrays([table(2)]).read(0))
    write(raw / "2.npy", table(3))
    assert np.isnan(warned("lost their values of 'step'", raw, out, replace=True).x[:, -1]).all()
    add_columns(out, quiet=True, **FUNCTIONS)
    np.testing.assert_array_equal(sw.open(out).read(1), as_arrays([table(3)]).read(0))


def test_a_damaged_column_is_an_error_and_can_be_made_again(raw, out):
    ingest(raw, out, quiet=True)
    add_columns(out, features={"step": step}, quiet=True)
    before = contents(out)
    flip_a_bit(next(out.glob("parts/*/column-*/c/0")), 9)
    for check in (contents, verify):
        with pytest.raises(sw.ShardwinError, match="fails its checksum"):
            check(out)
    add_columns(out, features={"step": step}, replace=True, quiet=True)
    assert_same(contents(out), before)


def test_the_command(here, capsys):
    write(here / "raw/a.npy", recording(1))
    write(here / "rules.py", "def twice(series):\n    return 2 * series.column(0)\n")
    line = "add-columns s --features rules.py:twice --targets y=rules.py:twice"
    assert main(["ingest", "raw", "-o", "s", "-q"]) == main(line.split()) == 0
    write(here / "raw/b.npy", recording(2))
    assert main(["ingest", "raw", "-o", "s", "-q"]) == main(["info", "s"]) == 0
    assert "Unfilled  'twice' in 40 rows" in capsys.readouterr().out
    assert main(line.split()) == 0
    assert (
        contents("s").x[::40, 3].tolist() == contents("s").fields["targets"][::40, 0].tolist() == [2000, 4000]
    )


def test_on_a_cluster(raw, out):
    ingest(raw, out, label=-1, targets=20, join_series=True, in_place=True, quiet=True)
    loopback = {
        "dashboard_address": "127.0.0.1:0",
        "worker_dashboard_address": "127.0.0.1:0",
        "host": "127.0.0.1",
    }
    with LocalCluster(n_workers=1, **loopback) as cluster, Client(cluster, set_as_default=False) as client:
        add_columns(out, features={"row": lambda series: np.arange(series.rows)}, client=client, quiet=True)
        window = sw.Window(9, stride=50, nan="keep")
        assert windows_of(sw.open(out), window, client=client) == windows_of(sw.open(out), window)
    assert contents(out).x[:, -1].tolist() == list(range(1800))
