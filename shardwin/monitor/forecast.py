"""What the first epoch will read and how well it will be shuffled, worked out from its plan alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints, offsets
from shardwin.monitor.first_epoch import FirstEpoch
from shardwin.monitor.reads import epoch_reads
from shardwin.order.base import Order, Visits
from shardwin.order.epoch import Epoch
from shardwin.planner import Planner
from shardwin.select.census import Census

BLOCK_ROWS = 8192

_SAMPLED_WINDOWS = 2**19
_STAGES = 32


@dataclass(frozen=True)
class Forecast:
    """A forecast of the first epoch, from a sample of rank 0's batches that is spread evenly over it.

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
    """Forecast the first epoch without reading labels.

    The order gives each window's group. Its class and its row within the group are drawn to fit the counts.
    """
    sample = FirstEpoch(planner, ranks)
    epoch = sample.epoch
    rng = np.random.default_rng(0)
    windows = sample.windows
    size = max(min(planner.settings.batch_size, windows), 1)
    count = max(min(windows // size, max(_SAMPLED_WINDOWS // size, _STAGES), 4096), 1)
    starts = np.linspace(0, max(windows // size - 1, 0), count).astype(np.int64) * size
    stages = np.array_split(np.arange(count), min(_STAGES, count))
    draws = ideal = rng.integers(0, planner.windows, (count, size))
    if windows and epoch.per_visit:
        # Finding a position takes a pass over all groups, so each stage is a run of batches.
        stages = np.array_split(np.arange(count), min(len(stages), max(2**22 // len(epoch.first_draws), 2)))
        runs = [sample.draws(int(starts[stage[0]]), len(stage) * size) for stage in stages]
        draws = np.concatenate(runs).reshape(count, size)
    elif windows and not sample.is_permutation:
        visits = sample.order.visits(0, windows)
        draws = np.stack([_batch(epoch, sample.order, visits, start, size, rng) for start in starts.tolist()])
    mixing = (
        _distinct_blocks(sample.census, epoch, draws) / _distinct_blocks(sample.census, epoch, ideal).mean()
    )
    classes = _classes(epoch, draws, rng)
    along = [np.bincount(classes[s].ravel(), minlength=len(planner.strata)) / classes[s].size for s in stages]
    return Forecast(
        epoch_reads(sample).bytes,
        float(mixing.mean()),
        _class_spread(classes, planner.quotas / planner.windows),
        np.array([(starts[stage].mean() + size / 2) / max(windows, size) for stage in stages]),
        np.array([mixing[stage].mean() for stage in stages]),
        np.array(along),
    )


def _batch(
    epoch: Epoch, order: Order, visits: Visits, start: int, size: int, rng: np.random.Generator
) -> Ints:
    """Return the numbers of the draws that a batch might hold."""
    numbers, turns = (some[:size] for some in order.windows(start, size + 2 * order.open_visits))
    groups = visits.groups[numbers]
    inside = (
        turns
        if epoch.key is None
        else rng.integers(0, np.diff(epoch.first_draws[[groups, groups + 1]], axis=0)[0])
    )
    return epoch.first_draws[groups] + inside


def _distinct_blocks(census: Census, epoch: Epoch, draws: Ints) -> NDArray[np.float64]:
    groups = np.searchsorted(epoch.first_draws, draws, "right") - 1
    bounds = census.groups.bounds
    share = (draws - epoch.first_draws[groups] + 0.5) / np.diff(epoch.first_draws)[groups]
    parts = census.groups.part_of(groups)
    rows = bounds[groups] - census.groups.part_starts[parts] + share * np.diff(bounds)[groups]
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
