"""Undoing a balance in a model's logits, for the dataset and for its recipe."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shardwin.errors import ShardwinError
from shardwin.plan.planner import Planner
from shardwin.plan.samplers.given import GivenSampler


def logit_shifts(planner: Planner) -> list[float] | None:
    """Return what to add to each class's logit. That is nothing without classes, and None if it is unknown."""
    if not planner.strata.names:
        return []
    is_known = planner.strata.predicted and not isinstance(planner.settings.sampler, GivenSampler)
    return list(planner.prior_shifts().tolist()) if is_known else None


def corrected_logits(logits: Any, shifts: Sequence[float] | None) -> torch.Tensor:
    if shifts is None:
        raise ShardwinError(
            "correct_logits undoes a balance by the Label that is predicted, and this dataset has other strata. "
            "Weight the loss by info.weight instead. Or it has a sampler of your own: then subtract the log of each "
            "class's weight from its logit."
        )
    logits = torch.as_tensor(logits)
    terms = np.diff(shifts) if logits.shape[-1:] == (1,) and len(shifts) == 2 else np.array(shifts)
    if not shifts or logits.shape[-1:] != terms.shape or not logits.is_floating_point():
        raise ShardwinError(
            f"correct_logits needs a Label target, and floats whose last axis has its {len(shifts) or 1} classes "
            f"(or length 1, of two classes), not {logits.dtype} of the shape {tuple(logits.shape)}."
        )
    return torch.add(logits, torch.from_numpy(terms).to(logits.dtype).to(logits.device))
