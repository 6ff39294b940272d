"""Making the evaluation loop of Hugging Face's `Trainer` score each window once.

That loop expects batches of one size on all ranks, which accelerate gets by repeating samples and trimming them off
again. Our last batches differ in size. So the loop's collectives would abort or hang, and its mean loss would count a
short batch as a full one. The `Trainer` collects through its attribute `gather_function`, which it sets back after
each loop, so ours is put there for one loop.
"""

import sys
from collections import defaultdict
from importlib import import_module
from itertools import chain
from types import FrameType
from typing import Any

from shardwin.errors import ShardwinError


def score_each_window_once(loop: FrameType, ranks: int, in_turns: bool) -> None:
    """Prepare a `Trainer.evaluation_loop` that has just asked for the length of a dataset that `ranks` share."""
    names = loop.f_locals
    trainer = names.get("self")
    loader = names.get("dataloader")
    has_begun = "step" in names
    if trainer is None or loader is None or has_begun or type(loader).__module__.startswith("accelerate."):
        return
    if trainer.args.batch_eval_metrics and trainer.compute_metrics:
        raise ShardwinError(
            "With batch_eval_metrics=True the Trainer needs a prepared loader to tell it the last batch, so it would "
            "never ask for the result. Leave that out, and shrink the logits with preprocess_logits_for_metrics."
        )
    if getattr(trainer.gather_function, "loader", None) is not loader:
        trainer.gather_function = gather = _GatherAtEnd(trainer.accelerator, loader, ranks, in_turns)
        gather.count_steps()


class _GatherAtEnd:
    """Keeps this rank's outputs on the CPU, and gives those of all ranks at the last step.

    They then stand in the order that one process would give: ranks have consecutive stretches of an ordered pass, and
    take a sampler's batches `in_turns`.
    """

    def __init__(self, accelerator: Any, loader: Any, ranks: int, in_turns: bool) -> None:
        self.loader = loader
        self._accelerator = accelerator
        self._ranks = ranks
        self._in_turns = in_turns
        self._steps = 0
        self._outputs: defaultdict[int, list[Any]] = defaultdict(list)
        """The losses, the logits, the labels and the inputs so far, each by the line of the loop that passes them."""

    def count_steps(self) -> None:
        self._steps = len(self.loader)
        if len(set(steps := self._of_all_ranks([self._steps]))) > 1:
            self.loader = None  # So that a second try is refused too.
            raise ShardwinError(
                f"The ranks have {min(steps):,} to {max(steps):,} batches to evaluate, and the Trainer would hang. "
                "Choose another batch_size; or give the dataset rank=0, world_size=1, so that each rank scores all."
            )

    def __call__(self, output: Any) -> Any:
        utils = import_module("accelerate.utils")
        loop = sys._getframe(1)
        names = loop.f_locals
        if (
            names.get("dataloader") is not self.loader
        ):  # An error has ended our loop, and this is a later one.
            return self._accelerator.gather_for_metrics(output)
        if names["step"] == 0:
            self._outputs.pop(loop.f_lineno, None)
        if (loss := names.get("losses")) is not None and loss.ndim == 0:
            output = loss.repeat(names["observed_batch_size"] or len(output))
        output = utils.recursively_apply(lambda tensor: tensor.to("cpu", copy=True), output)
        self._outputs[loop.f_lineno].append(output)
        if names["step"] + 1 < self._steps:
            return utils.recursively_apply(lambda tensor: tensor[:0], output)
        by_rank = self._of_all_ranks([self._outputs.pop(loop.f_lineno)])
        return utils.concatenate(list(chain(*(zip(*by_rank, strict=True) if self._in_turns else by_rank))))

    def _of_all_ranks(self, items: list[Any]) -> list[Any]:
        return list(import_module("accelerate.utils").gather_object(items)) if self._ranks > 1 else items
