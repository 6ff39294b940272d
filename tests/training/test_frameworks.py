"""torchdata, Lightning and accelerate in one process. test_torchrun.py has them on several."""

import copy
from functools import partial

import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.data_loader import SkipDataLoader
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardwin as sw
from tests.runs import RESIDENT, dataset, example, jitter, plain, small_store, windows

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:'set_vital' is deprecated",
    "ignore:Your `IterableDataset` has `__len__` defined",
    "ignore:The '.*' does not have many workers",
    "ignore:.*LeafSpec.* is deprecated",
    "ignore:Be aware that when using `ckpt_path`, callbacks",
    "ignore:You defined a `validation_step` but have no",
    "ignore:GPU available but not used",
)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return small_store(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def make(store):
    """Epochs of 7 batches."""
    return partial(dataset, store, balance=sw.Balance(keep={0: 0.001, 1: 0.14, 2: 0.13}), transform=jitter)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "snapshot_every_n_steps": 3}],
    ids=str,
)
def test_a_stateful_dataloader_resumes_from_any_snapshot(make, options):
    def loader(state=None):
        stateful = StatefulDataLoader(make(), batch_size=None, **options)
        stateful.load_state_dict(state or {})
        return stateful

    unbroken, epochs, states = loader(), [], []
    for _ in range(3):
        epochs.append([])
        for batch in unbroken:
            epochs[-1] += plain([batch])
            states.append(copy.deepcopy(unbroken.state_dict()))
        states.append(copy.deepcopy(unbroken.state_dict()))
    total, expected = len(epochs[0]), make().loader(num_workers=options.get("num_workers", 0))
    assert total == 7 and epochs == [plain(expected) for _ in range(3)]
    for done in (1, 4, total - 1):
        resumed = loader(states[done - 1])
        assert [plain(resumed), plain(resumed)] == [epochs[0][done:], epochs[1]]
    # On the last batch, and after the loop has ended.
    for state in states[total - 1 : total + 1]:
        resumed = loader(state)
        assert next(filter(None, (plain(resumed) for _ in range(2)))) == epochs[1]
        assert plain(resumed) == epochs[2]
    # Twice, in a later epoch; the second time before any batch.
    resumed = loader(states[total + 1])
    batches = iter(resumed)
    plain(batches, 2)
    assert plain(loader(loader(resumed.state_dict()).state_dict())) == epochs[1][3:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_snapshot_on_the_last_batch_resumes_as_the_next_epoch(make, workers):
    first, second = (StatefulDataLoader(make(), batch_size=None, num_workers=workers) for _ in range(2))
    batches = iter(first)
    plain(batches, 7)
    second.load_state_dict(first.state_dict())
    assert plain(second) == plain(first) != []


def test_a_stateful_dataloader_resumes_on_other_ranks(make):
    def loader(rank, ranks):
        return StatefulDataLoader(make(4, rank=rank, world_size=ranks), batch_size=None, num_workers=2)

    before = loader(0, 1)
    batches = iter(before)
    seen = plain(batches, 5)
    for rank in range(2):
        after = loader(rank, 2)
        after.load_state_dict(before.state_dict())
        seen += plain(after)
    assert windows(seen) == windows(plain(make()))


def test_the_torchdata_example(store, capsys):
    example("with_torchdata").main(store)
    words = capsys.readouterr().out.split()
    assert words[3] == words[5] and int(words[3]) > 14


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained, self.validated = [], []

    def training_step(self, batch):
        self.trained += plain([batch])
        return (self.weight - batch[1].float().mean()) ** 2

    def validation_step(self, batch):
        self.validated += plain([batch])

    def predict_step(self, batch):
        return batch[-1].start

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    usual = {"max_epochs": 3, "num_sanity_val_steps": 0, "enable_checkpointing": "callbacks" in options}
    return lightning.Trainer(accelerator="cpu", **quiet | usual | options)


def fit(*loaders, ckpt_path=None, **options):
    model = Recorder()
    trainer(**options).fit(model, *loaders, ckpt_path=ckpt_path)
    return model


@pytest.mark.parametrize(("workers", "limit"), [(0, None), (0, 3), (2, 3)])
def test_lightning_gets_a_new_order_each_epoch_and_validates(make, workers, limit):
    loader, val = make().loader(num_workers=workers), make(shuffle=False, transform=None)
    model = fit(loader, val.loader(num_workers=workers), limit_train_batches=limit, num_sanity_val_steps=2)
    expected = make().loader(num_workers=workers)
    assert model.trained == [batch for _ in range(3) for batch in plain(expected)[:limit]]
    assert model.validated == plain(val, 2) + 3 * plain(val)


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["steps", "epochs"])
@pytest.mark.parametrize(
    ("workers", "limit", "validate"), [(0, None, True), (0, 3, True), (0, 3, False), (2, 3, True)]
)
def test_lightning_resumes_from_every_checkpoint(make, tmp_path, saving, workers, limit, validate):
    def run(**options):
        train, val = make(memory=RESIDENT), make(memory=RESIDENT, shuffle=False)
        loaders = [train.loader(num_workers=workers), *[val.loader()] * validate]
        return fit(*loaders, limit_train_batches=limit, limit_val_batches=int(validate), **options)

    whole = run(callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)])
    steps = len(whole.trained) // 3
    for step in (1, steps - 1, steps, steps + 1, 2 * steps) if saving else (steps, 2 * steps):
        resumed = run(ckpt_path=tmp_path / f"step={step}.ckpt")
        assert resumed.trained == whole.trained[step:], step
        assert resumed.weight == whole.weight


