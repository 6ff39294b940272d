"""What surrounds the stitching: errors, interruptions, process groups, the GPU, memory, and using the result."""

import shutil
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import shardwin as sw
from shardwin.ingest import add_columns, ingest
from tests.engine.stream_model import Model
from tests.forked import Program
from tests.runs import loopback_environment
from tests.stores import positions

SEGMENTS = sw.Window(8, stride=4, cover=True, target=None)


def corpus_of(*lengths):
    x = [positions(series, rows, 2) for series, rows in enumerate(lengths)]
    times = [np.datetime64("2031-01-01") + np.arange(rows).astype("m8[s]") for rows in lengths]
    return sw.from_arrays(
        x, [np.where(np.arange(rows) % 10 < 7, "ok", "leak") for rows in lengths], time=times
    )


def ordered(corpus=None, window=SEGMENTS, batch_size=5, **options):
    return sw.WindowDataset(
        corpus or corpus_of(50, 31), window, batch_size, shuffle=False, info=True, **options
    )


def score(data, model=lambda x: x, path="scores", **options):
    with sw.Predictions(data, path, **options) as out:
        for x, *_, info in data:
            out.add(model(x), info)


def rows_of(corpus):
    return np.concatenate([corpus.read(series) for series in corpus.series])


def assert_is_empty(path="scores"):
    with pytest.warns(sw.ShardwinWarning, match="incomplete"):
        corpus = sw.open(path)
    assert not corpus.complete and corpus.rows == 0


def test_a_model_that_returns_its_input_gives_the_view_back():
    view = corpus_of(50, 31).split(at="2031-01-01 00:00:12", context=True)[1]
    score(ordered(view), columns=["a", "b"])
    result = sw.open("scores")
    assert (result.columns, result.classes) == (["a", "b"], ["leak", "ok"])
    np.testing.assert_array_equal(rows_of(result), rows_of(view))
    pd.testing.assert_frame_equal(result.runs("leak"), view.runs("leak"))
    events = result.runs(column="a", above=39.5)
    assert events[["series", "start", "stop"]].values.tolist() == [["0", 28, 38], ["1", 0, 19]]


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.numpy(),
        lambda x: x.tolist(),
        lambda x: x.bfloat16(),
        lambda x: x.long(),
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 5])
def test_outputs_may_be_of_any_kind_of_numbers(model, batch_size):
    corpus = sw.from_arrays(np.arange(60.0).reshape(30, 2))
    score(
        ordered(corpus, batch_size=batch_size), (lambda x: model(x[None])[0]) if batch_size is None else model
    )
    np.testing.assert_array_equal(rows_of(sw.open("scores")), corpus.read(0))


@pytest.mark.parametrize(
    "sampler", [sw.Streams(windows=3), sw.CrossSections()], ids=["streams", "cross-sections"]
)
def test_the_windows_of_a_sampler_are_stitched_too(sampler):
    for rank in range(2):
        options = {"sampler": sampler, "info": True, "rank": rank, "world_size": 2}
        score(sw.WindowDataset(corpus_of(48, 32), sw.Window(4, stride=4, target=None), 2, **options))
    np.testing.assert_array_equal(rows_of(sw.open("scores")), rows_of(corpus_of(48, 32)))


def test_the_caller_may_reuse_the_memory_of_an_output():
    memory = torch.empty(5, 8, 2)
    score(ordered(), lambda x: memory[: len(x)].copy_(x))
    np.testing.assert_array_equal(rows_of(sw.open("scores")), rows_of(corpus_of(50, 31)))


def test_a_forecast_for_a_decoder_and_its_leads():
    window = sw.Window(4, target=sw.Values("0", ahead=-1, steps=5, allow_overlap=True))
    score(
        ordered(corpus_of(20), window),
        lambda x: x[:, -1:, 0] + torch.arange(1, 4),
        combine="lead",
        columns="load",
    )
    result = sw.open("scores")
    assert result.columns == ["load+1", "load+2", "load+3"]
    np.testing.assert_array_equal(result.read(0, 4, 7), [[4, np.nan, np.nan], [5, 5, np.nan], [6, 6, 6]])


