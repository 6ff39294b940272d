"""Reading a store in a bucket, from servers good and bad."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import shardwin as sw
from shardwin.errors import DamagedStoreError
from shardwin.io.opening import open_storage
from tests.io.remote_tools import dataset, digest, epoch, launch, output_of
from tests.s3_proxy import FAULTS, answer, at_random
from tests.stores import positions, write_store


def rows(request):
    return "/features/c/" in request.path and request.range


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": "once"},
        {"memory": "1GB", "balance": "equal"},
        {"shuffle": "global", "balance": "equal"},
        {"shuffle": sw.Shuffle(per_visit=8), "balance": "equal"},
    ],
    ids=["rolling", "resident", "global", "revisits"],
)
@pytest.mark.usefixtures("whole_visits")
def test_batches_are_those_of_the_local_store(s3, s3_twins, codec, settings):
    folder, url = s3_twins[codec]
    remote, local = sw.open(url, storage_options=s3.options), sw.open(folder)
    assert epoch(remote, **settings) == epoch(local, **settings)
    np.testing.assert_array_equal(
        remote.split(0.3, 0.7, by="within")[0].stats().mean,
        local.split(0.3, 0.7, by="within")[0].stats().mean,
    )


@pytest.mark.parametrize(("delay", "share"), [(0.01, 0.03), (0, 0.2)])
@pytest.mark.parametrize("shuffle", [True, "once"])
def test_batches_are_identical_through_a_slow_and_faulty_proxy(s3, s3_twins, delay, share, shuffle):
    folder, url = s3_twins["none"]
    s3.delay, s3.fault = delay, at_random(share, seed=31)
    assert epoch(sw.open(url, storage_options=s3.options), shuffle=shuffle) == epoch(
        sw.open(folder), shuffle=shuffle
    )
    assert s3.faults and (delay or set(s3.faults) == set(FAULTS))


def test_neighbouring_chunks_are_one_request_and_small_shards_come_whole(s3, s3_twins):
    corpus = sw.open(s3_twins["none"][1], storage_options=s3.options)
    s3.requests.clear()
    corpus.read(0, 0, 32 * 256)
    of_shards = [request for request in s3.requests if "/c/" in request.path]
    assert [bool(rows(request)) for request in of_shards] == [False, True]  # The index, and 32 chunks.
    assert len(s3.requests) == 3  # And a page of the checksum table.
    epoch(corpus)
    labels = [request for request in s3.requests if "/labels/c/" in request.path]
    assert labels and not any(request.range for request in labels)


def test_many_reads_are_in_flight_and_concurrency_limits_them(s3, tmp_path):
    rows = np.zeros((2**18, 128), np.float32)
    url = s3.upload(write_store(tmp_path, [rows], chunk_rows=64, codec="lz4", chunks_per_shard=2048))
    peaks = []

    def slow_at_first(request):
        s3.delay = 0.05 * (len(s3.requests) < 40)

    s3.fault = slow_at_first
    for options in ({"concurrency": 2}, {}):
        corpus = sw.open(url, storage_options=s3.options | options)
        data = sw.WindowDataset(
            corpus, sw.Window(16, stride=512, target=None), 8, memory="100MB", shuffle="once"
        )
        s3.most_in_flight = 0
        s3.requests.clear()
        list(itertools.islice(data, 1))
        data.close()
        peaks.append(s3.most_in_flight)
    # A slow read may have a second request. The two shards' indexes alone could not make more than 4.
    assert peaks[0] <= 4 < peaks[1]


def test_the_global_order_has_many_windows_in_flight(s3, tmp_path):
    url = s3.upload(write_store(tmp_path, [np.zeros((2**17, 128), np.float32)], chunks_per_shard=4096))
    corpus = sw.open(url, storage_options=s3.options)
    together = threading.Barrier(9, timeout=60)
    arrivals = itertools.count()

    def hold_the_first_nine(request):
        if rows(request) and next(arrivals) < together.parties:
            together.wait()

    s3.fault = hold_the_first_nine
    with sw.WindowDataset(corpus, sw.Window(16, target=None), 16, memory="24MB") as data:
        next(iter(data))
    assert len({request.range for request in [r for r in s3.requests if rows(r)][:9]}) == 9
    assert not together.broken


def test_narrow_windows_share_requests(s3, tmp_path):
    x = positions(0, 1_000_000, 8)
    url = s3.upload(write_store(tmp_path, [x], chunk_rows=4096, chunks_per_shard=1024, codec="none"))
    corpus = sw.open(url, storage_options=s3.options)
    s3.requests.clear()
    batches = list(sw.WindowDataset(corpus, sw.Window(64, stride=400), 64, memory=x.nbytes // 10))
    got = np.concatenate(batches)
    np.testing.assert_array_equal(got, x[got[:, :1, 0].astype(int) + np.arange(64)])
    assert len(got) == 2_500 and len(s3.requests) < len(got) / 50


def test_an_unanswered_read_is_sent_again_without_waiting_for_its_time_out(s3, s3_twins):
    folder, url = s3_twins["none"]
    corpus = sw.open(url, storage_options=s3.options | {"timeout": 3600})
    s3.fault = lambda request: "stall" if rows(request) and not s3.faults else None
    np.testing.assert_array_equal(corpus.read(1), sw.open(folder).read(1))
    assert s3.faults == ["stall"]


@pytest.mark.parametrize("victim", [rows, lambda request: "bytes=-" in request.head], ids=["chunk", "index"])
def test_a_bit_flipped_on_the_way_is_read_again(s3, s3_twins, victim):
    folder, url = s3_twins["lz4"]
    corpus = sw.open(url, storage_options=s3.options)
    s3.fault = lambda request: "flip" if victim(request) and not s3.faults else None
    np.testing.assert_array_equal(corpus.read(1), sw.open(folder).read(1))
    assert s3.faults == ["flip"]


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (None, "is missing"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:-9], "cut short"),
        (lambda data: b"\xff" + data[1:], "fails its checksum"),
    ],
)
def test_damage_in_the_bucket_is_an_error(s3, tmp_path, damage, problem):
    write_store(tmp_path, [positions(0, 100)])
    (shard,) = tmp_path.glob("parts/*/features/c/0/0")
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    with pytest.raises(DamagedStoreError, match=problem):
        sw.open(s3.upload(tmp_path), storage_options=s3.options).read(0)


def test_an_outage_is_ridden_out(s3, s3_twins):
    folder, url = s3_twins["none"]
    corpus = sw.open(url, storage_options=s3.options)
    s3.fault = lambda request: "drop" if len(s3.faults) < 5 else None
    np.testing.assert_array_equal(corpus.read(0), sw.open(folder).read(0))
    assert len(s3.faults) == 5


@pytest.mark.parametrize("fault", ["refuse", "stall", "fail", "cut"])
def test_a_server_that_stays_down_is_an_error(s3, s3_twins, fault):
    corpus = sw.open(s3_twins["none"][1], storage_options=s3.options | {"retry_seconds": 0.3, "timeout": 0.5})
    batches = iter(dataset(corpus))
    next(batches)
    s3.close() if fault == "refuse" else setattr(s3, "fault", lambda request: fault)
    with pytest.raises(sw.ShardwinError, match=r"Cannot read parts/.* times in .*retry_seconds") as caught:
        list(batches)
    assert not isinstance(caught.value, DamagedStoreError)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("fault", ["stall", "fail"])
def test_closing_does_not_wait_for_a_dead_server(s3, s3_twins, fault):
    corpus = sw.open(
        s3_twins["none"][1], storage_options=s3.options | {"retry_seconds": 3600, "timeout": 3600}
    )
    # In order, the first batch needs the first rows alone, and reading ahead meets the dead server.
    data = dataset(corpus, shuffle=False)
    s3.fault = lambda request: fault if rows(request) and request.range[0] > 250_000 else None
    batches = iter(data)
    next(batches)
    wait_for(lambda: s3.faults)
    data.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardwin-task")]


def test_ctrl_c_ends_a_process_that_waits_for_a_dead_server(s3, s3_twins):
    s3.fault = lambda request: "stall" if rows(request) else None
    code = """