def test_lightning_with_a_plain_dataloader_is_warned_of(make):
    with pytest.warns(sw.ShardwinWarning, match=r"Lightning.*data\.loader\(\)"):
        fit(DataLoader(make(), batch_size=None), limit_val_batches=0, max_epochs=1)


def test_an_epoch_that_lightning_would_cut_short_is_warned_of(make, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    run = partial(fit, limit_val_batches=0, max_epochs=1)
    whole, path = run(make(8).loader(), callbacks=[saver]).trained, tmp_path / "step=4.ckpt"
    assert windows(run(make(5).loader(), ckpt_path=path).trained) == windows(whole[4:])
    with pytest.warns(sw.ShardwinWarning, match="ends the resumed epoch 2 batches early"):
        assert len(run(make(16).loader(), ckpt_path=path).trained) == 3


def test_lightning_predicts_through_a_loader(make):
    data = make(shuffle=False)
    starts = torch.cat(trainer().predict(Recorder(), data.loader()))
    assert starts.tolist() == [start for _, start in windows(plain(data))]


def test_on_one_process_accelerate_may_prepare_the_loader_but_not_hide_its_lookahead(make):
    data, expected = make(), make()
    loader = Accelerator(cpu=True).prepare(data.loader())
    assert [plain(loader), plain(loader)] == [plain(expected), plain(expected)]
    batches = iter(loader)
    next(batches)
    with pytest.raises(sw.ShardwinError, match="register_for_checkpointing"):
        data.state_dict()


def test_a_prepared_loader_does_not_discard_a_loaded_epoch(make, tmp_path):
    def job():
        accelerator, data = Accelerator(cpu=True), make()
        accelerator.register_for_checkpointing(data)
        return accelerator, data, accelerator.prepare(data.loader())

    accelerator, _, loader = job()
    plain(loader), plain(loader)
    accelerator.save_state(tmp_path)
    expected = [plain(loader), plain(loader)]
    accelerator, data, loader = job()
    accelerator.load_state(tmp_path)
    with pytest.raises(sw.ShardwinError, match=r"loader\.set_epoch\(data\.epoch\)"):
        plain(loader)
    loader.set_epoch(data.epoch)
    assert [plain(loader), plain(loader)] == expected


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_length_that_workers_will_not_keep_is_warned_of(drop_last):
    def loader(windows):
        data = sw.WindowDataset(sw.from_arrays(torch.zeros(windows, 1)), 1, None)
        return DataLoader(data, 32, drop_last=drop_last, num_workers=2)

    assert len(loader(128)) == sum(1 for _ in loader(128)) == 4
    uneven = loader(1000 if drop_last else 970)
    made = sum(1 for _ in uneven)
    with pytest.warns(sw.ShardwinWarning, match=f"is 31, but it will make {made} batches.*validation"):
        len(uneven)


def test_lightning_cycling_the_shorter_loader_is_warned_of(make):
    class Pair(Recorder):
        def training_step(self, batch):
            return super().training_step(batch["short"])

    with pytest.warns(sw.ShardwinWarning, match="will repeat batches.*min_size"):
        trainer(limit_val_batches=0).fit(Pair(), {"short": make().loader(), "long": make(6).loader()})


def as_keyword(batch):
    return {"batch": tuple(batch)}


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trainer_of_hugging_face_resumes_in_a_later_epoch(make, tmp_path, workers):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, batch):
            self.trained += plain([batch])
            return {"loss": self.weight.sum()}

    class OnWindows(Trainer):
        def get_train_dataloader(self):
            return make().loader(num_workers=workers, collate_fn=as_keyword)

        def _prepare_inputs(self, inputs):
            return inputs

    def train(checkpoint=None):
        model = Model(1, 1)
        model.trained = []
        quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(tmp_path, num_train_epochs=3, save_steps=10, **quiet)
        OnWindows(model, arguments).train(checkpoint)
        return model.trained

    whole = train()
    assert len(whole) == 21 and train(str(tmp_path / "checkpoint-10")) == whole[10:]


def test_other_datasets_are_skipped_as_before(make):
    make().loader()
    assert not hasattr(SkipDataLoader(range(4)), "set_epoch")