TWO_LABELS = sw.Window(8, target={"now": sw.Label(), "soon": sw.Label(ahead=3)})


@pytest.mark.parametrize(("target", "row"), [("now", 7), ("soon", 10), (None, 7)])
def test_target_says_which_of_several_is_predicted(target, row):
    score(ordered(window=TWO_LABELS), lambda x: x[:, 0, 0], target=target)
    assert sw.open("scores").read(0, row, row + 1) == 0


@pytest.mark.parametrize(
    ("window", "model", "options", "words"),
    [
        (SEGMENTS, lambda x: x[:3], {}, r"\(3, 8, 2\), but the batch has 5 windows"),
        (SEGMENTS, lambda x: x.sum(), {}, "first axis must count them"),
        (SEGMENTS, lambda x: x[..., None], {}, r"It must be \(windows,\)"),
        (SEGMENTS, lambda x: x.transpose(1, 2), {}, r"has 8 rows to predict. Pass output.transpose\(1, 2\)"),
        (SEGMENTS, lambda x: x[:, 1:], {}, "Pad or resample"),
        (SEGMENTS, lambda x: x[..., : 1 + (x[0, 0, 0] > 0)], {}, r"earlier ones had \(5, 8, 1\)"),
        (SEGMENTS, lambda x: {"logits": x}, {}, "real numbers"),
        (SEGMENTS, lambda x: x, {"columns": "abc"}, "columns has 1 names"),
        (SEGMENTS, lambda x: x, {"combine": "lead"}, "each step of a forecast"),
        (sw.Window(16), lambda x: x[..., 0], {}, r"pass output\[..., None\]"),
        (TWO_LABELS, lambda x: x[:, 0], {}, "Pass the key of its own as target="),
    ],
)
def test_an_output_of_the_wrong_shape_is_an_error(window, model, options, words):
    with pytest.raises(sw.ShardwinError, match=words):
        score(ordered(window=window), model, **options)
    assert_is_empty()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sw.Predictions(ordered().loader(), "scores"), "WindowDataset itself"),
        (lambda: sw.Predictions(sw.WindowDataset(corpus_of(50), 8, 5), "scores"), "info=True"),
        (lambda: sw.Predictions(ordered(drop_last=True), "scores"), "drop_last"),
        (lambda: sw.Predictions(ordered(), "scores", combine="median"), "combine must be one of"),
        (lambda: sw.Predictions(ordered(), "scores", columns=["a", "a"]), "different names"),
        (lambda: sw.Predictions(ordered(window=TWO_LABELS), "scores", target="later"), "'now', 'soon'"),
    ],
)
def test_bad_arguments_write_nothing(make, words):
    with pytest.raises(sw.ShardwinError, match=words):
        make()
    assert not Path("scores").exists()


@pytest.mark.parametrize(
    ("order", "words"),
    [([0, 0], "row 0 of '0' was given twice"), ([0, 1, 2, 3, 0], "row 0 of '0' was given twice")],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_a_window_given_twice_is_an_error(order, words, shuffle):
    batches = list(ordered())
    data = sw.WindowDataset(corpus_of(50, 31), SEGMENTS, 5, shuffle=shuffle, info=True)
    with pytest.raises(sw.ShardwinError, match=words), sw.Predictions(data, "scores", partial=True) as out:
        for number in order:
            out.add(*batches[number])
    assert_is_empty()


def test_ranks_that_add_the_same_windows_are_an_error():
    def add_all(rank):
        with sw.Predictions(ordered(rank=rank, world_size=2), "scores") as out:
            for batch in ordered():
                out.add(*batch)

    add_all(0)
    with pytest.raises(sw.ShardwinError, match="given twice"):
        add_all(1)
    assert_is_empty()


def test_the_info_of_another_dataset_is_an_error():
    train, test = corpus_of(50, 31).split(at="2031-01-01 00:00:20")
    out = sw.Predictions(ordered(test), "scores", partial=True)
    out.add(*next(iter(ordered(train))))
    with pytest.raises(sw.ShardwinError, match="no window at row 0 of series 0"):
        out.close()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, None])
