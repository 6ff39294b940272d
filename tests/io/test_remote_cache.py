"""The local disk cache of a store in a bucket."""

import fcntl
import logging
import os
import shutil

import numpy as np
import pytest

import shardwin as sw
from shardwin.io import cache as cache_module
from tests.io.remote_tools import epoch, feature_bytes, launch, output_of
from tests.stores import positions, write_store

READER = """
import numpy as np
folder, url, options, cache, size, seed = arguments
local, corpus = sw.open(folder), sw.open(url, storage_options=options, cache=cache, cache_size=size)
rng = np.random.default_rng(seed)
for series, start in zip(rng.integers(4, size=60).tolist(), rng.integers(11_000, size=60).tolist()):
    assert np.array_equal(corpus.read(series, start, start + 1000), local.read(series, start, start + 1000))
"""


def entries(cache):
    return sorted(cache.rglob("parts~*"))


def disk_bytes(cache):
    return sum(file.stat().st_blocks * 512 for file in entries(cache))


@pytest.fixture
def cached(s3, tmp_path):
    def open_(url, size="1GB"):
        return sw.open(url, storage_options=s3.options, cache=tmp_path / "cache", cache_size=size)

    return open_


@pytest.mark.parametrize("codec", ["none", "lz4"])
def test_a_later_run_reads_nothing_but_the_manifest_and_the_index(s3, s3_twins, cached, codec):
    folder, url = s3_twins[codec]
    assert epoch(cached(url)) == epoch(sw.open(folder))
    assert feature_bytes(s3) > 0
    assert epoch(cached(url), 1) == epoch(sw.open(folder), 1)
    assert not [request for request in s3.requests if "/parts/" in request.path]


def test_a_cache_of_half_the_corpus_serves_half_of_every_epoch(s3, s3_twins, cached, tmp_path):
    folder, url = s3_twins["none"]
    epoch(sw.open(url, storage_options=s3.options), shuffle="once")
    uncached, half = feature_bytes(s3), 48_000 * 128 // 2
    for number in range(3):
        assert epoch(cached(url, half), number, shuffle="once") == epoch(
            sw.open(folder), number, shuffle="once"
        )
        assert 0.9 * half < disk_bytes(tmp_path) <= half
        assert feature_bytes(s3) < 0.67 * uncached or number == 0


def test_processes_share_one_limit(s3, s3_twins, tmp_path):
    readers = [launch(READER, *s3_twins["none"], s3.options, tmp_path, 2_000_000, seed) for seed in range(3)]
    for reader in readers:
        output_of(reader)
    assert 1_800_000 < disk_bytes(tmp_path) <= 2_000_000


def test_a_kill_in_the_middle_of_a_write_leaves_a_sound_cache(s3, s3_twins, cached, tmp_path):
    folder, url = s3_twins["none"]
    dying = """
import os, signal
writes, write = [], os.pwritev
def half(file, buffers, offset):
    writes.append(offset)
    if len(writes) == 20:
        write(file, [buffers[0][:100]], offset)
        os.kill(os.getpid(), signal.SIGKILL)
    return write(file, buffers, offset)
os.pwritev = half
"""
    assert launch(dying + READER, folder, url, s3.options, tmp_path / "cache", "1GB", 0).finish(60)[0] == -9
    assert entries(tmp_path)
    assert epoch(cached(url)) == epoch(sw.open(folder))
    feature_bytes(s3)
    assert epoch(cached(url)) == epoch(sw.open(folder))
    assert feature_bytes(s3) == 0


@pytest.mark.parametrize("codec", ["none", "lz4"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:4100] + bytes([data[4100] ^ 1]) + data[4101:],
        lambda data: data[:4200],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: b"\1" * len(data),
    ],
    ids=["flipped", "cut", "zeros", "rubbish"],
)
def test_damaged_entries_are_replaced(s3, s3_twins, cached, tmp_path, codec, damage):
    folder, url = s3_twins[codec]
    cached(url).read(2)
    for file in entries(tmp_path):
        file.write_bytes(damage(file.read_bytes()))
    for asks_the_server in (True, False):
        feature_bytes(s3)
        np.testing.assert_array_equal(cached(url).read(2), sw.open(folder).read(2))
        assert bool(feature_bytes(s3)) == asks_the_server


