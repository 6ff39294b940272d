"""The table of --metadata."""

import json

import numpy as np
import pandas as pd
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import gc, ingest, verify
from tests.ingest.helpers import files_of, recording, refusal, warned, write

pytestmark = pytest.mark.usefixtures("unsynced")


@pytest.fixture
def raw(here):
    for number, name in enumerate(("a", "deep/b")):
        write(here / f"raw/{name}.npy", recording(number))
    return here / "raw"


def metadata(store, version=None):
    return {series.name: series.metadata for series in sw.open(store, version).series}


def test_a_row_for_each_file_among_the_sources(raw, capsys):
    write(
        raw / "people.csv",
        "File;subject;age;site;weight\nraw/a.npy;007;41;NA;70,5\nb;010;;south;80\nc;011;5;west;\n",
    )
    assert main(["ingest", "raw", "-o", "s", "--metadata", "raw/people.csv", "-q"]) == 0
    first = {
        "a.npy": {"subject": "007", "age": 41, "site": "NA", "weight": 70.5},
        "deep/b.npy": {"subject": "010", "site": "south", "weight": 80},
    }
    assert metadata("s") == first
    before = files_of(raw.parent / "s")
    assert (
        main(["ingest", "raw", "-o", "s", "--metadata", "raw/people.csv", "-q"]) == 0
        and files_of(raw.parent / "s") == before
    )
    write(raw / "c.npy", recording(2))
    write(raw / "d.npy", recording(3))
    warned("no row for 1 series: 'd.npy'", raw, "s")
    assert metadata("s") == first | {"c.npy": {"subject": "011", "age": 5, "site": "west"}, "d.npy": {}}
    main(["info", "s"])
    assert "'age', 2 different: 41, 5; none for 2 series" in capsys.readouterr().out
    main(["info", "s", "--json"])
    assert json.loads(capsys.readouterr().out)["series"][0]["metadata"] == first["a.npy"]


@pytest.mark.parametrize("join_series", [False, True])
@pytest.mark.parametrize(
    "make", [dict, pd.DataFrame, lambda columns: pd.DataFrame(columns).set_index("shop")]
)
def test_rows_by_some_of_the_id_columns(here, make, join_series):
    write(here / "a.csv", "shop,item,v\n1,milk,5\n2,milk,6\n1,tea,7\n")
    table = make({"shop": [2, 1], "city": ["Oslo", "Bonn"], "area": [np.nan, 3.5]})
    ingest("a.csv", "s", series="shop,item", join_series=join_series, metadata=table, quiet=True)
    assert list(metadata("s").values()) == [
        {"shop": "1", "item": "milk", "city": "Bonn", "area": 3.5},
        {"shop": "1", "item": "tea", "city": "Bonn", "area": 3.5},
        {"shop": "2", "item": "milk", "city": "Oslo"},
    ]


def test_a_joined_series_has_what_its_files_agree_on(raw):
    table = {"file": ["a", "b"], "site": ["north", "north"], "day": [1, 2]}
    for name in ("a", "deep/b"):
        ingest(raw / f"{name}.npy", "s", join_series=True, metadata=table, quiet=True)
    assert metadata("s") == {"all": {"site": "north"}}


def test_a_new_table_is_a_new_version_and_is_saved_with_a_view(raw):
    old = ingest(raw, "s", metadata={"series": ["a.npy", "deep/b.npy"], "n": [1, 2]}, quiet=True).version
    ingest(raw, "s", metadata={"series": ["a.npy", "deep/b.npy"], "n": [3, 4]}, quiet=True)
    assert (metadata("s", old)["a.npy"], metadata("s")["a.npy"]) == ({"n": 1}, {"n": 3})
    sw.open("s").select(series=1).save("saved")
    assert metadata("saved") == {"deep/b.npy": {"n": 4}}
    gc("s", 1, quiet=True)
    (table,) = raw.parent.glob("s/metadata/*/zarr.json")
    table.write_text(table.read_text().replace("3", "5"))
    for check in (metadata, verify):
        with pytest.raises(sw.ShardwinError, match=r"altered.*--metadata"):
            check("s")
    ingest(raw, "s", metadata={"series": ["a.npy", "deep/b.npy"], "n": [3, 4]}, quiet=True)
    assert verify("s", quiet=True).complete


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "cannot be read"),
        ("name,age\na,1\n", "needs one of the columns 'series', 'file'"),
        ("file,age\nx,1\n", "none of them is in the store"),
        ("file,age\nraw/a.npy,1\nraw/a,2\n", "rows 0 and 1 (from 0) are both about 'a.npy'"),
        ("file,age\nraw/a,1\n,2\n", "row 1 (from 0) has no 'file'"),
        ("file,age\nb,1\n", "could be any of"),
    ],
)
def test_a_bad_table(raw, text, words):
    write(raw / "other/b.npy", recording(5))
    if text:
        write(raw.parent / "t.csv", text)
    message = refusal(raw, "s", metadata="t.csv")
    assert words in message and "t.csv" in message
