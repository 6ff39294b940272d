"""The dataset: its public arguments and methods."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from types import EllipsisType
from typing import Any, Literal

import torch
from torch.utils.data import get_worker_info

import shardwin
from shardwin.corpus.corpus import Corpus
from shardwin.corpus.stats import Stats
from shardwin.engine import cuda
from shardwin.engine.counters import Counters
from shardwin.engine.indexed import IndexedWindows
from shardwin.engine.outputs import gathered_dtype, torch_dtype
from shardwin.engine.pipeline import Pipeline
from shardwin.engine.resume import pipeline_for
from shardwin.errors import ShardwinError, whole_number
from shardwin.io.client import Cluster
from shardwin.monitor.description import describe_dataset, describe_pass, in_a_line, in_html
from shardwin.monitor.report import PassMetrics
from shardwin.plan.balance import Balance
from shardwin.plan.listing import WindowList, list_windows
from shardwin.plan.notices import notice_on_making
from shardwin.plan.planner import WindowCounts
from shardwin.plan.refusals import refuse_unsound
from shardwin.plan.samplers.base import WindowSampler
from shardwin.plan.samplers.given import with_sampler
from shardwin.plan.settings import BatchOptions, Settings, Shuffle
from shardwin.plan.window import Window
from shardwin.training import frameworks
from shardwin.training.agreement import Agreement, call_site
from shardwin.training.batches import WorkerBatches, WorkerId
from shardwin.training.iterable import SelfOrdered
from shardwin.training.loader import Launches, WindowLoader
from shardwin.training.logits import corrected_logits, logit_shifts
from shardwin.training.position import Pass, SharedStart, Tracker
from shardwin.training.ranks import detect_rank, given_rank
from shardwin.training.state import Position, State
from shardwin.training.workers import WorkerTracker
from shardwin.util.processes import rank_pid


class WindowDataset(SelfOrdered):
    """Shuffled, class-balanced batches of windows, cut on the fly from a corpus of any size.

    Each pass is one epoch, and yields whole batches: `(x, y)`, or `x` alone without a target, and with `info` a
    named tuple more. For B windows of T rows of F features, `x` is (B, T, F) and a label `y` is (B,) int64; `Window`
    has the other shapes, and can make `y` a dict of several outputs. A batch belongs to the caller: nothing here
    changes it later. The order depends only on the data, the arguments, the epoch, and the numbers of ranks and
    workers.

    Args:
        corpus: The rows, from `shardwin.open` or `shardwin.from_arrays`.
        window: A `Window`, or just its length in rows.
        batch_size: Windows in a batch. With None it yields single windows, which have no batch axis. A sampler
            that makes whole batches needs none.
        balance: How many windows of each class or stratum an epoch takes: "equal", a `Balance`, or None for all.
        shuffle: The order. True, or "global", is a true permutation at any size. For a slow disk or a bucket,
            `Shuffle(per_visit=16)` trains much like it for far fewer reads, and "once" reads each row only once
            but can train worse. With False each window comes once, in corpus order, the same in every pass.
        sampler: What names the windows, in place of `balance` and the shuffle: `CrossSections`, `Streams`, or a torch
            `Sampler` or another iterable. Each item of that is a row number of `windows()`, a tuple `(series, start)`,
            or a pair of such arrays, which is one whole batch. Give all ranks the same one. Its `set_epoch` is called.
        seed: Of the order, the thinning and the transform's generator.
        drop_last: Drop fewer than ranks x `batch_size` windows, so that all batches are full.
        memory: The most that one rank holds, its workers included: bytes, or text such as "24GB". More lets
            windows share reads, and a corpus that fits is read only once.
        device: Where batches arrive, such as "cuda".
        buffer: Where the rows live: in RAM ("host"), on the GPU ("device"), or there if they are few ("auto").
        dtype: Of `x`.
        normalize: Statistics to scale `x` by, as (x - mean) / std. Give training's to validation too.
        transform: `transform(batch, generator)` returns what is yielded in the batch's place. Its
            `torch.Generator` is seeded for each batch, so a resumed run draws the same.
        info: Add a named tuple of (B,) tensors: each window's `series`, its `start` in that, its `weight`
            (1 / expected draws), where the corpus has them its `time` and its `mask`, and with `Streams` its `reset`.
        client: A `distributed.Client` that runs the read tasks. By default they run in threads here.
        rank: This process's number among `world_size`. By default both come from `torch.distributed`, or else
            from RANK and WORLD_SIZE.
        world_size: How many processes share each epoch.
        name: What the dashboard calls it. Datasets of one name share a row there.

    Examples:
        >>> corpus = sw.from_arrays(np.zeros((1000, 8), "float32"), labels=np.arange(1000) % 2)
        >>> data = sw.WindowDataset(corpus, window=64, batch_size=32, balance="equal")
        >>> x, y = next(iter(data))
        >>> tuple(x.shape), tuple(y.shape), len(data)
        ((32, 64, 8), (32,), 30)
    """

    def __init__(
        self,
        corpus: Corpus,
        window: int | Window,
        batch_size: int | EllipsisType | None = ...,
        *,
        balance: Literal["equal"] | Balance | None = None,
        shuffle: bool | Literal["global", "once"] | Shuffle = True,
        sampler: Iterable[Any] | WindowSampler | None = None,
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
        name: str | None = None,
    ) -> None:
        if not isinstance(corpus, Corpus):
            raise ShardwinError(
                f"corpus must come from sw.open or sw.from_arrays, not be a {type(corpus).__name__}."
            )
        view = corpus._view
        dtype = torch_dtype(dtype)
        device = cuda.parse_device(device, dtype)
        itemsize = gathered_dtype(dtype, [view.snapshot.schema.dtype], normalize).itemsize
        size = None if batch_size is ... else batch_size
        settings = Settings.checked(window, size, balance, shuffle, seed, drop_last, memory, itemsize)
        settings, makes_batches = with_sampler(settings, sampler, size is not None)
        if batch_size is ... and not makes_batches:
            raise ShardwinError(
                "batch_size is missing. Give the windows in a batch, or None for single windows."
            )
        single = size is None and not makes_batches
        self._options = BatchOptions(device, buffer, dtype, normalize, transform, bool(info), single)
        if client is not None and any(each.storage is None for each in view.sources):
            raise ShardwinError(
                "client= would copy your arrays into every task. Leave it out, or ingest them."
            )
        cluster = Cluster(client)
        self._given_rank = given_rank(rank, world_size)
        self._parent_rank: tuple[int, tuple[int, int]] | None = None
        self._opened = self._pipeline = Pipeline(view, settings, self._options, cluster)
        if self._given_rank and not settings.sampler:
            # It raises if the ranks cannot share an epoch.
            self._pipeline.planner.shares(self._given_rank[1])
        refuse_unsound(self._pipeline.planner, self._options)
        notice_on_making(self._pipeline.planner)
        self._rank_tracker = Tracker(SharedStart(Position(0, view.snapshot.version), bool(settings.shuffle)))
        self._worker_tracker: WorkerTracker | None = None
        self._launches = Launches()
        self._prepared: Pass | None = None
        described = describe_dataset(name, self._pipeline.planner, self._options)
        self._metrics = PassMetrics(cluster, self._pipeline.planner.strata.names, described)
        self._agreement = Agreement(self._given_rank)
        self._agreement.announce(self._facts)

    def __len__(self) -> int:
        """Return the batches that this rank gets in a whole epoch."""
        self._agreement.announce(self._facts)
        start = self._tracker.start()
        length = self._pipeline_at(start).length(start, *self._rank())
        frameworks.check_length(self, length, bool(self._pipeline.planner.settings.shuffle))
        frameworks.let_skipping_loaders_set_the_epoch(WindowDataset)
        return length

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if not self._options.single and not (worker and worker.id):
            frameworks.warn_if_batched_again(self)
        if isinstance(tracker := self._tracker, WorkerTracker):
            tracker.join()
        return self._serve(call_site())

    @property
    def epoch(self) -> int:
        """The epoch of the current pass, or between passes of the next. A pass's last batch advances it."""
        return self._tracker.epoch()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. It is only needed if you leave passes early, which then start again.

        Args:
            epoch: From 0. A state that was loaded in the middle of this epoch keeps its position.
        """
        epoch = whole_number("epoch", epoch, 0)
        if frameworks.in_prepared_loader():
            frameworks.refuse_prepared_loader(self._rank()[1], self._rank_tracker.discards_loaded(epoch))
        if self._pipeline.planner.settings.shuffle:
            frameworks.warn_if_keras_goes_back(epoch, self._tracker.start().epoch)
        self._prepared = None
        self._tracker.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch handed over, as plain JSON.

        In lockstep it is the same on all ranks.

        Examples:
            >>> data = sw.WindowDataset(sw.open("corpus.zarr"), window=64, batch_size=32)
            >>> batch = next(iter(data))
            >>> resumed = sw.WindowDataset(sw.open("corpus.zarr"), window=64, batch_size=32)
            >>> resumed.load_state_dict(data.state_dict())
            >>> len(list(resumed)) == len(data) - 1
            True
        """
        if self._prepared and not self._prepared.finished and not frameworks.in_prepared_loader():
            raise ShardwinError(
                f"Batches are being taken ahead of the training loop. {frameworks.UNPREPARED}"
            )
        position, turn = self._tracker.position()
        pipeline = self._pipeline_at(position)
        members = [source.version for source in pipeline.planner.view.sources if position.version is None]
        return State(position, pipeline.identity, members if any(members) else [], turn).to_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on from a saved position.

        Args:
            state: What `state_dict` returned. Ranks, workers, `memory` and the batch size may have changed since.
                Other data, windows, balance, seed or statistics are an error that says what differs. If the store
                has changed, the dataset goes back to the state's version, unless a split would then differ.
        """
        saved = State.from_dict(state, self._opened.planner.settings.shuffle)
        pipeline = pipeline_for(saved, self._opened)
        position = replace(
            saved.position,
            version=pipeline.planner.view.snapshot.version,
            each_by_last=pipeline.planner.settings.each_by_last and bool(saved.position.segments),
        )
        pipeline.verify(position)
        self._switch(pipeline)
        self._pipeline_at(position)
        self._prepared = None
        self._tracker.load(position, saved.turn)
        if position.segments and not get_worker_info() and frameworks.in_lightning():
            frameworks.warn_if_lightning_cuts_short(self._batches(0, 1, position, 0), len(self))

    def loader(self, **options: Any) -> WindowLoader:
        """Return a `DataLoader` of this dataset that has `set_epoch`, `state_dict` and `load_state_dict`.

        Args:
            **options: Those of a `DataLoader`, such as `num_workers`; but not `batch_size` or `in_order`.
        """
        frameworks.let_skipping_loaders_set_the_epoch(WindowDataset)
        return WindowLoader(self, **options)

    def counts(self) -> WindowCounts:
        """Windows by class or stratum: available, kept per epoch over all ranks, and lost to edges, gaps and NaNs."""
        with self._pipeline.runner() as runner:
            return self._pipeline.planner.in_epoch(self.epoch, runner).counts(runner)

    def windows(self, series: Any = None) -> WindowList:
        """List every window before balancing, in corpus order. No feature is read.

        Args:
            series: Only those of this series or of these, by name or as `info.series` numbers them. The list takes 32
                bytes for each window, so a large corpus is listed in pieces.

        Returns:
            A named tuple of NumPy arrays: `series`, `start` and `time` as in `info`, and the class id as `label`. A
            corpus without labels or times has None for them.

        Examples:
            >>> data = sw.WindowDataset(sw.from_arrays(np.zeros((6, 1)), labels=[0, 0, 0, 1, 1, 0]), 3, 2)
            >>> data.windows().start, data.windows().label
            (array([0, 1, 2, 3]), array([0, 1, 1, 0]))
        """
        with self._pipeline.runner() as runner:
            return list_windows(self._pipeline.planner.in_epoch(self.epoch, runner).census, series, runner)

    def lookup(self, series: Any, start: Any) -> Any:
        """Return any window, kept or not, on the CPU and without `transform`. One that does not exist is an error.

        Args:
            series: Its series, by name or as `info.series` numbers it.
            start: Its first row in that series, as in `info.start`. With arrays for either or both, the result is a
                batch of those windows, in that order. Otherwise it has no batch axis.

        Examples:
            >>> data = sw.WindowDataset(sw.from_arrays(np.arange(100.0)), window=4, batch_size=8)
            >>> data.lookup(0, [50, 7])[..., 0]
            tensor([[50., 51., 52., 53.],
                    [ 7.,  8.,  9., 10.]])
        """
        return self._pipeline.window_reader.look_up(series, start)

    def indexed(self) -> IndexedWindows:
        """Return a map-style torch `Dataset` whose item i is the window in row i of `windows()`, on the CPU.

        It keeps no list, and reads each batch of a `DataLoader` in one go. `transform` applies to it, but `balance`,
        `sampler` and the ranks do not: what is drawn is up to the `DataLoader`.

        Examples:
            >>> windows = sw.WindowDataset(sw.from_arrays(np.zeros((100, 3))), 4, None).indexed()
            >>> len(windows), next(iter(torch.utils.data.DataLoader(windows, batch_size=8, shuffle=True))).shape
            (97, torch.Size([8, 4, 3]))
        """
        return IndexedWindows(self._pipeline, self._pipeline.planner_in(self.epoch).census)

    def correct_logits(self, logits: Any) -> torch.Tensor:
        """Logits of a model trained on this dataset, moved to the class shares that the corpus really has.

        Args:
            logits: (..., classes); or (..., 1), for the log-odds of class 1 against class 0.
        """
        return corrected_logits(logits, logit_shifts(self._pipeline.planner))

    def recipe(self) -> "shardwin.Recipe":
        """Return all that turns raw data into this dataset's `x`, so that new data can be prepared in the same way."""
        return shardwin.Recipe._of(self)

    def report(self, *, quiet: bool = False) -> dict[str, Any]:
        """Return this rank's figures of the current or the last pass, workers included, as a flat dict of numbers.

        Two values are text: "bound", and the "verdict", which says whether training waited and what would help.

        Args:
            quiet: Do not print the verdict.
        """
        report = self._metrics.report()
        if not quiet:
            print(report["verdict"])
        return report

    def close(self) -> None:
        """Stop all threads and free the buffer. The dataset can still be used, and then starts them anew."""
        self._pipeline.close()

    def __enter__(self) -> "WindowDataset":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no torch.distributed of its own to ask. A launcher that spawns ranks has no rank.
        state = vars(self) | {"_parent_rank": None, "_worker_tracker": None, "_prepared": None}
        with suppress(ShardwinError):
            state["_parent_rank"] = os.getpid(), self._rank()
        return state

    def __repr__(self) -> str:
        return in_a_line(self._pipeline.planner, self._pipeline.spec.final_shape("x"), self._rank_if_known())

    def _repr_html_(self) -> str:
        return in_html(self._pipeline.planner, self._pipeline.spec.final_shape("x"), self._rank_if_known())

    @property
    def _tracker(self) -> Tracker | WorkerTracker:
        """The owner of the position in this process."""
        if (worker := get_worker_info()) is None:
            return self._rank_tracker
        if self._worker_tracker is None:
            self._worker_tracker = WorkerTracker(
                self._rank_tracker.shared, self._launches.group_name(worker.id)
            )
        return self._worker_tracker

    def _rank(self) -> tuple[int, int]:
        """Return the rank and the world size.

        They are never cached, since the process group may start after the dataset.
        """
        if self._given_rank:
            return self._given_rank
        if get_worker_info() and self._parent_rank and self._parent_rank[0] == rank_pid():
            return self._parent_rank[1]
        return detect_rank()

    def _rank_if_known(self) -> tuple[int, int]:
        with suppress(ShardwinError):
            return self._rank()
        return 0, 1

    def _pipeline_at(self, position: Position) -> Pipeline:
        """Return the pipeline for the position's version of the store.

        A persistent worker learns only from its position that a state of another version was loaded.
        """
        if not self._pipeline.is_at(position.version, position.each_by_last):
            self._switch(self._opened.at(position.version, position.each_by_last))
        return self._pipeline

    def _switch(self, pipeline: Pipeline) -> None:
        if pipeline is not self._pipeline:
            self._pipeline.close()
            self._pipeline = pipeline

    def _batches(self, worker: int, workers: int, position: Position, turn: int) -> WorkerBatches:
        worker_id = WorkerId(*self._rank(), (worker - turn) % workers, workers)
        return self._pipeline_at(position).batches(position, worker_id)

    def _facts(self) -> dict[str, Any]:
        """Return what all ranks must have alike when they make the dataset."""
        settings = self._opened.planner.settings
        return self._opened.identity | {"batch_size": settings.batch_size, "drop_last": settings.drop_last}

    def _require_agreement(self, site: str, batches: WorkerBatches) -> None:
        """Raise if the ranks differ in a pass. One that only rank 0 makes in a shared loop is usually in order."""
        self._agreement.announce(self._facts)
        kind = "shuffled" if batches.planner.settings.shuffle else "ordered"
        self._agreement.require(f"{site}/{kind}", lambda: self._pipeline.identity | batches.facts())

    def _serve(self, site: str) -> Generator[Any]:
        """Yield the batches of a pass in this process, which is a rank's or a worker's.

        The pass begins at its first batch.
        """
        tracker = self._tracker
        worker = get_worker_info()
        plan = (
            partial(self._batches, worker.id, worker.num_workers) if worker else partial(self._batches, 0, 1)
        )
        with tracker.begin(plan) as current:
            self._require_agreement(site, current.batches)
            self._prepared = current if not worker and frameworks.in_prepared_loader() else None
            info = describe_pass(current.batches, self._pipeline.cluster, worker is not None)
            recording: AbstractContextManager[Counters]
            if not isinstance(tracker, WorkerTracker):
                recording = self._metrics.record(info)
            elif current.numbers:
                recording = self._metrics.record_in_worker(info, tracker.pass_id, len(current.numbers))
            else:
                return
            with recording as counters:
                yield from self._pipeline.run(current, counters)

    def _lead(
        self, group: str, workers: int, start: Callable[[], Iterator[Any]], site: str
    ) -> Generator[Any]:
        """Yield the batches of a `WindowLoader` with workers, and count them here as they are handed over."""
        with (
            self._rank_tracker.begin(partial(self._batches, 0, workers), group) as current,
            self._metrics.record(describe_pass(current.batches, self._pipeline.cluster, True)) as counters,
        ):
            self._require_agreement(site, current.batches)
            self._prepared = None
            for number, batch in enumerate(start(), current.numbers.start):
                counters.end_wait(current.batches.size(number))
                current.hand_over(number)
                yield batch
                current.require_own_process()
                counters.begin_wait()
            if not current.finished:  # A subclass may yield fewer batches than it takes.
                current.hand_over(current.numbers[-1])
