"""What a reader function gives: an array, a dict of arrays or a data frame, whole or in pieces."""

import copy
import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrow import frame_table
from shardwin.ingest.sources.layouts import StackedTable, array_table, groups_as_series
from shardwin.ingest.sources.lazy import Array
from shardwin.ingest.sources.table import MAX_NESTING, SourceError, SourceTable

_WANTED = "Return an array, a dict of arrays or a data frame, or yield pieces of one."


def open_with_reader(path: str, options: Options, stack: ExitStack) -> SourceTable:
    def call() -> Any:
        assert options.reader is not None
        with _blaming_the_reader():
            result = options.reader(path)
        if isinstance(result, Generator):
            stack.callback(result.close)
        return result

    result = call()
    if not isinstance(result, Iterator):
        return table_of(result, options)
    if options.series_from not in (None, "columns") or (options.label_every and options.label is not None):
        raise SourceError("--series-from and --label-every need the whole of it. Let the reader return that.")
    pieces = _pieces(result, options)
    first = next(pieces, None)
    if first is None:
        raise SourceError("the reader yields no rows for it.")
    # The first pass goes on from the piece that showed the columns, and each later one calls the reader again.
    begun = [itertools.chain([first], pieces)]
    table = StackedTable(first[1], lambda: begun.pop() if begun else _pieces(call(), options))
    table.note("The reader yields pieces, so the rows that a dry run expects are those of the first.")
    return table


def table_of(data: Any, options: Options) -> SourceTable:
    if options.series_from == "groups" and isinstance(data, Mapping) and all(map(_is_frame, data.values())):
        return groups_as_series({str(name): table_of(frame, options) for name, frame in data.items()})
    with _blaming_the_reader("what the reader gives for it is no table"):
        frame = _arrow(data) if _is_frame(data) else None
        arrays = dict(_arrays(data, "")) if frame is None else {}
    return array_table(arrays, options) if frame is None else frame_table(frame, options)


def _pieces(pieces: Iterator[Any], options: Options) -> Iterator[tuple[str, SourceTable]]:
    for number in itertools.count():
        with _blaming_the_reader():
            # A copy, since a reader may fill the same memory again while these rows wait to be written.
            taken = copy.deepcopy([_detached(piece) for piece in itertools.islice(pieces, 1)])
        if not taken:
            return
        if (table := table_of(taken[0], options)).rows:
            yield f"the reader's piece {number}", table


def _is_frame(data: Any) -> bool:
    return any(
        hasattr(type(data), name) for name in ("__arrow_c_stream__", "to_frame", "to_dataframe", "iloc")
    )


def _arrow(frame: Any) -> Any:
    if hasattr(type(frame), "to_dataframe"):  # Of xarray.
        frame = frame.to_pandas()
    if hasattr(type(frame), "to_frame"):
        frame = frame.to_frame()
    if hasattr(type(frame), "iloc"):
        names = [" ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name) for name in frame]
        return pa.Table.from_pandas(frame.set_axis(names, axis=1), nthreads=1)
    return pa.table(frame)


def _detached(data: Any) -> Any:
    return data.detach() if hasattr(type(data), "detach") else data


def _arrays(data: Any, key: str) -> Iterator[tuple[str, Array | str]]:
    if key.count("/") > MAX_NESTING:
        raise SourceError(f"what the reader gives is nested more than {MAX_NESTING} deep. {_WANTED}")
    if isinstance(data, Mapping | tuple):
        for name, child in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from _arrays(child, f"{key}/{name}" if key else str(name))
        return
    if isinstance(data, list) and any(hasattr(item, "__array__") and np.ndim(item) for item in data[:1]):
        raise SourceError(
            "the reader gives a list of arrays. Yield them if they follow one another, or use a dict."
        )
    if np.ma.is_masked(data):
        data = data.astype(np.result_type(data.dtype, np.float32)).filled(np.nan)
    array = np.asarray(_detached(data))
    if not key and not array.ndim:
        raise SourceError(f"the reader gives {type(data).__name__} for it. {_WANTED}")
    yield key, array


@contextmanager
def _blaming_the_reader(what: str = "the reader fails on it") -> Iterator[None]:
    try:
        yield
    except (SourceError, ShardwinError):
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error)[:300]}"
        raise SourceError(
            f"{what} ({problem}). Mend the reader, or name only the files it is for."
        ) from error
