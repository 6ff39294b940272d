"""Finding the pipeline on which a state gives the unbroken run, or the error that says why there is none.

When a store has changed, the dataset that loads a state goes back to the state's version. The script's other datasets
and figures do not: they come from the version that it opened. So the dataset may go back only if both versions agree
on all that it shares with those: the split, the statistics, the metadata and the class ids.
"""

from collections.abc import Iterator

import numpy as np

from shardwin.corpus.stats import Stats
from shardwin.corpus.view import View
from shardwin.engine.pipeline import Pipeline
from shardwin.errors import ShardwinError, printable
from shardwin.plan.window import Label, Values
from shardwin.store.read.snapshot import Snapshot
from shardwin.training.identity import differences
from shardwin.training.state import State
from shardwin.util.arithmetic import Ints, joined, offsets

_START_ANEW = "leave the state out and start a new pass with set_epoch"


def pipeline_for(state: State, opened: Pipeline) -> Pipeline:
    """Return the pipeline that has the state's identity. `opened` is on the version that the caller opened.

    The same data may have another version number, as when it was ingested again on another machine.
    """
    position = state.position
    pipeline = opened.at(None, position.each_by_last)
    is_alike = not _differences(state, pipeline)
    if is_alike and (state.knows_values or not pipeline.spec.statics):
        return pipeline
    try:
        saved = pipeline.at(position.version, position.each_by_last)
    except ShardwinError as error:
        if is_alike:
            return pipeline
        raise _unlike(_differences(state, pipeline), f" {error}") from error
    found = _differences(state, saved)
    if found and is_alike:
        return pipeline
    reopening = _reopening(state, opened.planner.view)
    if found:
        raise _unlike(
            found, reopening and f" The store has changed since. To resume, open it with {reopening}."
        )
    if saved is not pipeline and (change := next(_changes(state, saved, opened), None)):
        raise ShardwinError(
            f"The store has changed since the state was saved, and {change}. To resume, open it with {reopening}. "
            f"To train on the store as it is now, {_START_ANEW}."
        )
    return saved


def _differences(state: State, pipeline: Pipeline) -> str:
    known = pipeline.identity if state.knows_values else pipeline.identity_of_windows
    return differences(state.identity, known)


def _unlike(found: str, hint: str) -> ShardwinError:
    return ShardwinError(
        f"The state is of other data or other rules: {found}. Make the dataset as it was, or {_START_ANEW}.{hint}"
    )


def _reopening(state: State, view: View) -> str:
    """Return the calls that open the stores whose versions are not the state's."""
    versions = state.members or [state.position.version]
    calls = (
        printable(f"sw.open({source.storage.url!r}, version={version})")
        for source, version in zip(view.sources, versions, strict=False)
        if source.storage and version not in (None, source.version)
    )
    return " and ".join(dict.fromkeys(calls))


def _changes(state: State, saved: Pipeline, opened: Pipeline) -> Iterator[str]:
    """Yield what the script now has otherwise than the run that saved the state."""
    before, now = saved.planner.view, opened.planner.view
    names = {name: position for position, name in enumerate(now.snapshot.series_names)}
    matches = np.array([names.get(name, -1) for name in before.snapshot.series_names])
    if not _same_split(before, now, matches):
        yield "the split now puts other rows on each side, so that validation could hold rows that were trained on"
    series = np.intersect1d(before.spans.distinct_series, np.flatnonzero(np.isin(matches, now.spans.series)))
    for name, table in saved.spec.statics.items():
        today = opened.spec.statics[name][opened.spec.series_indexes[matches[series]]]
        if not np.array_equal(table[saved.spec.series_indexes[series]], today):
            yield "the metadata that Static serves has other values"
    targets = saved.planner.rule.targets.values()
    for label in (each for each in targets if isinstance(each, Label)):
        classes = (view.snapshot.label_set(label.name).classes for view in (before, now))
        if any(old != new for old, new in zip(*classes, strict=False)):
            yield "the classes have other ids"
    used = [opened.options.normalize, *(each.normalize for each in targets if isinstance(each, Values))]
    if not state.knows_values and any(
        _counts(each, now) and not _counts(each, before) for each in used if each
    ):
        yield "the statistics are of the rows that it has now"


def _same_split(before: View, now: View, matches: Ints) -> bool:
    """Whether the rows that both versions have are in both views or in neither.

    `matches` has the position that each of the earlier version's series has now, or -1.
    """
    old, new = before.snapshot, now.snapshot
    if all(view.spans.lengths.sum() == view.snapshot.part_starts[-1] for view in (before, now)):
        return True
    kept = np.flatnonzero(matches >= 0)
    if len(kept) < min(len(old.series_names), len(new.series_names)):
        return False  # The series may have been renamed, and then nothing says which rows are which.
    lengths = np.diff(old.series_starts)
    cuts_series = (np.diff(before.spans.rows_before(old.series_starts)) % np.maximum(lengths, 1)).any()
    if cuts_series and new.manifest and new.manifest.schema.joined and not _parts(old) <= _parts(new):
        return False  # A piece has gone, and the rows after it have moved up.
    shared = np.minimum(lengths[kept], np.diff(new.series_starts)[matches[kept]])
    return np.array_equal(_rows_in_view(before, kept, shared), _rows_in_view(now, matches[kept], shared))


def _parts(snapshot: Snapshot) -> set[str]:
    return {index.path for index in snapshot.indexes}


def _rows_in_view(view: View, series: Ints, rows: Ints) -> Ints:
    """Lay the first `rows` of some series end to end, and return the starts and stops of those in view."""
    spans = view.spans
    indexes = np.full(len(view.snapshot.series_names), -1)
    indexes[series] = np.arange(len(series))
    spans = spans.take(indexes[spans.series] >= 0)
    own = indexes[spans.series]
    inside = np.stack([spans.starts, spans.stops]) - view.snapshot.series_starts[spans.series]
    starts, stops = np.minimum(inside, rows[own]) + offsets(rows)[own]
    order = starts.argsort()
    order = order[(starts < stops)[order]]
    return np.stack(joined(starts[order], stops[order]))


def _counts(stats: Stats, view: View) -> bool:
    """Whether statistics of all series count just the rows of the view, or of its store."""
    rows = view.spans.lengths.sum(), view.snapshot.part_starts[-1]
    return stats.series is None and stats.count.max() in rows
