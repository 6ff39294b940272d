"""Ingest from a bucket."""

import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import zarr

import shardwin as sw
from shardwin.ingest import ingest, relabel
from shardwin.ingest.sources import urls
from tests.s3_proxy import at_random
from tests.stores import positions


def table(series):
    return np.c_[positions(series, 50), np.arange(50) % 2].astype(np.float32)


@pytest.fixture
def raw(s3, tmp_path, monkeypatch):
    """A local folder whose `raw/` is also in the bucket. Temporary files must be gone in the end."""
    folder = tmp_path / "files" / "raw"
    for name in ("raw/deep", "raw/.hidden", "labels", "../temp"):
        (folder.parent / name).mkdir(parents=True)
    np.save(folder / "2.npy", table(0))
    np.save(folder / "10.npy", table(1))
    torch.save(torch.from_numpy(table(2)), folder / "deep" / "a b.pth")
    zarr.save_array(folder / "deep" / "z.zarr", table(3))
    np.save(folder / ".hidden" / "h.npy", table(4))
    (folder / "notes.md").write_text("notes")
    for stem in ("2", "10"):
        np.save(folder.parent / "labels" / f"{stem}.npy", np.arange(50) // 10)
    (folder.parent / "ranges.csv").write_text("file,start,stop,label\n2.npy,5,12,1\n")
    s3.upload(folder.parent)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    yield folder
    assert not list((tmp_path / "temp").glob("shardwin-*"))


def contents(corpus):
    return [(series.name, corpus.read(series).tolist()) for series in corpus.series], corpus.class_counts


@pytest.mark.parametrize(
    "source", ["", "/2.npy", "/*.npy", "/**/*.pth", "/de?p", "/deep/z.zarr", "/*/*.zarr"]
)
def test_files_folders_and_patterns_are_as_on_disk(s3, raw, tmp_path, source, monkeypatch):
    monkeypatch.setattr(urls, "_RANGE_BYTES", 300)
    s3.fault = at_random(0.05)
    local = ingest(f"{raw}{source}", tmp_path / "a", label=-1, quiet=True)
    remote = ingest(f"{s3.url}/raw{source}", tmp_path / "b", label=-1, storage_options=s3.options, quiet=True)
    assert contents(sw.open(tmp_path / "b")) == contents(sw.open(tmp_path / "a"))
    assert remote.notes == local.notes
    assert remote.ingested == [path.replace(str(raw), f"{s3.url}/raw") for path in local.ingested]
    assert not any(b"dummy-" in path.read_bytes() for path in (tmp_path / "b").rglob("*") if path.is_file())


def test_text_and_parquet_mixed_with_a_local_file(s3, tmp_path):
    (tmp_path / "up").mkdir()
    (tmp_path / "up" / "a.csv").write_text("x,y\n1.5,0\n2.5,1\n")
    pq.write_table(pa.table({"x": np.float32([3.5]), "y": [1]}), tmp_path / "up" / "b.parquet")
    (tmp_path / "c.csv").write_text("x,y\n4.5,0\n")
    sources = [s3.upload(tmp_path / "up"), tmp_path / "c.csv"]
    ingest(sources, tmp_path / "store", label="y", storage_options=s3.options, quiet=True)
    corpus = sw.open(tmp_path / "store")
    assert sorted(value for s in corpus.series for value in corpus.read(s).ravel()) == [1.5, 2.5, 3.5, 4.5]


def test_a_rerun_downloads_nothing_and_a_changed_source_is_noticed(s3, raw):
    def run(**keywords):
        out = f"{s3.url}/raw/store.zarr"  # Among the sources, and not one of them.
        return ingest(f"{s3.url}/raw", out, label=-1, storage_options=s3.options, quiet=True, **keywords)

    run()
    s3.requests.clear()
    assert len(run().skipped) == 4 and not any(request.range for request in s3.requests)
    np.save(raw / "2.npy", table(7))
    s3.bucket.put(f"{s3.prefix}/raw/2.npy", raw / "2.npy")
    with pytest.raises(sw.ShardwinError, match="has changed"):
        run()
    run(replace=True)
    corpus = sw.open(f"{s3.url}/raw/store.zarr", storage_options=s3.options)
    np.testing.assert_array_equal(corpus.read("2.npy"), positions(7, 50))


def test_a_copied_or_moved_source_is_known(s3, raw, tmp_path):
    def run(source):
        return ingest(
            f"{s3.url}/{source}", tmp_path / "store", label=-1, storage_options=s3.options, quiet=True
        )

    run("raw/2.npy")
    for folder in ("copy", "moved"):
        s3.bucket.put(f"{s3.prefix}/{folder}/2.npy", raw / "2.npy")
    assert run("copy").skipped
    s3.bucket.delete(f"{s3.prefix}/raw/2.npy")
    assert run("moved").skipped and len(sw.open(tmp_path / "store").series) == 1


def test_labels_beside_the_sources(s3, raw, tmp_path):
    sources, common = f"{s3.url}/raw/*.npy", {"storage_options": s3.options, "quiet": True}
    for name, pattern in {
        "a": s3.url + "/labels/{stem}.npy",
        "b": "../labels/{stem}.npy",
        "c": "{dir}/../labels/{name}",
    }.items():
        ingest(sources, tmp_path / name, labels_from=pattern, **common)
        assert sw.open(tmp_path / name).class_counts == [20] * 5
    ingest(sources, tmp_path / "d", label_ranges=f"{s3.url}/ranges.csv", **common)
    assert sw.open(tmp_path / "d").class_counts == [93, 7]
    assert relabel(tmp_path / "d", "last", label=-1, **common) == [0, 1]


def test_a_source_that_changes_in_its_download_is_refused(s3, raw, tmp_path, monkeypatch):
    monkeypatch.setattr(urls, "_RANGE_BYTES", 300)

    def rewrite(request):
        if request.range:
            s3.bucket.put(f"{s3.prefix}/raw/2.npy", str(len(s3.requests)).encode() * 1000)

    s3.fault = rewrite
    with pytest.raises(sw.ShardwinError, match="changed while"):
        ingest(f"{s3.url}/raw/2.npy", tmp_path / "store", storage_options=s3.options, quiet=True)


@pytest.mark.parametrize("source", ["/nothing", "/raw/*.csv", "/ra"])
def test_a_source_that_is_not_there(s3, raw, tmp_path, source):
    with pytest.raises(sw.ShardwinError, match="does not exist or matches no file"):
        ingest(s3.url + source, tmp_path / "store", storage_options=s3.options)


def test_options_without_any_url_are_refused(s3, raw, tmp_path):
    with pytest.raises(sw.ShardwinError, match="for URLs"):
        ingest(raw, tmp_path / "store", storage_options=s3.options)
