"""Show a store's series, rows, columns, class counts and size."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

from shardwin.cli.flags import add_storage_flag, storage_options
from shardwin.errors import listing, printable
from shardwin.io.opening import open_storage
from shardwin.store.overview import overview
from shardwin.store.schema import FORMAT_VERSION
from shardwin.util.units import format_bytes

EXAMPLE = "shardwin info corpus.zarr\nshardwin info corpus.zarr --json"

_SHOWN_CLASSES = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("store", metavar="STORE")
    parser.add_argument("--version", type=int, metavar="N", help="an earlier version of the store")
    parser.add_argument("--json", action="store_true", help="print everything, as JSON")
    add_storage_flag(parser)


def run(arguments: argparse.Namespace) -> None:
    facts = overview(open_storage(arguments.store, storage_options(arguments)), arguments.version)
    print(json.dumps(facts, indent=2) if arguments.json else "\n".join(map(printable, _lines(facts))))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    state = "" if facts["complete"] else ", incomplete: run its ingest again to finish it"
    yield f"Store     {facts['store']} (version {facts['version']}{state})"
    names = listing((series["name"] for series in facts["series"]), 5)
    yield f"Series    {len(facts['series']):,}{', joined across files' * facts['joined']}: {names}"
    yield from _metadata_lines([series.get("metadata", {}) for series in facts["series"]])
    yield f"Rows      {facts['rows']:,}"
    yield f"Columns   {len(facts['columns']):,} of {facts['dtype']}: {listing(facts['columns'])}"
    if facts["targets"]:
        yield f"Targets   {len(facts['targets']):,}: {listing(facts['targets'])}"
    for column in (column for column in facts["added_columns"] if column["unfilled_rows"]):
        rows = column["unfilled_rows"]
        yield f"Unfilled  {column['name']!r} in {rows:,} rows: run its `shardwin add-columns` again"
    if facts["units"]:
        stated = (f"{column}: {' or '.join(units)}" for column, units in facts["units"].items())
        yield f"Units     {listing(stated)}"
    if facts["rates"]:
        yield f"Rate      {' or '.join(f'{rate:g}' for rate in facts['rates'][:5])} Hz"
    if facts["mask_columns"]:
        yield f"Mask      {facts['mask_columns']} per row"
    if time := facts["time"]:
        zone = f" (shown in UTC; zone {time['zone']})" if time["zone"] else ""
        yield f"Time      {time['name']!r}: {time['first']} to {time['last']}{zone}"
    layout = f"parts: {facts['parts']:,}; chunks of {facts['chunk_rows']:,} rows; codec {facts['codec']}"
    yield f"Size      {format_bytes(facts['bytes'])} ({layout})"
    if facts["sources_in_place"]:
        yield f"In place  {format_bytes(facts['bytes_in_place'])} more, in sources: {facts['sources_in_place']:,}"
    advice = "; `shardwin upgrade` adds checksum tables" if facts["format"] < FORMAT_VERSION else ""
    yield f"Format    {facts['format']}{advice}"
    for labels in facts["label_sets"]:
        yield f"Labels    {labels['name']!r}"
        yield from _class_lines(labels, max(facts["rows"], 1))


def _metadata_lines(records: list[dict[str, Any]]) -> Iterator[str]:
    for index, column in enumerate(dict.fromkeys(column for record in records for column in record)):
        values = dict.fromkeys(record[column] for record in records if column in record)
        lacking = sum(column not in record for record in records)
        shown = f"{column!r}, {len(values):,} different: {listing(values, 5)}"
        yield f"{'' if index else 'Metadata':<10}{shown}" + f"; none for {lacking:,} series" * bool(lacking)


def _class_lines(labels: dict[str, Any], total: int) -> Iterator[str]:
    classes = enumerate(zip(labels["classes"], labels["class_counts"], strict=True))
    rows = [(f"{i:>6}  {name!r}", count) for i, (name, count) in classes if count]
    shown = rows[:_SHOWN_CLASSES] + [(f"{'':>6}  no label", labels["unlabeled"])] * bool(labels["unlabeled"])
    width = max((len(name) for name, _ in shown), default=0)
    for name, count in shown:
        yield f"    {name:<{width}}  {count:>14,} rows  {count / total:7.2%}"
    if len(rows) > _SHOWN_CLASSES:
        yield f"    and {len(rows) - _SHOWN_CLASSES:,} more classes; --json lists all"
