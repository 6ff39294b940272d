import re

import numpy as np
import pytest

from shardwin.errors import ShardwinError
from shardwin.order.layout import Demand, spend
from shardwin.units import parse_bytes


@pytest.mark.parametrize("seed", range(25))
def test_any_memory_from_the_quoted_minimum_on_is_enough_and_is_not_overspent(seed):
    rng = np.random.default_rng(seed)
    row, size, length, batch, chunks = (int(2 ** rng.uniform(1, high)) for high in (10, 9, 7, 8, 16))
    demand = Demand(
        row_bytes=row,
        raw_row_bytes=row,
        time_bytes=8,
        window_bytes=row * length + 64,
        batch_size=batch,
        chunk_rows=size,
        overlap_chunks=-(-(length - 1) // size),
        chunks=chunks,
        parts=2,
        entries=chunks // 3,
        classes=4,
        view_chunks=chunks,
        anchors=chunks * size,
        borrowed=seed % 5 == 0,
    )
    draws = max(demand.anchors // int(rng.choice([1, 30])), 1)
    with pytest.raises(ShardwinError, match="minimum is") as caught:
        spend(demand, draws, 100, 1)
    least = parse_bytes("memory", re.search(r"minimum is (\S+),", str(caught.value))[1])
    for memory in np.geomspace(least, 30 * least, 400).round().astype(int).tolist():
        budget = spend(demand, draws, memory, 1)
        assert budget.buffer_bytes + budget.batch_bytes + budget.reader_bytes + budget.plan_bytes <= memory
