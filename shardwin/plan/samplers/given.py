"""A sampler of the caller's own, as a source of draws.

Every rank goes through all of the sampler's items, and keeps its own turns. Single windows are first cut into batches
as they come, so neighbours stay together. The digest of the items so far is then the same on all ranks.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardwin.errors import ShardwinError
from shardwin.io.tasks import Runner
from shardwin.plan.anchors import Anchors
from shardwin.plan.census import Census
from shardwin.plan.naming import as_numbers, draws_of, usable_anchors
from shardwin.plan.orders.epoch import Shares
from shardwin.plan.samplers.base import BatchTurns, Request, SampledBatch, Sampling, WindowSampler
from shardwin.plan.samplers.items import FORMS, Items, ItemSource, is_pair, windows_in
from shardwin.plan.samplers.streams import Streams
from shardwin.plan.settings import Settings
from shardwin.util.arithmetic import Ints, hashed, offsets, ranges

_ITEMS_AT_ONCE = 2**13
_DIGESTS = 2**48
"""A digest is below this, so that JSON keeps it exactly in any language."""


def with_sampler(settings: Settings, sampler: Any, has_batch_size: bool) -> tuple[Settings, bool]:
    """Return the settings with a dataset's `sampler`, and whether that makes whole batches without a `batch_size`."""
    if sampler is None:
        return settings, False
    if isinstance(sampler, Streams) and not has_batch_size:
        raise ShardwinError("Streams needs a batch_size: the number of streams that run side by side.")
    if isinstance(sampler, WindowSampler):
        return replace(settings, sampler=sampler), True
    given = GivenSampler(sampler, settings.seed, settings.memory, not has_batch_size)
    return replace(settings, sampler=given), given.first_batch is not None