def test_damage_from_the_server_is_not_kept(s3, s3_twins, cached):
    folder, url = s3_twins["lz4"]
    s3.fault = lambda request: "flip" if request.range else None
    with pytest.raises(sw.ShardwinError, match="checksum"):
        cached(url).read(0, 11_000)
    s3.fault = lambda request: None
    np.testing.assert_array_equal(cached(url).read(0), sw.open(folder).read(0))


def test_another_store_at_the_same_url_replaces_the_old_one(s3, cached, tmp_path):
    for series in (1, 2):
        s3.upload(write_store(tmp_path / str(series), [positions(series, 100)]))
        np.testing.assert_array_equal(cached(s3.url).read(0), positions(series, 100))
        (part,) = (path.name for path in (tmp_path / str(series) / "parts").iterdir() if path.is_dir())
        assert {file.name.split("~")[1] for file in entries(tmp_path)} == {part}


def test_a_store_that_is_not_open_makes_way_and_an_open_one_does_not(s3, s3_twins, cached, tmp_path):
    output_of(launch(READER, *s3_twins["lz4"], s3.options, tmp_path / "cache", 2_000_000, 0))
    idle = set(entries(tmp_path))
    epoch(cached(s3_twins["none"][1], 2_000_000))
    kept = set(entries(tmp_path))
    assert idle and kept and not idle & kept
    output_of(launch(READER, *s3_twins["lz4"], s3.options, tmp_path / "cache", 2_000_000, 0))
    assert kept <= set(entries(tmp_path)) and disk_bytes(tmp_path) <= 2_000_000


def test_a_smaller_limit_shrinks_it_and_spares_other_files(s3_twins, cached, tmp_path):
    epoch(cached(s3_twins["none"][1]))
    (tmp_path / "cache" / "mine.txt").write_text("mine")
    cached(s3_twins["none"][1], "2MB")
    assert 0 < disk_bytes(tmp_path) <= 2_000_000 and (tmp_path / "cache" / "mine.txt").exists()


def test_it_may_be_deleted_in_a_run(s3_twins, cached, tmp_path):
    folder, url = s3_twins["none"]
    corpus = cached(url)
    corpus.read(0)
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(corpus.read(0), sw.open(folder).read(0))
    assert entries(tmp_path)


@pytest.mark.parametrize("trouble", ["full", "locked"])
def test_a_cache_that_cannot_be_written_is_passed_by(
    s3_twins, cached, tmp_path, monkeypatch, caplog, trouble
):
    folder, url = s3_twins["none"]
    corpus = cached(url)
    monkeypatch.setattr(cache_module, "_LOCK_SECONDS", 0.05)
    with next(tmp_path.rglob("usage")).open() as ledger, caplog.at_level(logging.WARNING):
        if trouble == "full":
            monkeypatch.setattr(os, "pwritev", lambda *arguments: 0)
        else:
            fcntl.flock(ledger, fcntl.LOCK_EX)
        assert epoch(corpus) == epoch(sw.open(folder))
    assert caplog.text.count("cannot be written") == 1


def test_bad_settings(s3, s3_twins, tmp_path):
    folder, url = s3_twins["none"]
    (tmp_path / "file").touch()
    for settings, message in [
        ({"cache": tmp_path}, "folder and a limit"),
        ({"cache_size": "1GB"}, "folder and a limit"),
        ({"cache": tmp_path, "cache_size": "much"}, "cache_size must be"),
        ({"cache": tmp_path, "cache_size": 500}, "counts bytes"),
        ({"cache": tmp_path / "file", "cache_size": "1GB"}, "writable folder"),
    ]:
        with pytest.raises(sw.ShardwinError, match=message):
            sw.open(url, storage_options=s3.options, **settings)
    with pytest.raises(sw.ShardwinError, match="is for URLs"):
        sw.open(folder, cache=tmp_path, cache_size="1GB")
