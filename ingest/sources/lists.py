"""Arrow tables that hold a whole series in each row, as lists."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.ingest.options import Options
from shardwin.ingest.sources.table import SourceError, first_true, name_key

LIST_NUMBER = "{list}"

ReadFields = Callable[[list[str], int], Iterator[Any]]
"""Record batches with at least the named fields, of about so many rows."""


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def lists_as_rows(schema: Any, rows: int, read: ReadFields, options: Options) -> tuple[Any, int, ReadFields]:
    """A row for each item, with the other cells of the list's row, and that row's number as LIST_NUMBER."""
    dropped = set(map(name_key, options.names_in("drop")))
    lists = [field.name for field in schema if is_list(field.type) and name_key(field.name) not in dropped]
    if not lists:
        raise SourceError("it has no column of lists. Leave out --series-from lists.")
    fields = [field.with_type(field.type.value_type) if field.name in lists else field for field in schema]
    first = next((batch for batch in read(lists[:1], 64) if batch.num_rows), None)
    usual = 1 if first is None else max(round(_lengths(first.column(lists[0])).mean()), 1)

    def read_items(names: list[str], step: int) -> Iterator[Any]:
        done = 0
        names = [name for name in dict.fromkeys([lists[0], *names]) if name != LIST_NUMBER]
        for batch in read(names, max(step // usual, 1)):
            lengths = _lengths(batch.column(lists[0]))
            owners = np.repeat(np.arange(batch.num_rows), lengths)
            cells = {LIST_NUMBER: pa.array(owners + done)}
            for name in names:
                column = batch.column(name)
                if name in lists and (other := _lengths(column) != lengths).any():
                    raise SourceError(
                        f"in data row {done + first_true(other)} (from 0), the lists in {lists[0]!r} and "
                        f"{name!r} differ in length. Leave out with --drop the one that is no series."
                    )
                cells[name] = column.flatten() if name in lists else column.take(owners)
            yield pa.record_batch(cells)
            done += batch.num_rows

    return pa.schema([*fields, pa.field(LIST_NUMBER, pa.int64())], schema.metadata), rows * usual, read_items


def _lengths(lists: Any) -> Any:
    return lists.value_lengths().fill_null(0).to_numpy()
