"""Set-ups that would go wrong without a word, recognised by who is calling.

Frameworks tell a dataset nothing about how they drive it, so the call stack is the only witness. Should one of
them rename its modules, a check here falls silent, and a correct set-up works as before.
"""

import sys
import warnings
from types import FrameType

from shardwin.errors import ShardwinError, ShardwinWarning
from shardwin.order.batches import Course

_FETCH = "torch.utils.data._utils.fetch"
_ACCELERATE = "accelerate.data_loader"
_LIGHTNING_FIT = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_RUNNING_AHEAD = {
    "shardwin.prefetcher": "Save the state_dict() of the Prefetcher.",
    _ACCELERATE: "Do not give the loader to accelerator.prepare(); pass it to register_for_checkpointing().",
}


def fetcher() -> object:
    """The object through which a DataLoader is reading. Each of its passes has a new one."""
    frame = _nearest(_FETCH)
    return frame and frame.f_locals.get("self")


def fetching() -> bool:
    """Whether a DataLoader is asking for an item, which it does only once it has started all its workers."""
    frame = _nearest(_FETCH)
    return frame is not None and frame.f_code.co_name == "fetch"


def running_ahead() -> str | None:
    """If the caller takes batches before the training loop does, how to get a true state in spite of it."""
    frame = _nearest(*_RUNNING_AHEAD)
    return frame and _RUNNING_AHEAD[frame.f_globals["__name__"]]


def in_accelerate() -> bool:
    return _nearest(_ACCELERATE) is not None


def refuse_second_sharding(ranks: int) -> None:
    if ranks > 1:
        raise ShardwinError(
            f"The dataset has already shared its windows among {ranks} ranks, and a loader that went through "
            "accelerator.prepare() would share them again, so that most are never seen. Prepare only the "
            "model and the optimizer, and give the dataset device=accelerator.device."
        )


def warn_if_batched_again(frame: FrameType) -> None:
    """`frame` is that of whoever asked a dataset of batches for an iterator."""
    if frame.f_globals.get("__name__") == _FETCH and frame.f_locals.get("auto_collation"):
        _warn(
            "The dataset yields batches, and this DataLoader stacks them into batches of batches. Give the "
            "DataLoader batch_size=None, or use data.loader()."
        )


def warn_if_lightning_is_blind(frame: FrameType) -> None:
    """`frame` is that of whoever asked a shuffled dataset for its length."""
    plain = frame.f_globals.get("__name__") == "torch.utils.data.dataloader"
    if plain and not hasattr(frame.f_locals.get("self"), "state_dict") and _nearest(*_LIGHTNING_FIT):
        _warn(
            "Through a plain DataLoader, Lightning can neither tell the dataset the epoch nor save its place, "
            "so limit_train_batches and a resumed run would repeat batches. Give it data.loader()."
        )


def in_lightning() -> bool:
    return _nearest(*_LIGHTNING_FIT) is not None


def warn_if_lightning_cuts_short(course: Course, length: int) -> None:
    """Lightning counts on from the batches of the earlier run, and ends the epoch at `length`."""
    if (lost := sum(leg.done for leg in course.earlier) + course.total - length) > 0:
        _warn(
            f"With more ranks or larger batches than before, Lightning ends the resumed epoch {lost:,} batches "
            "early. Later epochs are whole. To lose none, resume from a checkpoint at the end of an epoch."
        )


def _nearest(*modules: str) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame


def _warn(message: str) -> None:
    warnings.warn(message, ShardwinWarning, stacklevel=3)
