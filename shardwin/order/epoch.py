"""An epoch's draws, and the segments in which it is served."""

from dataclasses import dataclass
from typing import Literal

from shardwin.arithmetic import offsets, sums_by
from shardwin.order.shares import Shares
from shardwin.select.groups import Groups
from shardwin.select.thinning import Thinning

OrderName = Literal["sequential", "permutation", "lanes", "global", "revisits"]


class Epoch:
    """Group g has the draws from `first_draws[g]` to `first_draws[g + 1]`. It is the same on every rank.

    `key` comes from the seed and the epoch's number, and is None where nothing is shuffled. `per_visit` is
    that of a `Shuffle`.
    """

    def __init__(
        self, thinning: Thinning, groups: Groups, key: int | None, per_visit: int | None = None
    ) -> None:
        self.thinning = thinning
        self.group_rows = groups.rows
        self.key = key
        self.per_visit = per_visit
        self.first_draws = offsets(sums_by(thinning.cells.groups, thinning.draws, len(groups)))


@dataclass(frozen=True)
class EpochSegment:
    """A stretch of an epoch under one set of settings, of which each rank has `done` batches behind it.

    Each rank has `workers` sequences of windows. Where the DataLoader's workers all follow one, that is 1.
    `lanes` visits are mixed at a time, or with 0 all draws.
    """

    order: OrderName
    ranks: int
    workers: int
    batch_size: int
    drop_last: bool
    lanes: int
    done: int = 0

    def shares(self, draws: int) -> Shares:
        """Return how ranks share the `draws` that were left when this segment began."""
        return Shares(draws, self.ranks, self.batch_size, self.drop_last)
