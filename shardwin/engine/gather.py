"""Gathering windows out of the buffer into a *bundle* of batches, with their labels and their info."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.engine.counters import Counters
from shardwin.engine.feed import Windows
from shardwin.engine.info import VALID
from shardwin.engine.outputs import IGNORE_INDEX, OutputSpec
from shardwin.plan.planner import Planner
from shardwin.plan.window import Label
from shardwin.store.schema import MAX_CLASSES
from shardwin.util.arithmetic import Ints

_SHARE_FROM_BYTES = 2**20
_FINAL = ".final"


# What is done to windows after the gather, since it depends on the window and not on the row alone.
#
# Each function works in place on tensors whose first axes count the same windows, and never waits for a device.


def scale(values: torch.Tensor, terms: torch.Tensor) -> None:
    """Scale `values` in place. The second axis of `terms` has the mean in two terms, and the std."""
    values.sub_(terms[:, 0]).sub_(terms[:, 1]).div_(terms[:, 2])


def round_into(values: torch.Tensor, out: torch.Tensor) -> None:
    if values.dtype == torch.float64 and out.dtype in (torch.float16, torch.bfloat16):
        values = values.float()  # Some devices round twice here, so all must.
    out.copy_(values)


def mask_nonfinite(values: torch.Tensor, valid: torch.Tensor, stored: torch.Tensor | None = None) -> None:
    valid.copy_(torch.isfinite(values))
    values.nan_to_num_(0.0, 0.0, 0.0)
    if stored is not None:
        valid &= stored


def pad(values: torch.Tensor, padding: torch.Tensor, blank: int) -> None:
    values.masked_fill_(padding, blank)


def highest(labels: torch.Tensor, out: torch.Tensor) -> None:
    """Reduce labels of (windows, rows, 1) to each window's highest, as (windows, 1, 1)."""
    out.copy_(labels.amax(1, keepdim=True))


def commonest(labels: torch.Tensor, out: torch.Tensor) -> None:
    """Reduce labels to the commonest among each window's labelled rows, or -100. A tie goes to the higher class."""
    rising = labels[..., 0].sort().values
    counts = torch.searchsorted(rising, rising, right=True) - torch.searchsorted(rising, rising)
    scores = (counts * MAX_CLASSES + rising) * (rising >= 0)
    best = scores.amax(1)
    out.copy_((best % MAX_CLASSES).masked_fill_(best == 0, IGNORE_INDEX).view(-1, 1, 1))


_OF_ALL_ROWS = {"max": highest, "majority": commonest}


class RowSource(Protocol):
    def gather(self, starts: Ints, outs: dict[str, torch.Tensor]) -> None:
        """Copy each output of the windows that start at these buffer rows. Padding may lie before the first row."""


