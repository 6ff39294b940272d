"""The dataset: its arguments, its epochs and its state."""

import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardwin import summary
from shardwin.batch.lookup import look_up
from shardwin.batch.outputs import torch_dtype
from shardwin.corpus.corpus import Corpus
from shardwin.corpus.stats import Stats
from shardwin.device import cuda
from shardwin.engine import Delivery, Engine
from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.metrics.passes import Journal
from shardwin.order.batches import Course, Seat, budget_for, windows_left
from shardwin.planner import Settings, WindowCounts
from shardwin.resume import frameworks as callers
from shardwin.resume.loader import WindowLoader
from shardwin.resume.position import Ledger, Start
from shardwin.resume.ranks import detect_rank, given_rank, rank_pid
from shardwin.resume.state import Cursor, cursor_of, engine_for, to_state
from shardwin.resume.workers import Member
from shardwin.select.balance import Balance
from shardwin.select.window import Window
from shardwin.tasks.cluster import Cluster


class WindowDataset(IterableDataset[Any]):
    """Batches of windows from `corpus`: `(x, y)`, or `x` without a target, and with `info` a named tuple more.

    The order is a function of the data, the arguments, the epoch and the numbers of ranks and workers.
    `memory` bounds all that one rank holds. A batch belongs to the caller: nothing here changes it later.
    """

    def __init__(
        self,
        corpus: Corpus,
        window: int | Window,
        batch_size: int | None,
        *,
        balance: Literal["equal"] | Balance | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        memory: str | int = "4GB",
        device: Any = "cpu",
        buffer: Literal["auto", "host", "device"] = "auto",
        dtype: Any = torch.float32,
        normalize: Stats | None = None,
        transform: Callable[[Any, torch.Generator], Any] | None = None,
        info: bool = False,
        client: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not isinstance(corpus, Corpus):
            raise ShardwinError(
                f"corpus must come from sw.open or sw.from_arrays, not be a {type(corpus).__name__}."
            )
        view, device, dtype = corpus._view, cuda.parse_device(device), torch_dtype(dtype)
        settings = Settings.checked(
            window, batch_size, balance, shuffle, seed, drop_last, memory, dtype.itemsize
        )
        one_of("buffer", buffer, ("auto", "host", "device"))
        if buffer == "device" and device.type not in ("cpu", "cuda"):
            raise ShardwinError(f'buffer="device" needs a CUDA device, not {device}. Use buffer="host".')
        if transform is not None and not callable(transform):
            raise ShardwinError(f"transform must be a function of (batch, generator), not {transform!r}.")
        if client is not None and view.snapshot.storage is None:
            raise ShardwinError(
                "client= would copy your arrays into every task. Leave it out, or ingest them."
            )
        self._cluster = Cluster(client)
        self._given_rank = given_rank(rank, world_size)
        self._parent_rank: tuple[int, tuple[int, int]] | None = None
        delivery = Delivery(
            device, buffer, dtype, normalize, transform, bool(info), batch_size is None, self._cluster
        )
        self._engine = Engine(view, settings, delivery)
        if self._given_rank:
            self._engine.planner.shares(self._given_rank[1])
        self._ledger = Ledger(Cursor(0, view.snapshot.version), settings.shuffle)
        self._journal = Journal(self._cluster, self._engine.planner)
        self._handed: tuple[Start, Course, int] | None = None
        self._member = Member(self._ledger)
        self._single = batch_size is None
        self._ahead: str | None = None

    def __len__(self) -> int:
        """The items that this rank gets in a whole epoch."""
        (rank, ranks), planner = self._rank(), self._at(self._ledger.start().cursor).planner
        if planner.settings.shuffle:
            callers.warn_if_lightning_is_blind(sys._getframe(1))
        return planner.shares(ranks).batches(rank)

    def __iter__(self) -> Iterator[Any]:
        self._handed, worker = None, get_worker_info()
        if not self._single and not (worker and worker.id):
            callers.warn_if_batched_again(sys._getframe(1))
        if worker is None:
            return self._pass()
        self._member.join()
        return self._worker_pass(worker.id, worker.num_workers)

    @property
    def epoch(self) -> int:
        """The epoch of the current pass, or between passes of the next."""
        return self._ledger.start().cursor.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A state that was loaded in the middle of it keeps its place."""
        # accelerate's loaders call this on every rank before they read, so all ranks fail and none hangs.
        if callers.in_accelerate():
            callers.refuse_second_sharding(self._rank()[1])
        self._member.aim(self._ledger.set_epoch(whole_number("epoch", epoch, 0)))

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch handed over, as plain JSON. In lockstep it is the same on all ranks."""
        worker = get_worker_info()
        start = self._member.start() if worker else self._ledger.start()
        if not worker and self._ledger.astray:
            raise ShardwinError(
                "DataLoader workers run ahead of training, so the dataset cannot tell which batches were used. "
                "Iterate over data.loader(num_workers=...) and save its state_dict()."
            )
        cursor, turn = start.cursor, start.turn
        if self._handed and self._handed[0].era == start.era:
            if self._ahead and self._ahead != callers.running_ahead():
                raise ShardwinError(f"Batches are being taken ahead of the training loop. {self._ahead}")
            cursor = self._handed[1].after(self._handed[2])
            turn = (worker.id + 1) % worker.num_workers if worker else 0
        state = to_state(cursor, deepcopy(self._at(cursor).identity))
        return state | {"turn": turn} if worker else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from `state`, with any number of ranks and workers, any `memory` and any batch size."""
        cursor = cursor_of(state)
        engine = engine_for(self._engine, cursor.version, state["identity"])
        cursor = replace(cursor, version=engine.planner.view.snapshot.version)
        # Both raise if the epoch cannot be finished, which is better known now than at the first batch.
        budget_for(engine.planner, cursor, 1)
        windows_left(engine.planner, cursor.legs)
        self._switch(engine)
        self._handed = None
        if get_worker_info():
            self._member.restore(cursor, state.get("turn", 0))
            return
        self._ledger.move(cursor)
        if cursor.legs and callers.in_lightning():
            callers.warn_if_lightning_cuts_short(self._course(Start(cursor, 0)), len(self))

    def loader(self, **options: Any) -> WindowLoader:
        """A `DataLoader` of this dataset, with `state_dict` and `load_state_dict`. `options` are its own."""
        return WindowLoader(self, **options)

    def counts(self) -> WindowCounts:
        """Windows by class: available, kept per epoch over all ranks, and lost to edges, gaps and NaNs."""
        planner = self._engine.planner
        with self._cluster.runner(planner.view.snapshot.concurrency) as runner:
            return planner.counts(runner)

    def lookup(self, series: Any, start: int) -> Any:
        """One window as `info` names it, on the CPU and without `transform`. It need not be a kept one."""
        return look_up(self._engine.planner, self._engine.recipe, series, start)

    def correct_logits(self, logits: Any) -> torch.Tensor:
        """Logits of a model trained on this dataset, moved to the class shares that the corpus really has.

        The last axis is classes; or it has length 1, for the log-odds of class 1 against class 0.
        """
        planner, logits = self._engine.planner, torch.as_tensor(logits)
        shifts = np.log(np.where(planner.quotas > 0, planner.available / np.maximum(planner.quotas, 1), 1))
        if logits.shape[-1:] == (1,) and len(shifts) == 2:
            shifts = np.diff(shifts)
        if planner.rule.labels is None or logits.shape[-1:] != shifts.shape or not logits.is_floating_point():
            raise ShardwinError(
                f"correct_logits needs a Label target, and floats whose last axis has its {len(shifts)} classes "
                f"(or length 1, of two classes), not {logits.dtype} of the shape {tuple(logits.shape)}."
            )
        return torch.add(logits, torch.from_numpy(shifts).to(logits.dtype).to(logits.device))

    def report(self, *, quiet: bool = False) -> dict[str, Any]:
        """This rank's figures of the current or the last pass, workers included, as a flat dict of numbers.

        Two values are text: "bound", and the "verdict", which is also printed unless `quiet`.
        """
        report = self._journal.report()
        if not quiet:
            print(report["verdict"])
        return report

    def close(self) -> None:
        """Stop all threads and free the buffer. The dataset can still be used, and then starts them anew."""
        self._engine.close()

    def __enter__(self) -> "WindowDataset":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no torch.distributed of its own to ask. A launcher that spawns ranks has no rank.
        state = vars(self) | {"_parent_rank": None, "_handed": None}
        with suppress(ShardwinError):
            state["_parent_rank"] = os.getpid(), self._rank()
        return state

    def __repr__(self) -> str:
        return summary.in_a_line(self._engine.planner, self._engine.recipe.final_shape("x"))

    def _repr_html_(self) -> str:
        return summary.in_html(self._engine.planner, self._engine.recipe.final_shape("x"))

    def _rank(self) -> tuple[int, int]:
        """Never cached: the dataset may be made, and measured, before the process group is."""
        if self._given_rank:
            return self._given_rank
        if get_worker_info() and self._parent_rank and self._parent_rank[0] == rank_pid():
            return self._parent_rank[1]
        return detect_rank()

    def _at(self, cursor: Cursor) -> Engine:
        """A persistent worker learns of a loaded state only through the ledger."""
        self._switch(self._engine.at_version(cursor.version))
        return self._engine

    def _switch(self, engine: Engine) -> None:
        if engine is not self._engine:
            self._engine.close()
            self._engine = engine

    def _course(self, start: Start, worker: int = 0, workers: int = 1) -> Course:
        seat = Seat(*self._rank(), (worker - start.turn) % workers, workers)
        return Course(self._at(start.cursor).planner, start.cursor, seat)

    def _pass(self) -> Generator[Any]:
        start, self._ahead = self._ledger.begin(), callers.running_ahead()
        yield from self._run(start, self._course(start), lambda: self._ledger.end(start))

    def _worker_pass(self, worker: int, workers: int) -> Generator[Any]:
        start, self._ahead = self._member.begin(), None
        course = self._course(start, worker, workers)
        if course.batches or course.busy_workers <= 0:
            yield from self._run(start, course, lambda: self._member.end(start, course.busy_workers))
        else:
            self._member.end(start, None)

    def _run(self, start: Start, course: Course, end: Callable[[], None]) -> Generator[Any]:
        def handing(batch: int) -> None:
            # Before the yield, so that a state taken on the last batch is the start of the next epoch.
            self._handed = start, course, batch
            if batch == course.batches[-1]:
                end()

        if not course.batches:
            end()
        journal, crew = self._journal, self._member.crew if get_worker_info() else None
        with journal.keep_in_worker(course, crew) if crew else journal.keep(course) as counters:
            yield from self._engine.run(course, counters, handing)

    def _take_back_end(self) -> None:
        """For a Prefetcher that was left with batches in hand: training never got to the end of the pass."""
        if self._handed:
            self._ledger.take_back_end(self._handed[0])

    def _lead(self, workers: int, batches: Callable[[], Iterator[Any]]) -> Generator[Any]:
        """The pass of a `WindowLoader` with workers, counted here as its batches are handed over."""
        self._handed = None
        start, self._ahead = self._ledger.begin(led=True), callers.running_ahead()
        course = self._course(start, 0, workers)
        with self._journal.keep(course, led=True) as counters:
            for number, batch in enumerate(batches(), course.leg.done):
                counters.end_wait(course.size(number))
                self._handed = start, course, number
                if number + 1 == course.total:
                    self._ledger.end(start)
                yield batch
                counters.begin_wait()
        self._ledger.end(start)
