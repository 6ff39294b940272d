"""The feed of a corpus that does not fit, in an order that shares no rows: each window is read on its own."""

from functools import partial

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.order.base import Order
from shardwin.order.epoch import Epoch
from shardwin.read.destination import Destination
from shardwin.read.feed import Windows
from shardwin.read.reader import Buffer, Reader
from shardwin.read.tasks import read_windows
from shardwin.read.wanted import task_memory, wanted_draws
from shardwin.select.census import Census
from shardwin.store.schema import TIME

_TASKS_PER_THREAD = 2
_LEAST_TASK_WINDOWS = 32


class DirectFeed:
    """Its `buffer` is the bundle that is being made. Window i of that has the buffer's rows from i * reach on."""

    def __init__(self, order: Order, epoch: Epoch, census: Census, buffer: Buffer, reader: Reader) -> None:
        self._order = order
        self._epoch = epoch
        self._census = census
        self._buffer = buffer
        self._reader = reader
        rule = census.rule
        stored = sum(
            (f.last + 1 - f.first) * rule.schema.spec(f.field).row_bytes for f in reader.spec.fetches
        )
        self._returned_bytes = stored * reader.runner.remote
        self._task_memory = reader.thread_bytes // 2
        reader.counters.buffer_fill = 1.0

    def read_ahead(self, position: int) -> None:
        """There is nowhere to read to before the next bundle is allocated. Whole bundles are made ahead."""

    def wait_for(self, start: int, stop: int) -> Windows:
        """A whole bundle."""
        draws = self._order.draws(start, stop - start)
        rule = self._census.rule
        times = rule.schema.spec(TIME).empty(len(draws)) if self._reader.spec.times else None
        windows = Windows(np.arange(len(draws)), np.empty_like(draws), np.empty_like(draws), times)
        reads = [
            self._reader.start(self._buffer, partial(self._read, draws[places], places, windows))
            for places in self._tasks(draws)
        ]
        for read in reads:
            self._reader.finish(read)
        return windows

    def _tasks(self, draws: Ints) -> list[Ints]:
        """The places in the bundle of each task's windows. In corpus order, those of one group share its labels."""
        places = draws.argsort()
        groups = np.searchsorted(self._epoch.first_draws, draws[places], "right") - 1
        memory = task_memory(self._census, self._epoch, groups, np.ones_like(groups)) + self._returned_bytes
        runner = self._reader.runner
        # Where each request waits long for its answer, all threads should have one.
        least = 1 if runner.threads > 8 and runner.client is None else _LEAST_TASK_WINDOWS
        size = max(-(-len(draws) // (runner.threads * _TASKS_PER_THREAD)), least)
        size = max(min(size, self._task_memory // int(memory.mean())), 1)
        return [places[first : first + size] for first in range(0, len(places), size)]

    def _read(self, draws: Ints, places: Ints, windows: Windows, destination: Destination) -> None:
        """In a thread of the runner. It writes only to its own places."""
        wanted = wanted_draws(self._census, self._epoch, draws, self._task_memory)
        result = self._reader.read_into(destination, read_windows, wanted, places)
        windows.corpus_starts[places] = result.starts
        windows.classes[places] = result.classes
        if windows.times is not None:
            windows.times[places] = result.times
