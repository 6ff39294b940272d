"""Run the benchmarks, each beside its peers: python -m tests.benchmarks FOLDER [SUITE ...]

FOLDER keeps the generated corpora for the next run. The variable SHARDWIN_GB sets the size of the reference corpus,
by default 1.6. Two copies of it are kept, and `reference` makes a third for a while. `workloads` and `narrow` each keep two
copies of another corpus, and `beyond-ram` needs 30 GB or more.
"""

import argparse
import json
from pathlib import Path

from tests.benchmarks import (
    beyond_cache,
    full_size,
    growth,
    orders,
    outputs,
    overlap,
    scale,
    shuffle_quality,
    throughput,
)

SUITES = {
    "reference": throughput.reference,
    "beyond-cache": beyond_cache.measure,
    "narrow": throughput.narrow,
    "workloads": throughput.other_workloads,
    "overlap": lambda folder: overlap.measure(folder).items(),
    "orders": orders.measure,
    "outputs": outputs.measure,
    "shuffle": lambda folder: shuffle_quality.measure().items(),
    "scale": lambda folder: scale.measure(folder).items(),
    "full-size": full_size.measure,
    "growth": growth.measure,
    "beyond-ram": lambda folder: scale.beyond_ram(folder).items(),
}


def plot(results, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    rates = dict(
        sorted(((n, r) for n, r in results.items() if isinstance(r, int)), key=lambda item: -item[1])
    )
    figure, axes = pyplot.subplots(figsize=(9, 4), layout="constrained")
    bars = axes.barh(range(len(rates)), list(rates.values()), color="#4477aa")
    axes.bar_label(bars, [f"{rate:,}" for rate in rates.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rates)), list(rates))
    axes.set_xlabel("windows of 512 x 200 per second, from the page cache")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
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
