"""What an error advises is done here, and must work."""

import re

import numpy as np
import pytest

from shardwin.cli import main
from tests.ingest.helpers import advised, contents, recording, write


@pytest.fixture
def complaint(tmp_path, monkeypatch, capsys):
    """What a command that must fail says."""
    monkeypatch.chdir(tmp_path)

    def run(command):
        capsys.readouterr()
        assert main(command.split()) == 1
        return capsys.readouterr().err

    return run


def works(command):
    return main(command.split()) == 0


@pytest.mark.parametrize("place", ["raw data", "raw data/a.npy"])
@pytest.mark.parametrize(
    "command", [["plan", "--window", "4"], ["info"], ["verify"], ["repair"], ["upgrade"]]
)
def test_sources_in_the_place_of_a_store(tmp_path, capsys, command, place):
    write(tmp_path / "raw data/a.npy", recording(0))
    assert main([command[0], str(tmp_path / place), *command[1:]]) == 1
    advice = advised(capsys.readouterr().err, "ingest")
    assert main(advice) == 0
    assert contents(advice[-1]).names == ["a.npy"]


@pytest.mark.parametrize(
    ("flags", "words", "then"),
    [
        ("", "add them to --drop", "--drop c"),
        ("--features a b", "take them out of --features", ""),
        ("--features a --targets b", "take them out of --targets", ""),
    ],
)
def test_an_append_with_a_new_column(tmp_path, complaint, flags, words, then):
    write(tmp_path / "raw/1.csv", "a,b\n1,2\n")
    assert works(f"ingest raw -o s {flags}")
    write(tmp_path / "raw/2.csv", "a,b,c\n3,4,5\n")
    assert words in complaint(f"ingest raw/2.csv -o s {flags and flags + ' c'}")
    assert works(f"ingest raw -o s {flags} {then}")
    assert contents("s").x[:, 0].tolist() == [1, 3]


def test_an_append_that_lacks_a_column(tmp_path, complaint):
    write(tmp_path / "raw/1.csv", "a,b\n1,2\n")
    assert works("ingest raw -o s")
    write(tmp_path / "raw/2.csv", "a\n3\n")
    assert "make a new one with the columns that all files share in --features" in complaint(
        "ingest raw -o s"
    )
    assert works("ingest raw -o new --features a")


def test_other_settings(tmp_path, complaint):
    write(tmp_path / "raw/0.npy", recording(0))
    assert works("ingest raw -o s --label -1")
    assert "Leave those flags out" in complaint("ingest raw -o s --label -1 --features 0 1")
    assert works("ingest raw -o s")


@pytest.mark.parametrize(
    ("wrong", "words", "right"),
    [
        ("--label v", "round the values", "--labels-from rounded.npy"),
        ("--label y", "pass --background", "--label y --background 7"),
        ("--label-ranges times.csv", "columns start and stop", "--label-ranges rows.csv"),
        ("--label-ranges ids.csv", "Leave the column series out", "--label-ranges rows.csv"),
    ],
)
def test_relabel_advises_only_its_own_flags(tmp_path, complaint, capsys, wrong, words, right):
    write(tmp_path / "a.csv", "v\n7.25\n6.75\n")
    write(tmp_path / "rounded.npy", np.array([7, 7]))
    write(tmp_path / "times.csv", "start_time,stop_time,label\n0,2,7\n")
    write(tmp_path / "ids.csv", "series,start,stop,label\nx,0,2,7\n")
    write(tmp_path / "rows.csv", "start,stop,label\n0,2,7\n")
    assert works("ingest a.csv -o s")
    said = complaint(f"relabel s --name n {wrong}")
    with pytest.raises(SystemExit):
        main(["relabel", "--help"])
    assert set(re.findall(r"--[\w-]+", said)) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    assert words in said
    assert works(f"relabel s --name n {right}")
    assert contents("s").sets["n"] == [7, 7]
