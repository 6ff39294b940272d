"""A bundle as its own buffer, for windows that are each read on their own."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.conversion import Conversion
from shardwin.batch.memory import as_array
from shardwin.batch.openmp import single_threaded
from shardwin.batch.outputs import OutputSpec
from shardwin.read.destination import Destination, ReadInto, RowRange
from shardwin.select.rule import Fetch

_SLAB_BYTES = 2**18
"""Enough windows to share the cost of torch's calls, and few enough to stay in the processor's cache."""


@dataclass
class _WindowRead:
    """One read for each window, and the `conversions` that make outputs of it.

    Its rows land in the `output` that they are as stored, or wait in `staged` to be converted for the whole bundle.
    With neither, the task that reads them converts them, a *slab* of windows at a time.
    """

    fetch: Fetch
    conversions: list[Conversion]
    output: str | None = None
    staged: NDArray[Any] | None = None


class DirectBuffer:
    """Window i of the bundle has the rows from i * reach on, and each of `fetches` is one range for each window.

    A bundle has at most `windows`. Up to `room` bytes of their stored rows may wait beside it.
    """

    def __init__(self, spec: OutputSpec, windows: int, room: int) -> None:
        self._spec = spec
        self._reach = spec.rule.geometry.reach
        self._windows = windows
        self._room = room
        conversions = spec.conversions()
        # By field and last row, since padding may cut off the first.
        self._reads = {
            (read.fetch.field, read.fetch.last): read
            for fetch in sorted(spec.reads.fetches, key=self._bytes)
            for read in self._plan(fetch, [each for each in conversions if each.field == fetch.field])
        }
        self.fetches = [read.fetch for read in self._reads.values()]
        self._bundle: dict[str, torch.Tensor] = {}
        self._arrays: dict[tuple[str, int], NDArray[Any] | None] = {}

    def begin(self, bundle: dict[str, torch.Tensor]) -> None:
        self._bundle = bundle
        self._arrays = {
            key: as_array(bundle[read.output]) if read.output else read.staged
            for key, read in self._reads.items()
            if bundle
        }

    def destination(self) -> Destination:
        return self

    def arrive(self, destination: Any) -> None:
        """Host memory is ready as soon as it is written."""

    def fill(self, ranges: Sequence[RowRange], read: ReadInto) -> Sequence[RowRange]:
        """A range is the last rows of its window's fetch: all, unless its padding lies before its part."""
        straight = []
        outs = []
        to_convert: dict[tuple[str, int], list[RowRange]] = {}
        for rows in ranges:
            key = rows.fetch.field, rows.fetch.last
            if (array := self._arrays[key]) is None:
                to_convert.setdefault(key, []).append(rows)
            else:
                straight.append(rows)
                outs.append(array[self._window_of(rows), rows.start - rows.stop :])
        read(straight, outs)
        for key, own in to_convert.items():
            size = self._slab_windows(self._reads[key])
            for first in range(0, len(own), size):
                some = own[first : first + size]
                with self._slab(self._reads[key], [self._window_of(rows) for rows in some]) as slab:
                    read(some, [slab[i, rows.start - rows.stop :] for i, rows in enumerate(some)])
        return []

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        """For one range, as in `fill`."""
        window, last = divmod(row + count - 1, self._reach)
        shape = count, *self._spec.rule.schema.spec(field).row_shape
        if (array := self._arrays[field, last]) is not None:
            yield array[window, -count:].reshape(shape)
            return
        with self._slab(self._reads[field, last], [window]) as slab:
            yield slab[0, -count:].reshape(shape)

    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        """The windows, which follow one another, have been read. Some conversions were left for all at once."""
        for read in self._reads.values():
            if read.output:
                fetched = outs[read.output]
            elif read.staged is not None:
                fetched = torch.from_numpy(read.staged[starts[0] : starts[-1] + 1])
            else:
                continue
            for conversion in read.conversions:
                self._convert(conversion, read.fetch, fetched, outs[conversion.output])

    def _window_of(self, rows: RowRange) -> int:
        return (rows.row + rows.stop - rows.start - 1) // self._reach

    def _slab_windows(self, read: _WindowRead) -> int:
        converted = (self._bundle[conversion.output][0].nbytes for conversion in read.conversions)
        return max(_SLAB_BYTES // max(self._bytes(read.fetch) // self._windows, *converted), 1)

    @contextmanager
    def _slab(self, read: _WindowRead, windows: list[int]) -> Iterator[NDArray[Any]]:
        """Memory for the stored rows of some windows of the bundle, which on leaving are converted into it."""
        slab = self._empty(read.fetch, len(windows))
        yield slab
        single_threaded()
        fetched = torch.from_numpy(slab)
        for conversion in read.conversions:
            whole = self._bundle[conversion.output]
            if len(windows) == 1:
                self._convert(conversion, read.fetch, fetched, whole[windows[0] : windows[0] + 1])
                continue
            out = torch.empty((len(windows), *whole.shape[1:]), dtype=whole.dtype, device="cpu")
            if conversion.places is not None:  # The output's other columns may be in already.
                as_array(out)[...] = as_array(whole)[windows]
            self._convert(conversion, read.fetch, fetched, out)
            as_array(whole)[windows] = as_array(out)

    def _plan(self, fetch: Fetch, conversions: list[Conversion]) -> list[_WindowRead]:
        """The reads of one field. Where `x` needs no conversion, a forecast of features is read apart from it."""
        for plain in filter(self._is_as_stored, conversions):
            own = self._narrowed(fetch, [plain])
            others = [each for each in conversions if each is not plain]
            if own == fetch:
                return [_WindowRead(fetch, others, plain.output)]
            rest = self._narrowed(fetch, others)
            if plain.output == "x" and (staged := self._stage(rest)) is not None:
                return [_WindowRead(own, [], plain.output), _WindowRead(rest, others, staged=staged)]
        return [_WindowRead(fetch, conversions, staged=self._stage(fetch))]

    def _is_as_stored(self, conversion: Conversion) -> bool:
        name = conversion.output
        return (
            conversion.identity
            and self._spec.outputs[name].rows.step == 1
            and not self._spec.transposed(name)
        )

    def _narrowed(self, fetch: Fetch, conversions: list[Conversion]) -> Fetch:
        rows = [self._spec.outputs[each.output].rows for each in conversions]
        return replace(fetch, first=min(each.first for each in rows), last=max(each.last for each in rows))

    def _bytes(self, fetch: Fetch) -> int:
        """For a whole bundle."""
        row_bytes = self._spec.rule.schema.spec(fetch.field).row_bytes
        return self._windows * (fetch.last + 1 - fetch.first) * row_bytes

    def _stage(self, fetch: Fetch) -> NDArray[Any] | None:
        """For a whole bundle, if there is room."""
        if self._bytes(fetch) > self._room:
            return None
        self._room -= self._bytes(fetch)
        return self._empty(fetch, self._windows)

    def _empty(self, fetch: Fetch, windows: int) -> NDArray[Any]:
        """(windows, rows, columns), as stored."""
        rows = fetch.last + 1 - fetch.first
        return self._spec.rule.schema.spec(fetch.field).empty(windows * rows).reshape(windows, rows, -1)

    def _convert(
        self, conversion: Conversion, fetch: Fetch, fetched: torch.Tensor, out: torch.Tensor
    ) -> None:
        rows = self._spec.outputs[conversion.output].rows
        own = fetched[..., rows.first - fetch.first : rows.last + 1 - fetch.first : rows.step, :]
        conversion(own, out.mT if self._spec.transposed(conversion.output) else out)
