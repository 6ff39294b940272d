"""A bundle as its own buffer, for windows that are each read on their own."""

from collections.abc import Iterator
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
from shardwin.read.destination import Destination
from shardwin.select.rule import Fetch


@dataclass
class _WindowRead:
    """One read for each window, and the `conversions` that make outputs of it.

    Its rows land in the `output` that they are as stored, or wait in `staged` to be converted for the whole bundle.
    With neither, each window is converted as it comes, which is slower.
    """

    fetch: Fetch
    conversions: list[Conversion]
    output: str | None = None
    staged: NDArray[Any] | None = None


class DirectBuffer:
    """Window i of the bundle has the rows from i * reach on, and each of `fetches` is placed one window at a time.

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

    def straight(self, field: str, row: int, count: int) -> NDArray[Any] | None:
        """Like `place`, it takes the last `count` rows of a fetch: all, unless its padding lies before its part."""
        window, last = divmod(row + count - 1, self._reach)
        array = self._arrays[field, last]
        return None if array is None else array[window, -count:]

    @contextmanager
    def place(self, field: str, row: int, count: int) -> Iterator[NDArray[Any]]:
        stored = self._spec.rule.schema.spec(field)
        if (straight := self.straight(field, row, count)) is not None:
            yield straight.reshape(count, *stored.row_shape)
            return
        window, last = divmod(row + count - 1, self._reach)
        read = self._reads[field, last]
        raw = stored.empty(last + 1 - read.fetch.first)
        yield raw[-count:]
        single_threaded()
        fetched = torch.from_numpy(raw.reshape(len(raw), -1))
        for conversion in read.conversions:
            self._convert(conversion, read.fetch, fetched, self._bundle[conversion.output][window])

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
        """(windows, rows, columns), if there is room."""
        if self._bytes(fetch) > self._room:
            return None
        self._room -= self._bytes(fetch)
        rows = fetch.last + 1 - fetch.first
        stored = self._spec.rule.schema.spec(fetch.field)
        return stored.empty(self._windows * rows).reshape(self._windows, rows, -1)

    def _convert(
        self, conversion: Conversion, fetch: Fetch, fetched: torch.Tensor, out: torch.Tensor
    ) -> None:
        """Of one window, or of several."""
        rows = self._spec.outputs[conversion.output].rows
        own = fetched[..., rows.first - fetch.first : rows.last + 1 - fetch.first : rows.step, :]
        conversion(own, out.mT if self._spec.transposed(conversion.output) else out)
