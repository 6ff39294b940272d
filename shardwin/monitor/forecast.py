"""What the first epoch will read and how well it will be shuffled, worked out from its plan alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets
from shardwin.order.epoch import GLOBAL, EpochPlan
from shardwin.order.lanes import Pieces, Schedule
from shardwin.planner import Planner

BLOCK_ROWS = 8192

_SAMPLED_WINDOWS = 2**19
_STAGES = 32


@dataclass(frozen=True)
class Forecast:
    """From a sample of rank 0's batches, spread evenly over the epoch.

    `mixing` is the mean number of distinct 8,192-row blocks in a batch, over that of a true permutation.
    `class_spread` is the deviation of a class's share between batches over the binomial one, for the worst of
    the classes that a batch can be expected to hold. Both are 1 for a true permutation. `mixing_along` and
    `class_shares_along` (stages, classes) are means at the stages of the epoch that `progress` gives.
    `bytes_to_read` is for all ranks together, as stored.
    """

    bytes_to_read: int
    mixing: float
    class_spread: float
    progress: NDArray[np.float64]
    mixing_along: NDArray[np.float64]
    class_shares_along: NDArray[np.float64]


def forecast(planner: Planner, ranks: int = 1) -> Forecast:
    """The plan knows each window's group. Its class and its place in the group are drawn to fit the counts."""
    budget, plan, rng = planner.budget(1), planner.epoch(0, planner.census), np.random.default_rng(0)
    leg, windows = planner.leg(budget, ranks, 1), planner.shares(ranks).rank_windows(0)
    size = max(min(leg.batch_size, windows), 1)
    count = max(min(windows // size, max(_SAMPLED_WINDOWS // size, _STAGES), 4096), 1)
    starts = np.linspace(0, max(windows // size - 1, 0), count).astype(np.int64) * size
    ideal = rng.integers(0, planner.windows, (count, size))
    schedule = None if leg.lanes == GLOBAL or not windows else plan.schedule(leg, 0, 0)
    draws = (
        ideal
        if schedule is None
        else np.stack([_batch(plan, schedule, s, size, rng) for s in starts.tolist()])
    )
    mixing = _distinct_blocks(planner, plan, draws) / _distinct_blocks(planner, plan, ideal).mean()
    classes = _classes(plan, draws, rng)
    stages = np.array_split(np.arange(count), min(_STAGES, count))
    along = [
        np.bincount(classes[s].ravel(), minlength=planner.rule.classes) / classes[s].size for s in stages
    ]
    chunks = _resident_chunks(planner, plan) if budget.resident else _rolling_chunks(planner, plan, schedule)
    return Forecast(
        round(chunks * _stored_chunk_bytes(planner) * (1 if budget.resident and plan.key is None else ranks)),
        float(mixing.mean()),
        _class_spread(classes, planner.quotas / planner.windows),
        np.array([(starts[stage].mean() + size / 2) / max(windows, size) for stage in stages]),
        np.array([mixing[stage].mean() for stage in stages]),
        np.array(along),
    )


def _batch(plan: EpochPlan, schedule: Schedule, start: int, size: int, rng: np.random.Generator) -> Ints:
    """The numbers of the draws that a batch might hold."""
    first, skipped = divmod(start, schedule.lanes)
    numbers, turns = schedule.rounds(first, -(-(start + size) // schedule.lanes))
    pieces = schedule.pieces.take(numbers[skipped : skipped + size])
    inside = turns[skipped : skipped + size] if plan.key is None else rng.integers(0, pieces.sizes)
    return plan.numbers[pieces.groups] + pieces.lows + inside


def _distinct_blocks(planner: Planner, plan: EpochPlan, draws: Ints) -> NDArray[np.float64]:
    groups, bounds = np.searchsorted(plan.numbers, draws, "right") - 1, planner.census.groups.bounds
    share = (draws - plan.numbers[groups] + 0.5) / plan.left[groups]
    parts = planner.census.groups.part_of(groups)
    rows = bounds[groups] - planner.view.snapshot.part_starts[parts] + share * np.diff(bounds)[groups]
    blocks = np.sort((parts << 32) + rows.astype(np.int64) // BLOCK_ROWS, axis=1)
    return np.asarray(1.0 + np.count_nonzero(np.diff(blocks, axis=1), axis=1))


def _classes(plan: EpochPlan, draws: Ints, rng: np.random.Generator) -> Ints:
    groups = np.searchsorted(plan.numbers, draws, "right") - 1
    anywhere = plan.numbers[groups] + rng.integers(0, plan.left[groups])
    return plan.thinning.cells.classes[np.searchsorted(offsets(plan.thinning.draws), anywhere, "right") - 1]


def _class_spread(classes: Ints, shares: NDArray[np.float64]) -> float:
    size, spreads = classes.shape[1], []
    for label in np.flatnonzero((shares * size >= 1) & (shares < 1)).tolist():
        deviation = np.sqrt((((classes == label).mean(axis=1) - shares[label]) ** 2).mean())
        spreads.append(float(deviation / np.sqrt(shares[label] * (1 - shares[label]) / size)))
    return max(spreads, default=1.0)


def _rolling_chunks(planner: Planner, plan: EpochPlan, schedule: Schedule | None) -> float:
    if schedule is None:
        return 0.0
    pieces: Pieces = schedule.pieces
    groups, size = planner.census.groups, planner.demand.chunk_rows
    own = -(-np.diff(groups.bounds)[pieces.groups] // size)
    stretch = (
        np.minimum(own * pieces.sizes / plan.left[pieces.groups] + 1, own) + planner.demand.overlap_chunks
    )
    return float(np.minimum(stretch, pieces.sizes * (1 + (planner.rule.geometry.reach - 1) / size)).sum())


def _resident_chunks(planner: Planner, plan: EpochPlan) -> float:
    groups, anchors, bounds = np.flatnonzero(plan.left), planner.anchors, planner.census.groups.bounds
    first, last = anchors.before(bounds[groups]), anchors.before(bounds[groups + 1]) - 1
    begins, ends = planner.chunks_around(anchors.rows(first), anchors.rows(last))
    return 0.0 if planner.demand.borrowed else min(float((ends - begins).sum()), planner.demand.view_chunks)


def _stored_chunk_bytes(planner: Planner) -> float:
    fields = [fetch.field for fetch in planner.rule.fetches(with_mask=False)]
    summaries = planner.view.snapshot.summaries
    return sum(part.arrays[field].bytes for part in summaries for field in fields) / planner.demand.chunks
