"""How `memory` is divided for `shuffle=True` and `Shuffle`, which read a few windows at a time.

THIS ARITHMETIC IS FROZEN, as that of `layout` is. The length of a group and the lanes are part of a `Shuffle`'s order.
The global order depends on none of it, but `read_fraction` chooses whole groups.
"""

from functools import lru_cache

from shardwin.order.layout import MOST_LANES, Layout, Sizes, lanes_in

_GLOBAL_GROUP_CHUNKS = 16
_GLOBAL_GROUP_ROWS = 8192
_BYTES_PER_ITEM = 96
_ORDER_BYTES = 2**16
_ORDER_BYTES_PER_LANE = 256


def group_length(sizes: Sizes, memory: int, per_visit: int | None) -> int:
    """Chunks in a group: as preferred, or else as takes least memory, so that more memory never fits worse."""
    rolling, resident = _leanest_groups(sizes, per_visit)
    for chunks in (_preferred_group(sizes, memory, per_visit), rolling):
        if fit(sizes, sizes.anchors, memory, chunks, per_visit):
            return chunks
    return resident


@lru_cache(maxsize=8)
def _leanest_groups(sizes: Sizes, per_visit: int | None) -> tuple[int, int]:
    """The lengths that need least memory out of core, and resident."""
    lengths = [1]
    while lengths[-1] < sizes.chunks:
        lengths.append(_longer(lengths[-1]))

    def rolling(chunks: int) -> int:
        slots = 0 if per_visit is None else 2 * _slot_bytes(sizes, chunks, per_visit)
        return sizes.plan_bytes(chunks) + _read_bytes(sizes, chunks, per_visit) + slots

    def resident(chunks: int) -> int:
        return sizes.plan_bytes(chunks) + max(
            _read_bytes(sizes, chunks, per_visit), sizes.reader_bytes(chunks)
        )

    return min(lengths, key=rolling), min(lengths, key=resident)


def _preferred_group(sizes: Sizes, memory: int, per_visit: int | None) -> int:
    """The usual number of chunks, or more if the plan would take over a quarter of `memory`.

    A visit to a group of twice the window's span reads little more than a window. Without `per_visit`, a group is
    only the labels that are read to find one window.
    """
    if per_visit is None:
        chunks = max(min(_GLOBAL_GROUP_ROWS // sizes.chunk_rows, _GLOBAL_GROUP_CHUNKS), 1)
    else:
        chunks = max((4 * sizes.reach + sizes.chunk_rows) // (2 * sizes.chunk_rows), 1)
    # Longer groups also cost memory, so they grow only while that is the smaller part.
    while sizes.plan_bytes(chunks) > max(memory // 4, 4 * _read_bytes(sizes, chunks, per_visit)):
        chunks = _longer(chunks)
    return chunks


def _longer(chunks: int) -> int:
    return chunks + chunks // 8 + 1


def fit(sizes: Sizes, draws: int, memory: int, group_chunks: int, per_visit: int | None) -> Layout | None:
    """None if `memory` is too little. Batches take at most a quarter of it, or else there is just one."""
    batch = sizes.batch_size * sizes.window_bytes
    read = _read_bytes(sizes, group_chunks, per_visit)
    slot = _slot_bytes(sizes, group_chunks, per_visit or 0)
    whole = sizes.resident_bytes(draws)
    for ample in (memory, 0):
        bundle_batches = min(max(min(ample // 64, 2**22) // batch, 1), 1024)
        ahead = 2 if 12 * batch <= ample else 1
        spare = 8 * batch <= ample
        batches = (ahead + spare) * bundle_batches * batch
        readers = max(read, min(ample // 12, 2**28))
        lookahead = min(max(ample // 64 // _BYTES_PER_ITEM, 16), 2**16)
        plan = sizes.plan_bytes(group_chunks) + lookahead * _BYTES_PER_ITEM + min(draws * 16, _ORDER_BYTES)
        room = memory - batches - readers - plan
        # Resident rows are read a group at a time, and converted on the way.
        resident = whole + max(sizes.reader_bytes(group_chunks) - readers, 0) <= room
        slots = 0 if resident or per_visit is None else min(room // slot, MOST_LANES * 6 // 5)
        if room >= 0 and (resident or per_visit is None or slots >= 2):
            lanes = lanes_in(slots) or min(max(lookahead // 4, 16), MOST_LANES)
            return Layout(
                group_chunks=group_chunks,
                resident=resident,
                slots=slots,
                lanes=0 if per_visit is None else lanes,
                bundle_batches=bundle_batches,
                bundles_ahead=ahead,
                lookahead=lookahead,
                buffer_bytes=whole if resident else slots * slot or room,
                batch_bytes=batches,
                reader_bytes=max(readers, sizes.reader_bytes(group_chunks)) if resident else readers,
                read_bytes=sizes.reader_bytes(group_chunks) if resident else read,
                plan_bytes=plan,
                spare_bundle=spare,
            )
    return None


def _slot_bytes(sizes: Sizes, group_chunks: int, per_visit: int) -> int:
    """A group's rows with the overlap, and the places, classes and times of one visit's windows."""
    windows = min(per_visit, group_chunks * sizes.chunk_rows, 2**20)
    rows = sizes.slot_rows(group_chunks)
    return rows * sizes.row_bytes + windows * (16 + sizes.time_bytes) + _ORDER_BYTES_PER_LANE


def _read_bytes(sizes: Sizes, group_chunks: int, per_visit: int | None) -> int:
    """For one read in flight: a group or a window, as stored and decoded, and the group's labels."""
    if per_visit is not None:
        return sizes.reader_bytes(group_chunks)
    rows = (sizes.overlap_chunks + 2) * sizes.chunk_rows
    return 2 * rows * sizes.raw_row_bytes + group_chunks * sizes.chunk_rows * _BYTES_PER_ITEM
