"""How `memory` is spent. The order of windows depends on this, so nothing here looks at the machine."""

from dataclasses import dataclass
from functools import lru_cache

from shardwin.errors import ShardwinError
from shardwin.units import format_bytes

SORT_BYTES = 96
"""Per draw, or streak of one class, of a group whose windows are being worked out."""
TILE_BYTES = 96
"""Per window whose turn has been worked out in advance."""

_MOST_LANES = 16_384
_PLAN_BYTES_PER_GROUP = 160
_PLAN_BYTES_PER_CELL = 80


@dataclass(frozen=True)
class Demand:
    """What a dataset has to hold. Bytes per row are of the buffer, and `raw_row_bytes` as stored.

    `chunks`, `parts` and `entries` (of the label index) are of the whole store, `view_chunks` those that
    windows lie in. `borrowed` rows are the caller's arrays, which need no buffer to be resident.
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

    def slot_rows(self, group_chunks: int) -> int:
        return (group_chunks + self.overlap_chunks) * self.chunk_rows

    def slot_bytes(self, group_chunks: int) -> int:
        """A group's rows with the overlap, and its windows' places, classes and times."""
        index = group_chunks * self.chunk_rows * (6 + self.time_bytes)
        return self.slot_rows(group_chunks) * self.row_bytes + index + 64

    def plan_bytes(self, group_chunks: int) -> int:
        groups = self.chunks // group_chunks + self.parts
        cells = groups + min(self.entries, groups * (self.classes - 1))
        return groups * _PLAN_BYTES_PER_GROUP + cells * _PLAN_BYTES_PER_CELL

    def reader_bytes(self, group_chunks: int) -> int:
        """What one read in flight needs beside its slot: the stored bytes, the decoded ones, and the sort."""
        return (
            2 * self.slot_rows(group_chunks) * self.raw_row_bytes
            + group_chunks * self.chunk_rows * SORT_BYTES
        )


@dataclass(frozen=True)
class Budget:
    """One process's share. A *bundle* is the batches that are cut in one go; `ahead` bundles may wait."""

    group_chunks: int
    resident: bool
    lanes: int
    slots: int
    bundle_batches: int
    ahead: int
    tile_windows: int
    buffer_bytes: int
    batch_bytes: int
    reader_bytes: int
    plan_bytes: int


def group_length(demand: Demand, memory: int) -> int:
    """Chunks in a group: as preferred, or else as takes least memory, so that more memory never fits worse."""
    rolling, resident = _leanest_groups(demand)
    for chunks in (_preferred_group(demand, memory), rolling):
        if _fit(demand, demand.anchors, memory, chunks):
            return chunks
    return resident


def _longest_group(demand: Demand) -> int:
    return max(16 * demand.overlap_chunks, min(-(-(2**18) // (demand.chunk_rows * demand.raw_row_bytes)), 32))


@lru_cache(maxsize=8)
def _leanest_groups(demand: Demand) -> tuple[int, int]:
    """The lengths that need least memory with two slots, and with none."""
    fixed = {n: demand.reader_bytes(n) + demand.plan_bytes(n) for n in range(1, _longest_group(demand) + 1)}
    return min(fixed, key=lambda n: fixed[n] + 2 * demand.slot_bytes(n)), min(fixed, key=fixed.__getitem__)


def _preferred_group(demand: Demand, memory: int) -> int:
    """Long groups reread less overlap, and short ones leave room for more lanes.

    Five times the overlap reads 1.2 times the corpus. Groups grow beyond that while lanes are plenty,
    and shrink below it only to keep a few dozen.
    """
    usual, longest = max(5 * demand.overlap_chunks, 1), _longest_group(demand)
    room = (memory - min(3 * demand.batch_size * demand.window_bytes, memory // 2)) * 3 // 4
    per_chunk = demand.slot_bytes(1) - demand.slot_bytes(0)

    def leaving(lanes: int, room: int) -> int:
        return (room // lanes - demand.slot_bytes(0)) // per_chunk

    plenty = min(max(4 * demand.batch_size, 1024), 4096)
    roomy = leaving(plenty, min(room, demand.view_chunks * per_chunk))
    small_plan = demand.plan_bytes(1) * 4 // max(memory, 1)
    return max(min(max(roomy, small_plan), longest), min(usual, leaving(32, room)), 1)


def spend(demand: Demand, draws: int, memory: int, workers: int, group_chunks: int | None = None) -> Budget:
    """The budget of each of `workers` processes; `group_chunks` is given to finish a resumed epoch."""

    def attempt(memory: int) -> Budget | None:
        return _fit(demand, draws, memory // workers, group_chunks or group_length(demand, memory))

    if budget := attempt(memory):
        return budget
    least = memory + 1
    while not attempt(least):
        least += least // 200 + 1
    # The figure is quoted with three digits, and must be enough as quoted.
    step = 10 ** max(len(str(least)) - 3, 0)
    least += -least % step
    while not attempt(least):
        least += step
    shared = f", shared by {workers} workers," if workers > 1 else ""
    raise ShardwinError(
        f"memory={format_bytes(memory)}{shared} is too little for these windows: the minimum is "
        f"{format_bytes(least)}, and more shuffles better. Raise memory, or lower batch_size"
        f"{' or num_workers' if workers > 1 else ''}."
    )


def _fit(demand: Demand, draws: int, memory: int, group_chunks: int) -> Budget | None:
    return _divide(demand, draws, memory, group_chunks, memory) or _divide(
        demand, draws, memory, group_chunks, 0
    )


def _divide(demand: Demand, draws: int, memory: int, group_chunks: int, ample: int) -> Budget | None:
    """Batches, reads and tiles get their shares of `ample`, and at least what they cannot do without."""
    batch = demand.batch_size * demand.window_bytes
    bundle_batches = min(max(min(ample // 64, 2**22) // batch, 1), 1024)
    ahead = 2 if 6 * batch <= ample else 1
    # One more than those that wait: the memory of a batch that the caller has let go of, ready for reuse.
    batches = (ahead + 1) * bundle_batches * batch
    readers = max(demand.reader_bytes(group_chunks), min(ample // 12, 2**28))
    tile_windows = min(max(ample // 64 // TILE_BYTES, min(demand.batch_size, 16)), 2**16)
    plan = demand.plan_bytes(group_chunks) + tile_windows * TILE_BYTES
    room, slot = memory - batches - readers - plan, demand.slot_bytes(group_chunks)
    whole = 0 if demand.borrowed else demand.view_chunks * demand.chunk_rows * demand.row_bytes
    whole += demand.anchors * (4 + demand.time_bytes) + draws * 16
    slots = 0 if whole <= room else min(room // slot, _MOST_LANES * 6 // 5)
    if whole > room and slots < 2:
        return None
    lanes = slots and slots - max(slots // 6, 1)
    buffer = slots * slot or whole
    return Budget(
        group_chunks,
        not slots,
        lanes,
        slots,
        bundle_batches,
        ahead,
        tile_windows,
        buffer,
        batches,
        readers,
        plan,
    )
