"""Every spelling of a table gives the store of the clean one, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import zipfile
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from shardwin import ShardwinWarning
from shardwin.ingest import ingest
from tests.ingest.helpers import ingested, refusal, write

pytestmark = pytest.mark.usefixtures("small_batches")

ROWS = 300
TIMES = [datetime(2024, 3, 1) + timedelta(minutes=67 * row) for row in range(ROWS)]
X = np.column_stack([np.arange(ROWS) * 12.25 - 40.5, np.arange(ROWS)])
STATES = ["läuft", "läuft", "stop"] * (ROWS // 3)
NANOSECONDS = np.array(TIMES, "M8[ns]").view(np.int64)


def table(delimiter=",", number=str, time=str, state=str, header=("time", "flow", "count", "state")):
    rows = [
        (time(t), number(x), str(int(n)), state(s))
        for t, (x, n), s in zip(TIMES, X.tolist(), STATES, strict=True)
    ]
    return "".join(delimiter.join(cells) + "\n" for cells in [header, *rows] if cells)


def per_line(text, change):
    return "".join(change(number, line) + "\n" for number, line in enumerate(text.splitlines()))


def dates(form):
    return table(time=lambda time: '"' + time.strftime(form) + '"')


def zipped(text):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.csv", text)
    return file.getvalue()


CLEAN = table()
FORMS = {
    "clean": CLEAN,
    "semicolons": table(";"),
    "tabs": table("\t"),
    "bars": table("|"),
    "spaces": table("   ", time=datetime.isoformat),
    "padded": table(" , "),
    "quoted": per_line(table('","'), lambda _, line: f'"{line}"'),
    "quoted after a space": per_line(table('", "'), lambda _, line: f'"{line}"'),
    "decimal commas": table(";", lambda x: str(x).replace(".", ",")),
    "quoted decimal commas": table(",", lambda x: f'"{x}"'.replace(".", ",")),
    "thousands": table("\t", "{:,.2f}".format),
    "thousands points": table(";", lambda x: f"{x:_.2f}".replace(".", ",").replace("_", ".")),
    "minus signs": table(number=lambda x: str(x).replace("-", "\u2212")),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without bom": CLEAN.encode("utf-16-be"),
    "windows": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "titles": "Pump 7, east wing\nExported,2024-04-01,,\nRate,100,,\n\n" + CLEAN,
    "sep line": "sep=;\n" + table(";"),
    "comments": "# logger 2\n" + per_line(CLEAN, lambda n, line: line + "\n# restart" * (n == 200)),
    "commented header": "# " + CLEAN,
    "units": CLEAN.replace("state\n", "state\n,l/min,[1],\n"),
    "dashes for units": CLEAN.replace("state\n", "state\n,-,-,\n"),
    "empty rows": per_line(CLEAN, lambda n, line: line + ["\n", "\n,,,", "\n  ", "", "", "", ""][n % 7]),
    "repeated header": per_line(CLEAN, lambda n, line: line + "\ntime,flow,count,state" * (n == 150)),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows": per_line(CLEAN, lambda n, line: line + "," * bool(n)),
    "unnamed index": per_line(CLEAN, lambda n, line: f"{n or ''},{line}"),
    "row names": per_line(CLEAN, lambda n, line: f'"r{n}",{line}' if n else line),
    "cased names": table(header=(" Time", "flow", "count", "STATE ")),
    "cased values": per_line(CLEAN, lambda n, line: line.upper() if n % 10 == 1 else line),
    "iso with t": dates("%Y-%m-%dT%H:%M:%S.000"),
    "year and slashes": dates("%Y/%m/%d %H:%M"),
    "day first": dates("%d/%m/%Y %H:%M:%S"),
    "month first": dates("%m/%d/%y %I:%M %p"),
    "dots": dates("%d.%m.%Y %H:%M:%S,000"),
    "month names": dates("%d-%b-%Y %H:%M"),
    "long dates": dates("%A, %B %d, %Y %H:%M"),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "zip": zipped(CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_store(tmp_path, out, form):
    got = ingested(write(tmp_path / "a.csv", FORMS[form]), out, time="time", label="state")
    assert (got.columns, got.classes, got.labels) == (["flow", "count"], ["läuft", "stop"], STATES)
    np.testing.assert_array_equal(got.x, X.astype(np.float32), strict=True)
    np.testing.assert_array_equal(got.time, NANOSECONDS)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("1.5,2\n3,4\n", ["0", "1"], [[1.5, 2], [3, 4]]),
        ("7.5;;1;\n", ["0", "1", "2"], [[7.5, np.nan, 1]]),
        (",v\n0,2.5\n1,NaN\n2,NaN\n", ["v"], [[2.5], [np.nan], [np.nan]]),
        (",0,1\n0,7,8\n1,9,9\n", ["0", "1"], [[7, 8], [9, 9]]),
        ("t,400,410\n1,2,3\n", ["t", "400", "410"], [[1, 2, 3]]),
        ("A longer title\n 1e0\t 2\n3   4\n", ["0", "1"], [[1, 2], [3, 4]]),
        ("a b c\n1\t2\t3\n", ["a", "b", "c"], [[1, 2, 3]]),
        ("# a b\n1 2\n3 4\n", ["a", "b"], [[1, 2], [3, 4]]),
        ("1,5;2\n3;4,25\n", ["0", "1"], [[1.5, 2], [3, 4.25]]),
        ('v\n1\n""\n3\n', ["v"], [[1], [np.nan], [3]]),
        ("a,b\nNaN,NaN\n1,2\nNA,\n", ["a", "b"], [[np.nan] * 2, [1, 2], [np.nan] * 2]),
        ("a,b\nTrue,-inf\nfalse,(2)\n", ["a", "b"], [[1, -np.inf], [0, -2]]),
    ],
)
def test_small_tables(tmp_path, out, text, columns, expected):
    got = ingested(write(tmp_path / "a.txt", text), out)
    assert got.columns == columns
    np.testing.assert_array_equal(got.x, expected)


def test_values_that_change_late(tmp_path, out):
    late = ["2.5", "", "NA", "n/a", "null", "#N/A", "None", "?", " nan ", "1,5"]
    cells = ["7"] * 3000 + late
    text = "t;v\n" + "".join(
        f"{row / 2 if row == 3009 else row // 2};{cell}\n" for row, cell in enumerate(cells)
    )
    got = ingested(write(tmp_path / "a.csv", text), out, time="t")
    np.testing.assert_array_equal(got.x[:, 0], [7] * 3000 + [2.5] + [np.nan] * 8 + [1.5])
    assert got.time[-1] == 1504.5


def test_quoted_line_ends_and_stray_quotes(tmp_path, out):
    notes = ['"two\nlines, ""quoted"""', '5" pipe', "x"] * 400
    text = "v,note\n" + "".join(f"{row},{note}\n" for row, note in enumerate(notes))
    np.testing.assert_array_equal(
        ingested(write(tmp_path / "a.csv", text), out, drop="note").x[:, 0], range(1200)
    )


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("a,b\n" + "1,2\n" * 2000 + "1,x2\n", {}, "data row 2000 (from 0), column 'b': 'x2' is not a number"),
        ("a,b\n" + "1,2\n" * 2000 + "1\n", {}, "line 2002 has 1 cells"),
        ("a,b\n" + "1,2\n" * 9 + "1,2,3\n", {}, "line 11 has 3 cells"),
        ("a,b,\n" + "1,2,\n" * 900 + "1,2,3\n", {}, "line 902 has a value in a column without a name"),
        ("1,oops\n2,3\n4,5\n", {}, "'oops' is not a number"),
        ("v\noops\n2\n3\n", {}, "--header"),
        ("v\n1,5\n1,25\n2,5\n", {}, "decimal ones"),
        ("v\n927,936\n3903,701\n", {}, "decimal ones"),
        ("626,117\n1778,067\n", {}, "decimal ones"),
        ("a\tb\n1,234\t2\n", {}, "--decimal"),
        ('a,b\n1,2\n3,"4\n5,6\n', {}, "never closed"),
        ("a,a\n1,2\n", {}, "two columns are called 'a'"),
        ("a,b\n1,1e60\n", {"dtype": "float32"}, "does not fit the store's float32"),
        ("a,b\n", {}, "no rows"),
        ("\n\n", {}, "no rows"),
        (bytes(range(256)), {}, "not text"),
        (gzip.compress(CLEAN.encode())[:-30], {}, "cut short"),
        ("a,b\n1,x\n", {}, "'b' holds text"),
        ("a,b\n1,2\n", {"label": "c"}, "--label 'c': it has no such column; it has 'a', 'b'"),
        ("a,b\n1,2\n", {"drop": "c"}, "--drop names 'c'"),
        ("t,v\n01/02/2024,1\n02/02/2024,2\n", {"time": "t"}, "--time-format dayfirst"),
        ("t,v\n13/02/2024,1\n02/14/2024,2\n", {"time": "t"}, "data row 1 (from 0), column 't'"),
        ("t,v\n2024-02-28,1\n2024-02-30,2\n", {"time": "t"}, "'2024-02-30' is not a date"),
        (
            "t,v\n2024-02-28,1\n,2\n2024-02-29,2\n",
            {"time": "t"},
            "row 1 (from 0), column 't': the time is missing",
        ),
        ("t,v\n2024-02-28 10:00Z,1\n2024-02-28 11:00,2\n", {"time": "t"}, "time zone"),
        ("t,v\n9999-01-01,1\n", {"time": "t"}, "not a date"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_refusals_name_the_cause(tmp_path, out, text, options, words):
    assert words in refusal(write(tmp_path / "a.csv", text), out, **options)
    assert not out.exists()


def test_an_endless_line_is_refused(tmp_path, out):
    assert "longer than the limit" in refusal(
        write(tmp_path / "a.csv.gz", gzip.compress(b"1" * 2**25, 1)), out
    )


def test_options_settle_what_is_ambiguous(tmp_path):
    def read(name, text, **options):
        return ingested(write(tmp_path / f"{name}.csv", text), tmp_path / name, **options)

    assert read("a", "a\tb\n1,234\t2\n", decimal=",").x[0, 0] == np.float32(1.234)
    assert read("b", "a\tb\n1,234\t2\n", decimal=".").x[0, 0] == 1234
    assert read("c", "v\n1,5\n", delimiter=";").x.tolist() == [[1.5]]
    assert read("d", "5,3\n1,2\n", header=1).columns == ["5", "3"]
    assert read("e", "0,1\n1.5,2.5\n", header=0).rows == [2]
    assert read("f", "ток,b\n1,2\n".encode("cp1251"), encoding="cp1251").columns == ["ток", "b"]


@pytest.mark.parametrize(
    ("cell", "form", "expected", "zone"),
    [
        ("01/02/2024", "dayfirst", "2024-02-01", None),
        ("01/02/2024", "monthfirst", "2024-01-02", None),
        ("240102 0304.5", "%y%m%d %H%M.%f", "2024-01-02T03:04:00.5", None),
        ("20240102", "%Y%m%d", "2024-01-02", None),
        ("2024-01-02T03:04:05.123456789Z", None, "2024-01-02T03:04:05.123456789", "UTC"),
        ("2024-01-02 03:04:05+05:30", None, "2024-01-01T21:34:05", "+05:30"),
        ("2 Jan 2024 12:04:05 am -0330", None, "2024-01-02T03:34:05", "-03:30"),
        ("10:00:01.5", None, "1970-01-01T10:00:01.5", None),
        ("1704164645.25", "s", "2024-01-02T03:04:05.25", "UTC"),
        ("1704164645123456789", "ns", "2024-01-02T03:04:05.123456789", "UTC"),
        ("1704164645123456789", None, "2024-01-02T03:04:05.123456789", None),
        ("45293.5", "excel", "2024-01-02T12:00", None),
    ],
)
def test_times_keep_all_their_digits(tmp_path, out, cell, form, expected, zone):
    got = ingested(write(tmp_path / "a.csv", f"t,v\n{cell},1\n"), out, time="t", time_format=form)
    assert (got.time.tolist(), got.schema.time.zone) == ([np.datetime64(expected, "ns").astype(int)], zone)


def test_columns_are_matched_by_name(tmp_path, out):
    write(tmp_path / "raw/1.csv", "Flow Rate,temp\n1,2\n")
    write(tmp_path / "raw/2.csv", "TEMP;flow_rate\n4;3\n")
    assert ingested(tmp_path / "raw", out).x.tolist() == [[1, 2], [3, 4]]
    assert "lacks 'temp' and adds 'heat'" in refusal(write(tmp_path / "3.csv", "flow rate,heat\n1,2\n"), out)


def test_ten_thousand_columns(tmp_path, out, monkeypatch):
    monkeypatch.undo()
    x = np.arange(50_000).reshape(5, -1) / 4
    np.savetxt(
        tmp_path / "a.csv", x, "%.2f", ",", header=",".join(f"c{i}" for i in range(10_000)), comments=""
    )
    np.testing.assert_array_equal(ingested(tmp_path / "a.csv", out).x, x)


def test_whole_numbers_too_long_for_the_parser_are_not_rounded_unseen(tmp_path):
    source = write(tmp_path / "a.csv", f"a,b\n1,2\n3,{2**53 + 1}\n")
    assert "row 1 (from 0), column 'b': in text" in refusal(source, tmp_path / "whole", dtype="int64")
    with pytest.warns(ShardwinWarning, match="'b' may lose digits"):
        ingested(source, tmp_path / "double", dtype="float64")


PACKERS = {
    "csv": lambda data: data.replace(b"\n", b"\r\n"),
    "txt": lambda data: data.decode().encode("utf-16"),
    "csv.gz": partial(gzip.compress, compresslevel=1),
    "csv.bz2": bz2.compress,
    "csv.xz": partial(lzma.compress, preset=0),
    "csv.zip": zipped,
    "csv.zst": partial(pa.compress, codec="zstd", asbytes=True),
    "csv.lz4": partial(pa.compress, codec="lz4", asbytes=True),
}


@pytest.mark.parametrize("rows", [3000, 50_000])
@pytest.mark.parametrize("suffix", PACKERS)
def test_a_dry_run_foretells_the_rows_of_packed_text(tmp_path, out, suffix, rows):
    text = io.BytesIO()
    np.savetxt(text, np.random.default_rng(0).normal(size=(rows, 6)), "%.6f", ";")
    path = tmp_path / f"a.{suffix}"
    path.write_bytes(PACKERS[suffix](text.getvalue()))
    tolerance = 0.25 if suffix == "csv.bz2" else 0.15  # bzip2 gives its text in blocks of 900 kB.
    assert ingest(path, out, dry_run=True).rows == pytest.approx(rows, rel=tolerance)
