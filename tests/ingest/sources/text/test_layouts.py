"""Headers, footers and empty rows: each gives the right rows, or a message whose advice does."""

import numpy as np
import pandas as pd
import pytest

from shardwin.ingest import ingest
from tests.ingest.helpers import commanded, ingested, nanoseconds, refusal, warned, write

pytestmark = pytest.mark.usefixtures("small_batches")

ROWS = "".join(f"{i}.5,{i}.25,{i}.75\n" for i in range(30))
X = np.arange(30)[:, None] + [0.5, 0.25, 0.75]
CLOCK = pd.date_range("2031-04-13 23:58", periods=4, freq="min")
LOGGER = [
    '"TOA5","Hill","CR300","1","OS.1","CPU:hill.CR300","7","Min"',
    '"TIMESTAMP","RECORD","Air","Soil"',
    '"TS","RN","Deg C","Deg C"',
    '"","","Avg","Avg"',
    *(f'"{time}",{i},7.{i},4.{i}' for i, time in enumerate(CLOCK)),
]


@pytest.mark.parametrize("second", ["offline,fault,error\n", "off,off,off\n", "V,V,V\nfault,error,error\n"])
def test_two_rows_of_words_are_not_guessed_between(here, second):
    path = write(here / "a.csv", "a,b,c\n" + second + ROWS)
    first_row = 2 + second.count("\n")
    assert f"--header 1, with --rows-from {first_row}" in refusal(path, "s")
    got = commanded(f"a.csv --header 1 --rows-from {first_row}")
    assert (got.columns, got.x.tolist()) == (["a", "b", "c"], X.tolist())


def test_the_other_readings_of_two_rows_of_words(here):
    path = write(here / "a.csv", "a,b,c\noffline,fault,error\n" + ROWS)
    assert ingested(path, "1", header=2).columns == ["offline", "fault", "error"]
    assert commanded("a.csv --header 1,2").columns == ["a offline", "b fault", "c error"]
    got = ingested(path, "2", missing=["offline", "fault", "error"])
    assert got.columns == ["a", "b", "c"]
    np.testing.assert_array_equal(got.x, [[np.nan] * 3, *X])
    assert "is not below the names" in refusal(path, "3", header=2, rows_from=2)


@pytest.mark.parametrize(
    ("text", "rows", "settled", "other", "other_rows"),
    [
        ("0,1\n2,3\n", 2, 0, 1, 1),
        ("0,1\n2.5,3.5\n", 1, 1, 0, 2),
        ("40,41,42\n" + ROWS, 31, 0, 1, 30),
        ("0\n1.5\n2.5\n0.5\n", 4, 0, 1, 3),
        ("site,by,kind\na,b,c\n" + ROWS, 30, 2, (1, 2), 30),
    ],
    ids=["whole", "numbered", "wavelengths", "one column", "title"],
)
def test_a_guess_about_the_header_is_told(here, text, rows, settled, other, other_rows):
    path = write(here / "a.csv", text)
    assert warned("--header", path, "guess").rows == ingested(path, "same", header=settled).rows == [rows]
    assert ingested(path, "other", header=other).rows == [other_rows]


@pytest.mark.parametrize("options", [{"time": "TIMESTAMP"}, {"time": 0, "header": 2}])
def test_a_loggers_rows_of_units_and_kinds(tmp_path, out, options):
    # Loggers repeat all of it but the title when they restart.
    got = ingested(
        write(tmp_path / "a.dat", "\r\n".join(LOGGER[:6] + LOGGER[1:4] + LOGGER[6:])), out, **options
    )
    assert (got.columns, got.time.tolist()) == (["RECORD", "Air", "Soil"], nanoseconds(CLOCK))
    np.testing.assert_allclose(got.x, [[i, 7 + i / 10, 4 + i / 10] for i in range(4)])


@pytest.mark.parametrize("levels", [None, ["side", "axis"]])
@pytest.mark.parametrize("index", [None, "t"])
def test_several_levels_of_names(tmp_path, out, levels, index):
    columns = pd.MultiIndex.from_tuples(
        [("left", "x"), ("right", "x"), ("left", "y"), ("right", "y")], names=levels
    )
    frame = pd.DataFrame(np.arange(24).reshape(6, 4) + 0.5, columns=columns).rename_axis(index)
    frame.to_csv(tmp_path / "a.csv")
    got = ingested(tmp_path / "a.csv", out, time=index)
    assert (got.columns, got.x.tolist()) == (
        ["left x", "right x", "left y", "right y"],
        frame.to_numpy().tolist(),
    )


@pytest.mark.parametrize("head", [",left,,right,\nt,x,y,x,y\n", "t,left,left,right,right\n,x,y,x,y\n"])
def test_merged_cells_above_names(tmp_path, out, head):
    got = ingested(write(tmp_path / "a.csv", head + "1,2,3,4,5\n6,7,8,9,10\n"), out, time="t")
    assert (got.columns, got.x[0].tolist()) == (["left x", "left y", "right x", "right y"], [2, 3, 4, 5])


