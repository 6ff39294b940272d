"""A dataset in a line, and in a table for notebooks."""

from shardwin.display import html_card
from shardwin.planner import Planner
from shardwin.settings import describe_shuffle
from shardwin.units import format_bytes


def in_a_line(planner: Planner, shape: tuple[int, ...]) -> str:
    settings = planner.settings
    return (
        f"<WindowDataset: {planner.windows:,} of {planner.available.sum():,} windows {shape} per epoch, "
        f"{_order(planner)}, in batches of {settings.batch_size}>"
    )


def in_html(planner: Planner, shape: tuple[int, ...]) -> str:
    settings = planner.settings
    layout = planner.layout()
    rolling = (
        f"{layout.lanes:,} groups of {planner.census.groups.rows:,} rows at a time"
        if layout.slots
        else "only batches"
    )
    facts = {
        "windows": f"{planner.windows:,} of {planner.available.sum():,} per epoch, each {shape}",
        "target": repr(planner.rule.window.target),
        "batches": f"of {settings.batch_size:,}, "
        + _order(planner)
        + f" with seed {settings.seed}" * bool(settings.shuffle),
        "memory": f"{format_bytes(settings.memory)}, which holds {'all rows' if layout.resident else rolling}",
    }
    counts = zip(planner.strata.names, planner.available.tolist(), planner.quotas.tolist(), strict=False)
    rows = (
        (repr(label), available, kept, f"{kept / planner.windows:.2%}")
        for label, available, kept in counts
        if available
    )
    return html_card("WindowDataset", facts, ("class", "available", "kept", "share"), rows)


def _order(planner: Planner) -> str:
    shuffle = describe_shuffle(planner.settings.shuffle)
    return {"global": "shuffled", False: "in order"}.get(shuffle, f"shuffled ({shuffle})")
