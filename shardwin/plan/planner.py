"""From a view and a dataset's settings to counts, a memory layout and each epoch's draws. No feature is read."""

from array import array
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.view import View
from shardwin.errors import ShardwinError
from shardwin.io.local import LocalStorage
from shardwin.io.tasks import Runner
from shardwin.plan.anchors import Anchors, earliest_starts, unbroken_rows
from shardwin.plan.balance import Balance, later_quotas, quotas
from shardwin.plan.census import Census
from shardwin.plan.geometry import Rows
from shardwin.plan.memory import Layout, Sizes, group_length, lay_out, list_bytes
from shardwin.plan.orders.epoch import Epoch, Shares
from shardwin.plan.row_classes import LabelClasses, RowClasses
from shardwin.plan.rule import WindowRule, make_rule
from shardwin.plan.samplers.base import Sampling
from shardwin.plan.settings import Settings, Shuffle, ShuffleChoice, reads_once
from shardwin.plan.strata import make_strata
from shardwin.plan.thinning import Thinning
from shardwin.plan.window import Static, Values
from shardwin.store.read.arrays import ArrayPart
from shardwin.store.read.extents import ExtentTable
from shardwin.store.read.reading import RowReader
from shardwin.util.arithmetic import Ints, joined, key_of, offsets

_LEAST_MIXED_VISITS = 64
# What is held of a sampler's batches from when they are read ahead until they are handed over.
_SAMPLED_WINDOW_BYTES = 24
_SAMPLED_BATCH_BYTES = 640


@dataclass(frozen=True)
class WindowCounts:
    """Windows by class, or by the strata of `Balance(by=)`, which `classes` then lists. Without any it is [None].

    A window that an edge or a gap cuts off is counted under the class of the row that would have labelled it.
    `unlabeled` windows are whole, but have no label, or no finite value for their `Bins`.
    """

    classes: list[Any]
    available: list[int]
    kept: list[int]
    lost_to_edges: list[int]
    lost_to_gaps: list[int]
    lost_to_nans: list[int]
    unlabeled: int


