"""What some providers' buckets do unlike the others, imitated by the proxy."""

import re
import time
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import gc, ingest, relabel, verify
from shardwin.io import bucket, cache, lease
from shardwin.io.opening import open_storage
from shardwin.store.write.writer import open_writer
from tests.ingest.helpers import recording, write
from tests.s3_proxy import answer


@pytest.fixture
def raw(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.ALONE_FROM_BYTES", 0)
    return [write(tmp_path / f"{number}.npy", recording(number)) for number in range(2)]


@pytest.fixture
def usual(s3):
    return {"storage_options": s3.options, "quiet": True}


def assert_holds_both(s3):
    corpus = sw.open(s3.url, storage_options=s3.options)
    assert [corpus.read(number).tolist() for number in (0, 1)] == [
        recording(n)[:, :2].tolist() for n in (0, 1)
    ]
    assert verify(s3.url, storage_options=s3.options, quiet=True).complete


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(bucket, "_BRIEF_SECONDS", 0.001)


def fail_at_first(s3, fault):
    s3.faults.clear()
    s3.fault = lambda request: fault if len(s3.faults) < 3 else None


@pytest.mark.parametrize(
    "fault", [answer(503, "SlowDown"), answer(429, "TooManyRequests")], ids=["503", "429"]
)
def test_a_server_that_asks_the_first_request_to_wait_is_waited_for(s3, s3_twins, impatient, fault):
    fail_at_first(s3, fault)
    assert sw.open(s3_twins["none"][1], storage_options=s3.options).rows == 48_000
    assert len(s3.faults) == 3


def test_a_server_that_has_never_answered_is_waited_for_as_advised(s3, s3_twins, impatient):
    fail_at_first(s3, "drop")
    with pytest.raises(sw.ShardwinError, match="wait longer with the storage option retry_seconds"):
        sw.open(s3_twins["none"][1], storage_options=s3.options)
    fail_at_first(s3, "drop")
    assert sw.open(s3_twins["none"][1], storage_options=s3.options | {"retry_seconds": 60}).rows == 48_000


def test_a_server_that_was_given_up_is_not_waited_for_again_at_once(s3, impatient):
    storage = open_storage(s3.url, s3.options | {"retry_seconds": 0.3})
    s3.fault = lambda request: "fail"
    with pytest.raises(OSError, match="SlowDown"):
        storage.read("a")
    fail_at_first(s3, "fail")
    with pytest.raises(OSError, match="SlowDown"):
        storage.read("a")


def test_a_server_that_takes_only_etags_without_quotes(s3, raw, usual):
    s3.fault = lambda request: answer(412, "PreconditionFailed") if 'if-match: "' in request.head else None
    for source in raw:
        ingest(source, s3.url, label=-1, **usual)
    assert s3.faults
    assert_holds_both(s3)


def test_a_server_that_refuses_every_etag_is_named_before_anything_is_written(s3, raw, usual):
    s3.fault = lambda request: answer(412, "PreconditionFailed") if "if-match:" in request.head else None
    with pytest.raises(sw.ShardwinError, match=r"refuses conditional writes that are right.*local folder"):
        ingest(raw, s3.url, label=-1, **usual)
    assert not s3.bucket.list(s3.prefix).collect()


def test_empty_folders_that_cannot_be_deleted_are_ignored(s3, raw, usual):
    """Azure with a hierarchical namespace keeps the folders of a killed writer once their files are deleted."""
    ingest(raw[0], s3.url, label=-1, **usual)
    empty = [f"{s3.prefix}/{name}" for name in ("parts/0123456789abcdef", "index/99-0123abcd", "versions/99")]
    listed = set()

    def azure(request):
        if request.method in ("DELETE", "POST"):
            named = [urlsplit(request.path).path, *re.findall("<Key>(.*?)</Key>", request.body.decode())]
            is_folder = any(name.endswith(tuple(empty)) for name in named)
            return answer(409, "DirectoryIsNotEmpty") if is_folder else None
        query = parse_qs(urlsplit(request.path).query)
        folder = query.get("prefix", [""])[0].rstrip("/")
        ghosts = [path for path in empty if path.rpartition("/")[0] == folder]
        if "delimiter" not in query or not ghosts:
            return None
        listed.update(ghosts)
        found = s3.bucket.list_with_delimiter(folder)["common_prefixes"] + ghosts
        entries = "".join(f"<CommonPrefixes><Prefix>{path}/</Prefix></CommonPrefixes>" for path in found)
        body = f"<ListBucketResult>{entries}</ListBucketResult>"
        return f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    s3.fault = azure
    ingest(raw, s3.url, label=-1, **usual)
    assert gc(s3.url, keep=1, **usual).bytes > 0 == gc(s3.url, keep=1, **usual).bytes
    assert_holds_both(s3)
    assert listed == set(empty)


def lock_writes(s3):
    requests, s3.requests = s3.requests, []
    return sum(request.method == "PUT" and request.path.endswith("/writer.lock") for request in requests)


def test_the_lock_is_written_by_time_and_not_for_each_change(s3, raw, usual, monkeypatch):
    """GCS allows one write of an object a second."""
    monkeypatch.setattr(lease, "LEASE_SECONDS", 3600)
    ingest(raw, s3.url, label=-1, **usual)
    assert lock_writes(s3) == 1
    relabel(s3.url, "odd", function=lambda series: np.arange(series.rows) % 2, **usual)
    assert lock_writes(s3) == 1
    assert gc(s3.url, keep=1, **usual).bytes > 0
    assert lock_writes(s3) == 1


def test_a_writer_that_has_stalled_renews_its_lock_before_a_change(s3, monkeypatch):
    storage = open_storage(s3.url, s3.options)
    with open_writer(storage), monkeypatch.context() as patch:
        lock_writes(s3)
        clock = time.monotonic
        patch.setattr("shardwin.io.lock.time.monotonic", lambda: clock() + lease.LEASE_SECONDS / 2)
        storage.replace("a", b"1")
        storage.replace("a", b"2")
        assert lock_writes(s3) == 1


@pytest.mark.parametrize("in_place", [True, False])
def test_a_hit_in_the_cache_takes_no_lock(s3, raw, usual, tmp_path, monkeypatch, in_place):
    s3.bucket.put(f"{s3.prefix}/0.npy", raw[0])
    ingest(f"{s3.url}/0.npy", f"{s3.url}/store", label=-1, in_place=in_place, **usual)
    corpus = sw.open(
        f"{s3.url}/store", storage_options=s3.options, cache=tmp_path / "cache", cache_size="1MB"
    )
    locks = []
    try_lock = cache.try_lock
    monkeypatch.setattr(cache, "try_lock", lambda file: locks.append(file) or try_lock(file))
    corpus.read(0)
    assert locks
    locks.clear()
    s3.requests.clear()
    assert corpus.read(0).tolist() == recording(0)[:, :2].tolist()
    assert not locks and not s3.requests
