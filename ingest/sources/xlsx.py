"""Excel workbooks. A sheet is written out as text, since it has titles, units and totals as text files do."""

import csv
import os
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.faults import SourceError, needing
from shardwin.ingest.sources.layouts import GROUPS_ADVICE
from shardwin.ingest.sources.stacked import groups_as_series
from shardwin.ingest.sources.table import SourceTable
from shardwin.ingest.sources.text.blocks import open_text


def open_xlsx(path: str, options: Options, stack: ExitStack) -> SourceTable:
    with needing("xlsx"):
        from openpyxl import load_workbook

    def workbook(values: bool) -> Any:
        file = stack.enter_context(open(path, "rb"))  # noqa: SIM115
        return stack.enter_context(
            closing(load_workbook(file, read_only=True, data_only=values, keep_links=False))
        )

    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwin-"))
    dropped = options.names_in("drop")
    sheets = workbook(True).worksheets
    copies = {}
    for number, sheet in enumerate(sheets):
        rows = [] if sheet.title in dropped else _rows(sheet)
        if any(None in row for row in rows):
            _check_formulas(rows, workbook(False)[sheet.title])
        if rows:
            copies[sheet.title] = _as_text(rows, os.path.join(folder, str(number)))
    if not copies:
        raise SourceError("it has no rows.")
    if len(copies) > 1 and options.series_from != "groups":
        raise SourceError(f"it has the sheets {listing(copies)}. Name all but one in --drop. {GROUPS_ADVICE}")
    as_text = replace(options, delimiter=",", decimal=options.decimal or ".", encoding="utf-8")
    tables = {title: open_text(copy, as_text, stack) for title, copy in copies.items()}
    table = groups_as_series(tables) if options.series_from == "groups" else next(iter(tables.values()))
    for name in filter(options.given, ("delimiter", "encoding")):
        table.warnings.add(f"--{name} does nothing to a workbook.")
    table.left_out = [sheet.title for sheet in sheets if sheet.title in dropped]
    return table


def _rows(sheet: Any) -> list[tuple[Any, ...]]:
    """Up to the last that holds something."""
    sheet.reset_dimensions()  # Some programs state too few rows, and openpyxl would believe them.
    rows = list(sheet.iter_rows(values_only=True))
    while rows and all(cell is None for cell in rows[-1]):
        rows.pop()
    return rows


def _check_formulas(rows: list[tuple[Any, ...]], sheet: Any) -> None:
    sheet.reset_dimensions()
    for values, cells in zip(rows, sheet.iter_rows(), strict=False):
        for value, cell in zip(values, cells, strict=False):
            if value is None and cell.data_type == "f" and '""' not in str(cell.value):
                raise SourceError(
                    f"the formula in cell {cell.coordinate} of {sheet.title!r} has no saved result. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _as_text(rows: list[tuple[Any, ...]], path: str) -> str:
    """A line for each row, so that --header counts them as the sheet does. Empty margins are cut off."""
    used = {place for row in rows for place, cell in enumerate(row) if cell is not None}
    places = range(min(used), max(used) + 1)
    with open(path, "w", encoding="utf-8", newline="") as file:
        lines = ([row[place] if place < len(row) else None for place in places] for row in rows)
        csv.writer(file).writerows([_one_line(cell) for cell in line] for line in lines)
    return path


def _one_line(cell: Any) -> Any:
    return " ".join(cell.splitlines()) if isinstance(cell, str) else cell
