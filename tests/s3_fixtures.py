"""Fixtures of the tests that need the S3 server. conftest.py imports them, so that one server serves all."""

import os
import shutil
import uuid

import numpy as np
import pytest

from tests import s3_server
from tests.s3_proxy import Proxy
from tests.stores import bursts, positions, write_store


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    if not s3_server.find_weed():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(s3_server.MISSING)
    folder = tmp_path_factory.mktemp("seaweedfs")
    with pytest.MonkeyPatch.context() as patch:
        for name in s3_server.foreign_variables():
            patch.delenv(name)
        with s3_server.seaweedfs(folder) as endpoint:
            patch.undo()
            yield endpoint
    shutil.rmtree(folder)


@pytest.fixture
def s3(s3_endpoint, monkeypatch):
    """A proxy of this test's own in front of the server, with the `options` to reach it and a new `url`."""
    for name in s3_server.foreign_variables():
        monkeypatch.delenv(name)
    for name, value in s3_server.environment(s3_endpoint).items():
        monkeypatch.setenv(name, value)
    with Proxy(s3_endpoint) as proxy:
        proxy.options = {"endpoint": proxy.endpoint, **s3_server.KEYS}
        proxy.prefix = uuid.uuid4().hex
        proxy.url = f"s3://{s3_server.BUCKET}/{proxy.prefix}"
        proxy.bucket = s3_server.bucket_at(s3_endpoint)
        proxy.upload = lambda folder: s3_server.upload(folder, s3_endpoint, proxy.prefix)
        yield proxy


@pytest.fixture(scope="session")
def s3_twins(s3_endpoint, tmp_path_factory):
    """By codec, a store of 6 MB as a folder and its URL. Tests must not change them."""
    rng, twins = np.random.default_rng(0), {}
    x = [positions(series, 12_000, 32) + rng.random((12_000, 32), np.float32) / 2 for series in range(4)]
    labels = [bursts(rng, 12_000) for _ in x]
    for codec in ("none", "lz4"):
        layout = {"codec": codec, "chunk_rows": 256, "chunks_per_shard": 32}
        folder = write_store(tmp_path_factory.mktemp("twin"), x, labels, **layout)
        twins[codec] = folder, s3_server.upload(folder, s3_endpoint, f"twin-{codec}")
    return twins
