"""Windows by naive slicing, one at a time, sharing no code with the package."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

import shardwin as sw


@dataclass
class Series:
    x: np.ndarray
    labels: np.ndarray
    time: np.ndarray
    targets: np.ndarray
    mask: np.ndarray


def stretches(time, first, stop, max_gap):
    cuts = [
        row for row in range(first + 1, stop) if max_gap is not None and time[row] - time[row - 1] > max_gap
    ]
    return zip([first, *cuts], [*cuts, stop], strict=True)


def label_of(labels, rows, target):
    """The class and `y`, or None if the rows lie outside."""
    seen = [int(labels[row]) for row in rows]
    known = [label for label in seen if label >= 0] or [-1]
    if target.at == "majority":
        label = max(known, key=lambda label: (known.count(label), label))
    else:
        label = max(known) if target.at == "max" else seen[-1]
    return label, np.array([-100 if n < 0 else n for n in seen]) if target.at == "each" else np.array(label)


def target_rows(rows, target):
    if isinstance(target, sw.Label):
        one = {"last": rows[-1], "first": rows[0], "center": rows[len(rows) // 2]}.get(target.at)
        return [row + target.ahead for row in (rows if one is None else [one])]
    if target is None:
        return []
    if target.steps == "each":
        return [row + target.ahead for row in rows]
    return [rows[-1] + target.ahead + step for step in range(target.steps or 1)]


def lay_out(rows, layout):
    return {"time": rows, "channels": rows.T, "flat": rows.ravel(), "image": rows[..., None]}[layout]


def all_windows(data, view, window):
    """{(series, start): fields} of every usable window of `view`, and the classes of those with a NaN."""
    windows, spoilt, target = {}, Counter(), window.target
    columns = [int(name[1:]) for name in view.columns]
    for seen in view.series:
        series = data[seen.index]
        for first, stop in stretches(series.time, seen.start, seen.start + seen.rows, window.max_gap):
            for start in range(first + (-first % window.stride if window.offset else 0), stop, window.stride):
                rows = [start + step * window.dilation for step in range(window.length)]
                later = target_rows(rows, target)
                if max(rows + later) >= stop:
                    continue
                x, label, y, mask = series.x[rows][:, columns], 0, None, series.mask[rows]
                if isinstance(target, sw.Label):
                    label, y = label_of(series.labels, later, target)
                elif target is not None:
                    names = target.columns or ["t0", "t1"]
                    y = np.stack(
                        [(series.x if n[0] == "c" else series.targets)[later, int(n[1:])] for n in names], 1
                    )
                    y = y if target.steps else y[0]
                if label < 0:
                    continue
                bad_x, bad_y = not np.isfinite(x).all(), y is not None and not np.isfinite(y).all()
                if {"keep": False, "mask": bad_y}.get(window.nan, bad_x or bad_y):
                    spoilt[label] += 1
                    continue
                if window.nan == "mask":
                    mask, x = (
                        lay_out(np.isfinite(x) & mask[:, None], window.layout),
                        np.where(np.isfinite(x), x, 0),
                    )
                fields = {"x": lay_out(x, window.layout), "y": y, "mask": mask, "time": series.time[rows[-1]]}
                windows[seen.index, start] = fields | {"class": label}
    return windows, spoilt


def keys_of(batches):
    """(series, start) of every window, in order, from batches with info."""
    return [
        key for *_, info in batches for key in zip(info.series.tolist(), info.start.tolist(), strict=True)
    ]
