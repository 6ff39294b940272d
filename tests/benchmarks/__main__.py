"""Run the benchmarks, each beside its peers: python -m tests.benchmarks FOLDER [SUITE ...]

FOLDER keeps the generated corpora for the next run. The variable SHARDWIN_GB sets the size of the reference corpus,
by default 1.6. Two copies of it are kept, and `reference` makes a third for a while. `workloads` and `narrow`
each keep two copies of another corpus, and `beyond-ram` needs 30 GB or more.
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
    predictions,
    samplers,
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
    "rows-route": lambda folder: [("batch bytes / bytes sent", overlap.rows_route_saving(folder))],
    "orders": orders.measure,
    "outputs": outputs.measure,
    "predictions": predictions.measure,
    "samplers": samplers.measure,
    "shuffle": lambda folder: shuffle_quality.measure().items(),
    "scale": lambda folder: scale.measure(folder).items(),
    "full-size": full_size.measure,
    "growth": growth.measure,
    "beyond-ram": lambda folder: scale.beyond_ram(folder).items(),
}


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
        for name, result in SUITES[suite](options.folder.resolve()):
            print(f"{name}: {json.dumps(result)}", flush=True)


if __name__ == "__main__":
    main()
