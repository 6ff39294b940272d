"""Streams of consecutive windows, for models that carry a state from batch to batch.

Each run of consecutive usable windows is cut into *streams* of n windows, with a shorter one at its end. The streams
are laid end to end on a *line*, in random order, and the line is cut into one *lane* for each index in the batch of
each rank. Batch j has the j-th window of each of the rank's lanes. With streams A, B and C of 3, 1 and 2 windows:

    lane 0   A A A        batches: (A, B), (A, C), (A, C)
    lane 1   B C C        resets:  (1, 1), (0, 1), (0, 0)

Only the short streams are listed. The full ones have one length, so a division and a permutation find any of them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import whole_number
from shardwin.io.tasks import Runner
from shardwin.plan.census import Census
from shardwin.plan.naming import usable_anchors
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.orders.permutation import Bijection
from shardwin.plan.samplers.base import Request, SampledBatch, Sampling, WindowSampler
from shardwin.util.arithmetic import Ints, hashed, key_of, offsets

_BYTES_PER_RUN = 96
_WINDOWS_AT_ONCE = 2**13


@dataclass(frozen=True)
class Streams(WindowSampler):
    """A sampler in which each index of the batch goes on through its series, for a model that carries a state.

    Window i of a batch is the one that follows window i of the batch before, unless `info.reset[i]` is True. Give the
    `Window` a stride of its own length, so that the rows follow on too. Each window comes once in an epoch. The last
    two batches may be short, and then have the first indexes. Streams come in random order, or in corpus order with
    `shuffle=False`.

    Args:
        windows: The most windows in a row, after which an index starts anew elsewhere. It also does so at the end of a
            series, a split or a gap, and after a window that was dropped. None sets no other limit.

    Examples:
        >>> corpus = sw.from_arrays(np.zeros((60, 3), "float32"))
        >>> data = sw.WindowDataset(corpus, sw.Window(10, stride=10), 2, sampler=sw.Streams(windows=3),
        ...                         shuffle=False, info=True)
        >>> [(info.start.tolist(), info.reset.tolist()) for x, info in data]
        [([0, 30], [True, True]), ([10, 40], [False, False]), ([20, 50], [False, False])]
    """

    windows: int | None = None

    def __post_init__(self) -> None:
        if self.windows is not None:
            object.__setattr__(self, "windows", whole_number("The windows of Streams", self.windows, 1))

    def _apply(self, census: Census, runner: Runner, memory: int) -> Sampling:
        counts = usable_anchors(census, runner, memory // 4).counts
        return _StreamSampling(counts, min(self.windows or 2**62, int(counts.max())))


class _StreamLine:
    """An epoch's streams, end to end. Run i has `counts[i]` windows, and a full stream `length`."""

    def __init__(self, counts: Ints, length: int, key: int | None) -> None:
        self._length = length
        self._run_draws = offsets(counts)
        self._run_streams = offsets(counts // length)
        full = int(self._run_streams[-1])
        self._shuffled = None if key is None else Bijection(key_of("streams", key), full)
        short = np.flatnonzero(counts % length)
        # Each short stream comes after so many full ones.
        after = self._run_streams[short + 1]
        if key is not None:
            short = short[hashed(key_of("short", key), short).argsort()]
            after = np.sort(hashed(key_of("after", key), short) % np.uint64(full + 1)).astype(np.int64)
        sizes = counts[short] % length
        # An empty short stream at the start spares the search a special case.
        self._short_before = np.append(0, offsets(sizes))
        self._short_starts = np.append(0, after * length + self._short_before[1:-1])
        self._short_draws = np.append(0, self._run_draws[short + 1] - sizes)

    def windows_at(self, positions: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Return the draw at each position of the line, and whether a stream begins there."""
        short = np.searchsorted(self._short_starts, positions, "right") - 1
        inside = positions - self._short_starts[short]
        draws = self._short_draws[short] + inside
        before = self._short_before[short + 1]
        full = np.flatnonzero(inside >= before - self._short_before[short])
        streams, inside[full] = np.divmod(positions[full] - before[full], self._length)
        if self._shuffled:
            streams = self._shuffled(streams)
        runs = np.searchsorted(self._run_streams, streams, "right") - 1
        draws[full] = (
            self._run_draws[runs] + (streams - self._run_streams[runs]) * self._length + inside[full]
        )
        return draws, inside == 0


class _StreamLanes:
    """The lanes into which a segment cuts a line of `windows`. `lengths` and `starts` are (ranks, batch_size).

    A rank's first lanes are its longest, so a short batch has the first indexes.
    """

    def __init__(self, windows: int, segment: EpochSegment, shuffled: bool, is_resumed: bool) -> None:
        shares = segment.shares(windows)
        if shuffled:
            shares.require_even(" that are left of the epoch" * is_resumed)
        own = np.array([shares.rank_windows(rank) for rank in range(segment.ranks)])
        batches = np.array([shares.batches(rank) for rank in range(segment.ranks)])
        longest, longer = np.divmod(own, segment.batch_size)
        self.lengths = longest[:, None] + (np.arange(segment.batch_size) < longer[:, None])
        # A rank that would have a batch less than the others moves one window into a last batch.
        lacking = self.lengths[:, 0] < batches
        self.lengths[lacking, 0] += 1
        self.lengths[lacking, -1] -= 1
        self.starts = offsets(self.lengths.ravel())[:-1].reshape(self.lengths.shape)
        done = np.minimum(self.lengths, segment.done)
        # What the segment leaves is a new line: the rest of each lane, and then what drop_last left out.
        self._left_starts = np.append(self.starts + done, own.sum())
        self._left_bounds = offsets(np.append(self.lengths - done, windows - own.sum()))
        self.left = int(self._left_bounds[-1])

    def from_left(self, positions: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Return where positions on the line that is left lie on this one, and whether a piece of it begins there."""
        pieces = np.searchsorted(self._left_bounds, positions, "right") - 1
        inside = positions - self._left_bounds[pieces]
        return self._left_starts[pieces] + inside, inside == 0


class _StreamSampling(Sampling):
    def __init__(self, counts: Ints, length: int) -> None:
        self._counts = counts
        self._length = length
        self.table_bytes = len(counts) * _BYTES_PER_RUN

    def count(self, request: Request) -> int:
        return int(self._lanes(request)[-1].lengths[request.rank, 0])

    def batches(self, request: Request) -> Iterator[SampledBatch]:
        line = _StreamLine(self._counts, self._length, request.key if request.shuffled else None)
        *earlier, lanes = self._lanes(request)
        starts, lengths = lanes.starts[request.rank], lanes.lengths[request.rank]
        at_once = max(_WINDOWS_AT_ONCE // len(starts), 1)
        for first in range(request.segments[-1].done, lengths[0], at_once):
            steps = np.arange(first, min(first + at_once, lengths[0]))[:, None]
            is_open = steps < lengths
            positions = (starts + steps)[is_open]
            resets = np.broadcast_to(steps == 0, is_open.shape)[is_open]
            for each in reversed(earlier):
                positions, begins = each.from_left(positions)
                resets |= begins
            draws, begins = line.windows_at(positions)
            resets |= begins
            for begin, end in pairwise(offsets(is_open.sum(axis=1)).tolist()):
                yield SampledBatch(draws[begin:end], resets[begin:end])

    def _lanes(self, request: Request) -> list[_StreamLanes]:
        found: list[_StreamLanes] = []
        for segment in request.segments:
            windows = found[-1].left if found else int(self._counts.sum())
            found.append(_StreamLanes(windows, segment, request.shuffled, bool(found)))
        return found
