"""What the unit tests of the orders share: small epochs made from counts, and the rules of the interface."""

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from shardwin.plan.groups import Cells, Groups
from shardwin.plan.orders.choice import make_order
from shardwin.plan.orders.epoch import Epoch, EpochSegment
from shardwin.plan.thinning import Thinning
from shardwin.util.arithmetic import offsets

GROUP_ROWS = 40


def epoch_of(table, key=1, per_visit=None):
    """`table` has the draws of each group (rows) and class (columns)."""
    table = np.array(table)
    groups, classes = np.nonzero(table)
    thinning = Thinning(Cells(groups, classes, table[groups, classes]), table.sum(0), 1.0, 0, 0)
    return Epoch(thinning, Groups(np.array([0, len(table) * GROUP_ROWS]), GROUP_ROWS, 1), key, per_visit)


def epochs(keys=st.integers(0, 2**64 - 1)):  # noqa: B008
    tables = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 10)), min_size=1, max_size=12)
    return st.builds(epoch_of, tables.filter(np.any), keys, st.integers(1, 9))


def segments(order, workers=st.just(1), lanes=st.just(1)):  # noqa: B008
    ranks, batch_sizes = st.integers(1, 3), st.integers(1, 6)
    return st.builds(EpochSegment, st.just(order), ranks, workers, batch_sizes, st.booleans(), lanes)


def sequence(order, start, stop, step=7):
    """The draws from `start` to `stop`, asked for a few at a time."""
    draws = []
    while start + len(draws) < stop:
        draws += order.draws(start + len(draws), step).tolist()
    return draws[: stop - start]


def check_interface(order, epoch, start, stop):
    """Visits say truly what is read and for how long, and agree with `draws`."""
    visits = order.visits(0, 10**6)
    numbers, turns = np.empty((2, 0), np.int64)
    while start + len(numbers) < stop:
        numbers, turns = np.hstack([(numbers, turns), order.windows(start + len(numbers), 5)])
    numbers, turns = numbers[: stop - start], turns[: stop - start]
    draws = visits.draws()[offsets(visits.sizes)[numbers] + turns]
    assert draws.tolist() == sequence(order, start, stop)
    assert (np.searchsorted(epoch.first_draws, draws, "right") - 1 == visits.groups[numbers]).all()
    assert (turns < visits.sizes[numbers]).all() and visits.sizes.max() <= order.largest_visit
    assert set(visits.groups) <= set(order.groups)
    positions = np.arange(start, stop)
    ends = visits.ends()
    assert (positions < ends[numbers]).all()
    # A feed reads visits in the order of their numbers, and frees each at its end.
    for position, needed in zip(positions, np.maximum.accumulate(numbers), strict=True):
        assert np.count_nonzero(ends[: needed + 1] > position) <= order.open_visits


def served(epoch, chosen, data):
    """The draws of each segment, worker by worker. Each segment but the last is left at a batch that `data` picks."""
    left, earlier, result = int(epoch.first_draws[-1]), [], []
    for number, segment in enumerate(chosen):
        shares = segment.shares(left)
        assume(shares.batches(0) > 0 and (shares.even or epoch.key is None))
        done = shares.batches(0)
        if number < len(chosen) - 1:
            assume(done > 1)
            done = data.draw(st.integers(1, done - 1))
        result.append([])
        for rank, worker in np.ndindex(segment.ranks, segment.workers):
            stop = shares.worker_start(rank, segment.workers, worker, done)
            if stop:
                whole = sequence(make_order(epoch, [*earlier, segment], rank, worker, 0), 0, stop)
                start = data.draw(st.integers(0, stop - 1))
                resumed = make_order(epoch, [*earlier, segment], rank, worker, start)
                assert sequence(resumed, start, stop) == whole[start:]
                check_interface(resumed, epoch, start, stop)
                result[-1].append(whole)
        earlier.append(EpochSegment(**vars(segment) | {"done": done}))
        left -= shares.taken(done)
    draws = [draw for workers in result for whole in workers for draw in whole]
    assert len(set(draws)) == len(draws) and set(draws) <= set(range(epoch.first_draws[-1]))
    dropped = epoch.first_draws[-1] - len(draws)
    assert dropped == left and dropped < (segment.ranks * segment.batch_size if segment.drop_last else 1)
    return result