@pytest.mark.parametrize("end", [";\n", ",;\n", " ;\r\n", ";;\n", "|\n"])
@pytest.mark.parametrize("delimiter", [None, ","])
def test_a_mark_that_ends_each_row(tmp_path, out, end, delimiter):
    text = "".join(f"7,{'AB'[i // 3]},{i}.5,{i}.25,{i}.75{end}" for i in range(6))
    got = ingested(write(tmp_path / "a.txt", text), out, series=0, label=1, delimiter=delimiter)
    assert (got.x.tolist(), got.labels) == (X[:6].tolist(), list("AAABBB"))


def test_a_decimal_comma_before_a_last_semicolon(tmp_path, out):
    assert ingested(write(tmp_path / "a.csv", "v;\n1,5;\n2,25;\n"), out).x.tolist() == [[1.5], [2.25]]


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("hole", [0, 10])
def test_empty_rows_move_no_label_unseen(here, header, hole):
    frame = pd.DataFrame({"a": np.arange(300.0), "b": np.arange(300) + 0.5})
    frame.iloc[hole : hole + 10] = np.nan
    frame.to_csv("a.csv", index=False, header=header)
    ranges = write(here / "r.csv", "file,start,stop,label\na.csv,250,260,1\n")
    assert "--empty-rows keep" in refusal("a.csv", "s", label_ranges=ranges)
    kept = commanded("a.csv --label-ranges r.csv --empty-rows keep")
    np.testing.assert_array_equal(kept.x, frame)
    assert kept.x[kept.y == 1, 0].tolist() == list(range(250, 260))
    skipped = ingested("a.csv", "2", label_ranges=ranges, empty_rows="skip")
    assert skipped.x[skipped.y == 1, 0].tolist() == list(range(260, 270))
    assert warned(f"the rows from {hole} on move up", "a.csv", "3").rows == [290]
    labels = write(here / "y.npy", np.zeros(300))
    assert "--empty-rows keep" in refusal("a.csv", "4", labels_from=labels)


def test_blank_lines_in_a_single_column_may_be_missing_values(here):
    path = write(here / "a.csv", "v\n1\n\n3\n")
    assert warned("empty rows are skipped", path, "1").rows == [2]
    np.testing.assert_array_equal(ingested(path, "2", empty_rows="keep").x[:, 0], [1, np.nan, 3])


def test_empty_rows_at_the_end_move_nothing(tmp_path, out):
    assert ingested(write(tmp_path / "a.csv", "a,b,c\n" + ROWS + ",,\n,,\n\n"), out).rows == [30]


@pytest.mark.parametrize("word", ["Total", "GRAND TOTAL", "Summe", '"Average:"'])
@pytest.mark.parametrize("options", [{"series": "unit"}, {"drop": "unit"}])
def test_a_row_of_totals(here, word, options):
    path = write(here / "a.csv", "unit,v,label\n" + "a,1.5,0\n" * 300 + f"{word},7.5,2\n\n")
    assert "pass --footer 2. If it is data, pass --footer 0" in refusal(path, "s", label="label", **options)
    for footer in (1, 2):
        got = ingested(path, str(footer), label="label", footer=footer, **options)
        assert (got.rows, got.classes) == ([300], [0])
    assert sum(ingested(path, "0", label="label", footer=0, **options).rows) == 301


def test_subtotals_are_refused_and_a_class_called_total_is_not(here):
    path = write(here / "a.csv", "unit,v\n" + "a,1\n" * 9 + "a Total,9\n" + "b,1\n" * 300)
    assert "line 11 says 'a Total'. Remove" in refusal(path, "1", label="unit")
    path = write(
        here / "b.csv", "v,loss\n" + "1,partial\n" * 90 + "1,total\n" * 400 + "1,total failure\n1,x\n" * 9
    )
    assert ingested(path, "2", label="loss", footer=5).rows == [503]
    path = write(here / "c.csv", "unit,v\n" + "a,1\nTotal,1\n" * 9)
    assert warned("'Total' is read as data", path, "3", series="unit").rows == [9, 9]


def test_a_footer_is_counted_as_an_editor_counts(here):
    path = write(here / "a.csv", "a,b,c\n" + ROWS + "\nv is in volts\n\n\n30 rows\n")
    assert ingested(path, "1", footer=5).x.tolist() == X.tolist()
    path = write(here / "b.csv", "a,b,c\n" + ROWS + "9,9,9\n\n")
    assert "Pass --footer 2" in refusal(path, "2", footer=1)
    assert ingested(path, "2", footer=2).x.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("head", "advice", "columns"),
    [
        ("a,b,c,remark\n", "--drop remark", "abc"),
        ("# a,b,c,remark\n", "--drop remark", "abc"),
        ("a,b,c,d,e\nV,V,V\n", "--drop d e", "abc"),
        ("Log\na,b,c,remark\n\n", "--header 0 --rows-from 3", "012"),
    ],
)
def test_more_names_than_cells(here, head, advice, columns):
    assert advice in refusal(write(here / "a.csv", head + ROWS), "s")
    got = commanded(f"a.csv {advice}")
    assert (got.columns, got.x.tolist()) == (list(columns), X.tolist())


