import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwin.errors import ShardwinError
from shardwin.plan.memory import Sizes, lay_out
from shardwin.plan.settings import Settings, Shuffle
from shardwin.util.units import parse_bytes


def up_to(bits):
    """Small numbers are as likely as large ones."""
    return st.floats(1, bits).map(lambda power: int(2**power))


@pytest.mark.parametrize("shuffle", ["once", True, Shuffle(16)])
@settings(max_examples=25)
@given(
    up_to(10),
    up_to(9),
    up_to(7),
    up_to(8),
    up_to(16),
    st.booleans(),
    st.sampled_from([1, 30]),
    st.just(0) | up_to(24),
)
def test_any_memory_from_the_quoted_minimum_on_is_enough_and_is_not_overspent(
    shuffle, row, size, length, batch, chunks, borrowed, thinning, lists
):
    sizes = Sizes(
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
        borrowed=borrowed,
        reach=length,
        list_bytes=lists,
    )
    draws = max(sizes.anchors // thinning, 1)

    def within(memory):
        return lay_out(sizes, Settings.checked(length, batch, shuffle=shuffle, memory=memory), draws, 1)

    with pytest.raises(ShardwinError, match="minimum is") as caught:
        within(100)
    least = parse_bytes("memory", re.search(r"minimum is (\S+B)", str(caught.value))[1])
    for memory in np.geomspace(least, 30 * least, 400).round().astype(int).tolist():
        layout = within(memory)
        assert layout.buffer_bytes + layout.batch_bytes + layout.reader_bytes + layout.plan_bytes <= memory
        assert layout.plan_bytes > lists and layout.reader_bytes >= layout.read_bytes
        assert layout.slots > layout.lanes or not layout.slots


@pytest.mark.parametrize("shuffle", ["global", Shuffle(16)])
@pytest.mark.parametrize("batches", [3, 4, 7, 8, 12])
def test_batches_take_a_quarter_of_memory_or_there_is_just_one(shuffle, batches):
    batch = 256 * 409_664
    sizes = Sizes(800, 800, 0, 409_664, 256, 512, 1, 20_000, 2, 2000, 4, 20_000, 10**7, False, 512)
    layout = lay_out(sizes, Settings.checked(512, 256, shuffle=shuffle, memory=batches * batch), 10**5, 1)
    assert layout.batch_bytes == max(batches // 4, 1) * batch
