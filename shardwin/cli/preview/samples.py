"""A few windows of each class, as a dataset serves them, and their picture."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.cli.preview.first_epoch import FirstEpoch
from shardwin.corpus.corpus import Corpus
from shardwin.dataset import WindowDataset
from shardwin.errors import ShardwinError, listing
from shardwin.plan.balance import Balance
from shardwin.plan.strata import spelled
from shardwin.plan.window import Values, Window
from shardwin.util.display import plain_text

MOST_CLASSES = 12


@dataclass(frozen=True)
class SampledWindow:
    """One window of a sample. `x` is (rows, columns)."""

    series: str
    start: int
    x: NDArray[Any]
    y: NDArray[Any] | None


@dataclass(frozen=True)
class ClassSample:
    """The sampled windows of one class.

    `label` is that of a class or a stratum, and None without any. An epoch has `kept` windows of it.
    """

    label: Any
    kept: int
    windows: list[SampledWindow]


def sample_classes(
    corpus: Corpus, keywords: dict[str, Any], count: int, wanted: Sequence[str] | None
) -> tuple[list[ClassSample], int]:
    """Return up to `count` windows of each wanted class, by default of the rarest, and how many classes are left out.

    `keywords` are those of the dataset. Only the sampled windows are read.
    """
    keywords = keywords | {"shuffle": "global", "batch_size": 1, "drop_last": False, "info": True}
    with WindowDataset(corpus, **keywords) as data:
        counts = data.counts()
    served = [index for index, kept in enumerate(counts.kept) if kept]
    chosen = sorted(sorted(served, key=counts.available.__getitem__)[:MOST_CLASSES])
    if wanted is not None:
        indexes = {spelled(counts.classes[index]): index for index in served}
        if unknown := [name for name in wanted if name not in indexes]:
            raise ShardwinError(
                f"--classes names {listing(unknown)}, of which an epoch has no window. It has {listing(indexes)}."
            )
        chosen = [indexes[name] for name in wanted]
    if counts.classes != [None]:
        shares = dict.fromkeys(counts.classes, 0.0)
        for index in chosen:
            shares[counts.classes[index]] = min(count / counts.available[index], 1)
        keywords["balance"] = Balance(keep=shares, by=keywords["balance"].by)
    samples = {index: ClassSample(counts.classes[index], counts.kept[index], []) for index in chosen}
    with WindowDataset(corpus, **keywords) as data:
        snapshot = corpus._view.snapshot
        first = FirstEpoch(data._pipeline.planner, 1)
        rows, strata, _ = first.find(first.draws(0, min(count * len(chosen), first.windows)))
        anchors = rows + first.planner.rule.geometry.anchor
        for row, series, index in zip(rows.tolist(), snapshot.series_at(anchors), strata, strict=True):
            start = row - int(snapshot.series_starts[series])
            x, *targets, _ = data.lookup(snapshot.series_names[series], start)
            y = targets[0].numpy() if targets else None
            samples[index].windows.append(
                SampledWindow(snapshot.series_names[series], start, x.double().numpy(), y)
            )
    return list(samples.values()), 0 if wanted else len(served) - len(chosen)


def draw_samples(
    samples: list[ClassSample], left_out: int, window: Window, names: list[str], shown: list[int]
) -> Any:
    """Draw a row of panels for each class. `names` are the columns of `x`, of which the `shown` ones are drawn."""
    from matplotlib.figure import Figure

    across = max(len(sample.windows) for sample in samples)
    figure = Figure((max(2.6 * across + 1, 7), 1.7 * len(samples) + 1), layout="constrained")
    grid = figure.subplots(len(samples), across, sharex=True, sharey=True, squeeze=False)
    steps = np.arange(window.length) * window.dilation
    for sample, row in zip(samples, grid, strict=True):
        label = "all" if sample.label is None else plain_text(spelled(sample.label), 18)
        row[0].set_ylabel(f"{label}\n{sample.kept:,} an epoch")
        for axes, each in zip(row, sample.windows, strict=False):
            lines = axes.plot(steps, each.x[:, shown], linewidth=0.8, marker="." * (len(steps) < 20))
            axes.set_title(f"{plain_text(each.series, 22)}, row {each.start:,}", fontsize="small")
            if isinstance(window.target, Values) and each.y is not None:
                _draw_values(axes, window.target, each.y, steps, [names[column] for column in shown])
        for axes in row[len(sample.windows) :]:
            axes.set_facecolor("0.93")
    keys = [f" {plain_text(names[column], 24)}" for column in shown]
    figure.legend(lines, keys, loc="outside lower center", ncols=4, frameon=False)
    notes = [f"Windows of {window.length:,} rows"]
    if len(shown) < len(names):
        notes.append(f"{len(shown)} of {len(names):,} columns (--columns picks others)")
    if left_out:
        notes.append(f"{left_out:,} commoner classes are not shown (--classes picks others)")
    figure.suptitle("; ".join(notes), x=0.01, ha="left", fontsize="medium", wrap=True)
    return figure


def _draw_values(axes: Any, target: Values, y: NDArray[Any], steps: NDArray[Any], drawn: list[str]) -> None:
    """Dots at the target's rows, in the colour of their column if that is drawn, and else black."""
    y = np.atleast_2d(y)
    rows = target.ahead + (steps if target.steps == "each" else steps[-1] + np.arange(len(y)))
    for name, values in zip_longest(target.columns or (), y.T):
        axes.plot(
            rows, values, ".", markersize=3, color=f"C{drawn.index(name)}" if name in drawn else "black"
        )
