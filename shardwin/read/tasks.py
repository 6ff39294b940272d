"""The read tasks. They need NumPy and no torch, and work on all their groups at once.

Beside a busy Python thread every NumPy call that releases the GIL waits up to 5 ms to get it back, so the
number of calls per group matters as much as the work in them.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.order.epoch import Order
from shardwin.read.destination import Load, Parcel, deliver
from shardwin.select.classify import Sites, classify, window_times
from shardwin.select.rule import Fetch, Rule
from shardwin.store.shards import ReadCost


@dataclass
class Result:
    """Of each window: its start in the buffer, its class and its time, as far as they were asked for.

    `shifts` turn each piece's buffer rows into corpus rows. `parcels` come from a task in another process.
    """

    cost: ReadCost = field(default_factory=ReadCost)
    seconds: float = 0.0
    parcels: list[Parcel] = field(default_factory=list)
    starts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    shifts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    classes: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    times: NDArray[Any] | None = None


@dataclass(frozen=True)
class Request:
    """What every task of a pass is after."""

    rule: Rule
    fetches: Sequence[Fetch]
    times: bool


def timed(task: Callable[..., Result], *args: Any) -> Result:
    """Note how long `task` takes where it runs, apart from the way there and back."""
    began = time.perf_counter()
    result = task(*args)
    result.seconds = time.perf_counter() - began
    return result


def read_pieces(
    request: Request, sites: Sites, order: Order, slots: Ints, slot_rows: int, ticket: str
) -> Result:
    """Work out the windows of some pieces, and read the chunks that they need into the pieces' slots."""
    rule, sizes, result = request.rule, order.pieces.sizes, Result()
    size, anchor = rule.schema.chunk_rows, rule.geometry.anchor
    streaks = classify(rule, sites, result.cost)
    chosen = order.among(order.sieve.drawn(sites.anchors, streaks, size))
    rows, result.classes = sites.anchors.rows(chosen), streaks.at(chosen).astype(np.int32)
    first_chunks = np.maximum(sites.starts - sites.origins - anchor, 0) // size
    result.shifts = sites.origins + first_chunks * size - slots * slot_rows
    result.starts = rows - np.repeat(result.shifts + anchor, sizes)
    # Laid out with a spare chunk after each slot, the chunks of all pieces are marked in one go.
    width = slot_rows // size + 1
    starts = result.starts + np.repeat(np.arange(len(slots)) * width * size - slots * slot_rows, sizes)
    loads = []
    for fetch in request.fetches:
        for begin, end in _runs((starts + fetch.first) // size, (starts + fetch.last) // size + 1):
            piece, chunk = divmod(begin, width)
            first, row = int(first_chunks[piece]) + chunk, int(slots[piece]) * slot_rows + chunk * size
            loads.append(Load(sites.parts[piece], fetch, first, first + end - begin, row))
    result.parcels = deliver(rule.schema, loads, ticket, result.cost, result.starts)
    if request.times:
        result.times = window_times(rule, sites, rows, sizes, result.cost)
    return result


def read_chunks(request: Request, loads: Sequence[Load], ticket: str) -> Result:
    """Read rows that will stay in the buffer."""
    result = Result()
    result.parcels = deliver(request.rule.schema, loads, ticket, result.cost)
    return result


def read_labels(request: Request, sites: Sites) -> Result:
    """The class and the time of every anchor of groups that will stay in the buffer."""
    result = Result()
    streaks, total = classify(request.rule, sites, result.cost), sites.anchors.moved.total
    result.classes = np.repeat(streaks.classes.astype(np.int32), streaks.lengths(total))
    if request.times:
        rows = sites.anchors.rows(np.arange(total))
        result.times = window_times(request.rule, sites, rows, sites.anchors.sizes, result.cost)
    return result


def _runs(begins: Ints, ends: Ints) -> list[list[int]]:
    """The union of ranges of small numbers, given in any order, as [begin, end] pairs."""
    size = int(ends.max()) + 1
    covered = (np.bincount(begins, minlength=size) - np.bincount(ends, minlength=size)).cumsum() > 0
    runs: list[list[int]] = np.flatnonzero(np.diff(covered, prepend=False)).reshape(-1, 2).tolist()
    return runs