import signal; signal.signal(signal.SIGINT, signal.default_int_handler)
from tests.io.remote_tools import epoch
try:
    epoch(sw.open(arguments[0], storage_options=arguments[1]))
except KeyboardInterrupt:
    print("interrupted")
"""
    process = launch(code, s3_twins["none"][1], s3.options | {"retry_seconds": 3600, "timeout": 3600})
    wait_for(lambda: s3.faults or process.has_ended())
    os.kill(process.pid, signal.SIGINT)
    assert output_of(process, 30) == "interrupted\n"


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_read_after_the_parent_has_and_it_goes_on(s3, s3_twins, context):
    folder, url = s3_twins["none"]
    corpus, local = sw.open(url, storage_options=s3.options), sw.open(folder)

    def through_workers(corpus, context):
        data = dataset(corpus, memory="8MB")
        workers = 2 if context == "fork" else 1
        return digest(
            DataLoader(data, None, num_workers=workers, multiprocessing_context=context, timeout=120)
        )

    expected = through_workers(local, "fork") if context == "fork" else epoch(local, memory="8MB")
    assert through_workers(corpus, context) == expected
    assert epoch(corpus) == epoch(local)


@pytest.mark.parametrize("python", ["as built", "without memfd_create"])
def test_a_fork_of_a_fork_reads_too(s3, s3_twins, python):
    code = """
