"""`Predictions`: its public arguments and methods."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Literal

import numpy as np

from shardwin.dataset import WindowDataset
from shardwin.engine import cuda
from shardwin.errors import ShardwinError, listing, one_of, printable
from shardwin.inference.meeting import Meeting
from shardwin.inference.placement import COMBINES, place, predicted_targets
from shardwin.inference.result import ResultStore, begin_store, locked
from shardwin.inference.scratch import FOLDER, Scratch
from shardwin.inference.shares import Share, keep_unordered, write_alone, write_rest, write_stretch
from shardwin.inference.staging import Slab, SlabConsumer, ready_to_copy
from shardwin.inference.stitching import Scored, given_twice, window_starts
from shardwin.io.cancellable import best_effort
from shardwin.io.opening import open_storage, refuse_bucket_settings
from shardwin.store.index import PartIndex


class Predictions:
    """Writes a model's outputs for one pass to a store, which has the view's series, rows, labels and times.

    An output of (B,) or (B, C) belongs to the row of the window's target, or else to its last row. One of (B, T, C)
    belongs to each of its rows, and a forecast to the rows that it predicts. A row that nothing predicted is NaN.

    The store is complete once every rank has left its `with` block without an error, and has no rows before that.

    Args:
        data: The dataset whose batches are scored, with `info=True`. With `shuffle=False` the outputs are stitched as
            they come. In any other order they wait on disk until the end.
        path: A new or empty folder, or a URL. It is the same on all ranks.
        combine: What a row gets that several windows predict: their "mean", their "max", or the value of the window
            whose middle is nearest ("center"). "lead" keeps a column for each step of a forecast, such as "0+24".
        columns: A name for each of the C outputs. By default "0", "1" and so on.
        target: The key of the target that is predicted, if the window has several in different rows. With None, the
            outputs belong to the rows of `x`, whatever the target is.
        partial: Whether some windows may be left out. By default that is an error, as after a `break`.
        replace: Whether to replace earlier predictions at `path`. They stay as an earlier version until `gc`.
        storage_options: For a URL, as in `open`.

    Examples:
        >>> window = sw.Window(64, stride=32, cover=True, target=None)
        >>> data = sw.WindowDataset(sw.open("corpus.zarr"), window, 256, shuffle=False, info=True)
        >>> with sw.Predictions(data, "scores.zarr", combine="mean") as out:
        ...     for x, info in data:
        ...         out.add(x.sigmoid().mean(2, keepdim=True), info)
        >>> events = sw.open("scores.zarr").runs(column="0", above=0.9)
    """

    def __init__(
        self,
        data: WindowDataset,
        path: str | os.PathLike[str],
        *,
        combine: Literal["mean", "max", "center", "lead"] = "mean",
        columns: str | Iterable[Any] | None = None,
        target: Any = ...,
        partial: bool = False,
        replace: bool = False,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        _check_dataset(data)
        one_of("combine", combine, COMBINES)
        self._combine = combine
        self._names = _names(columns)
        self._planner = planner = data._pipeline.planner
        self._targets = predicted_targets(getattr(data, "trained_target", planner.rule.window.target), target)
        self._rank, self._ranks = data._rank()
        has_sampler = getattr(planner.settings, "sampler", None) is not None
        self._is_ordered = not (planner.settings.shuffle or has_sampler)
        # How many windows a sampler gives is not known ahead, but how many batches is.
        self._unit = "batches" if has_sampler else "windows"
        self._expected = 0
        if not partial:
            self._expected = (
                len(data) if has_sampler else planner.shares(self._ranks).rank_windows(self._rank)
            )
        self._added = {"windows": 0, "batches": 0}
        self._latest = (-1, 0)
        device = data._options.device
        self._gpu = cuda.open_gpu(device) if device.type == "cuda" else None
        self._form: tuple[tuple[int, ...], Any] | None = None
        self._result: ResultStore | None = None
        self._slab: Slab | None = None
        self._consumer: SlabConsumer[Share | list[PartIndex]] | None = None
        self._is_closed = False
        self._storage = open_storage(path, storage_options)
        refuse_bucket_settings(self._storage)
        self._scratch = Scratch(self._storage, self._rank)
        self._meeting = Meeting(self._storage, planner, self._rank, self._ranks) if self._ranks > 1 else None
        with self._writing(), locked(self._storage) as store:
            begin_store(store, bool(replace))
            self._storage.delete(self._scratch.folder if self._meeting else FOLDER)
            if not self._meeting:
                store.sweep()

    def add(self, output: Any, info: Any) -> None:
        """Take the outputs of one batch. They are copied, and on a GPU that copy is not waited for.

        Args:
            output: A tensor or an array of (B,), (B, C) or (B, rows, C). It is stored as float32, or as float64 if it
                is that. A target with steps also takes (B, steps).
            info: The batch's info.
        """
        if self._is_closed:
            raise ShardwinError("These predictions are closed. Add all batches inside the `with` block.")
        try:
            series, starts = info.series, info.start
        except AttributeError:
            raise ShardwinError(
                f"add takes the output and then the batch's info, its last item, not a {type(info).__name__}."
            ) from None
        if self._form is None and getattr(output, "is_cuda", False):
            self._gpu = cuda.open_gpu(output.device)
        gpu = self._gpu
        series, starts, output = (
            ready_to_copy(series, gpu),
            ready_to_copy(starts, gpu),
            ready_to_copy(output, gpu),
        )
        if not starts.ndim:
            series, starts, output = series[None], starts[None], output[None]
        count = len(starts)
        if (output.shape[1:], output.dtype) != self._form or output.shape[:1] != (count,):
            self._check_output(output, count)
        if self._is_ordered and count and isinstance(starts, np.ndarray):
            # The other thread checks every window. This finds a repeated batch at the very call that repeats it.
            if series[0] == self._latest[0] and starts[0] <= self._latest[1]:
                raise given_twice(self._planner, int(window_starts(self._planner, series, starts)[0]))
            self._latest = series[-1], starts[-1]
        if self._slab is None or self._slab.filled + count > self._slab.size:
            self._hand_over()
            assert self._result is not None
            self._slab = Slab(self._result.placement, tuple(output.shape[1:]), count, gpu)
        self._slab.put((series, starts, output))
        self._added["windows"] += count
        self._added["batches"] += 1

    def close(self) -> None:
        """Finish this rank's work, as leaving the `with` block does. In a process group, wait for the other ranks."""
        if self._is_closed:
            return
        try:
            with self._writing():
                self._finish()
        except BaseException:
            self._abandon()
            raise
        self._is_closed = True
        if self._meeting:
            self._meeting.wait()

    def __enter__(self) -> "Predictions":
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is None:
            self.close()
        elif not self._is_closed:
            self._abandon()

    def _check_output(self, output: Any, count: int) -> None:
        """Raise unless the output fits the batch and the earlier outputs. The first one settles the columns."""
        shape = tuple(output.shape)
        if isinstance(output, np.ndarray) and output.dtype.kind not in "biuf":
            raise ShardwinError(
                f"The output must be a tensor or an array of real numbers, not of {output.dtype}."
            )
        if shape[:1] != (count,):
            raise ShardwinError(
                f"The output has the shape {shape}, but the batch has {count:,} windows. Its first axis must "
                "count them."
            )
        if self._form is None:
            dtype = "float64" if str(output.dtype).endswith("float64") else "float32"
            x = self._planner.rule.geometry.x
            placement = place(shape, x, self._targets, self._combine, self._names, dtype)
            self._result = ResultStore(self._storage, self._planner, placement)
            self._consumer = SlabConsumer(self._consume, self._gpu)
        elif shape[1:] != self._form[0]:
            raise ShardwinError(
                f"The output has the shape {shape}, but the earlier ones had {(count, *self._form[0])}. Give each kind "
                "of output a Predictions of its own."
            )
        self._form = shape[1:], output.dtype

    def _hand_over(self) -> None:
        if self._slab and self._slab.filled and self._consumer:
            with self._writing():
                self._consumer.put(self._slab)
        self._slab = None

    def _consume(self, slabs: Iterator[Slab]) -> Share | list[PartIndex]:
        """Do the other thread's work. One rank in an ordered pass writes all parts, and any other leaves a share."""
        assert self._result is not None
        contents = (slab.contents() for slab in slabs)
        windows = (Scored(window_starts(self._planner, *where), values) for *where, values in contents)
        if not self._is_ordered:
            return keep_unordered(self._scratch, windows)
        if self._ranks == 1:
            return write_alone(self._result, windows)
        return write_stretch(self._result, self._scratch, windows, self._rank, self._ranks)

    def _finish(self) -> None:
        if (added := self._added[self._unit]) < self._expected:
            raise ShardwinError(
                f"Only {added:,} of this rank's {self._expected:,} {self._unit} were added, so "
                f"{printable(self._storage.url)} stays incomplete. Add every batch of a whole pass, or pass "
                "partial=True to leave the other rows NaN."
            )
        self._hand_over()
        done = self._consumer.finish() if self._consumer else Share()
        result = self._result
        with locked(self._storage) as store:
            if isinstance(done, Share):
                shares = [done]
                if self._meeting:
                    self._meeting.leave(done, result.placement if result else None)
                    if not (found := self._meeting.shares()):
                        return
                    shares, placement = found
                    result = ResultStore(self._storage, self._planner, placement) if placement else None
                if result is None:
                    raise ShardwinError("No output was added, so there are no predictions to write.")
                done = write_rest(result, self._scratch, shares)
            assert result is not None
            result.commit(store, done)

    def _abandon(self) -> None:
        """Stop after an error. The next run deletes what this one has written."""
        self._is_closed = True
        self._slab = None
        if self._consumer:
            self._consumer.cancel()
        if self._meeting:
            with suppress(OSError, ShardwinError), best_effort():
                self._meeting.give_up()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ShardwinError(
                f"Cannot write to {printable(self._storage.url)}: {error.strerror or error}. Name a folder that can be "
                "written and has room, and score again."
            ) from error


def _check_dataset(data: Any) -> None:
    if not isinstance(data, WindowDataset):
        raise ShardwinError(
            f"Predictions takes the WindowDataset itself, even if a loader wraps it, not a {type(data).__name__}."
        )
    planner = data._pipeline.planner
    if not data._options.info:
        raise ShardwinError("Predictions places each output by the batch's info. Give the dataset info=True.")
    if planner.settings.drop_last:
        raise ShardwinError("With drop_last=True some windows would get no prediction. Leave it out.")
    if (planner.quotas > planner.available).any():
        raise ShardwinError(
            "This balance repeats windows, and each can have only one prediction. Leave it out."
        )


def _names(columns: Any) -> tuple[str, ...] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str | set | frozenset)
    names = tuple(map(str, columns)) if is_list else (columns,)
    if not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise ShardwinError(f"columns must be a name, or a list of different names, not {listing(names)}.")
    return names
