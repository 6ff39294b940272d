"""Gathering windows out of the buffer into a *bundle* of batches, with their labels and their info."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from shardwin.arithmetic import Ints
from shardwin.batch.outputs import OutputSpec
from shardwin.metrics.counters import Counters
from shardwin.planner import Planner
from shardwin.read.feed import Windows

_SHARE_FROM_BYTES = 2**22


class RowSource(Protocol):
    def begin(self, bundle: dict[str, torch.Tensor]) -> None:
        """This bundle is made next. An empty one says that the last is done, and must not be held."""
        return None

    def gather(self, name: str, starts: Ints, out: torch.Tensor) -> None:
        """Copy one output of the windows that start at these buffer rows into `out`."""


class Allocator(Protocol):
    """Where batches are made."""

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Run an operation that touches only `tensors`, whose first axes count the same windows."""


@dataclass(frozen=True)
class Helpers:
    """`count` threads that share large gathers, when `wanted`. Else their cores are left to the training step."""

    pool: Executor
    count: int
    wanted: Callable[[], bool]


class Gatherer:
    """For each bundle: `allocate`, `gather` until it is full, and `finish`."""

    def __init__(
        self,
        planner: Planner,
        spec: OutputSpec,
        rows: RowSource,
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
        # By tensor of a bundle: a window's shape as it is gathered and as it is handed over, and the dtype.
        self._tensors = {
            name: (spec.gathered_shape(name), spec.final_shape(name), spec.dtypes[name])
            for name in spec.outputs
        }
        if spec.rule.window.nan == "mask":
            self._tensors["finite"] = (*self._tensors["x"][:2], torch.bool)

    def allocate(self, count: int) -> dict[str, torch.Tensor]:
        bundle = {
            name: self._allocator.empty(name, (count, *shape), dtype)
            for name, (shape, _, dtype) in self._tensors.items()
        }
        self._rows.begin(bundle)
        return bundle

    def gather(self, windows: Windows, bundle: dict[str, torch.Tensor], offset: int) -> None:
        """Put `windows` into the bundle from its place `offset` on."""
        began = time.perf_counter()
        helpers = self._helpers
        threads = helpers.count + 1 if helpers and helpers.wanted() else 1
        worthwhile = len(windows) * self._planner.sizes.window_bytes // _SHARE_FROM_BYTES
        threads = max(min(threads, len(windows), worthwhile), 1)
        cuts = [len(windows) * thread // threads for thread in range(threads + 1)]
        jobs = [(windows.starts[a:b], bundle, offset + a) for a, b in itertools.pairwise(cuts)]
        futures = [helpers.pool.submit(self._gather, *job) for job in jobs[1:]] if helpers else []
        self._gather(*jobs[0])
        for future in futures:
            future.result()
        self._counters.spent("gather", began)

    def finish(self, bundle: dict[str, torch.Tensor], gathered: Sequence[Windows]) -> dict[str, Any]:
        """The bundle's tensors in their final shapes, and small NumPy arrays for the labels and the info."""
        self._rows.begin({})
        done: dict[str, Any] = {}
        for name, (shape, final, _) in self._tensors.items():
            # Even a view that changes nothing gives the GIL away.
            tensor = bundle[name] if shape == final else bundle[name].view(-1, *final)
            done["mask" if name == "finite" else name] = tensor
        classes = np.concatenate([windows.classes for windows in gathered], dtype=np.int64)
        self._counters.add_gathered(classes)
        if self._spec.rule.at not in (None, "each"):
            done["y"] = classes
        if self._spec.info:
            snapshot = self._planner.view.snapshot
            starts = np.concatenate([windows.corpus_starts for windows in gathered])
            done["series"] = snapshot.series_at(starts)
            done["start"] = starts - snapshot.series_starts[done["series"]]
            done["weight"] = self._weights[classes]
            if times := [windows.times for windows in gathered if windows.times is not None]:
                done["time"] = np.concatenate(times)
        return done

    def _gather(self, starts: Ints, out: dict[str, torch.Tensor], offset: int) -> None:
        if len(starts) < len(out["x"]):
            out = {name: whole[offset : offset + len(starts)] for name, whole in out.items()}
        for name in self._spec.outputs:
            self._rows.gather(name, starts, out[name])
        if "finite" in out:
            stored = [out["mask"]] if "mask" in out else []
            if stored and self._spec.transposed("x") and not self._spec.transposed("mask"):
                stored = [stored[0].transpose(1, 2)]
            self._allocator.apply(_mask_nonfinite, out["x"], out["finite"], *stored)


def _mask_nonfinite(x: torch.Tensor, finite: torch.Tensor, stored: torch.Tensor | None = None) -> None:
    finite.copy_(torch.isfinite(x))
    x.nan_to_num_(0.0, 0.0, 0.0)
    if stored is not None:
        finite &= stored