class GivenSampler(WindowSampler):
    """Wraps the caller's `sampler`. With `sizes_batches`, its first batch tells how much room a batch needs."""

    _follows_offset = False  # What it names must mean the same windows in every epoch.

    def __init__(self, sampler: Any, seed: int, memory: int, sizes_batches: bool) -> None:
        self.source = ItemSource(sampler, seed, memory // 4)
        self.first_batch = None
        if sizes_batches and self.source.has_batches(0):
            self.first_batch = max(windows_in(self.source.first_item(0)), 1)

    def __repr__(self) -> str:
        return "the caller's own"

    def _apply(self, census: Census, runner: Runner, memory: int) -> Sampling:
        return _GivenSampling(self, census, memory // 4)


class _GivenSampling(Sampling):
    def __init__(self, sampler: GivenSampler, census: Census, memory: int) -> None:
        self.largest_batch = sampler.first_batch
        self._source = sampler.source
        self._census = census
        self._memory = memory
        self._windows = int(census.cells.counts.sum())
        self._usable: Anchors | None = None

    def count(self, request: Request) -> int:
        if self._has_batches(request):
            return self._turns(request).count(request.rank)
        return self._shares(request)[1].batches(request.rank)

    def batches(self, request: Request) -> Iterator[SampledBatch]:
        if request.in_worker and not self._source.is_known_to_repeat:
            self._require_repeating(request)
        items = self._resumed(request)
        batches = (self._whole_batches if self._has_batches(request) else self._cut_batches)(request, items)
        for _ in range(request.segments[-1].done, self.count(request) - 1):
            yield next(batches)
        last = next(batches)
        items.finish()  # Before the last batch, since nobody asks for more after that.
        yield last

    def verify(self, request: Request) -> None:
        self._source.keep(self._resumed(request))

    def _has_batches(self, request: Request) -> bool:
        return self._source.has_batches(request.epoch)

    def _length(self, request: Request) -> int:
        if not (length := self._source.length(request.epoch)):
            raise ShardwinError("The sampler is empty. Give it at least one window.")
        return length

    def _turns(self, request: Request) -> BatchTurns:
        return BatchTurns.of(self._length(request), request)

    def _shares(self, request: Request) -> tuple[int, Shares]:
        """Return the single windows that the earlier segments took, and how the ranks share the rest."""
        length = self._length(request)
        taken = 0
        for segment in request.segments[:-1]:
            taken += segment.shares(length - taken).taken(segment.done)
        shares = request.segments[-1].shares(length - taken)
        if request.shuffled:
            shares.require_even(" of the sampler" + " that are left" * bool(taken))
        return taken, shares

    def _resumed(self, request: Request) -> Items:
        """Return the sampler's iteration after the items that are done, which must have the state's digest."""
        done = request.segments[-1].done
        if self._has_batches(request):
            taken = self._turns(request).taken(done)
        else:
            before, shares = self._shares(request)
            taken = before + shares.taken(done)
        items = self._source.open(request.epoch, taken)
        while items.taken < taken:
            self._skip(items, taken - items.taken, request)
        if items.digest != request.digest:
            raise ShardwinError(
                f"The sampler's first {taken:,} items of epoch {request.epoch} differ from those that it gave before "
                "the state was saved, so the rest would not be what is left. Give it the same arguments, and let it "
                "draw from a generator that its set_epoch(epoch) seeds. Or leave the state out, and start a new pass "
                "with set_epoch."
            )
        return items

    def _require_repeating(self, request: Request) -> None:
        digests = set()
        for _ in range(2):
            self._source.forget()
            items = self._source.open(request.epoch, 0)
            self._skip(items, items.length, request)
            digests.add(items.digest)
        if len(digests) > 1:
            raise ShardwinError(
                "Each DataLoader worker goes through a copy of the sampler, but this one gives other items each time, "
                "so the workers would not share one epoch. Let it draw from a generator that its set_epoch(epoch) "
                "seeds, or use num_workers=0."
            )

    def _skip(self, items: Items, most: int, request: Request) -> None:
        """Take some items, at `most` so many, only for their digest."""
        if self._has_batches(request):
            self._next_batches(items, most, request)
        else:
            self._next_windows(items, min(most, _ITEMS_AT_ONCE), request)

    def _whole_batches(self, request: Request, items: Items) -> Iterator[SampledBatch]:
        turns = self._turns(request)
        first = items.taken
        taken: list[SampledBatch] = []
        for turn in range(request.segments[-1].done, turns.count(request.rank)):
            stop = turns.taken(turn + 1)
            while items.taken < stop:
                taken += self._next_batches(items, turns.stop - items.taken, request)
            draws = taken[turns.batch(request.rank, turn) - first].draws
            yield SampledBatch(
                draws.copy(), None, taken[stop - 1 - first].digest
            )  # A view would hold all ranks'.
            del taken[: stop - first]
            first = stop

    def _cut_batches(self, request: Request, items: Items) -> Iterator[SampledBatch]:
        """Yield the rank's batches. A *step* is one batch of each rank, and only the last two steps can be short."""
        shares = self._shares(request)[1]
        step = request.segments[-1].done
        size = shares.batch_size
        full_steps = shares.batches(shares.ranks - 1) - 2
        while step < shares.batches(request.rank):
            steps = max(min(full_steps - step, _ITEMS_AT_ONCE // (size * shares.ranks)), 1)
            sizes = [size] * shares.ranks
            if step >= full_steps:
                sizes = [
                    shares.batch_start(rank, step + 1) - shares.batch_start(rank, step)
                    for rank in range(shares.ranks)
                ]
            draws, digests = self._next_windows(items, steps * sum(sizes), request)
            begin, end = list(pairwise(offsets(np.array(sizes)).tolist()))[request.rank]
            own = np.ascontiguousarray(draws.reshape(steps, -1)[:, begin:end])
            for batch, digest in zip(own, digests.reshape(steps, -1)[:, -1].tolist(), strict=True):
                yield SampledBatch(batch, None, digest)
            step += steps

    def _next_windows(self, items: Items, count: int, request: Request) -> tuple[Ints, Ints]:
        """Return the draws of the next items, which are single windows, and the digest after each."""
        first = items.taken
        if self._source.kind(request.epoch) == "number":
            draws = self._checked(items.take_numbers(count))
        else:
            names = items.take(count)
            if odd := [name for name in names if not isinstance(name, tuple) or len(name) != 2]:
                raise ShardwinError(
                    f"The sampler began with tuples (series, start), and later gave {odd[0]!r}."
                )
            draws = self._draws_of(*as_numbers(self._census.view.snapshot, *zip(*names, strict=True)))
        return draws, _add_to_digest(items, draws, np.arange(first, first + count))

    def _next_batches(self, items: Items, most: int, request: Request) -> list[SampledBatch]:
        """Return at least one of the next items, which are whole batches, and at `most` so many."""
        first = items.taken
        has_names = self._source.kind(request.epoch) == "names"
        columns: list[tuple[Ints, ...]] = []
        bounds = [0]
        while len(columns) < most and bounds[-1] < _ITEMS_AT_ONCE:
            columns.append(self._columns_of(items.take_one(), has_names))
            if not len(columns[-1][0]):
                raise ShardwinError(f"Batch {items.taken - 1:,} of the sampler is empty. Leave it out.")
            bounds.append(bounds[-1] + len(columns[-1][0]))
        joined = map(np.concatenate, zip(*columns, strict=True))
        draws = self._draws_of(*joined) if has_names else self._checked(*joined)
        positions = ranges(np.arange(first, items.taken) << 24, np.diff(bounds))
        digests = _add_to_digest(items, draws, positions)[np.subtract(bounds[1:], 1)].tolist()
        return [
            SampledBatch(draws[begin:end], None, digest)
            for (begin, end), digest in zip(pairwise(bounds), digests, strict=True)
        ]

    def _columns_of(self, item: Any, has_names: bool) -> tuple[Ints, ...]:
        """Return a copy of a batch's series and starts, or of its row numbers. The sampler may reuse its arrays."""
        if has_names and is_pair(item):
            return as_numbers(self._census.view.snapshot, *item)
        if not has_names and not is_pair(item):
            numbers = np.array(item.tolist() if hasattr(item, "tolist") else item)
            if numbers.ndim == 1 and (numbers.dtype.kind in "iu" or not numbers.size):
                return (numbers.astype(np.int64),)
        raise ShardwinError(
            f"The sampler's item {item!r} is not a batch of the same form as its first. {FORMS}."
        )

    def _checked(self, numbers: Ints) -> Ints:
        if len(numbers) and numbers.view(np.uint64).max() >= self._windows:
            raise ShardwinError(
                f"The sampler gave the row number {numbers[(numbers < 0) | (numbers >= self._windows)][0]:,}, but "
                f"data.windows() has {self._windows:,} rows, from 0. Make the sampler from the windows() of a dataset "
                "with this view and this window."
            )
        return numbers

    def _draws_of(self, series: Ints, starts: Ints) -> Ints:
        if self._usable is None:
            with Runner(self._census.view.snapshot.concurrency) as runner:
                self._usable = usable_anchors(self._census, runner, self._memory)
        return draws_of(self._census, self._usable, series, starts)


def _add_to_digest(items: Items, draws: Ints, positions: Ints) -> Ints:
    """Add a hash of each draw and its position, and return the running sums. A sum is the same however it is cut."""
    sums = hashed(0, draws + positions * 0x2545F4914F6CDD1D).view(np.int64).cumsum()
    sums += items.digest
    sums &= _DIGESTS - 1
    items.digest = int(sums[-1])
    return sums
