"""Pickle corpora that refer to files outside the pickle: `python -m tests.corpus.record_pickles RELEASE`.

Run it with that release installed. Users hold such files, so they are never updated to fit later code.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import shardwin as sw
from tests import s3_server

PICKLES = Path(__file__).parent / "pickles"
STORE = Path(__file__).parents[1] / "released/e477045/store"
FOLDER_IN_PICKLES = "/recorded"
"""The tests put a real folder in the place of this."""


def mapped_corpus(folder):
    """Strided views of one file, which holds the labels too."""
    table = np.arange(6000).reshape(1000, 6)
    table[:, -1] = np.arange(1000) // 50 % 3
    np.save(folder / "table.npy", table)
    mapped = np.load(f"{folder}/table.npy", mmap_mode="r")  # A Path would be pickled name by name.
    return sw.from_arrays(mapped[100:, 1:-1], mapped[100:, -1])


def upload_store(endpoint):
    return s3_server.upload(STORE, endpoint, "released")


def environment(endpoint):
    """A pickle holds no storage_options, so only this can configure it."""
    keys = {f"AWS_{name.upper()}": value for name, value in s3_server.KEYS.items()}
    return {**s3_server.environment(endpoint), **keys, "AWS_ENDPOINT_URL": endpoint}


def main(release, folder):
    for name in s3_server.foreign_variables():
        del os.environ[name]
    with s3_server.seaweedfs(folder) as endpoint:
        os.environ.update(environment(endpoint))
        remote = sw.open(upload_store(endpoint), cache=folder / "cache", cache_size="1GB")
    for name, corpus in (("remote", remote), ("memmap", mapped_corpus(folder))):
        # Protocol 0 has no lengths, so the path can be changed.
        content = pickle.dumps(corpus, 0).replace(bytes(folder), FOLDER_IN_PICKLES.encode())
        (PICKLES / f"{release}-{name}.pickle").write_bytes(content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