def test_an_interrupted_run_leaves_no_rows_and_can_be_run_again(interruption, monkeypatch):
    monkeypatch.setattr("shardwin.inference.staging.SLAB_BYTES", 1)
    monkeypatch.setattr("shardwin.corpus.saving.PART_BYTES", 1)
    data = ordered(corpus_of(20, 20, 90))
    expected = pytest.raises(
        interruption or sw.ShardwinError, match=None if interruption else "Only 25 of .* 30 windows"
    )
    with expected, sw.Predictions(data, "scores") as out:
        for number, (x, info) in enumerate(data):
            out.add(-x, info)
            if number == 4 and interruption:
                raise interruption
            if number == 4:
                break
    assert_is_empty()
    assert "shardwin-stitch" not in [thread.name for thread in threading.enumerate()]
    score(ordered(corpus_of(20, 20, 90)))
    np.testing.assert_array_equal(rows_of(sw.open("scores")), rows_of(corpus_of(20, 20, 90)))
    assert len(list(Path("scores/parts").glob("*/features"))) == 3


def test_a_partial_run_leaves_nan():
    with sw.Predictions(data := ordered(), "scores", partial=True) as out:
        out.add(*next(iter(data)))
    assert np.isfinite(rows_of(sw.open("scores"))[:, 0]).tolist() == [True] * 24 + [False] * 57
    with pytest.raises(sw.ShardwinError, match="closed"):
        out.add(*next(iter(data)))


def test_a_store_waits_for_every_rank_and_for_ranks_that_agree():
    score(ordered(rank=0, world_size=2))
    assert_is_empty()
    with pytest.raises(sw.ShardwinError, match=r"differ in .* Delete the folder"):
        score(ordered(rank=1, world_size=2), combine="max")
    shutil.rmtree("scores")
    for rank in range(2):
        score(ordered(rank=rank, world_size=2), combine="max")
    assert sw.open("scores").rows == 81


def test_only_predictions_are_replaced_and_only_on_request():
    corpus_of(50).save("training")
    with pytest.raises(sw.ShardwinError, match="not one of predictions"):
        score(ordered(), path="training", replace=True)
    score(ordered())
    before = sw.open("scores")
    with pytest.raises(sw.ShardwinError, match="Pass replace=True"):
        score(ordered())
    score(ordered(corpus_of(40)), lambda x: -x[..., :1], replace=True)
    assert sw.open("scores").read(0, 39).tolist() == [[-39]] and before.read(0, 49)[0, 0] == 49


def test_ranks_write_to_a_bucket(s3):
    for rank in range(2):
        score(ordered(rank=rank, world_size=2), path=s3.url, storage_options=s3.options)
    np.testing.assert_array_equal(
        rows_of(sw.open(s3.url, storage_options=s3.options)), rows_of(corpus_of(50, 31))
    )


