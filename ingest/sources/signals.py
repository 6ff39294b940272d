"""What EDF files and WFDB records share: signals that may differ in rate, and annotations of stretches of time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import array_table
from shardwin.ingest.sources.lazy import Array, keyed
from shardwin.ingest.sources.table import (
    CellError,
    SourceError,
    SourceTable,
    first_true,
    name_key,
    position_in,
)

_READ = ("features", "targets", "mask", "label", "time", "series")


def signals_table(
    names: Sequence[str | None], arrays: Sequence[Array], rates: Sequence[float], options: Options
) -> SourceTable:
    """Return a table of the signals that have one rate: that of all, or of those that the flags choose."""
    signals = keyed(names, arrays)
    keys = list(signals)
    rate = rates[0]
    if len(set(rates)) > 1:
        rate = _chosen_rate([options.renamed(key) for key in keys], rates, options)
    table = array_table(
        {key: signals[key] for key, own in zip(keys, rates, strict=True) if own == rate}, options
    )
    table.left_out += [each for each in options.names_in("drop") if name_key(each) in map(name_key, keys)]
    table.set_rate(rate)
    return table


def _chosen_rate(names: Sequence[str], rates: Sequence[float], options: Options) -> float:
    keys = list(map(name_key, names))
    by_rate = defaultdict(list)
    for name, rate in zip(names, rates, strict=True):
        by_rate[rate].append(name)
    stated = " and ".join(f"{listing(some, 4)} at {rate:g} Hz" for rate, some in by_rate.items())

    def indexes(*settings: str) -> set[int]:
        found = {keys.index(name_key(each)) for each in options.names_in(*settings) if name_key(each) in keys}
        for each in options.names_in(*settings):
            position = None if name_key(each) in keys else position_in(each, len(keys))
            # The table has only the signals of one rate, so a position counts alike only up to the first of another.
            if (
                position is not None
                and len(set(rates[position:] if int(each) < 0 else rates[: position + 1])) > 1
            ):
                raise SourceError(
                    f"it has signals of several rates: {stated}. Choose them by name, not by position."
                )
            found |= {position} if position is not None else set()
        return found

    named = indexes(*_READ)
    chosen = named if options.features else named | set(range(len(keys))) - indexes("drop")
    if len({rates[index] for index in chosen}) > 1:
        raise SourceError(
            f"it has signals of several rates: {stated}. Choose those of one rate with --features or --drop, or "
            "resample them in a --reader."
        )
    if not chosen:
        raise SourceError(f"--features and --drop choose none of its signals: {stated}. Name some of them.")
    return rates[min(chosen)]


@dataclass(frozen=True)
class Annotations:
    """Stretches of a recording, each with a text. `starts` and `stops` are rows, and a stop is exclusive."""

    starts: NDArray[np.int64]
    stops: NDArray[np.int64]
    texts: Sequence[str]

    def of_rows(self, rows: range, meaning: Callable[[str], object]) -> tuple[list[str], NDArray[np.int32]]:
        """Return the different texts, and each row's index among them, which is -1 where none covers it.

        Two may overlap only if they have the same `meaning`. One whose meaning is None is left out.
        """
        codes = np.full(len(rows), -1, np.int32)
        found: dict[object, tuple[int, str]] = {}
        for index in np.flatnonzero((self.starts < rows.stop) & (self.stops > rows.start)).tolist():
            text = self.texts[index]
            if (label := meaning(text)) is None:
                continue
            code, _ = found.setdefault(label, (len(found), text))
            first = max(self.starts[index] - rows.start, 0)
            covered = codes[first : self.stops[index] - rows.start]
            if (clash := (covered != -1) & (covered != code)).any():
                problem = (
                    f"{text!r} overlaps another annotation here. Name the one to leave out in --unlabeled."
                )
                raise CellError(first + first_true(clash), problem)
            covered[:] = code
        return [text for _, text in found.values()], codes
