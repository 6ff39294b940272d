"""Set-ups that would go wrong without a word, recognised by who is calling.

Frameworks tell a dataset nothing about how they drive it, so the call stack is the only witness. It is used only to
warn, to refuse or to mend the framework's side, and never to choose a batch. Should a framework rename its modules, a
check here falls silent, and a correct set-up works as before.
"""

import sys
import warnings
from types import FrameType
from typing import Any

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.training.batches import WorkerBatches
from shardwin.training.huggingface import score_each_window_once

_FETCH = "torch.utils.data._utils.fetch"
_DATALOADER = "torch.utils.data.dataloader"
_ACCELERATE = "accelerate.data_loader"
_TRAINER = "transformers.trainer"
_KERAS = "keras.src.trainers.data_adapters.torch_data_loader_adapter"
_LIGHTNING_FIT = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")

UNPREPARED = "Do not give the loader to accelerator.prepare(); pass it to register_for_checkpointing()."


def in_prepared_loader() -> bool:
    """Whether the caller is a loader from `accelerator.prepare()`, which takes a batch ahead of training."""
    frame = _nearest(_ACCELERATE)
    return frame is not None and type(frame.f_locals.get("self")).__name__ != "SkipDataLoader"


def refuse_prepared_loader(ranks: int, discards_state: bool) -> None:
    """Such loaders call `set_epoch` on every rank before they read, so all ranks fail and none hangs."""
    if ranks > 1:
        raise ShardwinError(
            f"The dataset has already shared its windows among {ranks} ranks, and a loader that went through "
            "accelerator.prepare() would share them again, so that most are never seen. Prepare only the "
            "model and the optimizer, and give the dataset device=accelerator.device."
        )
    if discards_state:
        raise ShardwinError(
            "A prepared loader counts epochs from 0, so it would discard the state that was just loaded and "
            f"repeat earlier epochs. Call loader.set_epoch(data.epoch) after loading. Or better: {UNPREPARED}"
        )


def let_skipping_loaders_set_the_epoch(dataset_type: type) -> None:
    """Give accelerate's SkipDataLoader a `set_epoch`.

    Hugging Face's Trainer wraps a loader in one to resume, and calls that.

    That class has none, so the first epoch would be served again. It is given one, for our datasets alone.
    """
    skipping = getattr(sys.modules.get(_ACCELERATE), "SkipDataLoader", None)

    def set_epoch(loader: Any) -> Any:
        if not isinstance(loader.dataset, dataset_type):
            raise AttributeError("set_epoch")
        return loader.dataset.set_epoch  # type: ignore[attr-defined]

    if skipping is not None and not hasattr(skipping, "set_epoch"):
        skipping.set_epoch = property(set_epoch)


def warn_if_batched_again(dataset: object) -> None:
    """Warn if the DataLoader that asks for an iterator would stack the dataset's batches into batches."""
    frame = _nearest(_FETCH)
    fetcher = frame.f_locals.get("self") if frame else None
    if getattr(fetcher, "auto_collation", False) and getattr(fetcher, "dataset", None) is dataset:
        _warn(
            "The dataset yields batches, and this DataLoader stacks them into batches of batches. Give the "
            "DataLoader batch_size=None, or use data.loader()."
        )


def check_length(dataset: Any, length: int, shuffled: bool) -> None:
    """Warn if the DataLoader that asks for the dataset's `length` would get its own length or its epochs wrong.

    Hugging Face's Trainer asks before it evaluates, which is the moment to prepare its loop.
    """
    if loop := _nearest(_TRAINER, function="evaluation_loop"):
        score_each_window_once(loop, dataset._rank()[1], dataset._pipeline.planner.sampling is not None)
    frame = _nearest(_DATALOADER)
    loader: Any = frame.f_locals.get("self") if frame else None
    if getattr(loader, "dataset", None) is not dataset:
        return
    if loader.batch_size and loader.num_workers > 1:
        shares = [len(range(worker, length, loader.num_workers)) for worker in range(loader.num_workers)]
        rounding = 0 if loader.drop_last else loader.batch_size - 1
        made = sum((share + rounding) // loader.batch_size for share in shares)
        if made != (said := (length + rounding) // loader.batch_size):
            _warn(
                f"len() of this DataLoader is {said:,}, but it will make {made:,} batches, because each worker "
                "batches its own windows and has its own remainder. Lightning then skips validation or the last "
                "batches. Give batch_size and drop_last to the WindowDataset, and use data.loader(num_workers=...)."
            )
    if shuffled and not hasattr(loader, "state_dict") and _nearest(*_LIGHTNING_FIT):
        _warn(
            "Through a plain DataLoader, Lightning can neither tell the dataset the epoch nor save its position, "
            "so limit_train_batches and a resumed run would repeat batches. Give it data.loader()."
        )


def warn_if_keras_goes_back(epoch: int, current: int) -> None:
    """Keras tells a loader's sampler an epoch that begins at 0 in each `fit`, whatever `initial_epoch` is."""
    if epoch < current and _nearest(_KERAS):
        _warn(
            f"Keras counts the epochs of data.loader() anew in each fit, so those before epoch {current} will be "
            "served again. Give it DataLoader(data, batch_size=None), through which the dataset counts its own."
        )


def in_lightning() -> bool:
    return _nearest(*_LIGHTNING_FIT) is not None


def warn_if_lightning_cuts_short(batches: WorkerBatches, length: int) -> None:
    """Lightning counts on from the batches of the earlier run, and ends the epoch at `length`."""
    if (lost := sum(segment.done for segment in batches.segments[:-1]) + batches.total - length) > 0:
        _warn(
            f"With more ranks or larger batches than before, Lightning ends the resumed epoch {lost:,} batches "
            "early. Later epochs are whole. To lose none, resume from a checkpoint at the end of an epoch."
        )


def _nearest(*modules: str, function: str | None = None) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals.get("__name__") in modules and function in (None, frame.f_code.co_name):
            break
        frame = frame.f_back
    return frame


def _warn(message: str) -> None:
    warnings.warn(message, ShardwinWarning, stacklevel=3)
