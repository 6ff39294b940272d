"""Recordings: WFDB records and their annotations, hypnograms, several rates, and the lengths in WAV headers."""

import os
import struct
from datetime import time

import edfio
import numpy as np
import pytest
import scipy.io
import soundfile
import wfdb

from shardwin.ingest import relabel
from tests.ingest.helpers import commanded, contents, ingested, refusal, write

pytestmark = pytest.mark.usefixtures("small_batches")

SOUND = np.arange(1, 601, dtype="i2").reshape(-1, 2) * 50


def record(folder):
    """40 frames, each with two samples of "fast" and one of "slow"."""
    np.arange(120, dtype="<i2").tofile(folder / "r.dat")
    write(folder / "r.hea", "r 2 10 40\nr.dat 16x2 1/mV 16 0 0 0 0 fast\nr.dat 16 1/mV 16 0 0 0 0 slow\n")


def test_a_mat_file_is_read_by_its_header(here):
    scipy.io.savemat("r.mat", {"val": np.array([[200, 400, 600], [50, 100, 150]], "i2")}, format="4")
    write(here / "r.hea", "r 2 100 3\nr.mat 16+24 200/mV 16 0 200 0 0 I\nr.mat 16+24 50/mV 16 0 50 0 0 II\n")
    for number, sources in enumerate([".", "r.mat", ["r.hea", "r.mat"]]):
        got = ingested(sources, here.parent / f"{here.name}-{number}")
        assert (got.columns, got.x.tolist()) == (["I", "II"], [[1, 1], [2, 2], [3, 3]])


def test_a_choice_among_the_rates_of_a_record(here):
    record(here)
    assert "'fast' at 20 Hz and 'slow' at 10 Hz" in refusal("r.dat", "s")
    assert "by name" in refusal("r.dat", "s", features=1)
    fast, slow = wfdb.rdrecord("r", smooth_frames=False).e_p_signal
    assert ingested("r.dat", "1", features="slow").x[:, 0].tolist() == slow.tolist()
    wfdb.wrann("r", "qrs", np.array([7, 30]), ["N", "V"])
    got = commanded("r.dat --drop slow --labels-from {stem}.qrs")
    assert (got.x[:, 0].tolist(), got.time[1]) == (fast.tolist(), 0.05)
    assert {row: label for row, label in enumerate(got.labels) if label} == {14: "N", 60: "V"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--background -", "--+--N" + "-" * 9 + "V----+---------A" + "-" * 9),
        ("--annotations nearest-beat", "N" * 11 + "V" * 12 + "A" * 17),
        ("--annotations rhythms --background -", "--" + "N" * 18 + "B" * 20),
        ("--map-labels V,A=x *= --background -", "-" * 15 + "x" + "-" * 14 + "x" + "-" * 9),
    ],
)
def test_what_annotations_label(here, flags, expected):
    record(here)
    (here / "notes").mkdir()
    notes = ["(N", "", "", "(B", ""]
    wfdb.wrann("r", "ecg", np.array([2, 5, 15, 20, 30]), list("+NV+A"), aux_note=notes, write_dir="notes")
    got = commanded(f"r.dat --features slow --labels-from notes/{{stem}}.ecg {flags}")
    assert "".join(got.labels) == expected


def test_annotations_without_beats_are_rhythms(here):
    record(here)
    wfdb.wrann("r", "atr", np.array([0, 30]), ["+", "+"], aux_note=["(N", "(AFIB\0"])
    ingested("r.dat", "s", features="slow")
    relabel("s", "rhythm", labels_from="{stem}.atr", quiet=True)
    assert contents("s").sets["rhythm"] == ["N"] * 30 + ["AFIB"] * 10


@pytest.mark.parametrize(("start", "first"), [(time(23, 59, 58), 0), (time(0, 0, 1), 30), (time(), 0)])
def test_a_hypnogram_in_its_own_file(here, start, first):
    (here / "raw").mkdir()
    edfio.Edf([edfio.EdfSignal(np.arange(100.0), 10)], starttime=time(23, 59, 58)).write("raw/a.edf")
    stages = [
        edfio.EdfAnnotation(0, 2, "W"),
        edfio.EdfAnnotation(2, 3, "S3"),
        edfio.EdfAnnotation(4, 60, "S4"),
    ]
    edfio.Edf([], annotations=stages, starttime=start).write("raw/a-stages.edf")
    assert "name it in --labels-from" in refusal("raw/a-stages.edf", "s")
    assert "overlaps another" in refusal("raw", "s", labels_from="{stem}-stages.edf")
    got = commanded("raw --labels-from {stem}-stages.edf --map-labels S3,S4=N3")
    assert got.labels == [None] * first + ["W"] * 20 + ["N3"] * (80 - first)


@pytest.mark.parametrize("form", ["WAV", "RF64", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("counted", [0, 10])
def test_a_stale_or_cut_wav_file(here, form, subtype, counted):
    soundfile.write("a.wav", SOUND, 8000, subtype, format=form)
    whole = ingested("a.wav", "1").x
    content = bytearray((here / "a.wav").read_bytes())
    size = counted * 2 * {"PCM_16": 2, "PCM_24": 3, "FLOAT": 4}[subtype]
    at = content.index(b"ds64") + 16 if form == "RF64" else content.index(b"data") + 4
    content[at : at + 4] = struct.pack("<I", size)
    np.testing.assert_array_equal(ingested(write(here / "b.wav", bytes(content)), "2").x, whole)
    os.truncate("a.wav", len(content) // 2)
    assert "cut short" in refusal("a.wav", "3")


@pytest.mark.parametrize("tail", [b"LIST\4\0\0\0INFO", b"TAG" + b"x" * 125, bytes(500)])
def test_what_follows_the_samples_is_no_sound(here, tail):
    soundfile.write("a.wav", SOUND, 8000)
    assert (
        ingested(write(here / "b.wav", (here / "a.wav").read_bytes() + tail), "s").x.tolist()
        == SOUND.tolist()
    )