class Planner:
    """Plans the epochs of a dataset.

    Each class has `available` windows, of which an epoch draws `quotas`: `windows` in all.

    `chunk_starts` has each part's first chunk, when the chunks of all parts are numbered in a row. `anchors` are
    those of the first epoch. They differ from the `grid`, and from those of other epochs, only with a random offset.

    With a sampler, every usable window is a draw, and `sampling` says which of them the batches have.
    """

    def __init__(self, view: View, settings: Settings, runner: Runner) -> None:
        self.view = view
        self.settings = settings
        self.reader = RowReader(ExtentTable.of(view.snapshot))
        balance = settings.balance or Balance()
        self.rule = rule = make_rule(view, settings.window, balance.keys)
        self.strata = make_strata(view, rule, balance.keys)
        self.depends_on_each_by_last = any(map(_takes_latest, rule.row_classes))
        if settings.each_by_last:
            self.rule = rule = _by_last_labels(rule)
        if not self.strata.names and (balance.ratio is not None or balance.keep is not None):
            raise ShardwinError(
                "balance needs classes, and the window's target has no Label. Say what to balance, as in "
                'Balance("equal", by="series") or by=sw.Bins(column, edges); or leave it out.'
            )
        longest = int(self.room().max(initial=0))
        if rule.geometry.reach > longest:
            raise ShardwinError(
                f"A window takes {rule.geometry.reach:,} rows with its target, but the longest series has "
                f"{longest:,} here. Use a shorter window, min_length, or longer series or splits."
            )
        self.chunk_starts = offsets(-(-np.diff(view.snapshot.part_starts) // rule.schema.chunk_rows))
        self.grid = self._find_anchors(runner)
        self.anchors = self._anchors_in(0)
        self._number = 0
        self._later: Planner | None = None
        firsts, stops = self.chunks_in_use()
        self.sizes = self._sizes(len(self.anchors.firsts), self.anchors.total, int((stops - firsts).sum()))
        if settings.sampler:
            settings = replace(
                settings, shuffle="global"
            )  # Its windows are read as those of a permutation are.
        if self.sizes.list_bytes:
            lay_out(self.sizes, settings, self.anchors.total, 1)  # It raises before the census takes more.
        self.census = self._census(group_length(self.sizes, settings, settings.memory), runner)
        self._resumed_census = self.census
        self.available = self.census.cells.by_class(len(self.strata))
        self.quotas = self._quotas()
        self.windows = int(self.quotas.sum())
        self.window_bytes = self.sizes.window_bytes
        self.sampling = self._sampling(runner)
        if self.sampling:
            batch_size = self.sampling.largest_batch or settings.batch_size
            self.sizes = replace(
                self.sizes,
                batch_size=batch_size,
                window_bytes=self.window_bytes + _SAMPLED_WINDOW_BYTES + _SAMPLED_BATCH_BYTES // batch_size,
                list_bytes=self.sizes.list_bytes + self.sampling.table_bytes,
            )
        self.layout()  # It raises if `memory` is too little.

    @property
    def is_in_bucket(self) -> bool:
        """Whether any of the features must be requested from an object store."""
        return any(not isinstance(each.features_storage, LocalStorage | None) for each in self.view.sources)

    def room(self) -> Ints:
        """Return the rows that each span has for a window, with its context and the padding."""
        spans = self.view.spans
        return (spans.stops - earliest_starts(spans.starts, spans.floors, self.rule.geometry)) * (
            spans.lengths > 0
        )

    def moves_in(self, epoch: int) -> bool:
        """Whether that epoch's windows lie elsewhere than the first one's."""
        sampler = self.settings.sampler
        follows = not sampler or sampler._follows_offset
        return bool(
            self.grid.slack is not None and self.settings.shuffle and follows and epoch != self._number
        )

    def in_epoch(self, number: int, runner: Runner) -> "Planner":
        """Return the planner of a later epoch.

        A random offset moves the windows, which are then counted again. Their number and the layout stay.
        """
        if not self.moves_in(number):
            return self
        if self._later is None or self._later._number != number:
            self._later = None
            later = copy(self)
            later._number = number
            later.anchors = self._anchors_in(number)
            later.census = later._resumed_census = later._census(self.census.groups.chunks, runner)
            later.available = later.census.cells.by_class(len(self.strata))
            balance = self.settings.balance or Balance()
            later.quotas = later_quotas(balance, self.strata.names, later.available, self.windows)
            if self.sampling:
                later.quotas = later.available
                later.sampling = later._sampling(runner)
            self._later = later
        return self._later

    def chunks_around(self, firsts: Ints, lasts: Ints) -> tuple[Ints, Ints]:
        """Return the ranges of chunks that windows need whose anchors lie in some rising ranges of corpus rows."""
        geometry = self.rule.geometry
        size = self.rule.schema.chunk_rows
        parts = self.view.snapshot.part_at(firsts)
        shifts = self.chunk_starts[parts] * size - self.view.snapshot.part_starts[parts]
        begins = np.maximum((firsts + shifts - geometry.anchor) // size, self.chunk_starts[parts])
        return joined(begins, (lasts + shifts + geometry.after) // size + 1)

    def chunks_in_use(self) -> tuple[Ints, Ints]:
        """Return the ranges of chunks that any window needs."""
        found = [self.chunks_around(firsts, lasts) for _, firsts, lasts in self.grid.slabs()]
        return joined(*map(np.concatenate, zip(*found, strict=True)))

    def layout(
        self, workers: int = 1, group_chunks: int | None = None, shuffle: ShuffleChoice | None = None
    ) -> Layout:
        """Return how each of `workers` spends its memory.

        `group_chunks` and `shuffle` are those that a resumed epoch began with.
        """
        settings = replace(
            self.settings, shuffle=self.fitted_shuffle(workers) if shuffle is None else shuffle
        )
        if settings.shuffle == "global" and not (settings.balance and settings.balance.read_fraction < 1):
            group_chunks = None  # The permutation is the same in groups of any length.
        return lay_out(self.sizes, settings, self.windows, workers, group_chunks)

    def fitted_shuffle(self, workers: int = 1) -> ShuffleChoice:
        """Return the order of a new epoch. Visits shrink where the buffer mixes fewer of them than a batch has windows.

        A batch takes its windows from the `lanes` visits that are open, and from one more for each that ends. Visits
        are made so short that this comes to a batch's size. If the windows of such a visit are too few to share their
        rows, it saves nothing, and the true permutation takes its place.
        """
        shuffle = "global" if self.settings.sampler else self.settings.shuffle
        if not isinstance(shuffle, Shuffle):
            return shuffle
        try:
            layout = lay_out(self.sizes, self.settings, self.windows, workers)
        except ShardwinError:
            return "global"
        wanted = max(self.settings.batch_size, _LEAST_MIXED_VISITS)
        if layout.lanes >= wanted or wanted // (wanted - layout.lanes) >= shuffle.per_visit:
            return shuffle if shuffle.per_visit > 1 else "global"
        per_visit = wanted // (wanted - layout.lanes)
        saves_reads = per_visit * self.sizes.reach > 2 * self.sizes.slot_rows(layout.group_chunks)
        return Shuffle(per_visit) if saves_reads else "global"

    def shares(self, ranks: int) -> Shares:
        """Return how the ranks share a whole epoch."""
        shares = Shares(self.windows, ranks, self.settings.batch_size, self.settings.drop_last)
        if self.settings.shuffle:
            shares.require_even()
        return shares

    def census_with(self, group_chunks: int, runner: Runner) -> Census:
        """Return the census in groups of that length. A resumed epoch is finished in the groups that it began with."""
        if group_chunks == self.census.groups.chunks:
            return self.census
        if group_chunks != self._resumed_census.groups.chunks:
            self._resumed_census = self._census(group_chunks, runner)
        return self._resumed_census

    def allows(self, shuffle: ShuffleChoice, ranks: int) -> bool:
        """Whether `memory` is enough for another shuffled order, and the ranks can share its epochs."""
        try:
            lay_out(self.sizes, replace(self.settings, shuffle=shuffle), self.windows, 1)
        except ShardwinError:
            return False
        return not self.sampling and self.shares(ranks).even

    def with_shuffle(self, shuffle: ShuffleChoice) -> "Planner":
        """Return the same windows in another shuffled order that it `allows`."""
        other = copy(self)
        other.settings = replace(self.settings, shuffle=shuffle)
        return other

    def epoch(self, number: int, census: Census, shuffle: ShuffleChoice) -> Epoch:
        settings = replace(self.settings, shuffle=shuffle)
        fraction = settings.balance.read_fraction if settings.balance else 1.0
        # An ordered pass is the same in every epoch.
        turn = number if settings.shuffle else 0
        in_time_order = reads_once(shuffle)
        thinning = Thinning(census.cells, self.quotas, fraction, settings.seed, turn, in_time_order)
        key = key_of("epoch", settings.seed, number) if settings.shuffle else None
        return Epoch(thinning, census.groups, key, settings.per_visit)

    def prior_shifts(self) -> NDArray[np.float64]:
        """Return the log of each class's windows over its draws. A model has no logit for windows without a label."""
        shifts = np.log(np.where(self.quotas > 0, self.available / np.maximum(self.quotas, 1), 1))
        return shifts[:-1] if self.strata.predicted and self.strata.names[-1] is None else shifts

    def counts(self, runner: Runner) -> WindowCounts:
        lost = np.zeros((2, len(self.strata)), np.int64)
        for rows in unbroken_rows(self.view, self.rule, runner, self.settings.memory):
            lost += [self.census.lost(anchors, runner) for anchors in rows.lost()]
        edges, gaps = lost
        return WindowCounts(
            classes=list(self.strata.names) or [None],
            available=self.available.tolist(),
            kept=self.quotas.tolist(),
            lost_to_edges=edges.tolist(),
            lost_to_gaps=gaps.tolist(),
            lost_to_nans=self.census.nonfinite.tolist(),
            unlabeled=self.census.unlabeled,
        )

    def _find_anchors(self, runner: Runner) -> Anchors:
        """Runs that cannot fit in `memory` are only counted, for the error that names the minimum."""
        settings = self.settings
        kept: dict[str, array[int]] = {}
        ranges = 0
        runs = 0
        total = 0
        for rows in unbroken_rows(self.view, self.rule, runner, settings.memory // 2):
            found = rows.whole()
            ranges += len(rows.begins)
            runs += len(found.firsts)
            total += found.total
            for name in ("firsts", "counts", "floors", "slack"):
                if getattr(found, name) is not None and self._list_bytes(runs, 0) <= settings.memory:
                    kept.setdefault(name, array("q")).frombytes(getattr(found, name).tobytes())
        if self._list_bytes(runs, 0) > settings.memory:
            lay_out(self._sizes(runs, total, int(self.chunk_starts[-1])), settings, total, 1)
        if not total:
            raise self._no_anchor(ranges - int(np.count_nonzero(self.view.spans.lengths)))
        columns = {name: np.frombuffer(values, np.int64) for name, values in kept.items()}
        return Anchors(stride=self.rule.geometry.stride, **columns)

    def _sampling(self, runner: Runner) -> Sampling | None:
        sampler = self.settings.sampler
        # With too little memory, the layout's error is the better one, since it names the minimum.
        return sampler._apply(self.census, runner, max(self.settings.memory, 2**21)) if sampler else None

    def _anchors_in(self, epoch: int) -> Anchors:
        return self.grid.shifted(key_of("offset", self.settings.seed, epoch))

    def _no_anchor(self, gaps: int) -> ShardwinError:
        window = self.rule.window
        advice = f"Raise max_gap from {window.max_gap!r}" if gaps else "Leave the window's offset out"
        return ShardwinError(
            f"No stretch between the {gaps:,} gaps has the {self.rule.geometry.reach:,} rows that a window "
            f"takes{' at one of its strides' * (window.offset == 'series')}. {advice}, or use a shorter window."
        )

    def _census(self, group_chunks: int, runner: Runner) -> Census:
        memory = self.settings.memory - self.sizes.list_bytes
        return Census(
            self.view, self.reader, self.rule, self.strata, self.anchors, group_chunks, runner, memory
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
        if not self.settings.balance:
            return self.available
        draws = quotas(self.settings.balance, self.strata.names, self.available)
        if not self.settings.shuffle and (draws > self.available).any():
            what = (
                "windows cannot ask for more than there are"
                if self.settings.balance.windows
                else "keep cannot be above 1"
            )
            raise ShardwinError(f"shuffle=False gives each window once, so {what} with it.")
        return draws

    def _sizes(self, runs: int, anchors: int, view_chunks: int) -> Sizes:
        """Frozen, like the layout. They are the same with or without `info` and `normalize`, and so is the order."""
        rule = self.rule
        snapshot = self.view.snapshot
        outputs = rule.outputs
        row_bytes = {name: output.width * self._itemsize(name) for name, output in outputs.items()}
        window_bytes = sum(row_bytes[name] * output.rows.count for name, output in outputs.items())
        window_bytes += sum(outputs[name].width * outputs[name].rows.count for name in rule.masked)
        window_bytes += 8 * sum(
            len(each.columns) for each in rule.targets.values() if isinstance(each, Static)
        )
        window_bytes += 8 * max(len(rule.from_class) - 1, 0) + 2 * rule.geometry.reach * bool(
            rule.geometry.padding
        )
        chunks = int(self.chunk_starts[-1])
        entries = len(self.view.spans) * self.strata.row_classes * (self.strata.of_series is not None)
        for each in rule.row_classes:
            if isinstance(each, LabelClasses):
                entries += sum(len(summary.labels[each.name].entries) for summary in snapshot.summaries)
            else:
                entries += chunks * (each.size - 1)
        lists = self._list_bytes(runs, sum(output.width for output in outputs.values()))
        return Sizes(
            row_bytes=sum(row_bytes.values()),
            raw_row_bytes=sum(rule.schema.spec(field).row_bytes for field in rule.fields),
            time_bytes=8 if rule.schema.time else 0,
            window_bytes=window_bytes + 64,
            batch_size=self.settings.batch_size,
            chunk_rows=rule.schema.chunk_rows,
            overlap_chunks=rule.geometry.overlap_chunks(rule.schema.chunk_rows),
            chunks=chunks,
            parts=len(snapshot.parts),
            entries=entries,
            classes=len(self.strata) + 1,
            view_chunks=view_chunks,
            anchors=anchors,
            borrowed=all(isinstance(part, ArrayPart) and not part.mapped for part in snapshot.parts),
            reach=rule.geometry.reach,
            list_bytes=lists + rule.lead_rows * sum(row_bytes.values()),
        )

    def _itemsize(self, name: str) -> int:
        """Return the bytes of one value of an output in the buffer, where values that are scaled by series keep all
        digits.
        """
        target = self.rule.outputs[name].target
        if target is None:
            return self.settings.itemsize if name == "x" else 1
        if isinstance(target, Values) and not getattr(target.normalize, "series", None):
            return max(self.settings.itemsize, 4)
        return 8

    def _list_bytes(self, runs: int, columns: int) -> int:
        """Padding and a moving grid keep more for each run."""
        longer = self.rule.geometry.padding or self.rule.window.offset == "random"
        joined_stores = [
            source for source in self.view.sources if source.manifest and source.manifest.schema.joined
        ]
        pieces = sum(len(index.series_rows) for store in joined_stores for index in store.indexes)
        return list_bytes(runs * (2 if longer else 1), columns, pieces)


def _takes_latest(classes: RowClasses) -> bool:
    return isinstance(classes, LabelClasses) and classes.rule == "latest"


def _by_last_labels(rule: WindowRule) -> WindowRule:
    """Return the rule in which the class of Label("each") is the label of the last row, and not the latest label."""
    kinds = (
        replace(each, rows=Rows(each.rows.last), rule=None)
        if isinstance(each, LabelClasses) and _takes_latest(each)
        else each
        for each in rule.row_classes
    )
    return replace(rule, row_classes=tuple(dict.fromkeys(kinds)))
