"""The layout for a dataset's settings, or an error that names the least `memory` that has one."""

from shardwin.errors import ShardwinError
from shardwin.order import layout, sparse_layout
from shardwin.order.layout import Layout, Sizes
from shardwin.settings import Settings
from shardwin.units import format_bytes

_MEMORY_FOR_FIXED_GROUPS = 500_000_000


def group_length(sizes: Sizes, settings: Settings, memory: int) -> int:
    """Chunks in a group, if `memory` were the dataset's."""
    if isinstance(settings.shuffle, bool):
        return layout.group_length(sizes, memory)
    # The global sequence may not depend on `memory`, and with `read_fraction` it depends on the groups.
    if settings.shuffle == "global" and settings.balance and settings.balance.read_fraction < 1:
        memory = _MEMORY_FOR_FIXED_GROUPS
    return sparse_layout.group_length(sizes, memory, settings.per_visit)


def lay_out(
    sizes: Sizes, settings: Settings, draws: int, workers: int, group_chunks: int | None = None
) -> Layout:
    """The layout of each of `workers` processes; `group_chunks` is given to finish a resumed epoch."""

    def attempt(memory: int) -> Layout | None:
        chunks = group_chunks or group_length(sizes, settings, memory)
        if isinstance(settings.shuffle, bool):
            return layout.fit(sizes, draws, memory // workers, chunks)
        return sparse_layout.fit(sizes, draws, memory // workers, chunks, settings.per_visit)

    if found := attempt(settings.memory):
        return found
    least = settings.memory + 1
    while not attempt(least):
        least += least // 200 + 1
    # The figure is quoted with three digits, and must be enough as quoted.
    step = 10 ** max(len(str(least)) - 3, 0)
    least += -least % step
    while not attempt(least):
        least += step
    shared = f", shared by {workers} workers," if workers > 1 else ""
    raise ShardwinError(
        f"memory={format_bytes(settings.memory)}{shared} is too little for these windows: the minimum is "
        f"{format_bytes(least)}, and more shuffles better. Raise memory, or lower batch_size"
        f"{' or num_workers' if workers > 1 else ''}."
    )
