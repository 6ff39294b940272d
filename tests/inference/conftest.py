import os

import pytest


@pytest.fixture(autouse=True)
def in_an_unsynced_folder(tmp_path, monkeypatch):
    """Waiting for the disk would take most of the time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.chdir(tmp_path)
