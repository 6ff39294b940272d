"""The examples for Hugging Face's Trainer and for Keras, with the real packages."""

import shutil

import pytest
import torch

import shardwin as sw
from tests.runs import example, small_store

# Keras passes tensors to numpy.array, which warns.
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation doesn't accept:DeprecationWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"), columns=2)


def test_the_trainer_resumes_to_the_same_weights(store, tmp_path, capsys):
    job = example("with_huggingface")
    whole = job.make_trainer(store, str(tmp_path))
    whole.train()
    steps = len(whole.train_dataset)
    assert whole.state.global_step == 3 * steps
    kept = steps // 10 * 10 + 10
    assert steps < kept < 2 * steps
    resumed = job.make_trainer(store, str(tmp_path))
    resumed.train(str(tmp_path / f"checkpoint-{kept}"))
    assert torch.equal(resumed.model.head.weight, whole.model.head.weight)

    for folder in tmp_path.glob("checkpoint-*"):
        if folder.name != "checkpoint-10":
            shutil.rmtree(folder)
    job.main(store, str(tmp_path))
    assert f"Validation loss {whole.evaluate()['eval_loss']:.4f}" in capsys.readouterr().out


@pytest.fixture
def keras_job(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    return example("with_keras")


def test_keras_trains_on_each_epoch_once_over_two_fits(store, keras_job):
    train, val = keras_job.datasets(sw.open(store))
    model = keras_job.make_model(2, 3)
    seen = []
    step = model.train_step
    model.train_step = lambda batch: seen.append(batch[0]) or step(batch)
    keras_job.fit(model, train, val, 2)
    history = keras_job.fit(model, train, val, 3)
    again = keras_job.datasets(sw.open(store))[0]
    assert torch.equal(torch.cat(seen), torch.cat([x for _ in range(3) for x, _, _ in again]))
    assert history.epoch == [2] and history.history["val_loss"][0] > 0


def test_keras_counting_epochs_anew_is_warned_of(store, keras_job):
    train, _ = keras_job.datasets(sw.open(store))
    model = keras_job.make_model(2, 3)
    train.set_epoch(5)
    with pytest.warns(sw.ShardwinWarning, match=r"Keras.*DataLoader\(data, batch_size=None\)"):
        model.fit(train.loader(), shuffle=False, verbose=0)
