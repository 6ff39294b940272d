"""`evaluate()` and `predict()` of Hugging Face's Trainer, in one process and on two real gloo ranks."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardwin as sw
from tests.runs import example, loopback_environment

WINDOW = 32
ALONE = {"rank": 0, "world_size": 1}
CASES = {
    "last batches of two sizes": {"windows": 1001, "batch_size": 256},
    "one window more than full batches": {"windows": 129, "batch_size": 64},
    "one batch": {"windows": 7, "batch_size": 64},
    "offloaded": {"windows": 1001, "batch_size": 100, "eval_accumulation_steps": 2},
    "each rank has all": {"windows": 101, "batch_size": 64, "options": ALONE},
    "a sampler": {"windows": 101, "batch_size": 32, "options": {"sampler": range(101)}},
}


def rows_and_labels(windows):
    rng = np.random.default_rng(0)
    rows = windows + WINDOW - 1
    # The values grow along the series, so that a last batch with the wrong weight shows in the loss.
    return (rng.standard_normal((rows, 2)) * np.arange(rows)[:, None] / 50).astype("f4"), np.arange(rows) % 3


def make_trainer(folder, windows, batch_size, options=None, **arguments):
    from transformers import TrainingArguments

    job = example("with_huggingface")
    window = sw.Window(WINDOW, target={"labels": sw.Label()})
    corpus = sw.from_arrays(*rows_and_labels(windows))
    data = sw.WindowDataset(
        corpus, window, batch_size, shuffle=False, transform=job.as_arguments, **options or {}
    )
    torch.manual_seed(0)
    return job.WindowTrainer(
        job.Classifier(2, 3),
        TrainingArguments(folder, report_to="none", disable_tqdm=True, use_cpu=True, **arguments),
        eval_dataset=data,
        compute_metrics=lambda outputs: job.accuracy(outputs) | {"windows": len(outputs.label_ids)},
    )


def scored(folder, **case):
    trainer = make_trainer(folder, **case)
    found = {"metrics": trainer.evaluate(), "predicted": trainer.predict(trainer.eval_dataset)}
    trainer.compute_metrics = None
    return found | {"loss alone": trainer.evaluate()["eval_loss"], "head": trainer.model.head.state_dict()}


def check(found, windows):
    rows, labels = rows_and_labels(windows)
    x = torch.from_numpy(np.stack([rows[start : start + WINDOW].ravel() for start in range(windows)]))
    y = torch.from_numpy(labels[WINDOW - 1 :])
    logits = torch.nn.functional.linear(x, found["head"]["weight"], found["head"]["bias"])
    loss = pytest.approx(torch.nn.functional.cross_entropy(logits, y).item(), rel=1e-5)
    assert found["metrics"]["eval_windows"] == windows
    assert found["metrics"]["eval_accuracy"] == pytest.approx((logits.argmax(1) == y).double().mean().item())
    assert found["metrics"]["eval_loss"] == loss and found["loss alone"] == loss
    np.testing.assert_allclose(found["predicted"].predictions, logits, atol=1e-4)
    np.testing.assert_array_equal(found["predicted"].label_ids, y)


@pytest.mark.parametrize("name", CASES)
def test_one_process_scores_each_window_once(tmp_path, name):
    check(scored(tmp_path, **CASES[name]), CASES[name]["windows"])


def run_rank(rank, folder):
    from accelerate.state import AcceleratorState

    torch.set_num_threads(1)
    AcceleratorState._reset_state(reset_partial_state=True)  # That of this fork's parent is of one process.
    ranks = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    os.environ.update(loopback_environment() | ranks)
    # The default way to meet is a server that listens on every interface.
    dist.init_process_group("gloo", init_method=f"file://{folder}/meeting", rank=rank, world_size=2)
    found = {name: scored(folder, **case) for name, case in CASES.items()}
    uneven = make_trainer(folder, windows=5, batch_size=1)
    assert uneven.args.world_size == 2
    for _ in range(2):
        with pytest.raises(sw.ShardwinError, match=r"2 to 3 batches.*rank=0, world_size=1"):
            uneven.evaluate()
    found["as advised"] = scored(folder, windows=5, batch_size=1, options=ALONE)
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()


def test_two_ranks_score_each_window_once(tmp_path):
    example("with_huggingface")  # Imported before the fork, so that the ranks need not.
    ranks = [multiprocessing.get_context("fork").Process(target=run_rank, args=(r, tmp_path)) for r in (0, 1)]
    try:
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(120)
            assert rank.exitcode == 0
    finally:
        for rank in ranks:
            rank.kill()
    for rank in (0, 1):
        found = torch.load(tmp_path / f"{rank}.pt", weights_only=False)
        check(found.pop("as advised"), 5)
        for name, case in CASES.items():
            check(found[name], case["windows"])


def test_a_loop_that_failed_leaves_nothing_behind(tmp_path):
    trainer = make_trainer(tmp_path, 200, 64)
    calls = []
    hook = trainer.model.register_forward_hook(lambda *_: calls.append(1 / (2 - len(calls))))
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate()
    hook.remove()
    plain = torch.utils.data.DataLoader([{"past_values": torch.ones(WINDOW, 2), "labels": 0}] * 5, 2)
    assert trainer.evaluation_loop(plain, "Evaluation").metrics["eval_windows"] == 5
    assert trainer.evaluate()["eval_windows"] == 200


def test_metrics_by_batch_are_refused(tmp_path):
    trainer = make_trainer(tmp_path, 200, 64)
    trainer.args.batch_eval_metrics = True
    with pytest.raises(sw.ShardwinError, match="batch_eval_metrics=True"):
        trainer.evaluate()