def test_a_full_disk_is_an_error_in_the_callers_thread(monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("shardwin.inference.staging.SLAB_BYTES", 1)
    monkeypatch.setattr("shardwin.inference.result.write_saved_part", fail)
    with pytest.raises(sw.ShardwinError, match="No space left"):
        score(ordered(corpus_of(500)))
    assert_is_empty()


RANK = """
import sys, numpy as np, torch.distributed as dist, shardwin as sw
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
corpus = sw.from_arrays(np.arange(90, dtype="f4"))
data = sw.WindowDataset(corpus, sw.Window(8, stride=3, cover=True), 4, shuffle=False, info=True)
for factor in (-1, 2):
    try:
        with sw.Predictions(data, "scores") as out:
            for x, info in data:
                out.add(factor * x, info)
            assert (rank, factor) != (1, -1)
        print((sw.open("scores").read(0) == 2 * corpus.read(0)).all())
    except (AssertionError, sw.ShardwinError) as error:
        print(type(error).__name__, str(error)[:17])
    dist.barrier()
"""


def test_ranks_of_a_process_group_wait_for_the_store_or_hear_of_a_failure(tmp_path, monkeypatch):
    for name, value in loopback_environment().items():
        monkeypatch.setenv(name, value)
    ranks = [Program(RANK, rank, (tmp_path / "group").as_uri()) for rank in range(2)]
    outputs = [rank.finish(60)[1] for rank in ranks]
    assert outputs == ["ShardwinError Rank 1 has failed\nTrue\n", "AssertionError \nTrue\n"]


class ModelWithDownloads(Model):
    def copy(self, source, out):
        if not self.is_pinned(out):
            return super().copy(source, out)
        assert self.holds(source)
        self._queue(lambda source, out: out.copy_(source), (source, out))
        return self._block(out).sharers.add(self.current_stream())


@pytest.mark.parametrize("schedule", ["lazy", "caller", 1])
def test_on_a_gpu_only_the_other_thread_waits(schedule, monkeypatch):
    monkeypatch.setattr("shardwin.inference.staging.SLAB_BYTES", 1000)
    gpu = ModelWithDownloads(schedule).install(monkeypatch)
    data = ordered(corpus_of(150, 31), device="cuda", buffer="host")
    with sw.Predictions(data, "scores") as out:
        for x, info in data:
            output = gpu.empty(tuple(x.shape), x.dtype)
            gpu.launch(lambda x, output: output.copy_(-x), x, output)
            out.add(output, info)
    np.testing.assert_array_equal(rows_of(sw.open("scores")), -rows_of(corpus_of(150, 31)))
    waiters = [thread.name for thread in gpu.waiters]
    assert "MainThread" not in waiters and 0 < waiters.count("shardwin-stitch") < len(data)


def test_memory_does_not_grow_with_the_corpus(monkeypatch):
    monkeypatch.setattr("shardwin.corpus.saving.BATCH_BYTES", 2**18)
    monkeypatch.setattr("shardwin.inference.staging.SLAB_BYTES", 2**17)

    def peak(rows):
        corpus = sw.from_arrays(np.broadcast_to(np.float32(1), (rows, 1)))
        data = ordered(corpus, sw.Window(512, stride=256), 64, memory="2MB")
        tracemalloc.start()
        score(data, path=f"scores{rows}")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small, large = peak(400_000), peak(4_000_000)
    assert large < small + 2e6  # The larger result has 14 MB more.


def test_the_export_has_series_time_and_labels(monkeypatch):
    monkeypatch.setattr("shardwin.corpus.export._ROW_GROUP_BYTES", 1000)
    times = pd.date_range("2031-03-30", periods=40, freq="5min", tz="Europe/Berlin")
    for name in "ab":
        values = np.arange(40.0) + (name == "b") * (np.arange(40) < 3)
        pd.DataFrame({"at": times, "v": values, "state": ["ok", None] * 20}).to_parquet(f"{name}.parquet")
    ingest(["a.parquet", "b.parquet"], "store", time="at", label="state", quiet=True)
    score(ordered(sw.open("store"), sw.Window(4, target=None)), lambda x: x[:, -1], columns="row")
    sw.open("scores").to_parquet("scores.parquet")
    table = pd.read_parquet("scores.parquet")
    assert list(table) == ["series", "row_", "at", "row", "label"]
    assert table.series.tolist() == ["a.parquet"] * 40 + ["b.parquet"] * 40 and table[
        "at"
    ].tolist() == 2 * list(times)
    assert str(table["at"].dt.tz) == "Europe/Berlin" and table.label.isna().tolist() == [False, True] * 40
    np.testing.assert_array_equal(table.row, np.where(table.row_ < 3, np.nan, table.row_))
    with pytest.raises(sw.ShardwinError, match="Cannot write"):
        sw.open("scores").to_parquet("absent/scores.parquet")


def test_a_picture_shows_lone_predictions_beside_the_labels():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    score(ordered(corpus_of(200), sw.Window(8, stride=8)), lambda x: x[:, -1, 0])
    figure = sw.open("scores").plot()
    line = figure.axes[0].lines[0]
    assert np.isfinite(line.get_ydata()[line.get_markevery()]).sum() == 25
    assert [text.get_text().strip() for text in figure.legends[0].texts] == ["ok", "leak"]
    pyplot.close(figure)


@pytest.mark.parametrize(
    "label", [sw.Label(), sw.Label(ahead=3), sw.Label("center")], ids=["last", "ahead", "center"]
)
def test_a_balance_by_scores_draws_the_hard_windows_and_its_weights_are_unbiased(label):
    def training():
        (train, _), *_ = list(store.kfold(3))[1:]
        return train

    def loss_of(x):
        return (x[:, 0, 0] % 20 == 0) + x[:, 0, 0] % 7 / 100

    store = corpus_of(600, 300).save("store")
    window = sw.Window(8, target=label)
    score(ordered(training(), window, 64), loss_of)
    assert add_columns("store", targets={"loss": sw.open("scores")}, quiet=True) == 900
    store = sw.open("store")
    losses = torch.cat([loss_of(x) for x, *_ in ordered(training(), window, 64)])
    balance = sw.Balance("equal", by=sw.Bins("loss", [0.5]))
    data = sw.WindowDataset(training(), window, 1000, balance=balance, info=True)
    assert data.counts().available == [(losses < 0.5).sum(), (losses > 0.5).sum()]
    estimates = []
    for _ in range(20):
        ((x, _, info),) = data
        assert (loss_of(x) > 0.5).float().mean() == 0.5 and info.weight.sum() == pytest.approx(len(losses))
        estimates.append(float((info.weight * loss_of(x)).sum()))
    assert np.mean(estimates) == pytest.approx(float(losses.sum()), rel=0.01)


def test_later_scores_replace_the_column_also_of_a_joined_store():
    for day in range(3):
        frame = pd.DataFrame({"id": np.repeat(["a", "b"], 10), "t": np.tile(np.arange(10) + 10 * day, 2)})
        frame.assign(v=frame.t + 100 * (frame.id == "b")).to_csv(f"{day}.csv", index=False)
        ingest(f"{day}.csv", "store", series="id", time="t", join_series=True, quiet=True)
    for first in (5, 12):
        score(ordered(sw.open("store").select(series="b", start=first)), replace=True)
        add_columns("store", targets={"score": sw.open("scores")}, quiet=True)
        a, b = (sw.open("store").to_pandas(name) for name in "ab")
        assert a.score.isna().all()
        np.testing.assert_array_equal(b.score, np.where(b.t < first, np.nan, b.v))


@pytest.mark.parametrize(
    ("view", "words"),
    [
        (lambda: corpus_of(50), "Choose one, as in"),
        (lambda: corpus_of(50, 20).select(columns="0"), "the store has no series '1'"),
        (lambda: corpus_of(40).select(columns="0"), "ends at row 40 of '0', which has 50"),
        (lambda: sw.from_arrays(np.zeros(50), time=np.arange(50)), "row 0 of '0' has another time"),
    ],
)
def test_a_corpus_of_other_rows_is_no_column(view, words):
    version = corpus_of(50).save("store").version
    with pytest.raises(sw.ShardwinError, match=words):
        add_columns("store", targets={"score": view()}, quiet=True)
    assert sw.open("store").version == version
