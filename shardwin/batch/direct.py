"""A bundle as its own buffer, for windows that are each read on their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.conversion import Conversion
from shardwin.batch.memory import as_array
from shardwin.batch.openmp import single_threaded
from shardwin.batch.outputs import OutputSpec
from shardwin.read.destination import Destination


class DirectBuffer:
    """Window i of the bundle has the rows from i * reach on, and each field is placed one window at a time."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec = spec
        self._reach = spec.rule.geometry.reach
        self._conversions: dict[str, list[Conversion]] = {}
        for conversion in spec.conversions():
            self._conversions.setdefault(conversion.field, []).append(conversion)
        self._fetches = {fetch.field: fetch for fetch in spec.reads.fetches}
        # By field, the conversion whose output is all the rows that are fetched, as they are stored.
        self._direct = {}
        for conversion in (each for own in self._conversions.values() for each in own if each.identity):
            rows = spec.outputs[conversion.output].rows
            fetch = self._fetches[conversion.field]
            if (rows.first, rows.last, rows.step) == (fetch.first, fetch.last, 1) and not spec.transposed(
                conversion.output
            ):
                self._direct[conversion.field] = conversion
        self._bundle: dict[str, torch.Tensor] = {}
        self._arrays: dict[str, NDArray[Any]] = {}

    def begin(self, bundle: dict[str, torch.Tensor]) -> None:
        self._bundle = bundle
        self._arrays = {
            field: as_array(bundle[each.output]) for field, each in self._direct.items() if bundle
        }

    def destination(self) -> Destination:
        return self

    def arrive(self, destination: Any) -> None:
        """Host memory is ready as soon as it is written."""

    def straight(self, field: str, row: int, count: int) -> NDArray[Any] | None:
        """Like `place`, it takes the last `count` of a window's rows: all, unless its padding lies before its part."""
        return self._arrays[field][row // self._reach, -count:] if field in self._direct else None

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        window = row // self._reach
        stored = self._spec.rule.schema.spec(field)
        if field in self._direct:
            yield self._arrays[field][window, -count:].reshape(count, *stored.row_shape)
            return
        fetch = self._fetches[field]
        raw = stored.empty(fetch.last + 1 - fetch.first)
        yield raw[-count:]
        single_threaded()
        for conversion in self._conversions[field]:
            self._convert(
                conversion,
                torch.from_numpy(raw.reshape(len(raw), -1)),
                self._bundle[conversion.output][window],
            )

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        """The windows are in place. Only outputs that share their field with a direct one are still to be made."""
        for field, direct in self._direct.items():
            for conversion in self._conversions[field]:
                if conversion is not direct:
                    self._convert(conversion, outs[direct.output], outs[conversion.output])

    def _convert(self, conversion: Conversion, fetched: torch.Tensor, out: torch.Tensor) -> None:
        """Of one window, or of several."""
        rows = self._spec.outputs[conversion.output].rows
        first = rows.first - self._fetches[conversion.field].first
        own = fetched[..., first : first + rows.last + 1 - rows.first : rows.step, :]
        conversion(own, out.mT if self._spec.transposed(conversion.output) else out)
