"""The rows that windows are gathered from, in host memory."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardwin.engine.feed import Destination, ReadInto
from shardwin.engine.host import as_array, pages, typed
from shardwin.engine.outputs import OutputSpec
from shardwin.engine.tasks import OutputReader
from shardwin.io.storage import ReadCost
from shardwin.store.read.copying import Blocks, Copier, Cut, Format, Ranges
from shardwin.util.arithmetic import Ints

_STREAMING_FROM_BYTES = 2**20


class RowsInRam(ABC):
    @abstractmethod
    def copy(self, starts: Ints, slots: Ints, outs: Mapping[str, Blocks]) -> None:
        """Copy each output of the windows that start at these buffer rows to their slots."""

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        blocks = {
            name: Blocks([as_array(out)], out.nbytes >= _STREAMING_FROM_BYTES) for name, out in outs.items()
        }
        self.copy(starts, np.arange(len(starts)), blocks)


class HostBuffer(RowsInRam):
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

    def copy(self, starts: Ints, slots: Ints, outs: Mapping[str, Blocks]) -> None:
        starts = starts + self._lead if self._lead else starts
        for name, out in outs.items():
            copier, stored, rows = self._copiers[name]
            copier.copy(
                self._tables[name], stored, Ranges.of(starts, slots, rows.first, rows.last + 1), [out]
            )


class UnbufferedRows(RowsInRam):
    """The corpus itself serving as the buffer, whose rows are then corpus rows: the caller's arrays, or a store."""

    def __init__(self, reader: OutputReader) -> None:
        self._reader = reader

    def copy(self, starts: Ints, slots: Ints, outs: Mapping[str, Blocks]) -> None:
        self._reader.read_windows(starts, slots, outs, ReadCost())
