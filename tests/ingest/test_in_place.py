"""A store that reads its features from the sources gives what a copied one gives, or an error."""

import json
import os
import resource
import shutil
import zipfile
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import torch
import zarr

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import gc, ingest, materialize, relabel, remove, repair, verify
from tests.ingest.helpers import (
    advised,
    assert_same,
    contents,
    files_of,
    flip_a_bit,
    ingested,
    recording,
    refusal,
    warned,
    windows_of,
    write,
)
from tests.runs import dataset, plain
from tests.stores import bursts, positions

pytestmark = pytest.mark.usefixtures("unsynced")

X = positions(1, 700, 40)
Y = bursts(np.random.default_rng(0), 700)
TABLE = np.c_[X, Y].astype(np.float32)
LAST = {"label": -1}
KEYED = {"label": "y"}


def saved(content, **options):
    return lambda path: torch.save(content, path, **options)


def npy(array):
    return lambda path: write(path, array)


LAYOUTS = {
    "tensor.pth": (saved(torch.tensor(TABLE)), LAST),
    "dict.pth": (saved({"y": torch.tensor(Y), "x": torch.tensor(X)}), KEYED),
    "tuple.pth": (saved((torch.tensor(X), torch.tensor(Y))), {"label": "1"}),
    "legacy.pth": (saved(torch.tensor(TABLE), _use_new_zipfile_serialization=False), LAST),
    "view.pth": (saved({"x": (whole := torch.tensor(TABLE))[5:-3, 2:30], "y": whole[5:-3, -1]}), KEYED),
    "narrow view.pth": (saved({"x": whole[::2, 3:12:4], "y": whole[::2, -1]}), KEYED),
    "half.pth": (saved({"x": torch.tensor(X % 999).half(), "y": torch.tensor(Y)}), KEYED),
    "a.safetensors": (
        lambda path: safetensors.torch.save_file({"x": torch.tensor(X), "y": torch.tensor(Y)}, path),
        KEYED,
    ),
    "first.npy": (npy(np.c_[Y, X]), {"label": 0}),
    "middle.npy": (npy(np.c_[X[:, :7], Y - 1, X[:, 7:]]), {"label": 7, "drop": [0, 20], "targets": 9}),
    "chosen.npy": (npy(TABLE), {"label": -1, "features": [30, 4, 5], "time": 0}),
    "one column.npy": (npy(X[:, 0].astype(np.int32)), {}),
    "one row.npy": (npy(TABLE[:1]), LAST),
    "channels.npy": (npy(TABLE.T), {"label": -1, "transpose": True}),
    "ids.npy": (npy(np.c_[9 - np.arange(700) // 250, TABLE]), {"label": -1, "series": 0}),
    "gaps.npy": (npy(np.where(TABLE % 97 == 5, np.nan, TABLE)), LAST),
    "plain.npz": (lambda path: np.savez(path, x=X, y=Y), KEYED),
}


@pytest.mark.parametrize("reader", ["compiled", "plain"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_it_has_what_a_copy_has(tmp_path, out, name, reader, request):
    save, flags = LAYOUTS[name]
    save(source := tmp_path / name)
    if reader == "plain":
        request.getfixturevalue("plain_reader")
        request.getfixturevalue("small_batches")
    before = source.read_bytes(), source.stat().st_mtime_ns
    copy = ingested(source, tmp_path / "copy", chunk_rows=256, **flags)
    assert_same(ingested(source, out, in_place=True, chunk_rows=256, **flags), copy)
    window = sw.Window(min(copy.rows[0], 5), stride=13, nan="drop")
    expected = windows_of(sw.open(tmp_path / "copy"), window)
    for options in ({"shuffle": "global", "memory": "600kB"}, {}):
        assert windows_of(sw.open(out), window, **options) == expected
    np.testing.assert_allclose(sw.open(out).stats().mean, sw.open(tmp_path / "copy").stats().mean)
    assert verify(out, quiet=True).complete and not list(out.glob("parts/*/features/c"))
    assert (source.read_bytes(), source.stat().st_mtime_ns) == before


@pytest.fixture
def raw(tmp_path):
    """Its files share one part, unless `part_per_file` is used."""
    rng = np.random.default_rng(7)
    for number, rows in enumerate((2100, 700, 1500, 11, 3001)):
        table = np.c_[positions(number, rows, 32), bursts(rng, rows, (0.06, 0.04))]
        write(tmp_path / f"home/raw/{number}.npy", table.astype(np.float32))
    return tmp_path / "home/raw"


def indexed(raw, store=None, **options):
    store = store or raw.parent / "index.zarr"
    ingest(raw, store, label=-1, chunk_rows=64, quiet=True, **{"in_place": True} | options)
    return store


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("name", ["tensor.pth", "dict.pth"])
def test_the_compiled_reader_needs_no_help_and_misses_no_change(tmp_path, out, name, direct, monkeypatch):
    pytest.importorskip("shardwin.native._engine")
    monkeypatch.setattr("shardwin.store.read.snapshot.outgrows_page_cache", lambda size: direct)
    save, flags = LAYOUTS[name]
    save(source := tmp_path / name)
    ingest(source, out, in_place=True, chunk_rows=64, quiet=True, **flags)
    read = partial(windows_of, sw.open(out), sw.Window(10, stride=10), memory="300kB", shuffle="global")
    with monkeypatch.context() as patch:
        patch.setattr("shardwin.store.linked_array.LinkedArray.read", None)
        assert b"".join(x for _, (x, _) in sorted(read().items())) == X.tobytes()
    content = source.read_bytes()
    flip_a_bit(source, content.index(X[650].tobytes()))
    with pytest.raises(sw.ShardwinError, match="among its rows 640 to"):
        read()
    source.write_bytes(content + b"\0")
    with pytest.raises(sw.ShardwinError, match=f"and had {len(content):,}"):
        read()


def test_the_index_of_the_reference_rows_is_under_half_a_percent(tmp_path, out):
    rng = np.random.default_rng(0)
    table = np.c_[rng.random((40_000, 200), np.float32), bursts(rng, 40_000, length=275)].astype(np.float32)
    source = write(tmp_path / "a.npy", table)
    report = ingest(source, out, label=-1, in_place=True, quiet=True)
    assert (
        report.bytes
        < sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
        < table.nbytes / 200
    )


def test_no_file_is_kept_open(tmp_path, out):
    for number in range(300):
        write(tmp_path / f"raw/{number}.npy", recording(number, 4))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/dev/fd"))) + 60, limits[1]))
    try:
        assert len(windows_of(sw.open(indexed(tmp_path / "raw", out)), 4)) == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def deflated(path):
    torch.save(torch.tensor(TABLE), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize(
    ("name", "save", "flags", "reason"),
    [
        ("a.pth", deflated, LAST, "compressed"),
        ("a.npz", lambda path: np.savez_compressed(path, x=X, y=Y), KEYED, "compressed"),
        ("a.npy", npy(np.asfortranarray(TABLE)), LAST, "column-major"),
        ("a.pth", saved(torch.tensor(TABLE.T.copy()).T), LAST, "column-major"),
        ("a.npy", npy(TABLE.astype(">f4")), LAST, "big-endian"),
        ("a.pth", saved(torch.tensor(X).bfloat16()), {}, "bfloat16"),
        ("a.npy", npy(TABLE), {"label": -1, "dtype": "float64"}, "converted"),
        ("a.npy", npy(TABLE), {"label": -1, "missing": -1}, "--missing"),
        ("a.pth", saved({"a": torch.tensor(X), "b": torch.tensor(X)}), {}, "one array"),
        ("a.pth", saved({"x": X}), {}, "plain rows"),
        ("a.npy", npy(np.c_[np.arange(700) % 2, X]), {"series": 0}, "lie apart"),
        ("a b.csv", lambda path: write(path, "a,y\n1,2\n"), KEYED, "text"),
    ],
)
def test_a_refusal_has_the_reason_and_the_command_that_copies(tmp_path, out, name, save, flags, reason):
    save(source := tmp_path / name)
    message = refusal(source, out, in_place=True, **flags)
    assert "cannot be read in place" in message and reason in message
    assert main([*advised(message, "ingest"), "-q"]) == 0
    copy = ingested(source, tmp_path / "copy", **flags)
    np.testing.assert_array_equal(contents(out).x, copy.x)
    assert contents(out).labels == copy.labels


def test_appends_stay_in_place_beside_a_copied_source(raw, capsys):
    store = indexed(raw)
    write(raw / "5.npy", np.asfortranarray(np.ones((9, 33), np.float32)))
    assert main(advised(refusal(raw, store), "ingest")) == 0
    write(raw / "6.npy", np.zeros((9, 33), np.float32))
    assert_same(ingested(raw, store), ingested(raw, raw.parent / "copy", label=-1, chunk_rows=64))
    warned("materialize", raw, store, in_place=False)
    warned("copied already", raw, store, in_place=True)
    capsys.readouterr()
    main(["info", str(store), "--json"])
    assert json.loads(capsys.readouterr().out)["sources_in_place"] == 6


HARMS = {
    "one bit": (lambda path: flip_a_bit(path, 50_000), "has changed"),
    "a label's bit": (lambda path: flip_a_bit(path, path.stat().st_size - 4), "has changed"),
    "shrunk": (lambda path: os.truncate(path, path.stat().st_size - 1), "has changed"),
    "gone": (lambda path: path.unlink(), "is gone"),
    "swapped": (lambda path: write(path, np.load(path)[::-1]), "has changed"),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_source_that_is_not_what_it_was_is_an_error_that_names_it(raw, harm):
    corpus = sw.open(store := indexed(raw))
    assert plain(dataset(corpus))
    act, words = HARMS[harm]
    act(raw / "2.npy")
    for shuffle in (True, "global"):
        with pytest.raises(sw.ShardwinError, match=f"raw/2.npy {words}"):
            plain(dataset(corpus, shuffle=shuffle, balance=None))
    with pytest.raises(sw.ShardwinError, match=f"raw/2.npy {words}"):
        corpus.read("2.npy")
    np.testing.assert_array_equal(corpus.read("1.npy"), positions(1, 700, 32))
    (raw / "4.npy").unlink()
    with pytest.raises(sw.ShardwinError, match=rf"(?s)raw/2.npy {words}.*raw/4.npy is gone"):
        verify(store, quiet=True)
    assert verify(store, series="1.npy", quiet=True).complete


def test_verify_sees_a_bit_outside_the_features(tmp_path, out):
    torch.save({"x": torch.tensor(X), "y": torch.tensor(Y)}, source := tmp_path / "a.pth")
    ingest(source, out, label="y", in_place=True, quiet=True)
    flip_a_bit(source, source.read_bytes().index(Y.tobytes()))
    with pytest.raises(sw.ShardwinError, match=r"a\.pth has changed"):
        verify(out, quiet=True)


@pytest.mark.parametrize("named", ["", "2.npy"])
def test_replace_takes_a_change_that_only_the_checksums_show(raw, named):
    old = sw.open(store := indexed(raw))
    flip_a_bit(raw / "2.npy", 50_000)
    assert ingest(raw, store, quiet=True).ingested == []
    assert "has changed" in refusal(raw, store, repair=True)
    assert ingest(raw / named, store, replace=True, quiet=True).ingested == [str(raw / "2.npy")]
    np.testing.assert_array_equal(sw.open(store).read("2.npy"), np.load(raw / "2.npy")[:, :-1])
    assert verify(store, quiet=True).complete and not list(store.glob("parts/*/features/c"))
    assert ingest(raw, store, replace=True, quiet=True).ingested == []
    with pytest.raises(sw.ShardwinError, match="has changed"):
        old.read("2.npy")


def test_replace_takes_no_change_of_a_source_that_it_does_not_name(raw):
    store = indexed(raw)
    flip_a_bit(raw / "0.npy", 50_000)
    flip_a_bit(raw / "2.npy", 50_000)
    assert "0.npy: " in refusal(raw / "2.npy", store, replace=True)
    with pytest.raises(sw.ShardwinError) as caught:
        verify(store, quiet=True)
    assert main(advised(caught.value, "ingest")) == 0 and verify(store, quiet=True).complete


@pytest.mark.parametrize("moved", ["both", "the store", "the sources", "a copy of large sources"])
def test_moves(tmp_path, raw, moved, monkeypatch):
    if "large" in moved:
        for module in ("discover", "plan.records"):
            monkeypatch.setattr(f"shardwin.ingest.{module}.WHOLE_DIGEST_BYTES", 100)
    before = contents(store := indexed(raw))
    if moved == "both":
        store = shutil.move(raw.parent, tmp_path / "elsewhere") / store.name
    elif moved == "the store":
        store = shutil.move(store, tmp_path / "elsewhere")
    else:
        shutil.copytree(
            raw, tmp_path / "elsewhere", copy_function=shutil.copy if "copy" in moved else shutil.copy2
        )
        shutil.rmtree(raw)
        with pytest.raises(sw.ShardwinError, match="NEW_PLACE"):
            contents(store)
        report = ingest(tmp_path / "elsewhere", store, quiet=True)
        assert report.ingested == [] and "reads 5 sources from a new path" in report.notes[0]
        assert_same(contents(store, before.version), before)
    assert_same(contents(store), before)
    assert verify(store, quiet=True).complete
    assert relabel(store, "again", label=-1, quiet=True) == [0, 1, 2]


@pytest.mark.parametrize("victim", ["index", "parts/*/features/checksums"])
def test_the_index_and_the_table_can_be_rebuilt(raw, victim):
    before = contents(store := indexed(raw))
    path = next(store.glob(victim))
    shutil.rmtree(path) if path.is_dir() else flip_a_bit(path, 9)
    with pytest.raises(sw.ShardwinError):
        contents(store)
    assert repair(store, quiet=True)
    assert_same(contents(store), before)


def test_materialize_makes_the_store_that_a_copy_would_be(tmp_path, raw, part_per_file):
    store = indexed(raw)
    copy = indexed(raw, tmp_path / "copy", in_place=False)
    for each in (store, copy):
        relabel(each, "odd", function=lambda series: np.arange(series.rows) % 2, quiet=True)
    flip_a_bit(raw / "2.npy", 50_000)
    with pytest.raises(sw.ShardwinError, match=r"2\.npy has changed"):
        materialize(store, quiet=True)
    flip_a_bit(raw / "2.npy", 50_000)
    assert (materialize(store, quiet=True), materialize(store, quiet=True)) == (5, 0)
    write(raw / "5.npy", np.zeros((9, 33), np.float32))
    for each in (store, copy):
        assert len(ingest(raw, each, quiet=True).ingested) == 1
    shutil.rmtree(raw)
    assert_same(contents(store), contents(copy))
    assert plain(dataset(store)) == plain(dataset(copy))


def test_remove_and_gc_touch_no_source(raw):
    store = indexed(raw, raw / "index.zarr")
    sources = {name: time for name, time in files_of(raw).items() if name.endswith(".npy")}
    remove(store, ["0.npy", "3.npy"], quiet=True)
    gc(store, 1, quiet=True)
    assert sources.items() <= files_of(raw).items()
    np.testing.assert_array_equal(sw.open(store).read("4.npy"), positions(4, 3001, 32))
    assert verify(store, quiet=True).complete


def test_other_zarr_readers_find_no_features(raw):
    part = next(zarr.open_group(indexed(raw), mode="r")["parts"].groups())[1]
    assert isinstance(part["features"], zarr.Group) and part["features"].attrs["in_place"]
    assert len(part["labels"][:]) == 7312


@pytest.mark.parametrize("local_store", [True, False])
def test_sources_in_a_bucket(tmp_path, raw, s3, local_store):
    s3.upload(raw.parent)
    options = {"storage_options": s3.options}
    store = indexed(f"{s3.url}/raw", tmp_path / "index" if local_store else f"{s3.url}/index", **options)
    copy = indexed(raw, tmp_path / "copy", in_place=False)
    corpus = sw.open(store, cache=tmp_path / "cache", cache_size="50MB", **options)
    sparse = {"window": sw.Window(12, stride=11), "balance": None, "memory": "1MB"}
    expected = plain(dataset(copy, **sparse))
    assert plain(dataset(corpus, **sparse)) == expected
    assert verify(store, quiet=True, **options).complete
    flip_a_bit(raw / "2.npy", 50_000)
    s3.bucket.put(f"{s3.prefix}/raw/2.npy", (raw / "2.npy").read_bytes())
    assert plain(dataset(corpus, **sparse)) == expected  # From the cache.
    with pytest.raises(sw.ShardwinError, match=r"raw/2\.npy has changed"):
        sw.open(store, **options).read("2.npy")
    ingest(f"{s3.url}/raw", store, replace=True, quiet=True, **options)
    np.testing.assert_array_equal(sw.open(store, **options).read("2.npy"), np.load(raw / "2.npy")[:, :-1])
    s3.bucket.delete(f"{s3.prefix}/raw/1.npy")
    with pytest.raises(sw.ShardwinError, match=r"raw/1\.npy is gone"):
        sw.open(store, **options).read("1.npy")
