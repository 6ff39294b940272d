"""How `memory` is divided. THIS ARITHMETIC IS FROZEN: it is part of the order, and so of every saved state.

For `shuffle="once"` and False it decides the length of a group, whether the corpus is resident, and the number of
lanes. The byte counts are allowances. The pipeline may spend them in any way, and must not feed back into them what
it really uses.
"""

from dataclasses import dataclass
from functools import lru_cache

MOST_LANES = 16_384
_PLAN_BYTES_PER_GROUP = 160
_PLAN_BYTES_PER_COUNT = 80
_READER_BYTES_PER_ROW = 96
_LOOKAHEAD_BYTES_PER_WINDOW = 96


@dataclass(frozen=True)
class Sizes:
    """What a dataset has to hold. Bytes per row are of the buffer, and `raw_row_bytes` as stored.

    `chunks`, `parts` and `entries` (of the label index) are of the whole store, `view_chunks` those that
    windows lie in. `borrowed` rows are the caller's arrays, which need no buffer to be resident. A window
    spans `reach` rows with its target. `list_bytes` are for the lists of series, gaps and columns, which
    `budget` finds room for.
    """

    row_bytes: int
    raw_row_bytes: int
    time_bytes: int
    window_bytes: int
    batch_size: int
    chunk_rows: int
    overlap_chunks: int
    chunks: int
    parts: int
    entries: int
    classes: int
    view_chunks: int
    anchors: int
    borrowed: bool
    reach: int = 1
    list_bytes: int = 0

    def slot_rows(self, group_chunks: int) -> int:
        return (group_chunks + self.overlap_chunks) * self.chunk_rows

    def slot_bytes(self, group_chunks: int) -> int:
        """A group's rows with the overlap, and its windows' places, classes and times."""
        index = group_chunks * self.chunk_rows * (6 + self.time_bytes)
        return self.slot_rows(group_chunks) * self.row_bytes + index + 64

    def resident_bytes(self, draws: int) -> int:
        """All rows; each anchor's class and time; and each draw's hash and anchor."""
        rows = 0 if self.borrowed else self.view_chunks * self.chunk_rows * self.row_bytes
        return rows + self.anchors * (4 + self.time_bytes) + draws * 16

    def plan_bytes(self, group_chunks: int) -> int:
        groups = self.chunks // group_chunks + self.parts
        counts = groups + min(self.entries, groups * (self.classes - 1))
        return groups * _PLAN_BYTES_PER_GROUP + counts * _PLAN_BYTES_PER_COUNT

    def reader_bytes(self, group_chunks: int) -> int:
        """What one read in flight needs beside its slot: the stored bytes, the decoded ones, and the sort."""
        stored = self.slot_rows(group_chunks) * self.raw_row_bytes
        return 2 * stored + group_chunks * self.chunk_rows * _READER_BYTES_PER_ROW


@dataclass(frozen=True)
class Layout:
    """One process's share. A corpus that is neither `resident` nor in `slots` is read straight into the batches,
    and `buffer_bytes` are then for those that come next.

    The order mixes `lanes` visits, or with 0 all draws, and may be worked out `lookahead` windows in advance. A
    *bundle* is the batches that are gathered in one go, and `bundles_ahead` of them may wait for the caller. One
    read in flight needs `read_bytes` of `reader_bytes`. With
    `spare_bundle`, the next bundle can be begun before the caller has let go of an old one.
    """

    group_chunks: int
    resident: bool
    slots: int
    lanes: int
    bundle_batches: int
    bundles_ahead: int
    lookahead: int
    buffer_bytes: int
    batch_bytes: int
    reader_bytes: int
    read_bytes: int
    plan_bytes: int
    spare_bundle: bool = True

    @property
    def direct(self) -> bool:
        return not (self.resident or self.slots)

    @property
    def total_bytes(self) -> int:
        return self.buffer_bytes + self.batch_bytes + self.reader_bytes + self.plan_bytes


