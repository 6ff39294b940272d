"""A quick estimate of an order's variety, from counts alone. `cli/preview/first_epoch.py` counts it."""

import numpy as np

from shardwin.plan.groups import Cells
from shardwin.util.arithmetic import Ints

_SAMPLED_CELLS = 2**16


def variety_of_lanes(
    cells: Cells,
    quotas: Ints,
    windows_per_neighbourhood: float,
    lanes: int,
    run: int,
    per_visit: int | None = None,
    ranks: int = 1,
) -> float:
    """Estimate the variety of `run` consecutive windows on one rank.

    The windows of one class in a group are assumed to be neighbours.
    """
    total = int(quotas.sum())
    run = min(run, max(total // ranks, 1))
    shares = quotas / np.maximum(cells.by_class(len(quotas)), 1)
    step = -(-len(cells.groups) // _SAMPLED_CELLS)
    cells = cells.take((cells.groups % step == cells.groups[0] % step) & (quotas > 0)[cells.classes])
    draws = cells.counts * shares[cells.classes]
    neighbourhoods = np.minimum(draws, (cells.counts - 1) / windows_per_neighbourhood + 1)
    repeats = draws / neighbourhoods
    ideal = neighbourhoods * (1 - (1 - run / total) ** repeats)

    # A lane gives `turns` draws to the run, and stays with a visit for `stay`. As the run slides past the visit,
    # the share of the group's draws that lie in both rises to `most`, stays there, and falls again.
    groups = np.unique(cells.groups, return_inverse=True)[1]
    of_group = np.bincount(groups, draws)[groups]
    of_visit = of_group / np.ceil(of_group / per_visit) if per_visit else of_group
    stay = np.clip(of_visit, 1, max(total / ranks / lanes, 1))
    visits = np.maximum(of_group / stay, 1)
    turns = max(run / lanes, 1)
    most = np.minimum(turns / stay, 1) / visits
    on_slope = 1 - (1 - (1 - most) ** (repeats + 1)) / ((repeats + 1) * most)
    on_top = 1 - (1 - most) ** repeats
    sliding = 2 * np.minimum(turns, stay) * on_slope + np.abs(stay - turns) * on_top
    found = np.minimum(visits * neighbourhoods * sliding * min(lanes, run) / total, ideal)
    return float(found.sum() / ideal.sum()) if len(draws) else 1.0
