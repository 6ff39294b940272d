"""A recipe against the batches of the dataset that it came from."""

import gc
import json
import pickle
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import shardwin as sw
from shardwin.ingest import add_columns, ingest, relabel


def recording(seed, rows=40, states=("leak", "ok", "wear")):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "time": pd.date_range("2031-01-01", periods=rows, freq="s"),
            "flow": rng.normal(30, 2, rows).round(3),
            "pressure": rng.normal(5, 0.1, rows).round(4),
            "valve": rng.integers(9, size=rows),
            "state": rng.choice(states, rows),
        }
    )


@pytest.fixture
def corpus():
    for number in range(2):
        recording(number).to_csv(f"{number}.csv", index=False)
    ingest(["0.csv", "1.csv"], "store", label="state", time="time", missing=-999, quiet=True)
    return sw.open("store")


def reloaded(data):
    data.recipe().save("recipe.json")
    return sw.Recipe.load("recipe.json")


def bits(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.contiguous().view(torch.uint8).numpy().tobytes()
    return [bits(each) for each in (batch.values() if isinstance(batch, dict) else batch)]


def all_x(data):
    return bits(torch.cat([batch if isinstance(batch, torch.Tensor) else batch[0] for batch in data]))


@pytest.mark.parametrize("seed", range(32))
def test_the_newest_window_and_a_dataset_of_arrays_are_the_trainings_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    stored = rng.choice(["float32", "float64", "float16", "int16", "int32"])
    rows = (rng.normal(40, 25, (30, 4)) * [1, 1, 3, 7]).astype(stored)
    nan = rng.choice(["error", "mask", "keep"])
    if nan != "error" and rows.dtype.kind == "f":
        rows[rng.integers(30, size=3), rng.integers(4, size=3)] = np.nan
    view = sw.from_arrays(rows, columns=list("abcd")).select(columns=[None, ["d", "b"]][rng.integers(2)])
    stats = [None, view.stats(), view.stats(by="series")][rng.integers(3)]
    window = sw.Window(
        5,
        dilation=int(rng.integers(1, 4)),
        layout=rng.choice(["time", "channels", "flat", "image"]).item(),
        nan=nan.item(),
        min_length=[None, 2][rng.integers(2)],
    )
    dtype = [torch.float32, torch.float64, torch.float16, torch.bfloat16][rng.integers(4)]
    data = sw.WindowDataset(view, window, 1, shuffle=False, dtype=dtype, normalize=stats, info=True)
    recipe = reloaded(data)
    frame = pd.DataFrame(rows, columns=list("abcd"))[list("cadb")]
    forms = [rows, torch.from_numpy(rows), view.read(0), frame, pa.table(frame)]
    for number, (x, info) in enumerate(data):
        given = forms[number % len(forms)][: int(info.start) + 4 * window.dilation + 1]
        ours, mask = recipe(given, series="0", mask=True)
        assert bits(ours.nan_to_num(-1)) == bits(x.nan_to_num(-1))
        assert bits(mask) == bits(getattr(info, "mask", torch.ones(1, 5, dtype=torch.bool)))
    assert all_x(recipe.dataset(rows, 7, series="0")) == all_x(data)


def test_files_frames_and_corpora_give_the_training_batches_without_the_store(corpus):
    stats = corpus.stats()
    target = {
        "state": sw.Label("each"),
        "next": sw.Values("valve", ahead=1, steps=2, normalize=stats),
        "hour": sw.Times(calendar="second"),
    }
    view = corpus.select(series="1.csv", columns=["pressure", "flow"]).rename({"flow": "rate"})
    window = sw.Window(6, stride=4, cover=True, max_gap="2s", target=target)
    data = sw.WindowDataset(view, window, 4, shuffle=False, normalize=view.stats())
    expected = bits(list(data))
    torch.save({"recipe": data.recipe().to_dict()}, "checkpoint.pt")
    shutil.rmtree("store")
    recipe = sw.Recipe.from_dict(torch.load("checkpoint.pt")["recipe"])
    assert recipe == pickle.loads(pickle.dumps(recipe)) and recipe.columns == ["pressure", "rate"]
    frame = recording(1)[["valve", "state", "pressure", "time", "flow"]]
    frame.rename(columns=str.upper).to_csv("shuffled.csv", index=False)
    frame.to_parquet("new.parquet")
    ingest("shuffled.csv", "other", label="state", time="time", classes=["wear", "ok", "leak"], quiet=True)
    for new in ("1.csv", Path("shuffled.csv"), ["new.parquet"], frame, frame.set_index("time")):
        assert bits(list(recipe.dataset(new, 4))) == expected
    assert bits(list(recipe.dataset(sw.open("other"), 4))) == expected


def test_class_ids_are_the_trainings_and_a_new_class_is_an_error(corpus):
    data = sw.WindowDataset(corpus, 1, 8, balance="equal")
    recipe = reloaded(data)
    assert recipe.classes == ["leak", "ok", "wear"]
    new = recording(5, states=["Wear", "ok"])
    new.to_csv("new.csv", index=False)
    for source in ("new.csv", sw.from_arrays(new[corpus.columns], new.state)):
        ((_, y),) = recipe.dataset(source)
        assert y.tolist() == [{"ok": 1, "Wear": 2}[each] for each in new.state]
    recording(5, states=["ok", "fire"]).to_csv("new.csv", index=False)
    with pytest.raises(
        sw.ShardwinError, match=r"labels 'fire', but the training classes are 'leak', 'ok', 'wear'"
    ):
        recipe.dataset("new.csv")
    with sw.Predictions(unlabeled := recipe.dataset("new.csv", target=None, info=True), "scores") as out:
        out.add(*next(iter(unlabeled)))
    assert sw.open("scores").classes == ["leak", "ok", "wear", "fire"]
    ((_, y),) = recipe.dataset("new.csv", ingest={"unlabeled": ["fire"]})
    assert set(y.tolist()) == {1}
    logits = torch.randn(4, 3)
    assert torch.equal(recipe.correct_logits(logits), data.correct_logits(logits))


def test_the_labels_of_a_file_are_not_those_that_relabel_made(corpus):
    relabel("store", "default", function=lambda series: np.roll(series.labels(), 1), replace=True, quiet=True)
    (x,) = reloaded(sw.WindowDataset(sw.open("store"), 4, 8)).dataset("0.csv")
    assert x.shape == (37, 4, 3)


@pytest.mark.parametrize(
    "settings",
    [
        {"series_from": "columns", "time": "time", "drop": "state"},
        {"series_from": "columns", "time": "time", "features": ["valve", "flow"]},
        {"features": [2, 1], "label": -1, "time": 0},
        {
            "rename": {"flow": "rate"},
            "label": "state",
            "map_labels": {("leak", "wear"): "bad"},
            "time": "time",
        },
        {"series": "state", "time": "time", "dtype": "float16"},
        {"targets": "flow", "drop": ["time", "state"]},
    ],
    ids=str,
)
def test_a_file_is_read_with_the_settings_of_the_ingest(settings):
    recording(0).to_csv("0.csv", index=False)
    ingest("0.csv", "store", quiet=True, **settings)
    window = sw.Window(4, target=sw.Values(ahead=1)) if "targets" in settings else 4
    data = sw.WindowDataset(sw.open("store"), window, 16, shuffle=False, normalize=sw.open("store").stats())
    assert bits(list(reloaded(data).dataset("0.csv", 16))) == bits(list(data))


def test_windows_without_a_label_are_no_class():
    corpus = sw.from_arrays(np.zeros((60, 1)), ["a", "b", None] * 19 + ["a"] * 3)
    data = sw.WindowDataset(corpus, sw.Window(1, target=sw.Label(missing="keep")), 8, balance="equal")
    recipe = reloaded(data)
    assert recipe.classes == ["a", "b"]
    assert recipe.correct_logits(torch.zeros(2)).tolist() == pytest.approx([np.log(22 / 19), 0])


def test_columns_that_are_missing_or_new_are_named(corpus):
    recipe = reloaded(sw.WindowDataset(corpus, 4, 8))
    new = recording(3).rename(columns={"flow": "flux"})
    new.to_csv("new.csv", index=False)
    arrays = sw.from_arrays(new[["flux", "pressure", "valve"]])
    for call in (
        lambda: recipe(new),
        *(lambda each=each: recipe.dataset(each) for each in (new, "new.csv", arrays)),
    ):
        with pytest.raises(
            sw.ShardwinError, match=r"lacks the training columns 'flow'\. It has 'flux', which"
        ):
            call()
    renamed = recipe.dataset("new.csv", ingest={"rename": {"flux": "flow"}})
    recording(3).assign(note="x").to_csv("new.csv", index=False)
    with pytest.warns(sw.ShardwinWarning, match="'note', which training had not"):
        assert all_x(recipe.dataset("new.csv")) == all_x(renamed)
    with pytest.raises(sw.ShardwinError, match="must be the 3 of the sources: 'flow', 'pressure', 'valve'"):
        recipe(np.zeros((3, 9)))


def test_an_array_whose_order_is_in_doubt_is_an_error(corpus):
    recipe = reloaded(sw.WindowDataset(corpus.select(columns=[2, 0, 1]), 1, 8))
    with pytest.raises(sw.ShardwinError, match=r"could be .* Say which column is which with columns="):
        recipe(np.array([[1, 2, 3]]))
    assert recipe(np.array([[1, 2, 3]]), columns=corpus.columns).tolist() == [[[3, 1, 2]]]


@pytest.mark.parametrize("label", [-1, 0])
def test_new_files_may_lack_the_labels(label):
    x = np.arange(60, dtype=np.float32).reshape(20, 3)
    np.save("training.npy", np.insert(x, label % 4, np.arange(20) % 2, axis=1))
    np.save("new.npy", x)
    np.save("wide.npy", np.c_[x % 2, x % 2])
    ingest("training.npy", "store", label=label, quiet=True)
    data = sw.WindowDataset(sw.open("store"), sw.Window(4, target=sw.Label(ahead=2)), 99, shuffle=False)
    recipe = reloaded(data)
    assert bits(list(recipe.dataset("training.npy"))) == bits(list(data))
    new = recipe.dataset(["new.npy"], info=True)
    with sw.Predictions(new, "scores") as out:
        for windows, info in new:
            out.add(windows[:, -1], info)
    np.testing.assert_array_equal(sw.open("scores").read(0), np.r_[np.full((5, 3), np.nan), x[3:-2]])
    with pytest.raises(sw.ShardwinError, match="which training had not"):
        recipe.dataset("wide.npy")
    with pytest.raises(sw.ShardwinError, match=r"training\.npy: it has 4 columns, and .*new\.npy has 3"):
        recipe.dataset(["new.npy", "training.npy"])


def test_the_newest_window_follows_ingest_and_the_windows_rules(corpus):
    recipe = reloaded(sw.WindowDataset(corpus, sw.Window(4, max_gap="2s"), 8))
    frame = recording(0)
    as_text = pd.read_csv("0.csv")
    for form in (as_text, frame.set_index("time"), dict(frame), frame.convert_dtypes()):
        assert torch.equal(recipe(form), recipe(frame))
    for rows, words in (
        (frame[:3], "takes 4 rows, but there are only 3"),
        (frame.drop([35, 36, 37]), "after the gap in time at row 35 there are only 2"),
        (as_text.drop([35, 36, 37]), "after the gap"),
        (frame[::-1], "Time steps back at row 37"),
        (frame.assign(flow=-999), r"Row 36 \(from 0\) has nan in the column 'flow'"),
        (frame.convert_dtypes().assign(valve=pd.array([None] * 40, "Int64")), "nan in the column 'valve'"),
        (frame.assign(valve="open"), "'valve' must hold numbers"),
        ("0.csv", "For files, use recipe.dataset"),
    ):
        with pytest.raises(sw.ShardwinError, match=words):
            recipe(rows)
    padding = reloaded(sw.WindowDataset(corpus, sw.Window(4, max_gap="2s", min_length=1), 8, info=True))
    assert padding(frame.drop([35, 36, 37]), mask=True)[1].tolist() == [[False, False, True, True]]


def test_rows_of_several_series_and_overflow_are_errors():
    frame = pd.DataFrame({"id": list("aaabbb"), "v": np.arange(6.0)})
    frame.to_csv("a.csv", index=False)
    ingest("a.csv", "store", series="id", join_series=True, quiet=True)
    corpus = sw.open("store")
    data = sw.WindowDataset(
        corpus, 2, 8, shuffle=False, dtype=torch.float16, normalize=corpus.stats(by="series")
    )
    recipe = reloaded(data)
    assert all_x(recipe.dataset(frame)) == all_x(data)
    assert all_x(
        recipe.dataset([frame.v[:3].to_numpy(), frame.v[3:].to_numpy()], series=["a", "b"])
    ) == all_x(data)
    with pytest.raises(sw.ShardwinError, match="Say in series= whose rows each of 'c' has, among 'a', 'b'"):
        recipe.dataset(frame.assign(id="c"))
    for rows, series, words in (
        (frame[:4], "b", "several ids in 'id'"),
        (frame, None, "with series="),
        (frame, "c", "none of the series 'c'"),
        (frame.assign(v=1e9), "b", "too large for torch.float16"),
    ):
        with pytest.raises(sw.ShardwinError, match=words):
            recipe(rows, series=series)


FUNCTIONS = {
    "total": lambda series: series.column("flow").cumsum(),
    "mixed": lambda series: (
        series.column("total") * series.column(0) + series.time().astype("M8[s]").astype(int) % 60
    ),
}


def test_functions_and_readers_are_passed_again():
    def read(path):
        return pd.read_parquet(path)

    recording(0).to_parquet("0.log")
    ingest("0.log", "store", reader=read, label="state", time="time", quiet=True)
    add_columns(
        "store", targets={"total": FUNCTIONS["total"], "other": lambda series: series.column(1)}, quiet=True
    )
    add_columns("store", features={"mixed": FUNCTIONS["mixed"]}, quiet=True)
    corpus = sw.open("store")
    data = sw.WindowDataset(corpus, 4, 99, shuffle=False, normalize=corpus.stats())
    recipe = reloaded(data)
    assert recipe.functions == ["total", "mixed"]
    for call in (recipe, recipe.dataset):
        with pytest.raises(sw.ShardwinError, match="'total', 'mixed' came from functions"):
            call(recording(0))
    with pytest.raises(sw.ShardwinError, match="read by the function 'read'"):
        recipe.dataset("0.log", functions=FUNCTIONS)
    shuffled = recording(0).iloc[:, ::-1]
    assert all_x(recipe.dataset("0.log", functions=FUNCTIONS, reader=read)) == all_x(data)
    assert all_x(recipe.dataset(shuffled, functions=FUNCTIONS)) == all_x(data)
    ((x, _),) = data
    assert bits(recipe(shuffled, functions=FUNCTIONS)) == bits(recipe(corpus.read(0))) == bits(x[-1:])


def test_the_temporary_store_goes_with_the_dataset(corpus, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    recipe = reloaded(sw.WindowDataset(corpus, 4, 8))
    with pytest.raises(sw.ShardwinError):
        recipe.dataset("0.csv", length=1000)
    data = recipe.dataset("0.csv")
    gc.collect()
    assert len(list(data)) == len(list(Path("temporary").glob("shardwin-*/new.zarr"))) == 1
    del data
    gc.collect()
    assert not list(Path("temporary").glob("shardwin-*/new.zarr"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda document: document | {"shardwin_recipe": 2}, "format version 2.*Upgrade shardwin"),
        (lambda document: document | {"columns": ["other"]}, "no recipe"),
        (lambda document: document | {"window": {"length": 4}}, "no recipe"),
        (lambda document: [document], "no recipe"),
    ],
)
def test_a_file_that_is_no_recipe_is_an_error(corpus, change, words):
    Path("recipe.json").write_text(json.dumps(change(sw.WindowDataset(corpus, 4, 8).recipe().to_dict())))
    with pytest.raises(sw.ShardwinError, match=words):
        sw.Recipe.load("recipe.json")
