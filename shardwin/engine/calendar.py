"""From times to fields of the date in the corpus's zone, by look-ups that run alike on every device."""

import datetime
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch

from shardwin.corpus.times import zone_named
from shardwin.store.read.snapshot import Snapshot
from shardwin.util.arithmetic import Ints

_DAY = 86_400
_NANOSECONDS = 10**9
_OF_THE_DAY = {"hour": (3600, 24), "minute": (60, 60), "second": (1, 60)}
"""Each field's seconds, and how many of it there are."""


@dataclass(frozen=True)
class Calendar:
    """The zone's offset is `offsets[i]` seconds before the second `changes[i]`, and the last one after all of them.

    `dates` has a row for each of `fields`, and a column for each day of the corpus from `first_day` on.
    """

    fields: Sequence[str]
    changes: torch.Tensor
    offsets: torch.Tensor
    first_day: int
    dates: torch.Tensor

    @classmethod
    def of(cls, snapshot: Snapshot, fields: Sequence[str]) -> "Calendar":
        assert snapshot.schema.time is not None
        ends = (
            np.concatenate([summary.times[:, :2] for summary in snapshot.summaries]) // _NANOSECONDS // _DAY
        )
        days = np.arange(ends.min() - 1, ends.max() + 3)
        changes, offsets = _changes(zone_named(snapshot.schema.time.zone), (days * _DAY).tolist())
        tables = changes, offsets, np.stack([_of_the_date(field, days) for field in fields])
        changes_, offsets_, dates = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in tables)
        return cls(fields, changes_, offsets_, int(days[0]), dates)

    def to(self, device: torch.device) -> "Calendar":
        return replace(
            self,
            changes=self.changes.to(device),
            offsets=self.offsets.to(device),
            dates=self.dates.to(device),
        )

    def __call__(self, times: torch.Tensor, out: torch.Tensor) -> None:
        """Rows that no window takes may hold any time at all."""
        seconds = times[..., 0] // _NANOSECONDS
        seconds += (
            self.offsets[torch.bucketize(seconds, self.changes, right=True)]
            if len(self.changes)
            else self.offsets
        )
        days = (seconds // _DAY - self.first_day).clamp_(0, self.dates.shape[1] - 1)
        for index, field in enumerate(self.fields):
            if field in _OF_THE_DAY:
                length, count = _OF_THE_DAY[field]
                out[..., index] = seconds // length % count
            else:
                out[..., index] = self.dates[index][days]


def _changes(zone: datetime.tzinfo, midnights: list[int]) -> tuple[list[int], list[int]]:
    """Return the seconds at which the zone's offset changes, and its offsets. No zone changes twice within a day."""
    epoch = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)

    def offset(second: int) -> int:
        found = (epoch + datetime.timedelta(seconds=second)).astimezone(zone).utcoffset()
        return int(found.total_seconds()) if found else 0

    changes = []
    offsets = [offset(midnights[0])]
    for earlier, later in pairwise(midnights):
        if offset(later) != offsets[-1]:
            changes.append(
                earlier + bisect_left(range(earlier, later), True, key=lambda s: offset(s) != offsets[-1])
            )
            offsets.append(offset(later))
    return changes, offsets


def _of_the_date(field: str, days: Ints) -> Ints:
    """Zeros for a field of the time of day."""
    months = days.astype("M8[D]").astype("M8[M]")
    years = months.astype("M8[Y]")
    found = {
        "year": years.astype(np.int64) + 1970,
        "quarter": months.astype(np.int64) % 12 // 3 + 1,
        "month": months.astype(np.int64) % 12 + 1,
        "day": days - months.astype("M8[D]").astype(np.int64) + 1,
        "weekday": (days + 3) % 7,
        "dayofyear": days - years.astype("M8[D]").astype(np.int64) + 1,
    }
    return found.get(field, np.zeros_like(days))
