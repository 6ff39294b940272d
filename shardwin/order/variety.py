"""A quick estimate of the variety of `shuffle=True`, from counts alone. `monitor/variety.py` counts it."""

import numpy as np

from shardwin.arithmetic import Ints
from shardwin.select.groups import Cells

_SAMPLED_CELLS = 2**16


def variety_of_lanes(cells: Cells, quotas: Ints, windows_per_place: float, lanes: int, run: int) -> float:
    """Over `run` windows in a row. The windows of a class in a group are taken to be neighbours."""
    total = int(quotas.sum())
    run = min(run, total)
    shares = quotas / np.maximum(cells.by_class(len(quotas)), 1)
    step = -(-len(cells.groups) // _SAMPLED_CELLS)
    cells = cells.take((cells.groups % step == cells.groups[0] % step) & (quotas > 0)[cells.classes])
    draws = cells.counts * shares[cells.classes]
    places = np.minimum(draws, (cells.counts - 1) / windows_per_place + 1)
    repeats = draws / places
    ideal = places * (1 - (1 - run / total) ** repeats)

    # A lane gives `turns` draws to the run, and stays with a group for `stay`. As the run slides past the group,
    # the share of its draws that lie in both rises to `most`, stays there, and falls again.
    groups = np.unique(cells.groups, return_inverse=True)[1]
    stay = np.clip(np.bincount(groups, draws)[groups], 1, max(total / lanes, 1))
    turns = max(run / lanes, 1)
    most = np.minimum(turns / stay, 1)
    on_slope = 1 - (1 - (1 - most) ** (repeats + 1)) / ((repeats + 1) * most)
    on_top = 1 - (1 - most) ** repeats
    sliding = 2 * np.minimum(turns, stay) * on_slope + np.abs(stay - turns) * on_top
    found = places * sliding * min(lanes, run) / total
    return float(found.sum() / ideal.sum()) if len(draws) else 1.0
