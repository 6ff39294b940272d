"""Text gives the same cells in every encoding, and an inferred encoding is reported."""

import numpy as np
import pytest

from tests.ingest.helpers import ingested, refusal, write


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["bare", "marked"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("name", ["ток", "温度"])
def test_wide_encodings(tmp_path, out, name, encoding, mark):
    text = f"{mark}{name},state\r\n" + "10.5,😀\r\n" * 600
    got = ingested(write(tmp_path / "a.csv", text.encode(encoding)), out, label="state")
    assert (got.columns, got.labels, got.x.tolist()) == ([name], ["😀"] * 600, [[10.5]] * 600)
    assert f"read as {encoding[:6].upper()}" in got.notes


def test_a_sample_that_ends_in_half_a_character(tmp_path, out):
    data = ("\ufeffv,state\n" + "1,x\n" * 509 + "1,😀\n").encode("utf-16-le")
    assert data[4094:4098] == "😀".encode("utf-16-le")
    assert ingested(write(tmp_path / "a.csv", data), out, label="state").labels[-1] == "😀"


def test_a_late_line_in_windows_1252(tmp_path, out):
    data = b"v,state\n" + b"1,ok\n" * 30_000 + "2,„Fuß“\n".encode("cp1252")
    got = ingested(write(tmp_path / "a.csv", data), out, label="state")
    assert got.labels[-2:] == ["ok", "„Fuß“"] and "Windows-1252" in got.notes


def test_lines_in_two_encodings_are_refused_until_one_is_named(tmp_path, out):
    data = b"v,state\n" + b"1,ok\n" * 30_000 + "2,Fuß\n".encode("cp1252") + "3,Fuß\n".encode()
    path = write(tmp_path / "a.csv", data)
    assert "--encoding cp1252" in refusal(path, out, label="state")
    assert ingested(path, out, label="state", encoding="cp1252").x[-2:, 0].tolist() == [2, 3]


def test_a_stray_zero_does_not_make_it_utf_16(tmp_path, out):
    data = b"v,note\n1,a\0bc\n" + b"2,abc\n" * 9
    assert ingested(write(tmp_path / "a.csv", data), out, drop="note").x[:, 0].tolist() == [1] + [2] * 9


def test_raw_numbers_are_not_taken_for_utf_16(tmp_path, out):
    assert "not text" in refusal(write(tmp_path / "a.dat", np.arange(999, dtype="f4").tobytes()), out)


def test_a_given_encoding_is_strict(tmp_path, out):
    path = write(tmp_path / "a.csv", "größe\n1\n".encode("cp1252"))
    assert "not utf-8 text" in refusal(path, out, encoding="utf-8")
