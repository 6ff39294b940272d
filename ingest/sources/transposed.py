"""--transpose for tables that are no arrays."""

import numpy as np

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable
from shardwin.ingest.sources.lazy import keyed
from shardwin.ingest.sources.table import TEXT, CellError, SourceError, SourceTable, check_width, tidy


def transposed(table: SourceTable, has_names: bool, options: Options) -> SourceTable:
    """Text without a header has a channel in each line, perhaps behind its name. Named columns stay columns."""
    if not options.transpose:
        return table
    if has_names:
        if table.rows < sum(not column.implied for column in table.columns):
            raise SourceError(
                "--transpose cannot turn columns that have names. Leave it out; or, if each line of a text "
                "file is a channel, pass --header 0."
            )
        table.warnings.add("--transpose does nothing to tables whose columns have names.")
        return table
    named = [0] * (table.columns[0].dtype == TEXT)
    numbers = list(range(len(named), len(table.columns)))
    blocks = []
    names: list[str | None] = []
    for batch in table.batches(numbers, named):
        try:
            blocks.append(batch.numbers(numbers))
        except CellError as error:
            cell = numbers[error.column]
            raise SourceError(
                f"channel {len(names) + error.row}, cell {cell} (both from 0): {error}"
            ) from None
        names += [tidy(name or "") for name in batch.cells(0).to_pylist()] if named else [None] * batch.rows
        check_width(len(names), " Leave out --transpose.")
    turned = ArrayTable(keyed(names, list(np.concatenate(blocks))), Options())
    turned.is_text = True
    turned.notes += table.notes
    turned.warnings |= table.warnings
    return turned
