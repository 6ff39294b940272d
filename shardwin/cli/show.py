"""Draw a few windows of each class, as the model will get them. Only those windows are read."""

import argparse
import json
from dataclasses import replace

from shardwin.cli.flags import add_several
from shardwin.cli.windows import add_dataset_flags, dataset_of
from shardwin.corpus.drawing import MOST_COLUMNS
from shardwin.corpus.keys import find_names
from shardwin.errors import ShardwinError, printable, whole_number
from shardwin.plan.window import Values

EXAMPLE = """\
shardwin show corpus.zarr --window 512 --normalize
shardwin show corpus.zarr --window 64 --columns load heat --classes fault --per-class 6 -o faults.png"""

_MOST_PER_CLASS = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_flags(parser)
    group = parser.add_argument_group("the picture")
    group.add_argument("-o", "--output", default="windows.png", metavar="FILE", help="default: windows.png")
    group.add_argument("--per-class", type=int, default=4, metavar="N", help="windows of each (default: 4)")
    add_several(group, "--classes", "LABEL", "the classes to draw (default: the 12 rarest)")
    add_several(group, "--columns", "COLUMN", f"the columns to draw (default: the first {MOST_COLUMNS})")
    group.add_argument(
        "--normalize", action="store_true", help="scale x and values by the store's statistics"
    )


def run(arguments: argparse.Namespace) -> None:
    from shardwin.cli.preview.plot import check_plot, save_figure
    from shardwin.cli.preview.samples import draw_samples, sample_classes

    check_plot("--output", arguments.output)
    if whole_number("--per-class", arguments.per_class, 1) > _MOST_PER_CLASS:
        raise ShardwinError(f"--per-class is at most {_MOST_PER_CLASS}. Another --seed draws other windows.")
    corpus, keywords = dataset_of(arguments)
    names = corpus.columns
    shown = find_names("column", arguments.columns or names[:MOST_COLUMNS], names)
    keywords |= {"dtype": arguments.dtype, "normalize": corpus.stats() if arguments.normalize else None}
    window = keywords["window"]
    if arguments.normalize and isinstance(window.target, Values):
        stats = corpus.stats(columns=window.target.columns or corpus._view.snapshot.schema.targets)
        keywords["window"] = replace(window, target=replace(window.target, normalize=stats))
    samples, left_out = sample_classes(corpus, keywords, arguments.per_class, arguments.classes)
    save_figure(
        draw_samples(samples, left_out, keywords["window"], names, shown), "--output", arguments.output
    )
    drawn = [
        {"label": sample.label, "series": window.series, "start": window.start}
        for sample in samples
        for window in sample.windows
    ]
    print(json.dumps(drawn, indent=2) if arguments.json else f"Drew {printable(arguments.output)}.")
