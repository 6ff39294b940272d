"""The layout for a dataset's settings, or an error that names the least `memory` that has one."""

from dataclasses import replace

from shardwin.errors import ShardwinError
from shardwin.order import layout, sparse_layout
from shardwin.order.layout import Layout, Sizes
from shardwin.settings import Settings, reads_once
from shardwin.units import format_bytes

_MEMORY_FOR_FIXED_GROUPS = 500_000_000
_BYTES_PER_RUN = 40
_BYTES_PER_PIECE = 80
_BYTES_PER_COLUMN = 128
_FREE_LIST_BYTES = 2**17


def list_bytes(runs: int, columns: int, pieces: int) -> int:
    """For the lists of columns, of the pieces of joined series, and of runs of anchors. Short ones are free.

    Each series and each gap begins a run.
    """
    lists = runs * _BYTES_PER_RUN + columns * _BYTES_PER_COLUMN + pieces * _BYTES_PER_PIECE
    return max(lists - _FREE_LIST_BYTES, 0)


def group_length(sizes: Sizes, settings: Settings, memory: int) -> int:
    """Chunks in a group, if `memory` were the dataset's."""
    # The global sequence may not depend on `memory`, and with `read_fraction` it depends on the groups.
    if settings.shuffle == "global" and settings.balance and settings.balance.read_fraction < 1:
        return _group_length(sizes, settings, _MEMORY_FOR_FIXED_GROUPS)
    chunks = _group_length(sizes, settings, memory)
    if sizes.list_bytes and not _squeezed(
        _fit(sizes, settings, sizes.anchors, memory, chunks), sizes, memory
    ):
        return _group_length(sizes, settings, max(memory - sizes.list_bytes, 1))
    return chunks


def lay_out(
    sizes: Sizes, settings: Settings, draws: int, workers: int, group_chunks: int | None = None
) -> Layout:
    """The layout of each of `workers` processes; `group_chunks` is given to finish a resumed epoch."""

    def attempt(memory: int) -> Layout | None:
        chunks = group_chunks or group_length(sizes, settings, memory)
        return _with_lists(sizes, settings, draws, memory // workers, chunks)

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
        f"{format_bytes(least)}, and more shuffles better. Raise memory, or lower batch_size"
        f"{' or num_workers' if workers > 1 else ''}.{lists * bool(sizes.list_bytes)}"
    )


def _group_length(sizes: Sizes, settings: Settings, memory: int) -> int:
    if reads_once(settings.shuffle):
        return layout.group_length(sizes, memory)
    return sparse_layout.group_length(sizes, memory, settings.per_visit)


def _fit(sizes: Sizes, settings: Settings, draws: int, memory: int, chunks: int) -> Layout | None:
    if reads_once(settings.shuffle):
        return layout.fit(sizes, draws, memory, chunks)
    return sparse_layout.fit(sizes, draws, memory, chunks, settings.per_visit)


def _with_lists(sizes: Sizes, settings: Settings, draws: int, memory: int, chunks: int) -> Layout | None:
    """The lists are paid for by what changes no order, if that is enough. Only then does the buffer shrink."""
    if found := _squeezed(_fit(sizes, settings, draws, memory, chunks), sizes, memory):
        return found
    found = _fit(sizes, settings, draws, max(memory - sizes.list_bytes, 0), chunks)
    return found and replace(found, plan_bytes=found.plan_bytes + sizes.list_bytes)


def _squeezed(usual: Layout | None, sizes: Sizes, memory: int) -> Layout | None:
    """With room for the lists, by reading less ahead and less at once; None if that does not give enough."""
    if usual is None:
        return None
    plan = usual.plan_bytes + sizes.list_bytes
    lacking = usual.total_bytes + sizes.list_bytes - memory
    if not sizes.list_bytes or lacking <= 0:
        return replace(usual, plan_bytes=plan)
    # The batches that a true permutation reads ahead are given up byte by byte.
    slot = 1 if usual.direct else usual.buffer_bytes // max(usual.slots, 1)
    spare_slots = usual.buffer_bytes if usual.direct else max(usual.slots - usual.lanes - 1, 0)
    spare = spare_slots * slot + usual.reader_bytes - usual.read_bytes
    if spare < lacking:
        return None
    # Both give the same share of what they can spare.
    fewer = -(-spare_slots * lacking // spare)
    return replace(
        usual,
        slots=0 if usual.direct else usual.slots - fewer,
        buffer_bytes=usual.buffer_bytes - fewer * slot,
        reader_bytes=usual.reader_bytes - max(lacking - fewer * slot, 0),
        plan_bytes=plan,
    )
