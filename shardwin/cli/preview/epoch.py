"""What an epoch will hold and read, and how well it will be shuffled, as plain data. No feature is read."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.cli.preview.first_epoch import FirstEpoch
from shardwin.cli.preview.reads import OrderFigures, compare_orders, epoch_reads
from shardwin.corpus.view import View
from shardwin.errors import listing, whole_number
from shardwin.io.tasks import Runner
from shardwin.monitor.dtypes import fits_float16
from shardwin.plan.census import Census
from shardwin.plan.notices import surprises
from shardwin.plan.orders.base import Order, Visits
from shardwin.plan.orders.epoch import Epoch
from shardwin.plan.planner import Planner, WindowCounts
from shardwin.plan.settings import Settings, describe_shuffle
from shardwin.util.arithmetic import Ints, offsets
from shardwin.util.units import format_bytes, parse_bytes

BLOCK_ROWS = 8192

_SAMPLED_WINDOWS = 2**19
_STAGES = 32

POOR_MIXING = 0.7
POOR_SPREAD = 1.5

_DISK_RATES = 10**9, 50_000
_BUCKET_RATES = 2 * 10**8, 500
_MORE_MEMORY = (2, 4, 16, 64)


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


@dataclass(frozen=True)
class Preview:
    planner: Planner
    forecast: Forecast
    facts: dict[str, Any]


def preview(
    view: View,
    settings: Settings,
    ranks: int = 1,
    *,
    nan_chosen: bool = True,
    read_rate: int | None = None,
    request_rate: int | None = None,
) -> Preview:
    """Return what the first epoch will be like.

    Without `nan_chosen`, nan="drop" only stands in for the default, so that such windows can be counted.

    Times are those of storage that gives `read_rate` bytes and `request_rate` requests a second to all ranks together.
    """
    ranks = whole_number("--ranks", ranks, 1)
    with Runner(view.snapshot.concurrency) as runner:
        planner = Planner(view, settings, runner)
        counts = planner.counts(runner)
        ahead = forecast(planner, ranks)
        usual_read_rate, usual_request_rate = _BUCKET_RATES if planner.is_in_bucket else _DISK_RATES
        read_rate = whole_number("--read-rate", usual_read_rate if read_rate is None else read_rate, 1)
        request_rate = usual_request_rate if request_rate is None else request_rate
        request_rate = whole_number("--request-rate", request_rate, 1)
        orders = [
            _order_facts(figures, read_rate, request_rate) for figures in compare_orders(planner, ranks)
        ]
        warnings = [
            *surprises(planner),
            *_count_warnings(counts, nan_chosen),
            *_shuffle_warnings(planner, ahead, ranks, runner),
        ]
    shares = planner.shares(ranks)
    arrays = [part.arrays for part in view.snapshot.summaries]
    shuffle = describe_shuffle(settings.shuffle)
    facts = {
        "window": settings.window.length,
        "batch_size": settings.batch_size,
        "ranks": ranks,
        "shuffle": shuffle,
        "by": list(map(str, settings.balance.keys)) or None if settings.balance else None,
        **asdict(counts),
        "windows": sum(shares.rank_windows(rank) for rank in range(ranks)),
        "batches": shares.batches(0),
        "bytes_to_read": ahead.bytes_to_read,
        "store_bytes": sum(array.bytes for part in arrays for array in part.values()),
        "memory": _memory(planner),
        "mixing": ahead.mixing,
        "class_spread": ahead.class_spread,
        "variety": next(order["variety"] for order in orders if order["shuffle"] == shuffle),
        "orders": orders,
        "read_rate": read_rate,
        "request_rate": request_rate,
        "warnings": warnings,
    }
    return Preview(planner, ahead, facts)


def _order_facts(figures: OrderFigures, read_rate: int, request_rate: int) -> dict[str, Any]:
    seconds = max(figures.bytes_to_read / read_rate, figures.requests / request_rate)
    return vars(figures) | {"shuffle": describe_shuffle(figures.shuffle), "read_seconds": seconds}


def _memory(planner: Planner) -> dict[str, Any]:
    layout = planner.layout()
    return {
        "limit": planner.settings.memory,
        "buffer": layout.buffer_bytes,
        "batches": layout.batch_bytes,
        "reads": layout.reader_bytes,
        "plan": layout.plan_bytes,
        "resident": layout.resident,
        "groups_mixed": layout.lanes,
        "group_rows": planner.census.groups.rows,
    }


def _count_warnings(counts: WindowCounts, nan_chosen: bool) -> Iterator[str]:
    if not nan_chosen and (spoilt := sum(counts.lost_to_nans)):
        yield (
            f"{spoilt:,} windows hold a NaN or an infinity and are left out here. A dataset refuses them "
            'unless you choose: Window(length, nan="drop"), nan="mask" or nan="keep" (here --nan).'
        )
    losses = zip(counts.lost_to_edges, counts.lost_to_gaps, counts.lost_to_nans, strict=True)
    figures = zip(counts.classes, counts.available, losses, strict=True)
    if gone := [label for label, available, lost in figures if any(lost) and not available]:
        yield (
            f"All windows of {listing(gone)} are lost to edges, gaps or NaNs. "
            "Use a shorter --window, a larger --max-gap or --nan mask."
        )


def _shuffle_warnings(planner: Planner, ahead: Forecast, ranks: int, runner: Runner) -> Iterator[str]:
    if not planner.settings.shuffle or not planner.layout().slots or _is_good(ahead):
        return
    remedy = _more_memory(planner, ranks, runner)
    if ahead.mixing < POOR_MIXING:
        yield (
            f"Mixing is poor: a batch comes from {ahead.mixing:.0%} as many neighbourhoods as a true shuffle. {remedy}"
        )
    if ahead.class_spread > POOR_SPREAD:
        yield (
            f"The class spread is poor: a class's share varies {ahead.class_spread:.1f} times as much "
            f"between batches as in a true shuffle. {remedy}"
        )


def _is_good(ahead: Forecast) -> bool:
    return ahead.mixing >= POOR_MIXING and ahead.class_spread <= POOR_SPREAD


def _more_memory(planner: Planner, ranks: int, runner: Runner) -> str:
    """Return advice that names a `memory` with which the shuffle has been found to be good, if there is one."""
    can_halve = planner.settings.itemsize == 4 and fits_float16(planner)
    halve = " --dtype float16 fits twice the rows into the same memory." * can_halve
    for factor in _MORE_MEMORY:
        size = format_bytes(planner.settings.memory * factor)
        roomier = Planner(planner.view, replace(planner.settings, memory=parse_bytes("memory", size)), runner)
        better = forecast(roomier, ranks)
        if _is_good(better) or roomier.layout().resident:
            return (
                f"Raise memory: --memory {size} gives a mixing of {better.mixing:.2f} and a class spread of "
                f"{better.class_spread:.2f}.{halve}"
            )
    return f"Raise memory to well over {size}, or use a shorter window or fewer columns.{halve}"
