"""A release's pickles of a corpus in a bucket, and of one in a memmap, load and give the same batches."""

import pickle

import shardwin as sw
from tests.corpus import record_pickles as recorded
from tests.io.remote_tools import epoch, launch, output_of


def released(name, folder):
    content = (recorded.PICKLES / f"e477045-{name}.pickle").read_bytes()
    return content.replace(recorded.FOLDER_IN_PICKLES.encode(), bytes(folder))


def test_a_memmap(tmp_path):
    expected = recorded.mapped_corpus(tmp_path)
    corpus = pickle.loads(released("memmap", tmp_path))
    assert corpus._view.snapshot.parts[0].mapped
    assert epoch(corpus, batch_size=16) == epoch(expected, batch_size=16)


def test_a_bucket_with_a_cache(s3, s3_endpoint, tmp_path, monkeypatch):
    recorded.upload_store(s3_endpoint)
    for name, value in recorded.environment(s3.endpoint).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "corpus.pickle").write_bytes(released("remote", tmp_path))
    code = """
import pathlib, pickle
from tests.io.remote_tools import epoch
print(epoch(pickle.loads(pathlib.Path(arguments[0]).read_bytes()), batch_size=16))
"""
    expected = epoch(sw.open(recorded.STORE), batch_size=16)
    assert output_of(launch(code, tmp_path / "corpus.pickle")).strip() == expected
    assert s3.requests
    s3.requests.clear()
    assert output_of(launch(code, tmp_path / "corpus.pickle")).strip() == expected
    assert not [request for request in s3.requests if "/parts/" in request.path]  # The cache had the rows.
