"""The rows that windows are gathered from, in host memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardwin.arithmetic import Ints
from shardwin.batch.memory import as_array, pages, typed
from shardwin.batch.outputs import OutputSpec
from shardwin.engine.copying import Blocks, Copier, Cut, Format, Ranges
from shardwin.read.outputs import OutputReader
from shardwin.read.reader import Destination, ReadInto
from shardwin.store.shards import ReadCost

_STREAMING_FROM_BYTES = 2**20


class HostBuffer:
    """A table of converted rows for each output."""

    def __init__(self, spec: OutputSpec, rows: int) -> None:
        self._lead = lead = spec.rule.lead_rows
        self._tables = {}
        self._blocks = {}
        self._copiers = {}
        for name, output in spec.outputs.items():
            width = spec.width(name)
            block = pages((lead + rows) * width * spec.dtypes[name].itemsize, inherited=False)
            self._tables[name] = table = as_array(typed(block, (lead + rows, width), spec.dtypes[name]))
            self._blocks[name] = Blocks([table[lead:]], streaming=True)
            cut = replace(
                Cut.whole(width, table.dtype.name), **vars(output.rows), transposed=spec.transposed(name)
            )
            self._copiers[name] = Copier([cut]), Format(cut.dtype, cut.columns), output.rows

    def destination(self) -> Destination:
        return self

    def arrive(self, destination: Any) -> None:
        """Host memory is ready as soon as it is written."""

    def fill(self, outputs: Sequence[str], wanted: Ranges, read: ReadInto) -> None:
        read(wanted, self._blocks)

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        starts = starts + self._lead if self._lead else starts
        slots = np.arange(len(starts))
        for name, out in outs.items():
            copier, stored, rows = self._copiers[name]
            copier.copy(
                self._tables[name],
                stored,
                Ranges.of(starts, slots, rows.first, rows.last + 1),
                [_blocks(out)],
            )


class UnbufferedRows:
    """The corpus itself in the place of a buffer, whose rows are then corpus rows: the caller's arrays, or a store."""

    def __init__(self, reader: OutputReader) -> None:
        self._reader = reader

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        blocks = {name: _blocks(out) for name, out in outs.items()}
        self._reader.read_windows(starts, np.arange(len(starts)), blocks, ReadCost())


def _blocks(windows: torch.Tensor) -> Blocks:
    return Blocks([as_array(windows)], windows.nbytes >= _STREAMING_FROM_BYTES)
