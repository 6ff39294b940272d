"""How a dataset's `memory` is divided among the buffer, the batches, the reads in flight and the plan.

The result is a `Layout`. It also fixes the length of a group and the number of lanes, which shape the orders that have
a buffer. A state records both, so this arithmetic may change. The byte counts are allowances, and never depend on what
the machine has free: the same arguments give the same order everywhere.
"""

from dataclasses import dataclass
from functools import lru_cache

from shardwin.errors import ShardwinError
from shardwin.plan.settings import Settings, Shuffle, ShuffleChoice, reads_once
from shardwin.util.units import format_bytes

MOST_LANES = 16_384
_PLAN_BYTES_PER_GROUP = 160
_PLAN_BYTES_PER_COUNT = 80
_BYTES_PER_WINDOW = 96
_BYTES_PER_RUN = 40
_BYTES_PER_PIECE = 80
_BYTES_PER_COLUMN = 128
_FREE_LIST_BYTES = 2**17
_PERMUTATION_GROUP_CHUNKS = 16
_PERMUTATION_GROUP_ROWS = 8192
_MEMORY_FOR_FIXED_GROUPS = 500_000_000


@dataclass(frozen=True)
class Sizes:
    """What a dataset has to hold. Bytes per row are of the buffer, and `raw_row_bytes` as stored.

    `chunks`, `parts` and `entries` (of the label index) are of the whole store, `view_chunks` those that
    windows lie in. `borrowed` rows are the caller's arrays, which need no buffer to be resident. A window
    spans `reach` rows with its target. `list_bytes` are for the lists of series, gaps, joins and columns.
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

    def resident_bytes(self, draws: int) -> int:
        """Return the bytes of all rows, each anchor's class and time, and each draw's hash and row."""
        rows = 0 if self.borrowed else self.view_chunks * self.chunk_rows * self.row_bytes
        return rows + self.anchors * (4 + self.time_bytes) + draws * 16

    def plan_bytes(self, group_chunks: int) -> int:
        groups = self.chunks // group_chunks + self.parts
        counts = groups + min(self.entries, groups * (self.classes - 1))
        return groups * _PLAN_BYTES_PER_GROUP + counts * _PLAN_BYTES_PER_COUNT

    def slot_bytes(self, group_chunks: int, per_visit: int | None = None) -> int:
        """Return the bytes of a group's rows with the overlap, and of the offsets, classes and times of a visit."""
        rows = self.slot_rows(group_chunks) * self.row_bytes
        windows = group_chunks * self.chunk_rows
        if per_visit is None:
            return rows + windows * (6 + self.time_bytes) + 64
        return rows + min(per_visit, windows, 2**20) * (16 + self.time_bytes) + 256

    def read_bytes(self, group_chunks: int, single_window: bool = False) -> int:
        """Return what one read in flight needs: a group or a window as stored and as decoded, and its labels."""
        rows = self.slot_rows(2 if single_window else group_chunks)
        return 2 * rows * self.raw_row_bytes + group_chunks * self.chunk_rows * _BYTES_PER_WINDOW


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


def list_bytes(runs: int, columns: int, pieces: int) -> int:
    """Return the bytes of the lists of columns, of pieces of joined series, and of runs of anchors. Few are free."""
    lists = runs * _BYTES_PER_RUN + columns * _BYTES_PER_COLUMN + pieces * _BYTES_PER_PIECE
    return max(lists - _FREE_LIST_BYTES, 0)