import os, signal
if arguments[2] == "without memfd_create":
    vars(os).pop("memfd_create", None)
corpus = sw.open(arguments[0], storage_options=arguments[1])
def generations(left):
    signal.alarm(60)
    corpus.read(left)
    if left and (child := os.fork()):
        assert os.waitpid(child, 0)[1] == 0
    elif left:
        generations(left - 1)
        os._exit(0)
    print(int(corpus.read(left)[0, 0]), flush=True)
generations(2)
"""
    process = launch(code, s3_twins["none"][1], s3.options, python)
    assert output_of(process).split() == ["0", "100000", "200000"]


def test_what_is_not_there_is_named(s3):
    with pytest.raises(sw.ShardwinError, match=f"no shardwin store at {s3.url}"):
        sw.open(s3.url, storage_options=s3.options)
    with pytest.raises(sw.ShardwinError, match=r"NoSuchBucket.*create the bucket"):
        sw.open("s3://mistyped/corpus", storage_options=s3.options)


@pytest.mark.parametrize(("status", "remedy"), [(403, "credentials"), (400, "region")])
def test_a_refusal_is_not_repeated(s3, status, remedy):
    s3.fault = lambda request: answer(status, "Refused")
    with pytest.raises(sw.ShardwinError, match=f"{status}.*{remedy}"):
        sw.open(s3.url, storage_options=s3.options)
    assert len(s3.requests) == 1


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("ftp://bucket/a", {}, "not supported"),
        ("s3://", {}, "BUCKET/PATH"),
        ("s3://bucket/a/../b", {}, "Simplify"),
        (Path("s3://bucket/a"), {}, "as a str"),
        ("s3://bucket/a", {"timeout": 0}, "positive number"),
        ("s3://bucket/a", {"retry_seconds": "long"}, "positive number"),
        ("s3://bucket/a", {"concurrency": 0}, "whole number"),
        ("s3://bucket/a", {"retry_config": {}}, "retry_seconds"),
        ("s3://bucket/a", {"secret": "xyzzy"}, "'secret' is not valid.*secret_access_key"),
    ],
)
def test_bad_urls_and_options(s3, url, options, message):
    with pytest.raises(sw.ShardwinError, match=message):
        sw.open(url, storage_options=s3.options | options)
    assert not s3.requests


def test_the_environment_can_configure_it_all(s3, s3_twins, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", s3.endpoint)
    with pytest.raises(sw.ShardwinError, match="no credentials"):
        sw.open(s3_twins["none"][1])
    assert not s3.requests
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3.options["access_key_id"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.options["secret_access_key"])
    assert sw.open(s3_twins["none"][1]).rows == 48_000


def test_paths_are_taken_literally(s3):
    storage = open_storage(f"{s3.url}/my data%20#é/", s3.options)
    with storage.create("a/b") as file:
        file.write(b"0123456789")
    buffers = [bytearray(3), bytearray(9)]
    assert storage.read_into("a/b", 2, [memoryview(buffer) for buffer in buffers]) == 8
    assert buffers == [b"234", b"56789\0\0\0\0"]
    assert storage.read_into("a/b", 99, [memoryview(buffers[0])]) == 0
    assert (storage.list(""), storage.list("a"), storage.list("b")) == (["a"], ["b"], [])
    storage.delete("a")
    assert storage.list("") == []
