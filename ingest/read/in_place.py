"""Where a source's features lie in its file, if they can be read from there, and the file's checksums."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardwin.ingest.options import Options
from shardwin.ingest.sources.arrays import ArrayTable
from shardwin.ingest.sources.regions import RegionArray
from shardwin.ingest.sources.table import SourceError, SourceTable
from shardwin.store.links import FileChecksums, SourceLink, joined_spans
from shardwin.store.schema import Schema

NOT_IN_PLACE = "it cannot be read in place: "
"""How the reason for such a refusal begins."""


class SourceLinker:
    """The link to one source's features. Its checksums are made from the bytes that ingest reads anyway."""

    def __init__(self, table: SourceTable, features: Sequence[int], schema: Schema, options: Options) -> None:
        array, axis, indexes = _holder(table, features, options)
        _check_values(array, schema, options)
        size = array.stored.itemsize
        step = array.strides[1 - axis] if len(array.shape) == 2 else size
        first = min(indexes) * step
        columns = joined_spans((index * step - first, index * step - first + size) for index in indexes)
        width = max(stop for _, stop in columns)
        pitch = array.strides[axis] if table.rows > 1 else width
        if pitch < width:
            raise _refusal("it is column-major, so the values of a row do not lie together")
        file = array.region.whole_file()
        offset = array.region.offset + array.offset + first
        self._link = SourceLink(file.size, 0, offset, pitch, table.rows, columns, ())
        self._spans: list[tuple[int, int]] = []
        self.checksums = FileChecksums(self._link, schema.chunk_rows, lambda *span: file.read(*span).data)
        array.region.watch = self.checksums.offer

    def take(self, rows: NDArray[np.int64] | range) -> None:
        """The places in the file of the part's next rows."""
        if not isinstance(rows, range) and (np.diff(rows) != 1).any():
            raise _refusal(
                "the rows of a series lie apart or out of order, and --series or --sort must move them"
            )
        self._spans.append((int(rows[0]), int(rows[-1]) + 1))

    def finish(self) -> tuple[SourceLink, bytes]:
        """The link, without the file's place, and its entries for the checksum table."""
        checksum, entries = self.checksums.finish()
        return replace(self._link, checksum=checksum, spans=joined_spans(self._spans)), entries


def _holder(
    table: SourceTable, features: Sequence[int], options: Options
) -> tuple[RegionArray, int, list[int]]:
    if options.reader or options.series_from:
        raise _refusal(f"{'--reader' if options.reader else '--series-from'} makes its rows")
    if table.is_text:
        raise _refusal("it is text")
    other_format = _refusal(
        "only a tensor in a .pth or .safetensors file, or a .npy array, lies there as plain rows"
    )
    if not isinstance(table, ArrayTable):
        raise other_format
    holder = table.holder_of(features)
    if holder is None:
        raise _refusal("its features are not the columns of one array, unless --features names just one")
    array, axis, indexes = holder
    if not isinstance(array, RegionArray):
        raise other_format
    if array.region.is_compressed:
        raise _refusal("it is compressed")
    return array, axis, indexes


def _check_values(array: RegionArray, schema: Schema, options: Options) -> None:
    stored = np.dtype(np.uint8) if array.stored.kind == "b" else array.stored
    if array.bfloat16 or stored != np.dtype(schema.dtype):
        kind = (
            "bfloat16"
            if array.bfloat16
            else "big-endian " * (array.stored.byteorder == ">") + array.stored.name
        )
        raise _refusal(f"its features are {kind}, and must be converted to the store's {schema.dtype}")
    if options.missing_numbers:
        raise _refusal("--missing changes its values")


def _refusal(reason: str) -> SourceError:
    return SourceError(f"{NOT_IN_PLACE}{reason}.")
