"""A bundle as its own buffer, for windows that are each read on their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.memory import as_array
from shardwin.batch.openmp import single_threaded
from shardwin.batch.outputs import Conversion, OutputSpec
from shardwin.read.destination import Destination


class DirectBuffer:
    """Window i of the bundle has the rows from i * reach on, and each field is placed one window at a time."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._reach = spec.rule.geometry.reach
        self._conversions: dict[str, list[Conversion]] = {}
        for conversion in spec.conversions():
            self._conversions.setdefault(conversion.field, []).append(conversion)
        # The fields whose stored rows are an output as they are, by that output.
        self._straight = {}
        for field, (first, *others) in self._conversions.items():
            plain = spec.outputs[first.output].rows.step == 1 and not spec.transposed(first.output)
            if first.identity and plain and not others:
                self._straight[field] = first.output
        self._bundle: dict[str, torch.Tensor] = {}
        self._arrays: dict[str, NDArray[Any]] = {}

    def begin(self, bundle: dict[str, torch.Tensor]) -> None:
        self._bundle = bundle
        self._arrays = {field: as_array(bundle[name]) for field, name in self._straight.items() if bundle}

    def destination(self) -> Destination:
        return self

    def arrive(self, destination: Any) -> None:
        """Host memory is ready as soon as it is written."""

    def straight(self, field: str, row: int, count: int) -> NDArray[Any] | None:
        return self._arrays[field][row // self._reach] if field in self._straight else None

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        window, first = divmod(row, self._reach)
        stored = self._spec.rule.schema.spec(field)
        if field in self._straight:
            yield self._arrays[field][window].reshape(count, *stored.row_shape)
            return
        raw = stored.empty(count)
        yield raw
        single_threaded()
        for conversion in self._conversions[field]:
            rows = self._spec.outputs[conversion.output].rows
            out = self._bundle[conversion.output][window]
            own = raw.reshape(count, -1)[rows.first - first : rows.last + 1 - first : rows.step]
            conversion(torch.from_numpy(own), out.T if self._spec.transposed(conversion.output) else out)

    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        """The windows are in place."""
