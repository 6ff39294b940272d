"""Excel workbooks. A sheet is written out as text, since it has titles, units and totals as text files do."""

import csv
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import GROUPS_ADVICE, groups_as_series
from shardwin.ingest.sources.table import SourceError, SourceTable, needing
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
        copy = os.path.join(folder, str(number))
        if sheet.title not in dropped and _write_as_text(sheet, partial(workbook, False), copy):
            copies[sheet.title] = copy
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


def _write_as_text(sheet: Any, with_formulas: Callable[[], Any], path: str) -> bool:
    """Write a sheet as text, and return False if it is empty.

    Each row is a line, so --header counts as the sheet does.
    """
    used: set[int] = set()
    rows = 0
    has_holes = False
    sheet.reset_dimensions()  # Some programs state too few rows, and openpyxl would believe them.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as ragged:
        writer = csv.writer(ragged)
        for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            filled = [index for index, cell in enumerate(row) if cell is not None]
            used.update(filled)
            rows = number if filled else rows
            has_holes |= len(filled) < len(row)
            writer.writerow(map(_one_line, row))
        if has_holes:
            _check_formulas(sheet, with_formulas()[sheet.title])
        if not used:
            return False
        # Empty margins are cut off, and all rows get the same width.
        columns = slice(min(used), max(used) + 1)
        ragged.seek(0)
        with open(path, "w", encoding="utf-8", newline="") as file:
            lines = islice(csv.reader(ragged), rows)
            csv.writer(file).writerows((cells + [""] * columns.stop)[columns] for cells in lines)
    return True


def _check_formulas(sheet: Any, with_formulas: Any) -> None:
    with_formulas.reset_dimensions()
    for values, cells in zip(sheet.iter_rows(values_only=True), with_formulas.iter_rows(), strict=True):
        for value, cell in zip(values, cells, strict=True):
            if value is None and cell.data_type == "f" and '""' not in str(cell.value):
                raise SourceError(
                    f"the formula in cell {cell.coordinate} of {sheet.title!r} has no saved result. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _one_line(cell: Any) -> Any:
    return " ".join(cell.splitlines()) if isinstance(cell, str) else cell
