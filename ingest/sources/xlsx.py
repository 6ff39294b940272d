"""Excel workbooks. A sheet is written out as text, since it has titles, units and totals as text files do."""

import csv
import json
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

from shardwin.errors import listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.layouts import GROUPS_ADVICE, groups_as_series
from shardwin.ingest.sources.numbers import decimal_marks
from shardwin.ingest.sources.table import SourceError, SourceTable, needing
from shardwin.ingest.sources.text.blocks import open_text
from shardwin.ingest.sources.text.dialect import MARKED_CELLS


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
    as_text = replace(options, delimiter=",", encoding="utf-8")
    copies = {}
    for number, sheet in enumerate(sheets):
        copy = os.path.join(folder, str(number))
        if sheet.title not in dropped:
            with tempfile.TemporaryFile("w+", encoding="utf-8") as rows:
                if extent := _copy_rows(sheet, partial(workbook, False), rows):
                    decimal = options.decimal or extent.decimal
                    _write_as_text(rows, extent, decimal, copy)
                    copies[sheet.title] = copy, decimal
    if not copies:
        raise SourceError("it has no rows.")
    if len(copies) > 1 and options.series_from != "groups":
        raise SourceError(f"it has the sheets {listing(copies)}. Name all but one in --drop. {GROUPS_ADVICE}")
    tables = {}
    for title, (copy, decimal) in copies.items():
        tables[title] = open_text(copy, replace(as_text, decimal=decimal or "."), stack)
        tables[
            title
        ].decimal = decimal  # The points of numeric cells say nothing about a text such as "1,234".
    table = groups_as_series(tables) if options.series_from == "groups" else next(iter(tables.values()))
    for name in filter(options.given, ("delimiter", "encoding")):
        table.warnings.add(f"--{name} does nothing to a workbook.")
    table.left_out = [sheet.title for sheet in sheets if sheet.title in dropped]
    return table


class _Extent(NamedTuple):
    """The rows and columns that a sheet uses, and the decimal mark that its cells of text show."""

    rows: int
    columns: slice
    decimal: str | None


def _copy_rows(sheet: Any, with_formulas: Callable[[], Any], file: IO[str]) -> _Extent | None:
    """Write each row of a sheet as a line of JSON, which keeps numbers apart from text. An empty one gives None."""
    used: set[int] = set()
    rows = 0
    has_holes = False
    texts: list[str] = []
    sheet.reset_dimensions()  # Some programs state too few rows, and openpyxl would believe them.
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        filled = [index for index, cell in enumerate(row) if cell is not None]
        used.update(filled)
        rows = number if filled else rows
        has_holes |= len(filled) < len(row)
        if len(texts) < MARKED_CELLS:
            texts += [cell for cell in row if isinstance(cell, str)]
        print(json.dumps(list(row), default=str), file=file)
    if has_holes:
        _check_formulas(sheet, with_formulas()[sheet.title])
    marks = decimal_marks(texts)
    decimal = marks.pop() if len(marks) == 1 else None
    return _Extent(rows, slice(min(used), max(used) + 1), decimal) if used else None


def _write_as_text(rows: IO[str], extent: _Extent, decimal: str | None, path: str) -> None:
    """Write the rows without their empty margins. Each is a line, so --header counts as the sheet does."""
    rows.seek(0)
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for line in islice(rows, extent.rows):
            cells = [_as_text(cell, decimal or ".") for cell in json.loads(line)]
            writer.writerow((cells + [""] * extent.columns.stop)[extent.columns])


def _check_formulas(sheet: Any, with_formulas: Any) -> None:
    with_formulas.reset_dimensions()
    for values, cells in zip(sheet.iter_rows(values_only=True), with_formulas.iter_rows(), strict=True):
        for value, cell in zip(values, cells, strict=True):
            if value is None and cell.data_type == "f" and '""' not in str(cell.value):
                raise SourceError(
                    f"the formula in cell {cell.coordinate} of {sheet.title!r} has no saved result. "
                    "Open the workbook in a spreadsheet program, and save it."
                )


def _as_text(cell: Any, decimal: str) -> Any:
    if isinstance(cell, float):
        return repr(cell).replace(".", decimal)
    return " ".join(cell.splitlines()) if isinstance(cell, str) else cell
