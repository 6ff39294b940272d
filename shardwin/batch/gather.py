"""Cutting windows out of the buffer, with their labels and their info."""

import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from shardwin.arithmetic import Ints
from shardwin.batch.buffer import Gatherer
from shardwin.batch.outputs import Recipe
from shardwin.metrics.counters import Counters
from shardwin.planner import Planner
from shardwin.read.reader import Picks

_SHARE_FROM_BYTES = 2**22
_MASK_SLAB_BYTES = 2**21


class Workshop(Protocol):
    """Where batches are made."""

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """Run an operation that touches only `tensors`, whose first axes count the same windows."""


class HostWorkshop:
    def __init__(self, empty: Callable[[str, tuple[int, ...], torch.dtype], torch.Tensor]) -> None:
        self._empty = empty

    def empty(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return self._empty(name, shape, dtype)

    def apply(self, function: Callable[..., object], *tensors: torch.Tensor) -> None:
        """In slabs, so that temporaries stay small and in the cache."""
        step = max(_MASK_SLAB_BYTES // tensors[0][0].nbytes, 1)
        for first in range(0, len(tensors[0]), step):
            function(*(tensor[first : first + step] for tensor in tensors))


@dataclass(frozen=True)
class Helpers:
    """`count` threads that share large gathers, when `wanted`. Else their cores are left to the training step."""

    pool: Executor
    count: int
    wanted: Callable[[], bool]


class Cutter:
    def __init__(
        self,
        planner: Planner,
        recipe: Recipe,
        rows: Gatherer,
        workshop: Workshop,
        counters: Counters,
        helpers: Helpers | None = None,
    ) -> None:
        self._recipe, self._rows, self._workshop = recipe, rows, workshop
        self._counters, self._helpers = counters, helpers
        self._snapshot, self._window_bytes = planner.view.snapshot, planner.demand.window_bytes
        self._weights = (planner.available / np.maximum(planner.quotas, 1)).astype(np.float32)
        self._cut_shapes = {name: recipe.cut_shape(name) for name in recipe.outputs}
        self._final_shapes = {name: recipe.final_shape(name) for name in recipe.outputs}
        self._dtypes = dict(recipe.dtypes)
        if recipe.rule.window.nan == "mask":
            self._cut_shapes["finite"], self._final_shapes["finite"] = (
                self._cut_shapes["x"],
                self._final_shapes["x"],
            )
            self._dtypes["finite"] = torch.bool

    def cut(self, lots: Iterable[Picks], count: int) -> dict[str, Any]:
        """Tensors of the workshop and small NumPy arrays, by name, for the `count` windows in `lots`."""
        out = {
            name: self._workshop.empty(name, (count, *shape), self._dtypes[name])
            for name, shape in self._cut_shapes.items()
        }
        done, seen = 0, []
        for picks in lots:
            began = time.perf_counter()
            self._share(picks.starts, out, done)
            self._counters.spent("gather", began)
            done += len(picks.starts)
            seen.append(picks)
        cut: dict[str, Any] = dict(out)
        for name, shape in self._final_shapes.items():
            if shape != self._cut_shapes[name]:  # Even a view that changes nothing gives the GIL away.
                cut[name] = out[name].view(count, *shape)
        if "finite" in cut:
            cut["mask"] = cut.pop("finite")
        return cut | self._describe(seen)

    def _share(self, starts: Ints, out: dict[str, torch.Tensor], offset: int) -> None:
        helpers = self._helpers
        hands = helpers.count + 1 if helpers and helpers.wanted() else 1
        hands = max(min(hands, len(starts), len(starts) * self._window_bytes // _SHARE_FROM_BYTES), 1)
        cuts = [len(starts) * hand // hands for hand in range(hands + 1)]
        jobs = [(starts[a:b], out, offset + a) for a, b in itertools.pairwise(cuts)]
        futures = [helpers.pool.submit(self._gather, *job) for job in jobs[1:]] if helpers else []
        self._gather(*jobs[0])
        for future in futures:
            future.result()

    def _gather(self, starts: Ints, out: dict[str, torch.Tensor], offset: int) -> None:
        if len(starts) < len(out["x"]):
            out = {name: whole[offset : offset + len(starts)] for name, whole in out.items()}
        for name in self._recipe.outputs:
            self._rows.gather(name, starts, out[name])
        if "finite" in out:
            stored = [out["mask"]] if "mask" in out else []
            if stored and self._recipe.transposed("x") and not self._recipe.transposed("mask"):
                stored = [stored[0].transpose(1, 2)]
            self._workshop.apply(_mask_nonfinite, out["x"], out["finite"], *stored)

    def _describe(self, lots: list[Picks]) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {}
        classes = np.concatenate([picks.classes for picks in lots], dtype=np.int64)
        self._counters.add_cut(classes)
        if self._recipe.rule.at not in (None, "each"):
            arrays["y"] = classes
        if self._recipe.info:
            starts = np.concatenate([picks.corpus_starts for picks in lots])
            arrays["series"] = self._snapshot.series_at(starts)
            arrays["start"] = starts - self._snapshot.series_starts[arrays["series"]]
            arrays["weight"] = self._weights[classes]
            if times := [picks.times for picks in lots if picks.times is not None]:
                arrays["time"] = np.concatenate(times)
        return arrays


def _mask_nonfinite(x: torch.Tensor, finite: torch.Tensor, stored: torch.Tensor | None = None) -> None:
    finite.copy_(torch.isfinite(x))
    x.nan_to_num_(0.0, 0.0, 0.0)
    if stored is not None:
        finite &= stored