def lay_out(
    sizes: Sizes, settings: Settings, draws: int, workers: int, group_chunks: int | None = None
) -> Layout:
    """Return the layout of each of `workers` processes, or raise an error that names the least `memory` with one.

    `group_chunks` is given to finish a resumed epoch in the groups that it began with.
    """

    def attempt(memory: int) -> Layout | None:
        chunks = group_chunks or group_length(sizes, settings, memory)
        return _fit(sizes, settings.shuffle, draws, memory // workers, chunks)

    if found := attempt(settings.memory):
        return found
    least = max(settings.memory + 1, sizes.list_bytes)
    while not attempt(least):
        least += least // 200 + 1
    # The figure is quoted with three digits, and must be enough as quoted.
    step = 10 ** max(len(str(least)) - 3, 0)
    least += -least % step
    while not attempt(least):
        least += step
    shared = f", shared by {workers} workers," if workers > 1 else ""
    lists = f" Of that, {format_bytes(sizes.list_bytes * workers)} list the series, gaps, joins and columns."
    raise ShardwinError(
        f"memory={format_bytes(settings.memory)}{shared} is too little for these windows: the minimum is "
        f"{format_bytes(least)}. Raise memory, or lower batch_size"
        f"{' or num_workers' if workers > 1 else ''}.{lists * bool(sizes.list_bytes)}"
    )


def group_length(sizes: Sizes, settings: Settings, memory: int) -> int:
    """Return the chunks in a group: as preferred, or else as takes least memory, so that more never fits worse."""
    shuffle = settings.shuffle
    if shuffle == "global" and settings.balance and settings.balance.read_fraction < 1:
        # The permutation must not depend on `memory`, and with `read_fraction` it depends on the groups.
        memory = _MEMORY_FOR_FIXED_GROUPS + sizes.list_bytes
    room = max(memory - sizes.list_bytes, 1)
    preferred = (
        _group_to_read_once(sizes, room) if reads_once(shuffle) else _group_to_revisit(sizes, shuffle, room)
    )
    out_of_core, resident = _leanest_groups(sizes, shuffle)
    fitting = (each for each in (preferred, out_of_core) if _fit(sizes, shuffle, sizes.anchors, memory, each))
    return next(fitting, resident)


def _fit(sizes: Sizes, shuffle: ShuffleChoice, draws: int, memory: int, group_chunks: int) -> Layout | None:
    """Return the layout for groups of this length, or None if `memory` is too little.

    Batches, reads and the plan get their usual shares of it, or else just what they cannot do without. The rest is
    the buffer.
    """
    memory -= sizes.list_bytes
    once = reads_once(shuffle)
    batch = sizes.batch_size * sizes.window_bytes
    group_read = sizes.read_bytes(group_chunks)
    read = sizes.read_bytes(group_chunks, single_window=shuffle == "global")
    slot = _slot_bytes(sizes, shuffle, group_chunks)
    whole = sizes.resident_bytes(draws)
    for ample in (max(memory, 0), 0):
        bundle_batches = min(max(min(ample // 64, 2**22) // batch, 1), 1024)
        # Batches take up to half of the memory of an order that reads once, and a quarter of the others'.
        ahead = 2 if (6 if once else 12) * batch <= ample else 1
        spare = once or 8 * batch <= ample
        batches = (ahead + spare) * bundle_batches * batch
        readers = max(read, min(ample // 12, 2**28))
        lookahead = min(
            max(ample // 64 // _BYTES_PER_WINDOW, min(sizes.batch_size, 16) if once else 16), 2**16
        )
        plan = sizes.plan_bytes(group_chunks) + lookahead * _BYTES_PER_WINDOW
        plan += 0 if once else min(draws * 16, 2**16)
        room = memory - batches - readers - plan
        resident = whole + max(group_read - readers, 0) <= room
        slots = 0 if resident or not slot else min(room // slot, MOST_LANES * 6 // 5)
        if room < 0 or (slot and not resident and slots < 2):
            continue
        lanes = slots and slots - max(slots // 6, 1)  # A sixth of the slots is kept for reading ahead.
        if resident and isinstance(shuffle, Shuffle):
            lanes = min(max(lookahead // 4, 16), MOST_LANES)
        return Layout(
            group_chunks=group_chunks,
            resident=resident,
            slots=slots,
            lanes=lanes,
            bundle_batches=bundle_batches,
            bundles_ahead=ahead,
            lookahead=lookahead,
            buffer_bytes=whole if resident else slots * slot or room,
            batch_bytes=batches,
            reader_bytes=max(readers, group_read) if resident else readers,
            read_bytes=group_read if resident else read,
            plan_bytes=plan + sizes.list_bytes,
            spare_bundle=spare,
        )
    return None


def _slot_bytes(sizes: Sizes, shuffle: ShuffleChoice, group_chunks: int) -> int:
    """Return the bytes of one slot of the buffer. The true permutation has none."""
    if shuffle == "global":
        return 0
    return sizes.slot_bytes(group_chunks, shuffle.per_visit if isinstance(shuffle, Shuffle) else None)


@lru_cache(maxsize=8)
def _leanest_groups(sizes: Sizes, shuffle: ShuffleChoice) -> tuple[int, int]:
    """Return the group lengths that need least memory out of core, and with all rows resident."""
    lengths = list(range(1, _longest_group(sizes) + 1)) if reads_once(shuffle) else [1]
    while not reads_once(shuffle) and lengths[-1] < sizes.chunks:
        lengths.append(_longer(lengths[-1]))

    def out_of_core(chunks: int) -> int:
        reading = sizes.read_bytes(chunks, shuffle == "global")
        return sizes.plan_bytes(chunks) + reading + 2 * _slot_bytes(sizes, shuffle, chunks)

    def resident(chunks: int) -> int:
        return sizes.plan_bytes(chunks) + max(
            sizes.read_bytes(chunks), sizes.read_bytes(chunks, shuffle == "global")
        )

    return min(lengths, key=out_of_core), min(lengths, key=resident)


def _group_to_read_once(sizes: Sizes, memory: int) -> int:
    """Return the preferred group length of an order that reads each group once.

    Long groups read less overlap twice, and short ones leave room for more lanes. Five times the overlap reads 1.2
    times the corpus. Groups grow beyond that while lanes are plenty, and shrink below it only to keep a few dozen.
    """
    usual = max(5 * sizes.overlap_chunks, 1)
    room = (memory - min(3 * sizes.batch_size * sizes.window_bytes, memory // 2)) * 3 // 4
    per_chunk = sizes.slot_bytes(1) - sizes.slot_bytes(0)

    def leaving(lanes: int, room: int) -> int:
        return (room // lanes - sizes.slot_bytes(0)) // per_chunk

    plenty = min(max(4 * sizes.batch_size, 1024), 4096)
    roomy = leaving(plenty, min(room, sizes.view_chunks * per_chunk))
    small_plan = sizes.plan_bytes(1) * 4 // memory
    return max(min(max(roomy, small_plan), _longest_group(sizes)), min(usual, leaving(32, room)), 1)


def _group_to_revisit(sizes: Sizes, shuffle: ShuffleChoice, memory: int) -> int:
    """Return the preferred group length of an order that comes back to groups.

    A visit to a group of twice the window's span reads little more than a window. In the true permutation, a group is
    only the labels that are read to find one window. Groups grow if the plan would take over a quarter of `memory`.
    """
    if shuffle == "global":
        chunks = max(min(_PERMUTATION_GROUP_ROWS // sizes.chunk_rows, _PERMUTATION_GROUP_CHUNKS), 1)
    else:
        chunks = max((4 * sizes.reach + sizes.chunk_rows) // (2 * sizes.chunk_rows), 1)
    # Longer groups also cost memory, so they grow only while that is the smaller part.
    while sizes.plan_bytes(chunks) > max(memory // 4, 4 * sizes.read_bytes(chunks, shuffle == "global")):
        chunks = _longer(chunks)
    return chunks


def _longest_group(sizes: Sizes) -> int:
    return max(16 * sizes.overlap_chunks, min(-(-(2**18) // (sizes.chunk_rows * sizes.raw_row_bytes)), 32))


def _longer(chunks: int) -> int:
    return chunks + chunks // 8 + 1
