"""Draw docs/windows.png from the rows that the loader really gives."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

import shardwin as sw

ROWS, START = 14, 2
INPUT, TARGET, UNUSED = "#9ecae1", "#d94801", "#eeeeee"
WINDOWS = {
    "Window(5)": sw.Window(5),
    "Window(5, dilation=2)": sw.Window(5, dilation=2),
    'Label("first")': sw.Window(5, target=sw.Label("first")),
    'Label("center")': sw.Window(5, target=sw.Label("center")),
    "Label(ahead=3)": sw.Window(5, target=sw.Label(ahead=3)),
    'Label("each"); "max" and "majority" pool these': sw.Window(5, target=sw.Label("each")),
    "Values(ahead=0)": sw.Window(5, target=sw.Values(ahead=0)),
    "Values(ahead=1, steps=3)": sw.Window(5, target=sw.Values(ahead=1, steps=3)),
    'Values(ahead=1, steps="each")': sw.Window(5, target=sw.Values(ahead=1, steps="each")),
}

rows = np.arange(ROWS)
corpus = sw.from_arrays(rows, labels=rows.copy(), targets=rows.copy())
figure = Figure((8.6, 3.7), layout="constrained")
axes = figure.add_subplot(xticks=rows, xlabel=f"Row of the series; each window starts at {START}")
for line, window in enumerate(WINDOWS.values()):
    x, y = (tensor.flatten().numpy() for tensor in sw.WindowDataset(corpus, window, 1).lookup(0, START))
    axes.barh(line, 0.9, 0.75, rows - 0.45, color=np.where(np.isin(rows, x), INPUT, UNUSED))
    axes.plot(y, np.full(len(y), line), "o", color=TARGET)
axes.set_yticks(range(len(WINDOWS)), WINDOWS, family="monospace", size=9)
axes.set(xlim=(-0.5, ROWS - 0.5), ylim=(len(WINDOWS) - 0.5, -0.5), frame_on=False)
axes.tick_params(length=0)
keys = [Patch(color=INPUT), axes.lines[0]]
figure.legend(keys, ["rows of x", "rows of y"], loc="outside upper right", ncols=2, frameon=False)
figure.savefig(Path(__file__).parents[1] / "docs" / "windows.png", dpi=100)
