"""What is done to windows after the gather, since it depends on the window and not on the row alone.

Each function works in place on tensors whose first axes count the same windows, on any device, and never waits for it.
"""

import torch

from shardwin.store.schema import MAX_CLASSES


def scale(values: torch.Tensor, terms: torch.Tensor) -> None:
    """Scale `values` in place. The second axis of `terms` has the mean in two terms, and the std."""
    values.sub_(terms[:, 0]).sub_(terms[:, 1]).div_(terms[:, 2])


def round_into(values: torch.Tensor, out: torch.Tensor) -> None:
    if values.dtype == torch.float64 and out.dtype in (torch.float16, torch.bfloat16):
        values = values.float()  # Some devices round twice here, so all must.
    out.copy_(values)


def mask_nonfinite(values: torch.Tensor, valid: torch.Tensor, stored: torch.Tensor | None = None) -> None:
    valid.copy_(torch.isfinite(values))
    values.nan_to_num_(0.0, 0.0, 0.0)
    if stored is not None:
        valid &= stored


def pad(values: torch.Tensor, padding: torch.Tensor, blank: int) -> None:
    values.masked_fill_(padding, blank)


def highest(labels: torch.Tensor, out: torch.Tensor) -> None:
    """Reduce labels of (windows, rows, 1) to each window's highest, as (windows, 1, 1)."""
    out.copy_(labels.amax(1, keepdim=True))


def commonest(labels: torch.Tensor, out: torch.Tensor) -> None:
    """Reduce labels to the commonest among each window's labelled rows. A tie goes to the higher class."""
    rising = labels[..., 0].sort().values
    counts = torch.searchsorted(rising, rising, right=True) - torch.searchsorted(rising, rising)
    scores = (counts * MAX_CLASSES + rising) * (rising >= 0)
    out.copy_((scores.amax(1) % MAX_CLASSES).view(-1, 1, 1))
