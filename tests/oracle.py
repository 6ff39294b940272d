"""Windows by naive slicing, one at a time, sharing no code with the package."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import shardwin as sw


@dataclass
class Series:
    x: np.ndarray
    labels: np.ndarray
    time: np.ndarray
    targets: np.ndarray
    mask: np.ndarray
    metadata: dict = field(default_factory=dict)

    def column(self, name):
        """Features are "c0" and so on, and targets "t0" or "target0"."""
        return (self.x if name[0] == "c" else self.targets)[:, int(name[-1])]


def stretches(time, first, stop, max_gap):
    cuts = [
        row for row in range(first + 1, stop) if max_gap is not None and time[row] - time[row - 1] > max_gap
    ]
    return zip([first, *cuts], [*cuts, stop], strict=True)


def target_rows(rows, target):
    if isinstance(target, sw.Label):
        one = {"last": rows[-1], "first": rows[0], "center": rows[len(rows) // 2]}.get(target.at)
        return [row + target.ahead for row in (rows if one is None else [one])]
    if isinstance(target, sw.Bins):
        return [rows[-1] + target.ahead]
    if not isinstance(target, sw.Values | sw.Times):
        return []
    if target.steps == "each":
        return [row + target.ahead for row in rows]
    return [rows[-1] + target.ahead + step for step in range(target.steps or 1)]


def scored_rows(rows, targets):
    """Those that may not lie in the context. Rows that are repeated for a decoder count only if there is no other."""
    scored, repeated = [], []
    for target in targets:
        for row in target_rows(rows, target) if isinstance(target, sw.Label | sw.Values) else ():
            overlaps = isinstance(target, sw.Values) and target.allow_overlap and target.steps != "each"
            (repeated if overlaps and row <= rows[-1] else scored).append(row)
    return scored or repeated or rows[-1:]


def lay_out(rows, layout):
    return {"time": rows, "channels": rows.T, "flat": rows.ravel(), "image": rows[..., None]}[layout]


def scaled(values, stats, names, series):
    if stats is None:
        return values
    places = [stats.columns.index(name) for name in names]
    mean, std = np.array([stats.mean, stats.std])[..., places]
    if stats.series:
        row = list(stats.series).index(series)
        mean, std = mean[row], std[row]
    return (values - mean) / np.where(std == 0, 1, std)


@dataclass
class Cut:
    """The window at `rows` of a series, whose real rows begin at `floor`."""

    series: Series
    name: str
    rows: list
    floor: int

    def take(self, values, rows, blank=0):
        return np.array(
            [values[row] if row >= self.floor else np.full_like(values[0], blank) for row in rows]
        )

    def numbers(self, names, rows, stats):
        """The scaled values, and which are real."""
        real = np.array(rows)[:, None] >= self.floor
        values = np.stack([self.series.column(name)[np.maximum(rows, 0)] for name in names], 1)
        return np.where(real, scaled(values, stats, names, self.name), 0), real

    def stratum(self, key):
        """None if it has none, and -100 for a missing label that is kept."""
        if isinstance(key, str):
            return self.name if key == "series" else self.series.metadata[key]
        rows = target_rows(self.rows, key)
        if isinstance(key, sw.Bins):
            value = self.series.column(key.column)[rows[0]]
            return sum(float(value) >= edge for edge in key.edges) if np.isfinite(value) else None
        seen = self.take(self.series.labels, rows, -1).tolist()
        known = [label for label in seen if label >= 0] or [-1]
        if key.at == "majority":
            label = max(known, key=lambda label: (known.count(label), label))
        else:
            label = max(known) if key.at == "max" else known[-1]
        return label if label >= 0 else -100 if key.missing == "keep" else None

    def output(self, target):
        rows = target_rows(self.rows, target)
        if isinstance(target, sw.Static):
            return np.array([self.series.metadata[column] for column in target.columns])
        if isinstance(target, sw.Label):
            each = self.take(self.series.labels, rows, -1)
            return np.where(each < 0, -100, each) if target.at == "each" else np.array(self.stratum(target))
        steps = slice(None) if target.steps else 0
        if isinstance(target, sw.Times):
            return self.take(self.series.time, rows)[steps]
        prefix = "target" if target.normalize and "target0" in target.normalize.columns else "t"
        values, real = self.numbers(target.columns or [f"{prefix}0", f"{prefix}1"], rows, target.normalize)
        if not target.nan:
            return values[steps]
        return np.where(np.isfinite(values), values, 0)[steps], (np.isfinite(values) & real)[steps]


def cuts(data, view, window, targets, by, context):
    """Every window that fits into the view."""
    shape = [step * window.dilation for step in range(window.length)]
    last = max(shape + [row for each in (*targets, *by) for row in target_rows(shape, each)])
    scored = min(scored_rows(shape, targets))
    parents = {seen.index: seen.ranges for seen in (context or view).series}
    for seen in view.series:
        series = data[seen.index]
        for own in seen.ranges:
            earliest = next(rows.start for rows in parents[seen.index] if own.start in rows)
            for floor, stop in stretches(series.time, earliest, own.stop, window.max_gap):
                fitting = [
                    start
                    for start in range(floor - shape[-1], stop - last)
                    if sum(start + row >= floor for row in shape) >= (window.min_length or window.length)
                    and (floor >= own.start or start + scored >= own.start)
                ]
                origin = 0 if window.offset == "series" else min(fitting, default=0)
                last_too = fitting[-1:] if window.cover else []
                for start in (s for s in fitting if (s - origin) % window.stride == 0 or s in last_too):
                    yield seen.index, Cut(series, seen.name, [start + row for row in shape], floor)


def all_windows(data, view, window, by=(), context=None, normalize=None):
    """{(series, start): fields} of every usable window of `view`, and the strata of those with a NaN.

    `context` is the view that it was split from, if `x` may reach back into that.
    """
    windows, spoilt = {}, Counter()
    several = isinstance(window.target, dict)
    targets = window.target if several else {"y": window.target} if window.target else {}
    labels = [each for each in targets.values() if isinstance(each, sw.Label)]
    by = by or labels[:1]
    for index, cut in cuts(data, view, window, targets.values(), by, context):
        stratum = tuple(cut.stratum(key) for key in by)
        if None in stratum or None in map(cut.stratum, labels):
            continue
        stratum = tuple(None if each == -100 else each for each in stratum)
        stratum = stratum if len(by) > 1 else stratum[0] if by else None
        x, real = cut.numbers(view.columns, cut.rows, normalize)
        y = {key: cut.output(each) for key, each in targets.items()}
        bad_x, bad_y = not np.isfinite(x).all(), not all(np.isfinite(each).all() for each in y.values())
        if {"keep": False, "mask": bad_y}.get(window.nan, bad_x or bad_y):
            spoilt[stratum] += 1
            continue
        mask = cut.take(cut.series.mask, cut.rows)
        if window.nan == "mask":
            mask = lay_out(np.isfinite(x) & mask[:, None] & real, window.layout)
            x = np.where(np.isfinite(x), x, 0)
        windows[index, cut.rows[0]] = {
            "x": lay_out(x, window.layout),
            "y": y if several else y.get("y"),
            "mask": mask,
            "time": cut.series.time[cut.rows[-1]],
            "class": stratum,
            "label": listed_label(cut, labels),
        }
    return windows, spoilt


def listed_label(cut, labels):
    """The label that `windows()` gives."""
    label = cut.stratum(labels[0] if labels else sw.Label())
    return -100 if label is None else label


def cross_sections(windows):
    """The keys of the windows that end at each time, in turn."""
    times = sorted({fields["time"] for fields in windows.values()})
    return [[key for key in sorted(windows) if windows[key]["time"] == time] for time in times]


def assert_streams(batches, stride, longest=None):
    """Each window of one rank's batches follows the one at its index in the batch before, unless it is a reset."""
    before, lengths = [], {}
    for batch in batches:
        keys = keys_of([batch])
        for index, ((series, start), reset) in enumerate(zip(keys, batch[-1].reset.tolist(), strict=True)):
            assert reset or before[index] == (series, start - stride)
            lengths[index] = 1 if reset else lengths[index] + 1
        assert not before or len(keys) <= len(before)
        assert max(lengths.values()) <= (longest or np.inf)
        before = keys


def keys_of(batches):
    """(series, start) of every window, in order, from batches with info."""
    return [
        key for *_, info in batches for key in zip(info.series.tolist(), info.start.tolist(), strict=True)
    ]


def assert_equal(got, expected, exact=True):
    """Between a list of batches' tensors, dicts or pairs, and a list of each window's."""
    if isinstance(expected[0], dict | tuple):
        assert len(got[0]) == len(expected[0]) and (
            not isinstance(got[0], dict) or list(got[0]) == list(expected[0])
        )
        for key in expected[0] if isinstance(expected[0], dict) else range(2):
            assert_equal([each[key] for each in got], [each[key] for each in expected], exact)
        return
    got, expected = np.concatenate([each.numpy() for each in got]), np.array(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0 if exact else 1e-5, atol=0 if exact else 1e-5)


def assert_batches(batches, expected, exact=True):
    """Every tensor of batches with info."""
    if not (fields := [expected[key] for key in keys_of(batches)]):
        return
    for place, name in enumerate("xy"[: len(batches[0]) - 1]):
        assert_equal([batch[place] for batch in batches], [each[name] for each in fields], exact)
    for name in ("mask", "time"):
        assert_equal([getattr(batch[-1], name) for batch in batches], [each[name] for each in fields])
