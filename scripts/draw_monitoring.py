"""Draw the pictures of docs/monitoring.md and docs/sizing.md, and print a plan like the one there.

    python -m scripts.draw_monitoring FOLDER

It needs Chromium, and keeps a store of 2 GB in FOLDER. A sleep stands for the model's step.
"""

import argparse
import contextlib
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import ingest
from tests.benchmarks.watching import make_store
from tests.browser import open_tab

DOCS = Path(__file__).resolve().parents[1] / "docs"
PLAN = "--window 512 --batch-size 256 --balance equal --memory 1GB"


@contextlib.contextmanager
def watched(height):
    with (
        sw.dashboard(port=0, quiet=True) as client,
        open_tab(client.dashboard_link.replace("status", "shardwin"), 1180, height) as tab,
    ):
        tab.until("lastUpdate.time <= Date.now()")
        yield client, tab


def train_on(batches, step_seconds):
    for _ in batches:
        time.sleep(step_seconds)


def draw_training(corpus):
    train, val = corpus.split(0.8, 0.2, by="within")
    with watched(770) as (client, tab):
        options = {"window": 64, "batch_size": 256, "memory": "400MB", "client": client}
        training = sw.WindowDataset(train, balance="equal", name="train", **options)
        validation = sw.WindowDataset(val, shuffle=False, name="validation", **options)
        for _ in range(2):
            train_on(training, 0.04)
            train_on(validation, 0.001)
        batches = iter(training)
        train_on(islice(batches, len(training) * 2 // 3), 0.04)
        (DOCS / "monitoring-page.png").write_bytes(tab.screenshot())
        batches.close()


def draw_ingest():
    """Of 40 text files, one of which has a word among its numbers."""
    rows = np.random.default_rng(0).integers(0, 4096, (1000, 20))
    text = "".join(",".join(map(str, row)) + "\n" for row in rows) * 200
    header = ",".join(f"sensor{number}" for number in range(20)) + "\n"
    with tempfile.TemporaryDirectory(prefix="") as folder:
        raw = Path(folder, "raw")
        raw.mkdir()
        for number in range(40):
            last_row = f"{'offline' if number == 3 else number}{',0' * 19}\n"
            (raw / f"day{number:02}.csv").write_text(header + text + last_row)
        with watched(380) as (client, tab), ThreadPoolExecutor(1) as pool:
            pool.submit(ingest, raw, Path(folder, "logs.zarr"), client=client, quiet=True)
            summary = "Bokeh.documents[0].get_model_by_name('summary').text"
            tab.until(rf"/[23]\d of 40 files.* left, 1 failure/.test({summary})")
            (DOCS / "monitoring-ingest.png").write_bytes(tab.screenshot())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    corpus = make_store(folder, 2)
    main(
        ["plan", str(folder / "watching-2.zarr"), *PLAN.split(), "--plot", str(DOCS / "monitoring-plan.png")]
    )
    draw_training(corpus)
    draw_ingest()
