"""Real ranks on gloo. Three launches serve all the tests; ranks_job.py is what they run."""

import re
import subprocess
import sys
from collections import Counter

import pytest
import torch

import shardwin as sw
from tests.runs import EXAMPLES, dataset, loopback_environment, plain, small_store, windows
from tests.training.ranks_job import AWKWARD, KILLED_AT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    small_store(folder / "store")
    return folder


def torchrun(job, ranks, folder):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc-per-node={ranks}"]
    # By a file, because torchrun's own server listens on every interface.
    command += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / job}.rdzv"]
    command += ["--local-addr=127.0.0.1", "-m", "tests.training.ranks_job", job, folder / "store", folder]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "ACCELERATE_USE_CPU": "true"}
    options = {"cwd": EXAMPLES.parent, "env": loopback_environment() | environment, "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options) as launcher:
        try:
            return launcher.communicate(timeout=240)[0]
        finally:
            launcher.terminate()  # Unlike a kill, this lets it end its ranks.


def findings(job, ranks, folder):
    output, paths = torchrun(job, ranks, folder), [folder / f"{job}-{rank}.pt" for rank in range(ranks)]
    assert all(path.exists() for path in paths), output
    return [torch.load(path, weights_only=False) for path in paths]


@pytest.fixture(scope="module")
def three(folder):
    return findings("awkward", 3, folder)


@pytest.fixture(scope="module")
def two(folder):
    output = torchrun("killed", 2, folder)
    assert "SIGKILL" in output and (folder / "broken.pt").exists(), output
    return findings("restarted", 2, folder)


@pytest.mark.parametrize("name", AWKWARD)
def test_ranks_get_disjoint_windows_in_equally_many_batches(folder, three, name):
    options = {key: value for key, value in AWKWARD[name].items() if key not in ("workers", "drop_last")}
    alone = dataset(folder / "store", **options)
    lengths, passes, states = zip(*(found[name] for found in three), strict=True)
    for epoch in zip(*passes, strict=True):
        assert {len(batches) for batches in epoch} == set(lengths) == {lengths[0]}
        got, kept = windows(batch for batches in epoch for batch in batches), windows(plain(alone))
        if name == "drop_last":
            assert len(got) == len(set(got) & set(kept)) == len(kept) - len(kept) % 39
        else:
            assert got == kept
        if name == "a window more than full batches":
            assert len(kept) % 21 == 1 and all(keys for batches in epoch for keys, _ in batches)
    assert states[0] == states[1] == states[2] == alone.state_dict()


def test_an_ordered_pass_sees_each_window_once_over_all_ranks(folder, three):
    lengths = [series.rows for series in sw.open(folder / "store").series]
    expected = [(series, start) for series, rows in enumerate(lengths) for start in range(rows - 11)]
    assert [key for found in three for keys, _ in found["ordered"] for key in keys] == expected


def test_ranks_that_disagree_all_get_an_error_that_says_on_what(three):
    for found in three:
        errors = found["disagreements"]
        assert errors.pop("memory that does not matter") is errors.pop("datasets of their own") is None
        for name, error in errors.items():
            assert error and re.search(rf"{name}.* is .* on rank \d and .* on rank \d", error), (name, error)


def test_a_killed_trainer_ends_with_the_weights_of_an_unbroken_one(folder, two):
    broken, unbroken = (torch.load(folder / f"{name}.pt") for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken["model"], unbroken["model"], rtol=0, atol=0)
    assert broken["data"] == unbroken["data"] and broken["data"]["epoch"] == 3
    for found in two:
        rest, whole = found["broken"][True], found["unbroken"][True]
        skipped = len(whole) - len(rest)
        assert (
            KILLED_AT - 12 < skipped <= KILLED_AT and skipped % (len(whole) // 3) and rest == whole[skipped:]
        )


@pytest.mark.parametrize(("name", "epochs"), [("with_accelerate", 2), ("with_lightning", 3)])
def test_frameworks_cover_each_epoch_once_and_resume_in_the_middle(folder, two, name, epochs):
    corpus = sw.open(folder / "store")
    corpus = corpus.split(0.8, 0.2, by="series")[0] if name == "with_lightning" else corpus
    alone = dataset(corpus, 32, 32, normalize=corpus.stats(), memory="4GB")
    steps = len(two[0][name][True]) // epochs
    for epoch in range(epochs):
        batches = [batch for found in two for batch in found[name][True][epoch * steps :][:steps]]
        kept = Counter(value for x, *_ in alone for value in x[:, 0, 0].tolist())
        assert Counter(value for batch in batches for value in batch) == kept
    for found in two:
        rest, whole = found[name, "resumed"][True], found[name][True]
        assert 20 <= len(whole) - len(rest) <= KILLED_AT and rest == whole[-len(rest) :]


def test_a_loader_that_accelerate_has_prepared_is_refused_on_every_rank(two):
    messages = [message for found in two for message in found["prepared"]]
    assert len(messages) == 4 and all("accelerator.prepare() would share them again" in m for m in messages)
