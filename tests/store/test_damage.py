"""Whatever happens to a store's files, reading it gives a ShardwinError or the right data."""

import io
import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwin as sw
from shardwin.ingest import verify
from shardwin.store.checksum import crc32c, json_checksum
from tests.ingest.helpers import assert_same, contents, ingested, recording, refusal, write


@pytest.fixture(params=["none", "lz4"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.setattr("shardwin.ingest.plan.catalog.ALONE_FROM_BYTES", 0)
    for number in range(3):
        write(tmp_path / f"raw/{number}.npy", recording(number))
    ingested(tmp_path / "raw", tmp_path / "store", label=-1, chunk_rows=8, codec=request.param)
    return tmp_path / "store"


def key_files(store):
    manifest = json.loads((store / "zarr.json").read_text())["attributes"]["shardwin"]
    part = store / contents(store).parts[1]
    return {
        "manifest": store / "zarr.json",
        "index": store / "index" / manifest["segments"][0]["name"] / "c/0",
        "features": part / "c/0/0",
        "labels": part.parent / "labels/c/0",
    }


def flipped(data, place, bit=0):
    return data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]


DAMAGE = {
    "flipped": lambda path: path.write_bytes(
        flipped(path.read_bytes(), 80 if path.name == "zarr.json" else 20)
    ),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["manifest", "index", "features", "labels"])
def test_damage_is_an_error_and_is_repaired(tmp_path, store, file, damage):
    before = contents(store)
    DAMAGE[damage](key_files(store)[file])
    with pytest.raises(sw.ShardwinError, match="damaged"):
        list(sw.WindowDataset(sw.open(store), 4, 16))
    with pytest.raises(sw.ShardwinError, match="damaged") as caught:
        verify(store)
    named = [number for number in range(3) if f"raw/{number}.npy" in str(caught.value)]
    assert named == ([] if file in ("manifest", "index") else [1])
    after = ingested(tmp_path / "raw/1.npy", store, repair=True)
    assert_same(after, before)
    assert after.parts[::2] == before.parts[::2]
    assert verify(store).complete


def test_verify_sees_a_shard_in_the_wrong_place_and_lost_metadata(store):
    first, second, third = (store / path for path in contents(store).parts)
    shutil.copy(first / "c/0/0", second / "c/0/0")
    (third / "zarr.json").unlink()
    with pytest.raises(sw.ShardwinError, match=r"(?s)not those that were written.*zarr.json is missing"):
        verify(store)


def test_a_repair_does_not_take_in_changed_rows(tmp_path, store):
    key_files(store)["features"].unlink()
    write(tmp_path / "raw/1.npy", recording(5))
    assert "--replace" in refusal(tmp_path / "raw", store, repair=True)


def read_or_refuse(store, right):
    try:
        got = contents(store)
    except sw.ShardwinError:
        return False
    assert_same(got, right)
    return True


@st.composite
def mutants(draw, data):
    # The tail is where a shard has its index.
    place = draw(st.integers(0, len(data) - 1) | st.integers(max(len(data) - 84, 0), len(data) - 1))
    head, tail = data[:place], data[place:]
    return draw(
        st.one_of(
            st.integers(0, 7).map(lambda bit: flipped(data, place, bit)),
            st.just(head),
            st.binary(min_size=3, max_size=3).map(lambda extra: head + extra + tail),
            st.integers(1, 16).map(lambda lost: head + tail[lost:]),
            st.just(head + bytes(8) + tail[8:]),
        )
    )


@pytest.mark.parametrize("file", ["manifest", "index", "features", "labels"])
def test_random_mutations(store, file):
    right = contents(store)
    path = key_files(store)[file]
    survived = []

    @settings(max_examples=150)
    @given(mutants(path.read_bytes()))
    def read(mutant):
        path.write_bytes(mutant)
        survived.append(read_or_refuse(store, right))

    read()
    assert sum(survived) < len(survived) / 3


def test_a_shard_index_that_is_wrong_under_a_right_checksum(store):
    right = contents(store)
    path = key_files(store)["features"]
    data = path.read_bytes()
    sound = np.frombuffer(data[-84:-4], "<u8")

    @settings(max_examples=150)
    @given(st.integers(0, 9), st.sampled_from([*sound.tolist(), 1, 4, 2**40, 2**63, 2**64 - 1]))
    def read(place, value):
        table = sound.copy()
        table[place] = value
        path.write_bytes(data[:-84] + table.tobytes() + crc32c(table.tobytes()).to_bytes(4, "little"))
        read_or_refuse(store, right)

    read()


def edit_manifest(store, change):
    document = json.loads((store / "zarr.json").read_text())
    body = document["attributes"]["shardwin"]
    del body["checksum"]
    change(body)
    body["checksum"] = json_checksum(body)
    (store / "zarr.json").write_text(json.dumps(document))


def test_a_manifest_that_makes_no_sense_under_a_right_checksum(store):
    right, data = contents(store), (store / "zarr.json").read_bytes()
    for name in ("dtype", "chunk_rows", "block_rows", "codec", "chunks_per_shard", "columns", "label_sets"):
        for value in (None, -1, 0, 2**70, 0.5, "O", {"a": 1}, [[]]):
            edit_manifest(store, lambda body, new={name: value}: body["schema"].update(new))
            assert not read_or_refuse(store, right), (name, value)
            (store / "zarr.json").write_bytes(data)


def test_no_path_leads_out_of_the_store(store):
    path = key_files(store)["index"]
    tables = dict(np.load(io.BytesIO(path.read_bytes()[:-4])))
    tables["records"] = np.frombuffer(
        tables["records"].tobytes().replace(b'"parts/', b'"parts/../../'), np.uint8
    )
    np.savez(file := io.BytesIO(), **tables)
    checksum = crc32c(file.getvalue())
    path.write_bytes(file.getvalue() + checksum.to_bytes(4, "little"))
    edit_manifest(store, lambda body: body["segments"][0].update(checksum=checksum))
    with pytest.raises(sw.ShardwinError, match="outside parts/"):
        sw.open(store)
    edit_manifest(store, lambda body: body["segments"][0].update(name="../.."))
    with pytest.raises(sw.ShardwinError, match="outside index/"):
        sw.open(store)


def test_a_newer_format_is_refused(tmp_path, store):
    edit_manifest(store, lambda body: body.update(format=3))
    with pytest.raises(sw.ShardwinError, match=r"format version 3.*Upgrade"):
        sw.open(store)
    assert "Upgrade" in refusal(tmp_path / "raw", store, repair=True)