@pytest.mark.parametrize(
    "text", ["a,b\n1,2,3,4\n5,6,7,8\n", "Time (s) Load (N)\n1 2\n3 4\n", "a b c\n1 2\n3 4\n"]
)
def test_names_that_fit_no_column_are_not_taken_for_a_title(here, text):
    assert "--header 0 --rows-from 2" in refusal(write(here / "a.txt", text), "s")
    assert commanded("a.txt --header 0 --rows-from 2").rows == [2]


@pytest.mark.parametrize("every", [2, 3, 50, 1000])
@pytest.mark.parametrize("first", [0, 1])
def test_an_optional_last_column(here, every, first):
    events = ["blink" if row % every == first else None for row in range(600)]
    write(
        here / "a.csv",
        "v,w,event\n" + "".join(f"{i},1{f',{e}' if e else ''}\n" for i, e in enumerate(events)),
    )
    got = commanded("a.csv --label event")
    assert (got.columns, got.x[:, 0].tolist(), got.labels) == (["v", "w"], list(range(600)), events)


def test_optional_numbers_need_the_header_vouched_for(here):
    path = write(here / "a.csv", "a,b,c\n" + "1,2\n1,2\n1,2,3\n" * 5)
    assert "--header 1 to keep" in refusal(path, "s")
    np.testing.assert_array_equal(commanded("a.csv --header 1").x[:, 2], [np.nan, np.nan, 3] * 5)
    assert "line 32 has 2 cells" in refusal(write(here / "b.csv", "a,b,c\n" + ROWS + "1,2\n"), "2", header=1)


@pytest.mark.parametrize("time", ["Date", 0])
@pytest.mark.parametrize("order", [1, -1])
def test_saved_market_data(here, time, order):
    def save(name, tickers):
        levels = {"Price": ["Close", "High"], "Ticker": tickers}
        columns = pd.MultiIndex.from_product(list(levels.values())[::order], names=list(levels)[::order])
        write(here / name, pd.DataFrame(1.5, CLOCK.rename("Date"), columns).to_csv())

    save("raw/x.csv", ["XYZ"])
    save("raw/y.csv", ["7203"])
    got = ingested("raw", "1", time=time)
    assert (got.columns, got.time.tolist()) == (["Close", "High"], nanoseconds(CLOCK) * 2)
    save("both.csv", ["A", "B"])
    assert ingested("both.csv", "2", time=time).columns[0] == " ".join(["Close", "A"][::order])


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("1700000000.0, 1700000000.0, 1700000000.0\n32.0, 32.0, 32.0\n", 3),
        ("a,b,c\n1700000000,1700000000,1700000000\n", 3),
        ("1000,30,3\n", 2),
    ],
)
def test_settings_that_look_like_rows(here, head, line):
    assert f"as in --rows-from {line}." in refusal(write(here / "a.csv", head + ROWS), "s")
    assert commanded(f"a.csv --rows-from {line}").x.tolist() == X.tolist()


@pytest.mark.parametrize("mark", ["#", "//", "%", "  # "])
@pytest.mark.parametrize("first", ["7", "2031-01-01", "pump"])
def test_a_row_that_is_commented_out(here, mark, first):
    path = write(here / "a.csv", "n,v\n" + f"{first},1\n" * 20 + f"{mark}{first},9\n" + f"{first},1\n" * 20)
    assert ingested(path, "s", drop="n").x.tolist() == [[1]] * 40


def test_a_row_of_totals_that_is_refused_names_the_flag(here):
    path = write(here / "a.csv", "day,v\n2031-01-01,1\n2031-01-02,2\nTotal,3\n")
    assert "--footer" in refusal(path, "s", time="day")
    assert ingested(path, "s", time="day", footer=1).rows == [2]


def test_a_footer_of_words(here):
    write(here / "a.csv", "a,b,c\n1,2,3\nEnd of file\nExported by,me\n")
    assert commanded("a.csv --footer 2").x.tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_doubt_about_many_files_is_told_once(here, recwarn, dry_run):
    for number in range(5):
        write(here / f"raw/{number}.csv", "a,b\n" + "1,2\n" * number + ",\n3,4\n")
    ingest("raw", "s", quiet=True, dry_run=dry_run)
    (warning,) = recwarn
    assert "In 0.csv: empty rows" in str(warning.message) and "4 more" in str(warning.message)


def test_a_channel_in_each_line(here):
    got = ingested(write(here / "a.csv", "x,5,3,4\ny,7,2,1\n"), "s", transpose=True, header=0)
    assert (got.columns, got.x.tolist()) == (["x", "y"], [[5, 7], [3, 2], [4, 1]])
    assert warned(
        "--transpose does nothing", write(here / "b.csv", "a,b,c\n" + ROWS), "2", transpose=True
    ).rows == [30]
