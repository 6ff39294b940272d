"""One window by series and start, read on its own."""

from typing import Any

import numpy as np
import torch

from shardwin.batch.batches import assemble
from shardwin.batch.buffer import HostBuffer
from shardwin.batch.gather import Cutter, HostWorkshop
from shardwin.batch.memory import separate
from shardwin.batch.outputs import Recipe
from shardwin.corpus.corpus import Series, find_names
from shardwin.errors import ShardwinError, whole_number
from shardwin.metrics.counters import Counters
from shardwin.planner import Planner
from shardwin.read.destination import Load, ticket_to
from shardwin.read.reader import Picks
from shardwin.read.tasks import read_chunks, read_labels
from shardwin.select.groups import NO_LABEL


def look_up(planner: Planner, recipe: Recipe, series: Any, start: Any) -> Any:
    snapshot, geometry, census = planner.view.snapshot, planner.rule.geometry, planner.census
    (index,) = find_names(
        "series", [series.index if isinstance(series, Series) else series], snapshot.series_names
    )
    start = whole_number("start", start, 0)
    row = int(snapshot.series_starts[index]) + start
    anchor = np.array([row + geometry.anchor])
    number = planner.anchors.before(anchor)
    absent = f"No window starts at row {start} of series {snapshot.series_names[index]!r}"
    if row >= snapshot.series_starts[index + 1] or planner.anchors.before(anchor + 1) == number:
        raise ShardwinError(
            f"{absent}: it would leave the series or the view, cross a gap, or lie between strides. "
            "Take series and start from a batch's info."
        )
    sites = census.sites(census.groups.holding(anchor))
    found, place = read_labels(recipe.request, sites), number - planner.anchors.before(sites.starts)
    if (label := found.classes[place][0]) < 0:
        raise ShardwinError(f"{absent}: it {'has no label' if label == NO_LABEL else 'holds a NaN'}.")
    size = planner.rule.schema.chunk_rows
    first, inside = divmod(row - int(sites.origins[0]), size)
    chunks = -(-(inside + geometry.reach) // size)
    buffer = HostBuffer(recipe, chunks * size)
    with ticket_to(buffer) as ticket:
        loads = [Load(sites.parts[0], fetch, first, first + chunks, 0) for fetch in recipe.request.fetches]
        read_chunks(recipe.request, loads, ticket)
    times = None if found.times is None else found.times[place]
    picks = Picks(np.array([inside]), np.array([row]), found.classes[place], times)
    workshop = HostWorkshop(lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device="cpu"))
    cut = Cutter(planner, recipe, buffer, workshop, Counters()).cut([picks], 1)
    if recipe.info and not planner.quotas[label]:
        cut["weight"] = np.full(1, np.inf, np.float32)  # Its class is never drawn.
    return assemble({name: separate(whole, None)[0] for name, whole in cut.items()})
