"""From stored rows to those of an output: columns, scaling and dtype, alike on every device."""

from dataclasses import dataclass, replace

import torch

from shardwin.batch.calendar import Calendar
from shardwin.store.schema import UNLABELED

IGNORE_INDEX = -100
"""The per-step label of an unlabelled row: the one that torch's losses skip."""

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@dataclass(frozen=True)
class Conversion:
    """Puts some stored columns into the rows of its output.

    `columns` and `places` are None where they are all, in order. `scale` is the mean in two terms, so that
    float32 keeps the digits of a large one, and the std. Each step is rounded exactly on CPUs and GPUs alike.
    """

    output: str
    field: str
    columns: torch.Tensor | None
    places: torch.Tensor | None
    scale: torch.Tensor | None
    labels: bool
    identity: bool
    calendar: Calendar | None

    def __call__(self, raw: torch.Tensor, out: torch.Tensor) -> None:
        """The last axis of both is columns."""
        if self.calendar:
            self.calendar(raw, out)
            return
        if self.columns is not None:
            raw = raw.view(_SIGNED.get(raw.dtype, raw.dtype)).index_select(-1, self.columns).view(raw.dtype)
        if self.scale is not None:
            high, low, std = self.scale
            in_place = out.dtype == high.dtype and self.places is None
            raw = torch.sub(raw.to(high.dtype), high, out=out if in_place else None)
            raw.sub_(low).div_(std)
        if self.places is not None:
            out.index_copy_(-1, self.places, raw.to(out.dtype))
        elif raw is not out:
            round_into(raw, out)
        if self.labels:
            out.masked_fill_(out == UNLABELED, IGNORE_INDEX)

    def to(self, device: torch.device) -> "Conversion":
        columns, places, scale = (
            t if t is None else t.to(device) for t in (self.columns, self.places, self.scale)
        )
        calendar = self.calendar and self.calendar.to(device)
        return replace(self, columns=columns, places=places, scale=scale, calendar=calendar)


def round_into(values: torch.Tensor, out: torch.Tensor) -> None:
    if values.dtype == torch.float64 and out.dtype in (torch.float16, torch.bfloat16):
        values = values.float()  # Some devices round twice here, so all must.
    out.copy_(values)