class Allocator(Protocol):
    """Where batches are made."""

    device: torch.device

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def upload(self, array: NDArray[Any]) -> torch.Tensor:
        """Return a small array as a tensor that `apply` can take."""

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Run an operation that touches only `tensors`, whose first axes count the same windows."""


@dataclass(frozen=True)
class Helpers:
    """The `count` threads that share large gathers when `wanted`. At other times their cores are left to training."""

    pool: Executor
    count: int
    wanted: Callable[[], bool]


class Gatherer:
    """Makes bundles of batches. For each, call `allocate`, then `gather` until it is full, and then `finish`.

    Without `rows`, the windows have been read into the bundle, and `gather` does only what is left to do with them.
    """

    def __init__(
        self,
        planner: Planner,
        spec: OutputSpec,
        rows: RowSource | None,
        allocator: Allocator,
        counters: Counters,
        helpers: Helpers | None = None,
    ) -> None:
        self._planner = planner
        self._spec = spec
        self._rows = rows
        self._allocator = allocator
        self._counters = counters
        self._helpers = helpers
        self._weights = (planner.available / np.maximum(planner.quotas, 1)).astype(np.float32)
        # By tensor of a bundle: a window's shape as it is made, and the dtype.
        self._tensors = {name: (spec.gathered_shape(name), spec.dtypes[name]) for name in spec.outputs}
        # By name in a batch: the tensor of the bundle that it is, and a window's shape there.
        self._finals = {name: (name, spec.final_shape(name)) for name in spec.outputs}
        # By output: what turns it into another tensor at the end.
        self._last_steps: dict[str, Callable[[torch.Tensor, torch.Tensor], None]] = {}
        for name, output in spec.outputs.items():
            shape = spec.gathered_shape(name)
            if name in spec.rule.masked:
                self._tensors[name + VALID] = shape, torch.bool
                self._finals["mask" if name == "x" else name + VALID] = name + VALID, spec.final_shape(name)
            if isinstance(output.target, Label) and output.target.at in _OF_ALL_ROWS:
                self._last_steps[name] = _OF_ALL_ROWS[output.target.at]
                shape = 1, 1
            elif name in spec.calendars:
                shape = output.rows.count, output.width
            elif spec.dtypes[name] != spec.final_dtypes[name]:
                self._last_steps[name] = round_into
            if name in self._last_steps or name in spec.calendars:
                self._tensors[name + _FINAL] = shape, spec.final_dtypes[name]
                self._finals[name] = name + _FINAL, spec.final_shape(name)
        self._calendars = {name: calendar.to(allocator.device) for name, calendar in spec.calendars.items()}
        self._has_work = bool(rows) or spec.needs_finishing

    def allocate(self, count: int) -> dict[str, torch.Tensor]:
        return {
            name: self._allocator.empty(name, (count, *shape), dtype)
            for name, (shape, dtype) in self._tensors.items()
        }

    def gather(self, windows: Windows, bundle: dict[str, torch.Tensor], offset: int) -> None:
        """Put `windows` into the bundle from the index `offset` on."""
        if not self._has_work:
            return
        began = time.perf_counter()
        helpers = self._helpers
        threads = helpers.count + 1 if helpers and helpers.wanted() else 1
        worthwhile = len(windows) * self._planner.sizes.window_bytes // _SHARE_FROM_BYTES
        threads = max(min(threads, len(windows), worthwhile), 1)
        cuts = [len(windows) * thread // threads for thread in range(threads + 1)]
        jobs = [(windows[a:b], bundle, offset + a) for a, b in itertools.pairwise(cuts)]
        futures = [helpers.pool.submit(self._gather, *job) for job in jobs[1:]] if helpers else []
        self._gather(*jobs[0])
        for future in futures:
            future.result()
        self._counters.spent("gather", began)

    def finish(self, bundle: dict[str, torch.Tensor], gathered: Sequence[Windows]) -> dict[str, Any]:
        """Return the bundle's tensors in their final shapes, and small NumPy arrays for what needs no rows."""
        spec = self._spec
        done: dict[str, Any] = {}
        for name, (source, shape) in self._finals.items():
            # Even a view that changes nothing gives the GIL away.
            done[name] = (
                bundle[source] if shape == self._tensors[source][0] else bundle[source].view(-1, *shape)
            )
        classes = np.concatenate([windows.classes for windows in gathered], dtype=np.int64)
        self._counters.add_gathered(classes)
        for name, labels in spec.rule.from_class.items():
            alone = name == "y" and labels.size == len(self._weights)
            done[name] = classes if alone else classes // labels.weight % labels.size
        if not (spec.info or spec.statics):
            return done
        starts = np.concatenate([windows.corpus_starts for windows in gathered])
        series = self._series_of(starts)
        done |= {name: table[spec.series_indexes[series]] for name, table in spec.statics.items()}
        if spec.info:
            done["series"] = self._planner.view.snapshot.series_numbers[series]
            done["start"] = starts - self._planner.view.snapshot.series_starts[series]
            done["weight"] = self._weights[classes]
            if times := [windows.times for windows in gathered if windows.times is not None]:
                done["time"] = np.concatenate(times)
            if spec.rule.window.min_length and "mask" not in done:
                done["mask"] = ~self._in_padding(self._padding_of(starts), "x")
        return done

    def _gather(self, windows: Windows, out: dict[str, torch.Tensor], offset: int) -> None:
        spec = self._spec
        apply = self._allocator.apply
        if len(windows) < len(out["x"]):
            out = {name: whole[offset : offset + len(windows)] for name, whole in out.items()}
        if self._rows:
            self._rows.gather(windows.starts, {name: out[name] for name in spec.outputs})
        for name, calendar in self._calendars.items():
            apply(calendar, out[name], out[name + _FINAL])
        for name, table in spec.series_scales.items():
            terms = table[spec.series_indexes[self._series_of(windows.corpus_starts)]]
            apply(scale, out[name], self._allocator.upload(terms))
        for name in spec.rule.masked:
            stored = [out["mask"]] if name == "x" and "mask" in out else []
            if stored and spec.transposed("x") and not spec.transposed("mask"):
                stored = [stored[0].transpose(1, 2)]
            apply(mask_nonfinite, out[name], out[name + VALID], *stored)
        if spec.rule.geometry.padding:
            self._pad(self._padding_of(windows.corpus_starts), out)
        for name, step in self._last_steps.items():
            apply(step, out[name], out[name + _FINAL])

    def _pad(self, padding: Ints, out: dict[str, torch.Tensor]) -> None:
        """Blank the padding of each window, where the gather has put whatever lay before the real rows."""
        for name, output in self._spec.outputs.items():
            if not (absent := self._in_padding(padding, name)).any():
                continue
            flags = self._allocator.upload(np.expand_dims(absent, 1 if self._spec.transposed(name) else 2))
            blank = IGNORE_INDEX if isinstance(output.target, Label) else 0
            for each in (name + _FINAL if name in self._calendars else name, name + VALID):
                if each in out:
                    self._allocator.apply(partial(pad, blank=blank), out[each], flags)

    def _series_of(self, starts: Ints) -> Ints:
        """Return the series of each window. A padded window begins before its series does."""
        return np.asarray(self._planner.view.snapshot.series_at(starts + self._spec.rule.geometry.padding))

    def _padding_of(self, starts: Ints) -> Ints:
        """Return the rows of each window before its real ones, if that is above 0."""
        grid = self._planner.grid
        if grid.floors is None:
            return np.zeros_like(starts)
        return grid.floors[grid.run_at(starts + self._spec.rule.geometry.anchor)] - starts

    def _in_padding(self, padding: Ints, name: str) -> NDArray[np.bool_]:
        """Return which rows of an output are padding, as (windows, rows)."""
        rows = self._spec.outputs[name].rows
        return np.arange(rows.first, rows.last + 1, rows.step) < padding[:, None]
