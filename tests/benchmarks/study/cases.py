"""The corpora of the study."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.ingest import ingest

AAMI_CLASSES = ("NLRej", "AaJS", "VE", "F", "/fQ")
"""The beat symbols that are normal, supraventricular, ventricular, fusion, and paced or unknown."""


@dataclass(frozen=True)
class Case:
    """The loader gets `share` of the corpus's size as its memory, and whole files are pooled in as much."""

    title: str
    store: Path
    split_by: str
    window: sw.Window
    batch_size: int
    epochs: int
    share: float

    def split(self):
        return sw.open(self.store).split(0.8, 0.2, by=self.split_by)

    @property
    def corpus_bytes(self):
        corpus = sw.open(self.store)
        return corpus.rows * len(corpus.columns) * 4


def heartbeats(folder, records):
    """Each row has the class of the nearest beat that the database's cardiologists annotated."""
    import wfdb

    (raw := folder / "beats").mkdir()
    for header in sorted(records.glob("*.hea")):
        record = str(header.with_suffix(""))
        signal = wfdb.rdrecord(record).p_signal.astype(np.float32)
        notes = wfdb.rdann(record, "atr")
        beats, classes = np.array(
            [
                (row, number)
                for row, symbol in zip(notes.sample, notes.symbol, strict=True)
                for number, symbols in enumerate(AAMI_CLASSES)
                if symbol in symbols
            ]
        ).T
        nearest = np.searchsorted((beats[1:] + beats[:-1]) / 2, np.arange(len(signal)))
        np.savez(raw / f"{header.stem}.npz", x=signal, y=classes[nearest].astype(np.int8))
    store = folder / "beats.zarr"
    ingest(raw, store, features="x", label="y", chunk_rows=512, quiet=True)
    return Case("MIT-BIH", store, "within", sw.Window(256, target=sw.Label("center")), 64, 1, 0.064)


def pump(folder, skab):
    """These are so small that a twentieth of them would not hold one batch."""
    sources = [skab / name for name in ("other", "valve1", "valve2")]
    store = folder / "pump.zarr"
    ingest(sources, store, label="anomaly", time="datetime", drop="changepoint", chunk_rows=64, quiet=True)
    return Case("The pump", store, "series", sw.Window(64), 32, 2, 0.4)


def drifting(folder, files=100, rows=40_000, features=16):
    """From the first file to the last, the sensors' levels and each class's signature turn full circle."""
    rng = np.random.default_rng(0)
    planes = np.linalg.qr(rng.standard_normal((features, 6)))[0].T.reshape(3, 2, features)
    (raw := folder / "drifting").mkdir()
    for number in range(files):
        angle = 2 * np.pi * (number + np.arange(rows) / rows) / files
        turn = np.column_stack([np.cos(angle), np.sin(angle)])
        labels = np.zeros(rows, int)
        for label, bursts in ((1, 4), (2, 2)):
            for start in rng.integers(rows, size=bursts):
                labels[start : start + 200] = label
        x = rng.standard_normal((rows, features), np.float32) + 3 * turn @ planes[0]
        for label in (1, 2):
            x[labels == label] += 0.6 * turn[labels == label] @ planes[label]
        np.save(raw / f"{number}.npy", np.column_stack([x, labels]).astype(np.float32))
    store = folder / "drifting.zarr"
    ingest(raw, store, label=-1, chunk_rows=128, quiet=True)
    return Case("A corpus that drifts", store, "series", sw.Window(32), 128, 2, 0.05)
