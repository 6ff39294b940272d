import json
import subprocess
import sys

import pytest
import torch

from shardwin.cli import COMMANDS, main
from tests.ingest.helpers import contents, recording, write


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(command):
        status = main(command.split())
        return status, *capsys.readouterr()

    return run


def test_from_files_to_info_verify_and_relabel(tmp_path, run):
    write(tmp_path / "raw/a.csv", "t;a;b;c;y\n2024-01-01;1;2;3;-1\n2024-01-02;4;5;6;1\n")
    status, printed, _ = run("ingest raw -o s --label -1 --time t --drop b,c --classes -1,1")
    assert status == 0 and "semicolons" in printed and "Classes: 0 = -1, 1 = 1" in printed
    assert "Nothing to add" in run("ingest raw -o s")[1]
    write(tmp_path / "rule.py", "def high(series):\n    return series.read()[:, 0] > 2\n")
    assert run("relabel s --name high --function rule.py:high -q") == (0, "", "")
    facts = json.loads(run("info s --json")[1])
    assert (facts["rows"], facts["columns"], facts["classes"], facts["class_counts"]) == (
        2,
        ["a"],
        [-1, 1],
        [1, 1],
    )
    assert facts["series"] == [{"name": "a.csv", "rows": 2}] and facts["label_sets"][1]["classes"] == [
        False,
        True,
    ]
    assert "2024-01-01 00:00:00 to 2024-01-02 00:00:00" in run("info s")[1]
    assert "incomplete" in run("info s --version 1")[1]
    assert "is sound" in run("verify s")[1]
    next(tmp_path.glob("s/parts/*/features/c/0/0")).unlink()
    status, _, complaint = run("verify s")
    assert status == 1
    assert run(complaint.splitlines()[-1].partition("shardwin ")[2])[0] == run("verify s")[0] == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("ingest typo -o s", "does not exist"),
        ("ingest a.npy -o s --label y", "no such column"),
        ("ingest a.npy -o s --codec gzip", "--codec must be one of"),
        ("info s", "no shardwin store"),
        ("verify s", "no shardwin store"),
        ("relabel s --name n --label 0", "no shardwin store"),
        ("relabel s --name n --function nowhere.py:f", "cannot be loaded"),
    ],
)
def test_an_error_is_a_message_and_a_status(tmp_path, run, command, words):
    write(tmp_path / "a.npy", recording(0))
    status, _, complaint = run(command)
    assert status == 1 and complaint.startswith("shardwin: error: ") and words in complaint
    assert not (tmp_path / "s").exists()


def test_bad_files_are_listed_and_the_rest_is_kept(tmp_path, run):
    write(tmp_path / "raw/good.npy", recording(0))
    write(tmp_path / "raw/bad.npy", b"")
    status, _, complaint = run("ingest raw -o s")
    assert status == 1 and "bad.npy: it is empty" in complaint
    assert contents(tmp_path / "s").names == ["good.npy"]


def test_ctrl_c(run, monkeypatch):
    def interrupted(**_):
        raise KeyboardInterrupt

    monkeypatch.setattr("shardwin.ingest.ingest", interrupted)
    status, _, complaint = run("ingest raw -o s")
    assert status == 130 and "interrupted" in complaint


def test_names_cannot_steer_the_terminal(tmp_path, run):
    write(tmp_path / "raw/\x1b[2Ja.csv", "v\x1b[31m,y\n1,\x1b]0;x\x07b\n2,c\n")
    write(tmp_path / "raw/\x1b[2J\nb.csv", "w\x1b[31m,y\n1,c\n")
    printed = "".join(
        text for command in ("ingest raw -o s --label y", "info s") for text in run(command)[1:]
    )
    assert "\\x1b[31m" in printed and not set(printed) & set("\x1b\x07")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_every_help_has_an_example(run, capsys, command):
    with pytest.raises(SystemExit):
        run(f"{command} --help")
    assert f"example:\n  shardwin {command}" in capsys.readouterr().out


def test_neither_ingest_nor_info_imports_torch(tmp_path):
    torch.save(torch.ones(9, 2), tmp_path / "a.pth")
    script = """
import sys
from shardwin.cli import main
sys.exit(main(["ingest", "a.pth", "-o", "s"]) or main(["info", "s"]) or "torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
