"""From a view and a dataset's settings to counts, a memory layout and each epoch's draws. No feature is read."""

from dataclasses import dataclass

import numpy as np

from shardwin.arithmetic import Ints, joined, key_of, offsets
from shardwin.corpus.corpus import View
from shardwin.errors import ShardwinError
from shardwin.order.budget import group_length, lay_out
from shardwin.order.epoch import Epoch
from shardwin.order.layout import Layout, Sizes
from shardwin.order.shares import Shares
from shardwin.parts.array_part import ArrayPart
from shardwin.select.anchors import find_anchors
from shardwin.select.balance import quotas
from shardwin.select.census import Census
from shardwin.select.gaps import find_gaps
from shardwin.select.rule import make_rule
from shardwin.select.thinning import Thinning
from shardwin.settings import Settings
from shardwin.store.schema import ClassName
from shardwin.tasks.runner import Runner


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
    """Of the `available` windows of each class an epoch draws `quotas`, which are `windows` in all.

    `chunk_starts` has each part's first chunk, when the chunks of all parts are numbered in a row.
    """

    def __init__(self, view: View, settings: Settings, runner: Runner) -> None:
        self.view = view
        self.settings = settings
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
        self.chunk_starts = offsets(-(-np.diff(view.snapshot.part_starts) // rule.schema.chunk_rows))
        self.sizes = self._sizes()
        self.census = Census(
            view, rule, self.anchors, group_length(self.sizes, settings, settings.memory), runner
        )
        self._resumed_census = self.census
        self.available = self.census.cells.by_class(rule.classes)
        self.quotas = self._quotas()
        self.windows = int(self.quotas.sum())
        self.layout()  # It raises if `memory` is too little.

    def chunks_around(self, firsts: Ints, lasts: Ints) -> tuple[Ints, Ints]:
        """The ranges of chunks that windows need whose anchors lie in some rising ranges of corpus rows."""
        geometry = self.rule.geometry
        size = self.rule.schema.chunk_rows
        parts = self.view.snapshot.part_at(firsts)
        shifts = self.chunk_starts[parts] * size - self.view.snapshot.part_starts[parts]
        return joined(
            (firsts + shifts - geometry.anchor) // size, (lasts + shifts + geometry.after) // size + 1
        )

    def layout(self, workers: int = 1, group_chunks: int | None = None) -> Layout:
        """`group_chunks` are those that a resumed epoch began with. The global order goes on in any."""
        group_chunks = None if self.settings.shuffle == "global" else group_chunks
        return lay_out(self.sizes, self.settings, self.windows, workers, group_chunks)

    def shares(self, ranks: int) -> Shares:
        """Of a whole epoch."""
        shares = Shares(self.windows, ranks, self.settings.batch_size, self.settings.drop_last)
        if self.settings.shuffle:
            shares.require_even()
        return shares

    def census_with(self, group_chunks: int, runner: Runner) -> Census:
        """A resumed epoch is finished in the groups that it began with, whatever `memory` is now."""
        if group_chunks == self.census.groups.chunks:
            return self.census
        if group_chunks != self._resumed_census.groups.chunks:
            self._resumed_census = Census(self.view, self.rule, self.anchors, group_chunks, runner)
        return self._resumed_census

    def epoch(self, number: int, census: Census) -> Epoch:
        settings = self.settings
        fraction = settings.balance.read_fraction if settings.balance else 1.0
        # An ordered pass is the same in every epoch.
        turn = number if settings.shuffle else 0
        in_time_order = isinstance(settings.shuffle, bool)
        thinning = Thinning(census.cells, self.quotas, fraction, settings.seed, turn, in_time_order)
        key = key_of("epoch", settings.seed, number) if settings.shuffle else None
        return Epoch(thinning, census.groups, key, settings.per_visit)

    def counts(self, runner: Runner) -> WindowCounts:
        edges, gaps = (self.census.lost(anchors, runner) for anchors in self._lost)
        return WindowCounts(
            classes=list(self.rule.labels.classes) if self.rule.labels else [None],
            available=self.available.tolist(),
            kept=self.quotas.tolist(),
            lost_to_edges=edges.tolist(),
            lost_to_gaps=gaps.tolist(),
            lost_to_nans=self.census.nonfinite.tolist(),
            unlabeled=self.census.unlabeled,
        )

    def _quotas(self) -> Ints:
        census = self.census
        if not self.available.any():
            causes = (
                (census.nonfinite.sum(), 'hold a NaN. Try nan="mask", select(columns=) or a shorter window.'),
                (census.unlabeled, "have no label. Label their rows, or pass target=None for no y."),
            )
            raise ShardwinError(
                "No window is usable: " + " ".join(f"{count:,} {why}" for count, why in causes if count)
            )
        if not (self.settings.balance and self.rule.labels):
            return self.available
        draws = quotas(self.settings.balance, self.rule.labels.classes, self.available)
        if not self.settings.shuffle and (draws > self.available).any():
            raise ShardwinError("shuffle=False gives each window once, so keep cannot be above 1 with it.")
        return draws

    def _sizes(self) -> Sizes:
        """Frozen, like the layout. They are the same with or without `info` and `normalize`, and so is the order."""
        rule = self.rule
        snapshot = self.view.snapshot
        itemsize = self.settings.itemsize
        itemsizes = {"x": itemsize, "y": 8 if rule.at else max(itemsize, 4), "mask": 1}
        row_bytes = {name: output.width * itemsizes[name] for name, output in rule.outputs.items()}
        window_bytes = sum(row_bytes[name] * output.rows.count for name, output in rule.outputs.items())
        x = rule.outputs["x"]
        first, stop = self.chunks_around(self.anchors.firsts, self.anchors.lasts)
        indexes = [summary.labels[rule.labels.name] for summary in snapshot.summaries] if rule.labels else []
        return Sizes(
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
            reach=rule.geometry.reach,
        )
