"""The orders side by side: how well each shuffles, and what it reads."""

from dataclasses import dataclass

import numpy as np

from shardwin.monitor.first_epoch import FirstEpoch
from shardwin.monitor.reads import epoch_reads
from shardwin.monitor.variety import BATCHES, distinct_shares
from shardwin.planner import Planner
from shardwin.settings import Shuffle, ShuffleChoice

_PER_VISIT = (8, 16, 32)


@dataclass(frozen=True)
class OrderFigures:
    """How well one order shuffles, and what it reads. `variety` is by the number of batches, as text."""

    shuffle: ShuffleChoice
    variety: dict[str, float]
    bytes_to_read: int
    requests: int


def orders_beside(own: ShuffleChoice) -> list[ShuffleChoice]:
    """Return the usual orders and `own`, from the best shuffle to the cheapest."""
    per_visit = {*_PER_VISIT, own.per_visit} if isinstance(own, Shuffle) else _PER_VISIT
    shuffled: list[ShuffleChoice] = ["global", *map(Shuffle, sorted(per_visit)), "once"]
    return shuffled if own else [*shuffled, False]


def compare_orders(planner: Planner, ranks: int) -> list[OrderFigures]:
    """Return the figures of each order that `memory` allows and that the ranks can share."""
    own = planner.settings.shuffle
    ideal = distinct_shares(FirstEpoch(planner, ranks).permuted())
    figures = []
    for shuffle in orders_beside(own):
        if shuffle != own and not planner.allows(shuffle, ranks):
            continue
        sample = FirstEpoch(planner if shuffle == own else planner.with_shuffle(shuffle), ranks)
        variety = np.ones(len(BATCHES)) if sample.is_permutation else distinct_shares(sample) / ideal
        figures.append(
            OrderFigures(
                shuffle, dict(zip(map(str, BATCHES), variety.tolist(), strict=True)), *epoch_reads(sample)
            )
        )
    return figures
