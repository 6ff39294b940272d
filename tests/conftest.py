import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.s3_fixtures import s3, s3_endpoint, s3_twins  # noqa: F401

# Test processes share the cores, and torch's threads would spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


SLOW_FILES = (
    "sanitized",
    "oracle",
    "browser",
    "torchrun",
    "install",
    "examples",
    "pipeline",
    "remote",
    "resume",
)


def pytest_collection_modifyitems(items):
    """Start the slow files first, so that no process is left with one at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOW_FILES)


@pytest.fixture(scope="session")
def real():
    """The folder of public recordings, which is not part of the project."""
    folder = Path(os.environ.get("SHARDWIN_REAL", Path(__file__).parents[2] / "shared" / "real"))
    if not folder.is_dir():
        pytest.skip(f"no public recordings at {folder}; SHARDWIN_REAL names their folder")
    return folder


@pytest.fixture
def plain_reader(monkeypatch):
    """For tests that watch or slow the reads of `LocalStorage`, which the compiled reader does not call."""
    monkeypatch.setattr("shardwin.native.kernels.engine", None)


@pytest.fixture
def whole_visits(monkeypatch):
    """For tests of `Shuffle` in buffers so small that its visits would shrink to single windows."""
    monkeypatch.setattr(
        "shardwin.plan.planner.Planner.fitted_shuffle", lambda planner, workers=1: planner.settings.shuffle
    )
