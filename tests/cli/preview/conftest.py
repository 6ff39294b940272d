import pytest

from tests.monitor.conftest import corpus, store  # noqa: F401


@pytest.fixture(autouse=True)
def small_copies(monkeypatch):
    """`bench` would touch half a gigabyte of new memory in each test."""
    monkeypatch.setattr("shardwin.cli.preview.bench._COPY_BYTES", 2**20)
