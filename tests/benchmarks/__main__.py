"""Run the benchmarks, each beside its peers: python -m tests.benchmarks FOLDER [SUITE ...]

FOLDER keeps the generated corpora for the next run. All suites together need about 90 GB there.
"""

import argparse
import json
from pathlib import Path

from tests.benchmarks import beyond_cache, growth, orders, overlap, scale, shuffle_quality, throughput

SUITES = {
    "reference": throughput.reference,
    "beyond-cache": beyond_cache.measure,
    "narrow": throughput.narrow,
    "workloads": throughput.other_workloads,
    "overlap": lambda folder: overlap.measure(folder).items(),
    "orders": orders.measure,
    "shuffle": lambda folder: shuffle_quality.measure().items(),
    "scale": lambda folder: scale.measure(folder).items(),
    "growth": growth.measure,
    "beyond-ram": lambda folder: scale.beyond_ram(folder).items(),
}


def plot(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    rates = {name: rate for name, rate in results.items() if isinstance(rate, dict) and name != "The limit"}
    figure, axes = pyplot.subplots(figsize=(9, 4.5), layout="constrained")
    for shift, cache, colour in ((-0.2, "cold", "#4477aa"), (0.2, "warm", "#ee8866")):
        widths = [rate[cache] for rate in rates.values()]
        bars = axes.barh(
            [i + shift for i in range(len(rates))], widths, 0.4, color=colour, label=f"{cache} cache"
        )
        axes.bar_label(bars, [f"{width:,}" for width in widths], padding=3, fontsize=8)
    axes.set_yticks(range(len(rates)), list(rates))
    axes.set_xlabel("windows of 512 x 200 per second")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}")
    for suite in options.suites or SUITES:
        print(f"# {suite}", flush=True)
        results = {}
        for name, result in SUITES[suite](options.folder.resolve()):
            results[name] = result
            print(f"{name}: {json.dumps(result)}", flush=True)
        if suite == "reference":
            plot(results, options.folder / "throughput.png")


if __name__ == "__main__":
    main()
