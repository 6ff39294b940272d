"""`shardwin plan` and `shardwin bench`, against counts made by hand and against the dataset."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.cli.preview import plot
from shardwin.cli.preview.epoch import preview
from shardwin.engine.gather import Gatherer
from shardwin.io.local import LocalStorage
from shardwin.plan.settings import Settings
from shardwin.store.schema import DEFAULT_LABELS, LabelSet
from shardwin.util import display as extras
from tests.stores import bursts, positions, write_store


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        out, err = capsys.readouterr()
        return (json.loads(out) if "--json" in words else out), err

    return run


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """100 rows: "b" from row 60 on, a gap before row 30, a NaN in row 80 and no label in row 50."""
    x, labels, times = positions(0, 100), (np.arange(100) >= 60).astype(np.int32), np.arange(100)
    x[80, 1], labels[50], times[30:] = np.nan, -1, times[30:] + 50
    sets = (LabelSet(DEFAULT_LABELS, ("a\x1b[2J", "$b^$")),)
    return write_store(tmp_path_factory.mktemp("flawed") / "s", [x], [labels], [times], label_sets=sets)


@pytest.mark.parametrize(
    ("flags", "window", "keywords"),
    [
        ("--balance equal", 16, {"balance": "equal"}),
        (
            "--balance 0=4,1=1 2=0 --drop-last",
            16,
            {"balance": sw.Balance({0: 4, 1: 1, 2: 0}), "drop_last": True},
        ),
        ("--balance equal --shuffle once", 16, {"balance": "equal", "shuffle": "once"}),
        ("--balance equal --per-visit 5", 16, {"balance": "equal", "shuffle": sw.Shuffle(5)}),
        ("--keep 0=0.1 --ranks 3", 16, {"balance": sw.Balance(keep={0: 0.1}), "rank": 0, "world_size": 3}),
        (
            "--stride 3 --dilation 2 --target max --ahead 5 --no-shuffle",
            sw.Window(16, stride=3, dilation=2, target=sw.Label("max", 5)),
            {"shuffle": False},
        ),
    ],
)
def test_the_plan_is_what_the_dataset_delivers(run, store, corpus, flags, window, keywords):
    facts, _ = run(
        "plan", store, "--window", 16, "--batch-size", 64, "--memory", "400kB", "--json", *flags.split()
    )
    data = sw.WindowDataset(corpus, window, 64, memory="400kB", **keywords)
    batches = list(data)
    assert facts["batches"] == len(batches)
    assert facts["bytes_to_read"] / facts["ranks"] == pytest.approx(data.report()["bytes_read"], rel=0.15)
    (own,) = (order for order in facts["orders"] if order["shuffle"] == facts["shuffle"])
    assert 0.3 < own["requests"] / facts["ranks"] / data.report()["requests"] < 3
    if facts["ranks"] == 1:
        counts = Counter(label for _, y in batches for label in y.tolist())
        assert facts["windows"] == counts.total()
        assert "drop_last" in keywords or facts["kept"] == [counts[label] for label in range(3)]
    assert sum(facts["memory"][use] for use in ("buffer", "batches", "reads", "plan")) <= 400_000


def test_losses_by_class(run, flawed):
    facts, err = run("plan", flawed, "--window", 10, "--max-gap", 5, "--json")
    lost = [facts[f"lost_to_{cause}"] for cause in ("edges", "gaps", "nans")]
    assert lost == [[9, 0], [9, 0], [0, 10]] and facts["unlabeled"] == 1
    assert facts["available"] == facts["kept"] == [41, 30]
    assert "10 windows hold a NaN" in err
    out, err = run("plan", flawed, "--window", 10, "--max-gap", 5, "--nan", "drop")
    assert ["all", "71", "71", "9", "9", "10"] in map(str.split, out.splitlines())
    assert "\x1b" not in out and not err
    assert "All windows of '$b^$' are lost" in run("plan", flawed, "--window", 30, "--target", "first")[1]


def test_values_and_no_target(run, store):
    facts, _ = run("plan", store, "--window", 16, "--values", "c0", "--ahead", 2, "--steps", 3, "--json")
    assert (facts["classes"], facts["windows"]) == ([None], 4 * (6000 - 19))
    assert f"{4 * (6000 - 511):,}" in run("plan", store, "--target", "none")[0]


def test_it_needs_neither_features_nor_torch(store, tmp_path):
    copy = shutil.copytree(store, tmp_path / "copy")
    folders = list(copy.glob("parts/*/features/c"))
    assert len(folders) == 4
    for folder in folders:
        shutil.rmtree(folder)
    code = "import sys, shardwin.cli as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    words = ["plan", copy, "--balance", "equal", "--plot", tmp_path / "plan.png"]
    subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_poor_shuffle_gets_a_remedy_that_works(run, tmp_path):
    labels = [np.full(24_000, i % 2, np.int32) for i in range(10)]
    path = write_store(tmp_path / "s", [positions(0, 24_000, 4)] * 10, labels, chunk_rows=4096, codec="none")
    flags = ["--window", 16, "--json", "--shuffle", "once"]
    poor, err = run("plan", path, *flags, "--memory", "1.6MB")
    assert poor["mixing"] < 0.7 and "Mixing is poor" in err
    enough = poor["warnings"][0].split("--memory ")[1].split()[0]
    good, err = run("plan", path, *flags, "--memory", enough)
    assert good["mixing"] > 0.7 and not good["warnings"] and not err
    assert not run("plan", path, *flags[:3], "--memory", "1.6MB", "--no-shuffle")[1]


@pytest.mark.parametrize("is_noise", [False, True])
def test_a_poor_class_spread_is_named(run, tmp_path, is_noise):
    x = np.random.default_rng(0).random((24_000, 4), "f4") if is_noise else positions(0, 24_000, 4) + 32_000
    labels = [np.full(24_000, i % 3, np.int32) for i in range(9)]
    path = write_store(tmp_path / "s", [x] * 9, labels, chunk_rows=4096, codec="none")
    facts, err = run("plan", path, "--window", 16, "--memory", "1.6MB", "--shuffle", "once", "--json")
    assert facts["class_spread"] > 1.5 and "The class spread is poor" in err
    assert ("--dtype float16" in err) == is_noise, "it would flatten a counter"


def test_the_picture_shows_the_labels_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "_BINS", 20)
    rng = np.random.default_rng(0)
    labels = [bursts(rng, rows, [0.02] * 12, 5) for rows in (1000, 333, 2000)]
    labels[1][:] = 4
    labels[2][100:300] = -1
    path = write_store(tmp_path / "s", [positions(0, len(some)) for some in labels], labels)
    plan = preview(sw.open(path)._view, Settings.checked(4, 32))
    edges, shares = plot.labels_along(plan.planner, np.arange(13))
    stretches = np.split(np.concatenate(labels), edges[1:-1])
    assert edges[-1] == 3333 and len(stretches) <= 20
    np.testing.assert_allclose(shares, [[np.mean(some == n) for n in range(13)] for some in stretches])
    figure = plot.draw(plan)
    assert [axes.get_title("left").split(" (")[0] for axes in figure.axes] == [
        "Labels along the corpus",
        "Class mix along the epoch",
        "Mixing along the epoch",
        "Variety over 1, 32 and 1,024 batches",
        "Reads",
    ]
    assert [text.get_text() for text in figure.legends[0].get_texts()][9:] == ["others"]


@pytest.mark.parametrize("target", ["last", "none"])
def test_labels_stay_text_in_the_picture(run, flawed, tmp_path, target):
    run("plan", flawed, "--target", target, "--plot", tmp_path / "plan.svg")
    assert ("$b^$" in (tmp_path / "plan.svg").read_text()) == (target == "last")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("plan --balance even", "takes equal, or LABEL=NUMBER"),
        ("plan --keep 7=0.5", "The labels are 0, 1, 2"),
        ("plan --keep 0=half", "LABEL=NUMBER"),
        ("plan --keep 0=0.5,0=0.2", "once for each label"),
        ("plan --balance 0=1", "lacks 1, 2"),
        ("plan --memory 10kB", "the minimum is"),
        ("plan --memory lots", "a size such as"),
        ("plan --window 7000", "shorter window"),
        ("plan --ranks 0", "at least 1"),
        ("plan --values c0", "needs --ahead"),
        ("plan --target none --ahead 1", "--ahead with either"),
        ("plan --target max --steps 2", "go with --target values"),
        ("plan --plot plan.txt", "ends in .png"),
        ("plan --plot /nowhere/plan.png", "Cannot write"),
        ("plan --shuffle fully", "--shuffle true, --shuffle once, --shuffle false and --per-visit K"),
        ("plan --per-visit 0", "--shuffle true, --shuffle once, --shuffle false and --per-visit K"),
        ("plan --per-visit 2.5", "a whole number"),
        ("bench --step-seconds 0", "above 0"),
        ("bench --seconds 0", "above 0"),
        ("bench --device gpu", "device must be"),
        ("bench --window 2 --batch-size 50000 --drop-last", "drop"),
    ],
)
def test_bad_flags(run, store, flags, words):
    command, *rest = flags.split()
    assert words in run(command, store, *rest, status=1)[1]


def test_plot_names_its_extra(run, store, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "shardwin[plot]" in run("plan", store, "--plot", status=1)[1]


def test_bench_of_a_whole_epoch(run, store):
    facts, _ = run("bench", store, "--window", 16, "--balance", "equal", "--seconds", 1, "--json")
    assert facts["epoch_finished"] and facts["batches_timed"] == facts["batches"]
    assert facts["epoch_seconds"] == facts["seconds"] > facts["startup_seconds"] > 0
    assert facts["window_bytes_per_second"] == pytest.approx(facts["windows_per_second"] * 16 * 8 * 4)
    assert facts["disk_bytes_per_second"] > 0 < facts["copy_bytes_per_second"]


def test_bench_estimates_the_rest_of_an_epoch(run, store, monkeypatch):
    gather = Gatherer._gather
    monkeypatch.setattr(Gatherer, "_gather", lambda *args: time.sleep(0.03) or gather(*args))
    flags = "--window 16 --batch-size 64 --memory 400kB --seconds 0.2 --shuffle once"
    words = ["bench", store, *flags.split()]
    facts, _ = run(*words, "--json")
    assert not facts["epoch_finished"] and facts["bound"] == "gathering"
    assert facts["epoch_seconds"] > 0.8 * 0.03 * facts["batches"]
    left = 4 * (6000 - 15) - 64 * facts["batches_timed"]
    assert facts["epoch_seconds"] == pytest.approx(facts["seconds"] + left / facts["windows_per_second"])
    out, _ = run(*words)
    assert "estimated" in out and "bound by gathering" in out


def test_bench_never_promises_more_than_the_disk_gives(run, store, monkeypatch):
    monkeypatch.setattr("shardwin.store.read.snapshot.outgrows_page_cache", lambda size: True)
    monkeypatch.setattr("shardwin.cli.preview.bench.disk_rate", lambda *_: 10.0)
    facts, _ = run(
        "bench", store, "--window", 16, "--batch-size", 4, "--memory", "400kB", "--seconds", 1e-3, "--json"
    )
    assert facts["epoch_seconds"] > 400_000 / 10


def test_the_disk_limit_is_that_of_the_storage(run, store, monkeypatch):
    read_into = LocalStorage.read_into
    monkeypatch.setattr(
        LocalStorage, "read_into", lambda *a, **k: time.sleep(0.01 * k.get("once", 0)) or read_into(*a, **k)
    )
    facts, _ = run("bench", store, "--window", 4, "--seconds", 0.2, "--json")
    largest = max(path.stat().st_size for path in store.glob("parts/*/features/c/*/*"))
    assert 0 < facts["disk_bytes_per_second"] <= LocalStorage.concurrency * largest / 0.01


def test_plan_and_bench_of_an_object_store(run, store, s3):
    url, options = s3.upload(store), ["--storage-options", json.dumps(s3.options)]
    rates = ["--read-rate", "10kB", "--request-rate", 1000]
    facts, _ = run("plan", url, *options, *rates, "--json")
    assert facts == run("plan", store, *rates, "--json")[0]
    assert facts["orders"][0]["read_seconds"] == facts["bytes_to_read"] / 10_000
    facts, _ = run("bench", url, *options, "--window", 16, "--seconds", 0.2, "--json")
    assert facts["disk_bytes_per_second"] > 0 and not facts["store_may_be_cached"]
