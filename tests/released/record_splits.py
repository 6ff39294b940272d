"""Record the splits that release 73a3235 gives: `python -m tests.released.record_splits FOLDER`, with it installed.

Users hold such stores, so a folder that has been recorded is never updated to fit later code.
"""

import json
import sys
import tempfile
import warnings
from pathlib import Path

import shardwin as sw
from shardwin.ingest import gc, ingest, remove

STORES = ("files", "ids", "joined")


def write_file(folder, number, ids):
    rows = [f"{each},{ord(each) % 5},{4 * number + row}" for each in ids for row in range(4)]
    Path(folder).mkdir(exist_ok=True)
    Path(folder, f"{number}.csv").write_text("\n".join(["id,site,v", *rows]))
    return Path(folder, f"{number}.csv")


def write_stores(folder):
    """Each store has had an append and a removal, after which that release numbered its series anew."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    with tempfile.TemporaryDirectory() as raw:
        for name, options, ids_of in (
            ("files", {}, lambda number: letters[2 * number : 2 * number + 2]),
            ("ids", {}, lambda number: letters[: 3 + number]),
            ("joined", {"join_series": True}, lambda number: letters[: 3 + number]),
        ):
            sites = {"id": list(letters), "site": [ord(each) % 5 for each in letters]}
            for numbers in (range(5), range(5, 8)):
                files = [write_file(f"{raw}/{name}", number, ids_of(number)) for number in numbers]
                ingest(files, folder / name, series="id", features="v", metadata=sites, quiet=True, **options)
            remove(folder / name, "2.csv", quiet=True)
            gc(folder / name, 1, quiet=True)


def views(folder):
    files, ids, joined = (sw.open(folder / name) for name in STORES)
    return {
        "files": files,
        "ids": ids,
        "joined": joined,
        "selected": files.select(series=[each for each in files.series if each.metadata["site"] != 1]),
        "nested": files.split(0.75, 0.25, by="series")[0],
        "concat": sw.concat({"a": files, "b": joined}),
    }


def sides(corpus, **how):
    """The names and numbers on each side of a split, and in each fold."""
    found = [*corpus.split(0.6, 0.4, **how), *(val for _, val in corpus.kfold(3, **how))]
    return [{each.name: each.index for each in view.series} for view in found]


def main(folder):
    warnings.simplefilter("ignore")
    write_stores(folder)
    ways = [{"by": "series"}, {"by": "series", "seed": 3}, {"group": "id"}, {"group": "site", "seed": 1}]
    results = [[name, how, sides(view, **how)] for name, view in views(folder).items() for how in ways]
    (folder / "splits.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
