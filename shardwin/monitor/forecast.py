"""What the first epoch will read and how well it will be shuffled, worked out from its plan alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets
from shardwin.order.base import Order, Visits
from shardwin.order.choice import make_order, segment_for
from shardwin.order.epoch import Epoch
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
    """The order knows each window's group. Its class and its place in the group are drawn to fit the counts."""
    layout = planner.layout()
    epoch = planner.epoch(0, planner.census)
    rng = np.random.default_rng(0)
    windows = planner.shares(ranks).rank_windows(0)
    size = max(min(planner.settings.batch_size, windows), 1)
    count = max(min(windows // size, max(_SAMPLED_WINDOWS // size, _STAGES), 4096), 1)
    starts = np.linspace(0, max(windows // size - 1, 0), count).astype(np.int64) * size
    draws = ideal = rng.integers(0, planner.windows, (count, size))
    segment = segment_for(planner.settings, layout, ranks, 1)
    chunks = _resident_chunks(planner, epoch) if layout.resident else 0.0
    if segment.order != "permutation" and windows:
        order = make_order(epoch, [segment], 0, 0, 0)
        visits = order.visits(0, windows)
        draws = np.stack([_batch(epoch, order, visits, start, size, rng) for start in starts.tolist()])
        chunks = chunks if layout.resident else _rolling_chunks(planner, epoch, visits)
    mixing = _distinct_blocks(planner, epoch, draws) / _distinct_blocks(planner, epoch, ideal).mean()
    classes = _classes(epoch, draws, rng)
    stages = np.array_split(np.arange(count), min(_STAGES, count))
    along = [
        np.bincount(classes[s].ravel(), minlength=planner.rule.classes) / classes[s].size for s in stages
    ]
    return Forecast(
        round(
            chunks * _stored_chunk_bytes(planner) * (1 if layout.resident and epoch.key is None else ranks)
        ),
        float(mixing.mean()),
        _class_spread(classes, planner.quotas / planner.windows),
        np.array([(starts[stage].mean() + size / 2) / max(windows, size) for stage in stages]),
        np.array([mixing[stage].mean() for stage in stages]),
        np.array(along),
    )


def _batch(
    epoch: Epoch, order: Order, visits: Visits, start: int, size: int, rng: np.random.Generator
) -> Ints:
    """The numbers of the draws that a batch might hold."""
    numbers, turns = (some[:size] for some in order.windows(start, size + 2 * order.open_visits))
    groups = visits.groups[numbers]
    inside = (
        turns
        if epoch.key is None
        else rng.integers(0, np.diff(epoch.first_draws[[groups, groups + 1]], axis=0)[0])
    )
    return epoch.first_draws[groups] + inside


def _distinct_blocks(planner: Planner, epoch: Epoch, draws: Ints) -> NDArray[np.float64]:
    groups = np.searchsorted(epoch.first_draws, draws, "right") - 1
    bounds = planner.census.groups.bounds
    share = (draws - epoch.first_draws[groups] + 0.5) / np.diff(epoch.first_draws)[groups]
    parts = planner.census.groups.part_of(groups)
    rows = bounds[groups] - planner.view.snapshot.part_starts[parts] + share * np.diff(bounds)[groups]
    blocks = np.sort((parts << 32) + rows.astype(np.int64) // BLOCK_ROWS, axis=1)
    return np.asarray(1.0 + np.count_nonzero(np.diff(blocks, axis=1), axis=1))


def _classes(epoch: Epoch, draws: Ints, rng: np.random.Generator) -> Ints:
    groups = np.searchsorted(epoch.first_draws, draws, "right") - 1
    anywhere = epoch.first_draws[groups] + rng.integers(0, np.diff(epoch.first_draws)[groups])
    return epoch.thinning.cells.classes[np.searchsorted(offsets(epoch.thinning.draws), anywhere, "right") - 1]


def _class_spread(classes: Ints, shares: NDArray[np.float64]) -> float:
    size = classes.shape[1]
    spreads = []
    for label in np.flatnonzero((shares * size >= 1) & (shares < 1)).tolist():
        deviation = np.sqrt((((classes == label).mean(axis=1) - shares[label]) ** 2).mean())
        spreads.append(float(deviation / np.sqrt(shares[label] * (1 - shares[label]) / size)))
    return max(spreads, default=1.0)


def _rolling_chunks(planner: Planner, epoch: Epoch, visits: Visits) -> float:
    size = planner.sizes.chunk_rows
    own = -(-np.diff(planner.census.groups.bounds)[visits.groups] // size)
    share = visits.sizes / np.diff(epoch.first_draws)[visits.groups]
    stretch = np.minimum(own * share + 1, own) + planner.sizes.overlap_chunks
    return float(np.minimum(stretch, visits.sizes * (1 + (planner.rule.geometry.reach - 1) / size)).sum())


def _resident_chunks(planner: Planner, epoch: Epoch) -> float:
    begins, ends = planner.chunks_around(
        *planner.census.end_anchors(np.flatnonzero(np.diff(epoch.first_draws)))
    )
    return 0.0 if planner.sizes.borrowed else min(float((ends - begins).sum()), planner.sizes.view_chunks)


def _stored_chunk_bytes(planner: Planner) -> float:
    fields = [fetch.field for fetch in planner.rule.fetches(with_mask=False)]
    summaries = planner.view.snapshot.summaries
    return sum(part.arrays[field].bytes for part in summaries for field in fields) / planner.sizes.chunks
