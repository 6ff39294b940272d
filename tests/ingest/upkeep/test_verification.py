"""Checking some series alone."""

import shutil

import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import verify
from tests.ingest.helpers import contents, ingested, write
from tests.stores import positions, write_store


def sound(store, series):
    try:
        return verify(store, series=series, quiet=True).parts > 0
    except sw.ShardwinError as error:
        assert "features" in str(error)
        return False


@pytest.mark.parametrize("damage", ["missing", "swapped"])
@pytest.mark.parametrize(("format", "passing"), [(2, ["s0", "s2", "s3"]), (1, ["s2", "s3"])])
def test_only_the_named_series_count(tmp_path, format, passing, damage):
    x = [positions(series, 32) for series in range(4)]
    store = write_store(tmp_path, x, per_part=2, chunks_per_shard=2, format=format)
    first, second = (store / part / "c/1/0" for part in contents(store).parts)
    first.unlink() if damage == "missing" else shutil.copy(second, first)
    assert [name for name in ("s0", "s1", "s2", "s3") if sound(store, name)] == passing
    assert sound(store, passing)
    assert not sound(store, ["s3", "s1"])


def test_a_source_stands_for_its_series_and_an_unknown_name_is_an_error(tmp_path, out, capsys):
    for name in "ab":
        write(tmp_path / f"raw/{name}.csv", f"id,v\n1,{ord(name)}\n2,0\n")
    ingested(tmp_path / "raw", out, series="id")
    sizes = [verify(out, series=series).bytes for series in ("a.csv#1", "a.csv", ["a.csv", "b.csv"], None)]
    assert sizes[0] < sizes[1] < sizes[2] == sizes[3]
    assert main(["verify", str(out), "--series", "a.csv#2", "b.csv"]) == 0
    assert "The named series of version 3 are sound" in capsys.readouterr().out
    for series, words in [
        ("c.csv", r"no series 'c.csv'; there are 'a.csv#1'"),
        ([], "one name"),
        (0, "one name"),
    ]:
        with pytest.raises(sw.ShardwinError, match=words):
            verify(out, series=series)
