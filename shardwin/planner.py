"""From a view and a dataset's settings to counts, a budget and each epoch's plan. No feature is read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardwin.arithmetic import Ints, joined, key_of
from shardwin.corpus.corpus import View
from shardwin.errors import ShardwinError, whole_number
from shardwin.order.epoch import GLOBAL, EpochPlan, Leg
from shardwin.order.layout import Budget, Demand, group_length, spend
from shardwin.order.shares import Shares
from shardwin.parts.array_part import ArrayPart
from shardwin.select.anchors import find_anchors
from shardwin.select.balance import Balance, quotas
from shardwin.select.census import Census
from shardwin.select.gaps import find_gaps
from shardwin.select.rule import make_rule
from shardwin.select.thinning import Thinning
from shardwin.select.window import Window
from shardwin.store.schema import ClassName
from shardwin.tasks.runner import Runner
from shardwin.units import parse_bytes


@dataclass(frozen=True)
class Settings:
    """The arguments that decide which windows come in which order. `itemsize` is that of `x`."""

    window: Window
    batch_size: int
    balance: Balance | None
    shuffle: bool
    seed: int
    drop_last: bool
    memory: int
    itemsize: int

    @classmethod
    def checked(
        cls,
        window: Any,
        batch_size: Any,
        balance: Any = None,
        shuffle: Any = True,
        seed: Any = 0,
        drop_last: Any = False,
        memory: Any = "4GB",
        itemsize: int = 4,
    ) -> "Settings":
        if isinstance(balance, str) and balance == "equal":
            balance = Balance("equal")
        if not isinstance(balance, Balance | None):
            raise ShardwinError(
                f'balance must be "equal", a Balance(ratio=, keep=) or None, not {balance!r}.'
            )
        for name, flag in (("shuffle", shuffle), ("drop_last", drop_last)):
            if flag not in (True, False):
                raise ShardwinError(f"{name} must be True or False, not {flag!r}.")
        return cls(
            window if isinstance(window, Window) else Window(window),
            1 if batch_size is None else whole_number("batch_size", batch_size, 1),
            None if balance == Balance() else balance,
            bool(shuffle),
            whole_number("seed", seed, 0),
            bool(drop_last),
            parse_bytes("memory", memory),
            itemsize,
        )


@dataclass(frozen=True)
class WindowCounts:
    """Windows by class id; without a label as the target, `classes` is [None].

    A window that an edge or a gap cuts off is counted under the class of the row that would have labelled it.
    `unlabeled` windows are whole, but have no label.
    """

    classes: list[ClassName | None]
    available: list[int]
    kept: list[int]
    lost_to_edges: list[int]
    lost_to_gaps: list[int]
    lost_to_nans: list[int]
    unlabeled: int


class Planner:
    def __init__(self, view: View, settings: Settings, runner: Runner) -> None:
        self.view, self.settings = view, settings
        self.rule = rule = make_rule(view, settings.window)
        if settings.balance and not rule.labels:
            raise ShardwinError(
                "balance needs classes, so the window's target must be a Label. Leave it out."
            )
        spans = view.spans.take(view.spans.lengths > 0)
        if rule.geometry.reach > spans.lengths.max(initial=0):
            raise ShardwinError(
                f"A window takes {rule.geometry.reach:,} rows with its target, but the longest series has "
                f"{spans.lengths.max(initial=0):,} here. Use a shorter window, or longer series or splits."
            )
        gaps = np.empty(0, np.int64) if rule.max_gap is None else find_gaps(view, rule.max_gap, runner)
        self.anchors, *self._lost = find_anchors(spans.starts, spans.stops, gaps, rule.geometry)
        if not self.anchors.total:
            raise ShardwinError(
                f"No stretch between the {len(gaps):,} gaps has the {rule.geometry.reach:,} rows that a window "
                f"takes. Raise max_gap from {rule.window.max_gap!r}, or use a shorter window."
            )
        self.demand = self._demand()
        self.census = Census(view, rule, self.anchors, group_length(self.demand, settings.memory), runner)
        self._resumed_census = self.census
        self.available = self.census.cells.by_class(rule.classes)
        self.quotas = self._quotas()
        self.windows = int(self.quotas.sum())
        self.budget(1)

    @cached_property
    def chunk_starts(self) -> Ints:
        """Each part's first chunk, when the chunks of all parts are numbered in a row."""
        chunks = -(-np.diff(self.view.snapshot.part_starts) // self.rule.schema.chunk_rows)
        return np.append(0, chunks.cumsum())

    def chunks_around(self, firsts: Ints, lasts: Ints) -> tuple[Ints, Ints]:
        """The ranges of chunks that windows need whose anchors lie in some rising ranges of corpus rows."""
        snapshot, geometry, size = self.view.snapshot, self.rule.geometry, self.rule.schema.chunk_rows
        parts = snapshot.part_at(firsts)
        shifts = self.chunk_starts[parts] * size - snapshot.part_starts[parts]
        return joined(
            (firsts + shifts - geometry.anchor) // size, (lasts + shifts + geometry.after) // size + 1
        )

    def budget(self, workers: int, group_chunks: int | None = None) -> Budget:
        return spend(self.demand, self.windows, self.settings.memory, workers, group_chunks)

    def shares(self, ranks: int) -> Shares:
        """Of a whole epoch."""
        shares = Shares(self.windows, ranks, self.settings.batch_size, self.settings.drop_last)
        if self.settings.shuffle:
            shares.require_even()
        return shares

    def leg(self, budget: Budget, ranks: int, workers: int) -> Leg:
        """In an ordered or a resident leg all workers follow one order, and cut every n-th batch of it."""
        settings = self.settings
        if settings.shuffle and not budget.resident:
            return Leg(ranks, workers, settings.batch_size, settings.drop_last, budget.lanes)
        return Leg(ranks, 1, settings.batch_size, settings.drop_last, GLOBAL if settings.shuffle else 1)

    def census_with(self, group_chunks: int, runner: Runner) -> Census:
        """A resumed epoch is finished in the groups that it began with, whatever `memory` is now."""
        if group_chunks == self.census.groups.chunks:
            return self.census
        if group_chunks != self._resumed_census.groups.chunks:
            self._resumed_census = Census(self.view, self.rule, self.anchors, group_chunks, runner)
        return self._resumed_census

    def epoch(self, epoch: int, census: Census, earlier: tuple[Leg, ...] = ()) -> EpochPlan:
        settings = self.settings
        fraction = settings.balance.read_fraction if settings.balance else 1.0
        thinning = Thinning(census.cells, self.quotas, fraction, settings.seed, epoch * settings.shuffle)
        key = key_of("epoch", settings.seed, epoch) if settings.shuffle else None
        return EpochPlan(thinning, len(census.groups), census.groups.rows, key, earlier)

    def counts(self, runner: Runner) -> WindowCounts:
        census, labels = self.census, self.rule.labels
        edges, gaps = (census.lost(anchors, runner) for anchors in self._lost)
        figures = (counts.tolist() for counts in (self.available, self.quotas, edges, gaps, census.nonfinite))
        available, kept, to_edges, to_gaps, to_nans = figures
        classes: list[ClassName | None] = list(labels.classes) if labels else [None]
        return WindowCounts(classes, available, kept, to_edges, to_gaps, to_nans, census.unlabeled)

    def _quotas(self) -> Ints:
        census, balance, labels = self.census, self.settings.balance, self.rule.labels
        if not self.available.any():
            causes = (
                (census.nonfinite.sum(), 'hold a NaN. Try nan="mask", select(columns=) or a shorter window.'),
                (census.unlabeled, "have no label. Label their rows, or pass target=None for no y."),
            )
            raise ShardwinError(
                "No window is usable: " + " ".join(f"{count:,} {why}" for count, why in causes if count)
            )
        draws = quotas(balance, labels.classes, self.available) if balance and labels else self.available
        if not self.settings.shuffle and (draws > self.available).any():
            raise ShardwinError("shuffle=False gives each window once, so keep cannot be above 1 with it.")
        return draws

    def _demand(self) -> Demand:
        """The same with or without `info` and `normalize`, so that they do not change the order."""
        rule, snapshot, itemsize = self.rule, self.view.snapshot, self.settings.itemsize
        sizes = {"x": itemsize, "y": 8 if rule.at else max(itemsize, 4), "mask": 1}
        row_bytes = {name: output.width * sizes[name] for name, output in rule.outputs.items()}
        window_bytes = sum(row_bytes[name] * output.rows.count for name, output in rule.outputs.items())
        x = rule.outputs["x"]
        first, stop = self.chunks_around(self.anchors.firsts, self.anchors.lasts)
        indexes = [summary.labels[rule.labels.name] for summary in snapshot.summaries] if rule.labels else []
        return Demand(
            row_bytes=sum(row_bytes.values()),
            raw_row_bytes=sum(rule.schema.spec(fetch.field).row_bytes for fetch in rule.fetches(True)),
            time_bytes=8 if rule.schema.time else 0,
            window_bytes=window_bytes + 64 + x.width * x.rows.count * (rule.window.nan == "mask"),
            batch_size=self.settings.batch_size,
            chunk_rows=rule.schema.chunk_rows,
            overlap_chunks=rule.geometry.overlap_chunks(rule.schema.chunk_rows),
            chunks=int(self.chunk_starts[-1]),
            parts=len(snapshot.parts),
            entries=sum(len(index.entries) for index in indexes),
            classes=rule.classes + 1,
            view_chunks=int((stop - first).sum()),
            anchors=self.anchors.total,
            borrowed=all(isinstance(part, ArrayPart) and not part.mapped for part in snapshot.parts),
        )
