import os

import pytest


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store.zarr"


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def part_per_file(monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.ALONE_FROM_BYTES", 0)


@pytest.fixture
def unsynced(monkeypatch):
    """Waiting for the disk would take most of the time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def small_batches(monkeypatch):
    """So that small files cross the edges of blocks and batches."""
    monkeypatch.setattr("shardwin.ingest.sources.table.BATCH_BYTES", 256)
    monkeypatch.setattr("shardwin.ingest.sources.text.lines.BLOCK_BYTES", 997)