def lanes_in(slots: int) -> int:
    """A sixth of the slots is kept for reading ahead."""
    return slots and slots - max(slots // 6, 1)


def group_length(sizes: Sizes, memory: int) -> int:
    """Chunks in a group: as preferred, or else as takes least memory, so that more memory never fits worse."""
    rolling, resident = _leanest_groups(sizes)
    for chunks in (_preferred_group(sizes, memory), rolling):
        if fit(sizes, sizes.anchors, memory, chunks):
            return chunks
    return resident


def _longest_group(sizes: Sizes) -> int:
    return max(16 * sizes.overlap_chunks, min(-(-(2**18) // (sizes.chunk_rows * sizes.raw_row_bytes)), 32))


@lru_cache(maxsize=8)
def _leanest_groups(sizes: Sizes) -> tuple[int, int]:
    """The lengths that need least memory with two slots, and with none."""
    fixed = {n: sizes.reader_bytes(n) + sizes.plan_bytes(n) for n in range(1, _longest_group(sizes) + 1)}
    return min(fixed, key=lambda n: fixed[n] + 2 * sizes.slot_bytes(n)), min(fixed, key=fixed.__getitem__)


def _preferred_group(sizes: Sizes, memory: int) -> int:
    """Long groups reread less overlap, and short ones leave room for more lanes.

    Five times the overlap reads 1.2 times the corpus. Groups grow beyond that while lanes are plenty,
    and shrink below it only to keep a few dozen.
    """
    usual = max(5 * sizes.overlap_chunks, 1)
    room = (memory - min(3 * sizes.batch_size * sizes.window_bytes, memory // 2)) * 3 // 4
    per_chunk = sizes.slot_bytes(1) - sizes.slot_bytes(0)

    def leaving(lanes: int, room: int) -> int:
        return (room // lanes - sizes.slot_bytes(0)) // per_chunk

    plenty = min(max(4 * sizes.batch_size, 1024), 4096)
    roomy = leaving(plenty, min(room, sizes.view_chunks * per_chunk))
    small_plan = sizes.plan_bytes(1) * 4 // max(memory, 1)
    return max(min(max(roomy, small_plan), _longest_group(sizes)), min(usual, leaving(32, room)), 1)


def fit(sizes: Sizes, draws: int, memory: int, group_chunks: int) -> Layout | None:
    """None if `memory` is too little.

    Batches, reads and the lookahead get their shares of it, or else just what they cannot do without.
    """
    batch = sizes.batch_size * sizes.window_bytes
    slot = sizes.slot_bytes(group_chunks)
    whole = sizes.resident_bytes(draws)
    for ample in (memory, 0):
        bundle_batches = min(max(min(ample // 64, 2**22) // batch, 1), 1024)
        ahead = 2 if 6 * batch <= ample else 1
        # One more than those that wait: the memory of a batch that the caller has let go of, ready for reuse.
        batches = (ahead + 1) * bundle_batches * batch
        readers = max(sizes.reader_bytes(group_chunks), min(ample // 12, 2**28))
        lookahead = min(max(ample // 64 // _LOOKAHEAD_BYTES_PER_WINDOW, min(sizes.batch_size, 16)), 2**16)
        plan = sizes.plan_bytes(group_chunks) + lookahead * _LOOKAHEAD_BYTES_PER_WINDOW
        room = memory - batches - readers - plan
        slots = 0 if whole <= room else min(room // slot, MOST_LANES * 6 // 5)
        if whole <= room or slots >= 2:
            return Layout(
                group_chunks=group_chunks,
                resident=not slots,
                slots=slots,
                lanes=lanes_in(slots),
                bundle_batches=bundle_batches,
                bundles_ahead=ahead,
                lookahead=lookahead,
                buffer_bytes=slots * slot or whole,
                batch_bytes=batches,
                reader_bytes=readers,
                read_bytes=sizes.reader_bytes(group_chunks),
                plan_bytes=plan,
            )
    return None
