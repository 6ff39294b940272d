"""A time that is spread over several columns, such as a date and a clock."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardwin.ingest.sources.dates import NO_TIME
from shardwin.ingest.sources.table import DATETIME, CellError, Cells, Column, SourceTable, first_true

# Spreadsheets and data frames give every date a time of day.
_MIDNIGHT = r"[ T]00:00(:00(\.0+)?)?$"


def add_joined_time(table: SourceTable, columns: Sequence[int]) -> int:
    """Appends a column with the text of these, a space between them. Returns its place."""
    name = " ".join(table.columns[column].name for column in columns)
    return table.add(Column(name, DATETIME), _joined, columns)


def _joined(rows: range, columns: list[Cells]) -> Cells:
    import pyarrow.compute as pc

    texts = [pc.utf8_trim_whitespace(_as_text(cells).fill_null("")) for cells in columns]
    for text in texts:
        if (empty := pc.equal(text, "").to_numpy(zero_copy_only=False)).any():
            raise CellError(first_true(empty), NO_TIME)
    texts[0] = pc.replace_substring_regex(texts[0], _MIDNIGHT, "")
    return pc.binary_join_element_wise(*texts, " ")


def _as_text(cells: Cells) -> Cells:
    if not isinstance(cells, np.ndarray):
        return cells
    if cells.dtype.kind != "m":
        return pa.array(cells.astype(cells.dtype.newbyteorder("=")), from_pandas=True).cast(pa.string())
    if (outside := (cells < np.timedelta64(0, "D")) | (cells >= np.timedelta64(1, "D"))).any():
        raise CellError(first_true(outside), f"{cells[outside][0]} is not a time of day. Correct it.")
    return pa.array(cells.astype("m8[ns]")).cast(pa.int64()).cast(pa.time64("ns")).cast(pa.string())
