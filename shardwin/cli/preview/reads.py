"""What an epoch will read, in bytes and requests, and the orders side by side. A sample of the epoch is located."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardwin.cli.preview.first_epoch import BATCHES, FirstEpoch, distinct_shares
from shardwin.engine.lookahead import LookaheadSizes
from shardwin.plan.planner import Planner
from shardwin.plan.rule import Fetch
from shardwin.plan.settings import Shuffle, ShuffleChoice, reads_once
from shardwin.store.read.copying import RAW
from shardwin.store.read.reading import PAGE_CACHE_GAP_BYTES, REQUEST_GAP_BYTES, learned_bytes
from shardwin.store.schema import FEATURES
from shardwin.util.arithmetic import Ints, owners, ranges

_SAMPLED_VISITS = 2048
_SAMPLED_LONG_VISITS = 512
_SAMPLED_RUNS = 32
_RUN_WINDOWS = 128
_LARGEST_REQUEST_BYTES = 2**27

_PER_VISIT = (8, 16, 32)


class Reads(NamedTuple):
    """A request is one read of a file, or one GET from a bucket."""

    bytes: int
    requests: int


def epoch_reads(sample: FirstEpoch) -> Reads:
    if sample.layout.resident:
        total = _resident_reads(sample) * (sample.ranks if sample.planner.settings.shuffle else 1)
    elif not sample.windows:
        return Reads(0, 0)
    else:
        total = _lookahead_reads(sample) if sample.layout.direct else _visit_reads(sample)
        total *= sample.ranks
    return Reads(*np.ceil(total).astype(np.int64).tolist())


def _resident_reads(sample: FirstEpoch) -> np.ndarray:
    planner = sample.planner
    groups = np.flatnonzero(np.diff(sample.epoch.first_draws))
    begins, ends = planner.chunks_around(*sample.census.end_anchors(groups))
    rows = min(int((ends - begins).sum()), planner.sizes.view_chunks) * planner.sizes.chunk_rows
    size = rows * sum(_row_bytes(planner, field) for _, field in _fields(planner))
    requests = max(len(begins), planner.sizes.parts, size / _LARGEST_REQUEST_BYTES)
    return np.zeros(2) if planner.sizes.borrowed else np.array([size, requests])


def _visit_reads(sample: FirstEpoch) -> np.ndarray:
    """Return one rank's reads in an order that has a buffer. Each visit reads for its own windows alone."""
    if reads_once(sample.shuffle):
        visits = sample.order.visits(0, sample.windows)
        which = np.unique(np.linspace(0, len(visits) - 1, _SAMPLED_LONG_VISITS).astype(np.int64))
        scale = len(visits) / len(which)
    else:
        # There may be too many to list, but the first are like any others.
        visits = sample.order.visits(0, _SAMPLED_VISITS)
        which = np.arange(len(visits))
        scale = sample.windows / int(visits.sizes.sum())
    starts, label_bytes = sample.starts(visits.draws_of(which))
    own = owners(visits.sizes[which])
    starts = starts[np.lexsort((starts, own))]
    follows = np.diff(own, prepend=-1) == 0
    added = _reads_of(sample.planner, starts, follows)
    if not sample.shuffle:
        # In corpus order, the visits of one task are neighbours, and share the rows in which they overlap.
        added[0, ~follows] /= max(sample.layout.slots // sample.planner.view.snapshot.concurrency, 1)
    reads = added.sum(axis=1)
    # A visit reads its group's labels again, unless there has been room to keep them.
    reads[0] += label_bytes * len(which) / len(np.unique(visits.groups[which]))
    return np.asarray(reads * scale)


def _lookahead_reads(sample: FirstEpoch) -> np.ndarray:
    """Return one rank's reads in the true permutation, from some runs of neighbours in its largest round."""
    planner = sample.planner
    sizes = LookaheadSizes.of(planner, sample.layout)
    count = min(sizes.round_bundles * sizes.bundle_batches * planner.settings.batch_size, sample.windows)
    draws = np.sort(sample.draws(0, count))
    firsts = np.linspace(0, max(count - _RUN_WINDOWS, 0), _SAMPLED_RUNS).astype(np.int64)
    chosen = np.unique(ranges(firsts, np.full(_SAMPLED_RUNS, min(_RUN_WINDOWS, count))))
    starts = sample.starts(draws[chosen])[0]
    follows = np.diff(chosen, prepend=-2) == 1
    starts = starts[np.lexsort((starts, np.cumsum(~follows)))]
    counted = follows | (
        chosen == 0
    )  # The first of a later run may share a read with one that is not sampled.
    reads = _reads_of(planner, starts, follows)[:, counted].mean(axis=1) * sample.windows
    stored = sum(part.arrays[FEATURES].bytes for part in planner.view.snapshot.summaries)
    if not sizes.in_bucket:
        # Whole checksum units are read only the first time.
        finer = learned_bytes(stored, sizes.window_bytes, sizes.checksum_bytes)
        again = _reads_of(planner, starts, follows, finer)[:, counted].mean(axis=1) * sample.windows
        if again[0] + stored < reads[0]:
            reads = again + np.array([stored, 0])
    return np.asarray(reads)


def _reads_of(planner: Planner, starts: Ints, follows: np.ndarray, finest_bytes: int = 0) -> np.ndarray:
    """Return the bytes and the requests that each window adds. One that `follows` is read with the one before."""
    snapshot = planner.view.snapshot
    parts = snapshot.part_at(starts + planner.rule.geometry.anchor)
    starts = starts - snapshot.part_starts[parts]
    follows = follows & (np.diff(parts, prepend=-1) == 0)
    added = np.zeros((2, len(starts)))
    for fetch, field in _fields(planner):
        extent = planner.reader.table.layers(field)[0].extents[0]
        row_bytes = _row_bytes(planner, field)
        unit = max(int(extent["unit_rows"]), 1)
        if finest_bytes and extent["kind"] == RAW:
            unit = min(unit, -(-finest_bytes // int(extent["pitch"])))
        gap = REQUEST_GAP_BYTES if planner.is_in_bucket else PAGE_CACHE_GAP_BYTES * (extent["kind"] == RAW)
        begins = (starts + fetch.first) // unit * unit
        ends = (starts + fetch.last) // unit * unit + unit
        previous = np.roll(ends, 1)
        shares = follows & ((begins - previous) * row_bytes <= gap)
        added += [(ends - np.where(shares, previous, begins)) * row_bytes, ~shares]
    return added


def _fields(planner: Planner) -> list[tuple[Fetch, str]]:
    return [(fetch, field) for fetch in planner.rule.fetches(with_mask=False) for field in fetch.fields]


def _row_bytes(planner: Planner, field: str) -> float:
    """Return the mean bytes of a row, as stored."""
    stored = sum(part.arrays[field].bytes for part in planner.view.snapshot.summaries)
    return stored / planner.sizes.chunks / planner.sizes.chunk_rows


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
