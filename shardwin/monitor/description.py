"""Describing a dataset: in a line, in a table for notebooks, and to the report and the dashboard."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np

from shardwin.corpus.view import View
from shardwin.engine.lookahead import LookaheadSizes
from shardwin.errors import ShardwinError, printable
from shardwin.io.client import Cluster
from shardwin.io.files import outgrows_page_cache
from shardwin.io.local import LocalStorage
from shardwin.monitor.dtypes import safe_dtypes
from shardwin.monitor.info import CheaperOrder, DatasetInfo, PassInfo, PlanOutline
from shardwin.plan.memory import Layout, lay_out
from shardwin.plan.orders.epoch import Shares
from shardwin.plan.orders.variety import variety_of_lanes
from shardwin.plan.planner import Planner
from shardwin.plan.samplers.given import GivenSampler
from shardwin.plan.settings import BatchOptions, Shuffle, ShuffleChoice, describe_shuffle
from shardwin.store.schema import FEATURES
from shardwin.training.batches import WorkerBatches
from shardwin.util.display import html_card
from shardwin.util.threads import core_count
from shardwin.util.units import format_bytes

_SHOWN_CLASSES = 60
_VARIETY_BATCHES = (32, 1024)

# From these sizes on, the fixed work for a bundle or a read task is small beside the copying.
_BUNDLE_BYTES = 2**21
_BUNDLE_BATCHES = 32
_READ_AHEAD_BYTES = 2**25


def describe_dataset(name: object, planner: Planner, options: BatchOptions) -> DatasetInfo:
    origin = partial(_origin, planner.view if name is None else None)
    if name is None:
        order = "shuffled" if planner.settings.shuffle else "in order"
        name = f"{_rows_in_words(planner.view)}, {f'by {_sampler(planner)}' if planner.sampling else order}"
    if not isinstance(name, str) or not name.strip():
        raise ShardwinError(f'name must be text such as "train", not {name!r}.')
    return DatasetInfo(
        name,
        origin,
        partial(safe_dtypes, planner, options),
        partial(_outline, planner),
        partial(_cheaper_orders, planner),
    )


def describe_pass(batches: WorkerBatches, cluster: Cluster, in_workers: bool) -> PassInfo:
    planner = batches.planner
    settings = planner.settings
    # A concat can have several stores, and one of them twice.
    stores = list({source.storage.url: source for source in planner.view.sources if source.storage}.values())
    storages = [store.features_storage for store in stores]
    distant = [storage for storage in storages if not isinstance(storage, LocalStorage)]
    codecs = {store.schema.codec for store in stores}
    thins = bool((planner.quotas < planner.available).any())
    return PassInfo(
        epoch=batches.position.epoch,
        rank=batches.worker.rank,
        workers=batches.worker.workers if in_workers else 0,
        done=batches.segment.done,
        total_batches=batches.total,
        resident=batches.layout.resident,
        cluster=cluster.address and ("remote" if cluster.remote else "in process"),
        codec=codecs.pop() if len(codecs) == 1 else None,
        # The buffer is full once a window has been taken from each of its lanes.
        startup_batches=-(-batches.segment.lanes // batches.segment.batch_size),
        order=batches.segment.order,
        ranks=batches.worker.ranks,
        lanes=batches.segment.lanes * batches.segment.workers,
        memory=settings.memory,
        enough_memory=_enough_memory(batches),
        itemsize=settings.itemsize,
        stored_itemsize=max((np.dtype(store.schema.dtype).itemsize for store in stores), default=0),
        store_bytes=sum(
            array.bytes for store in stores for part in store.summaries for array in part.arrays.values()
        ),
        object_store=bool(distant),
        disk_cache=any(getattr(storage, "cache", None) is not None for storage in distant),
        can_skip_groups=thins and settings.balance is not None and settings.balance.read_fraction > 0.25,
        has_sampler=planner.sampling is not None,
    )


def _rows_in_words(view: View) -> str:
    """Return a name for the view that is the same when it is made again, and differs between disjoint views."""
    snapshot = view.snapshot
    store = snapshot.storage.url.rstrip("/").rpartition("/")[2] if snapshot.storage else view.origin
    share = view.spans.lengths.sum() / snapshot.part_starts[-1]
    if share == 1:
        return store
    return f"{store}, {100 * share:.3g}% from row {view.spans.starts[view.spans.lengths > 0].min():,}"


def _origin(view: View | None) -> tuple[str, str]:
    """Return the folder of a view's store, and a digest of its rows and columns. A named dataset has no `view` here.

    A whole store keeps its digest as it grows.
    """
    if view is None:
        return "", ""
    snapshot = view.snapshot
    sources = [
        source.storage.url if source.storage else [part.arrays[FEATURES].digest for part in source.summaries]
        for source in view.sources
    ]
    digest = hashlib.sha256(ascii((sources, view.column_names)).encode())
    if view.spans.lengths.sum() < snapshot.part_starts[-1]:
        digest.update(view.spans.starts.tobytes() + view.spans.stops.tobytes())
    folder = snapshot.storage.url.rstrip("/").rpartition("/")[0] if snapshot.storage else ""
    return printable(folder), digest.hexdigest()[:16]


def _enough_memory(batches: WorkerBatches) -> int:
    """0 if twice the dataset's own would do, which gains little, or if the machine has no size that does."""
    planner = batches.planner
    memory = planner.settings.memory
    layout = batches.layout
    while not _is_roomy(planner, layout):
        memory *= 2
        if outgrows_page_cache(memory):
            return 0
        settings = replace(planner.settings, memory=memory, shuffle=batches.shuffle)
        layout = lay_out(planner.sizes, settings, planner.windows, batches.worker.workers)
    return memory if memory > 2 * planner.settings.memory else 0


def _is_roomy(planner: Planner, layout: Layout) -> bool:
    """Whether bundles and reads are large enough, and enough of them can be under way."""
    windows = layout.bundle_batches * planner.sizes.batch_size
    large = windows * planner.sizes.window_bytes >= _BUNDLE_BYTES or layout.bundle_batches >= _BUNDLE_BATCHES
    if layout.resident:
        return large and layout.bundles_ahead > 1
    reads = layout.reader_bytes // layout.read_bytes
    if layout.slots:
        spare = layout.slots - layout.lanes
        reads = min(reads, spare)
        large &= spare * layout.buffer_bytes // layout.slots >= _READ_AHEAD_BYTES
    else:
        return LookaheadSizes.of(planner, layout).bundles > 1 and reads >= min(core_count(), 4)
    return large and layout.bundles_ahead > 1 and 2 * reads >= planner.view.snapshot.concurrency


def _outline(planner: Planner, info: PassInfo) -> PlanOutline:
    shuffle = planner.settings.shuffle
    kept = np.flatnonzero(planner.quotas) if planner.strata.names else np.empty(0, np.int64)
    # Chosen by the corpus and not by what has come, so that the lines stay where they are.
    shown = kept[planner.available[kept].argsort(kind="stable")].tolist()
    del shown[_SHOWN_CLASSES // 2 : -_SHOWN_CLASSES // 2]
    return PlanOutline(
        shuffle=_as_argument(shuffle),
        sampler=_sampler(planner),
        variety={
            str(count): _variety(planner, info, count, planner.fitted_shuffle(max(info.workers, 1)))
            for count in _VARIETY_BATCHES
            if shuffle and not planner.sampling
        },
        classes=len(kept),
        shown_classes=sorted(shown),
    )


def _variety(planner: Planner, info: PassInfo, batches: int, shuffle: ShuffleChoice) -> float:
    """Estimate the variety from counts alone.

    To count it, as `shardwin plan` does, would take seconds from training.
    """
    if info.order in ("global", "permutation"):
        return 1.0
    settings = planner.settings
    geometry = planner.rule.geometry
    return variety_of_lanes(
        planner.census.cells,
        planner.quotas,
        max((geometry.x.last + 1) / geometry.stride, 1),
        info.lanes,
        batches * settings.batch_size,
        shuffle.per_visit if isinstance(shuffle, Shuffle) else None,
        info.ranks,
    )


def _as_argument(shuffle: ShuffleChoice) -> str:
    return {"global": "True", "once": '"once"'}.get(str(shuffle), repr(shuffle))


def _cheaper_orders(planner: Planner, info: PassInfo) -> list[CheaperOrder]:
    """Estimate from counts alone what other orders would read. `shardwin plan` locates a sample of their windows."""
    sizes = planner.sizes
    cells = planner.census.cells
    draws = cells.counts * (planner.quotas / np.maximum(planner.available, 1))[cells.classes]
    stored = sum(part.arrays[FEATURES].bytes for part in planner.view.snapshot.summaries)
    row_bytes = stored / sizes.chunks / sizes.chunk_rows
    found = []
    choices: tuple[ShuffleChoice, ...] = Shuffle(16), "once"
    for choice in choices:
        if not planner.allows(choice, info.ranks):
            continue
        other = planner.with_shuffle(choice)
        shuffle, layout = other.fitted_shuffle(), other.layout()
        if not layout.slots:
            continue
        # The windows of a class in a group are taken to be neighbours.
        rows = (cells.counts - 1) * planner.rule.geometry.stride + 1
        visits = np.minimum(np.maximum(rows / (layout.group_chunks * sizes.chunk_rows), 1), draws)
        rows_of_visit = rows / np.maximum(visits, 1) + sizes.reach
        if isinstance(shuffle, Shuffle):
            visits = np.maximum(visits, draws / shuffle.per_visit)
        read = np.minimum(visits * rows_of_visit, draws * sizes.reach).sum()
        mixed = replace(info, order="lanes", lanes=layout.lanes)
        found.append(
            CheaperOrder(
                "sw." * isinstance(choice, Shuffle) + _as_argument(choice),
                round(read * row_bytes / info.ranks),
                round(visits.sum() / info.ranks),
                _variety(planner, mixed, _VARIETY_BATCHES[0], shuffle),
            )
        )
    return found


def in_a_line(planner: Planner, shape: tuple[int, ...], rank: tuple[int, int] = (0, 1)) -> str:
    """Return the repr of a dataset. `rank` is this process's rank and the world size."""
    settings = planner.settings
    share = _share_of_rank(planner, *rank)
    if planner.sampling:  # Only a pass tells how many windows a sampler takes.
        epoch = f"{planner.available.sum():,} windows {shape}, from which {_sampler(planner)} chooses"
    else:
        epoch = (
            f"{planner.windows:,} of {planner.available.sum():,} windows {shape} per epoch, "
            f"{_order(planner)}, in batches of {settings.batch_size}"
        )
    return f"<WindowDataset: {epoch}{share and f'; {share}'}>"


def in_html(planner: Planner, shape: tuple[int, ...], rank: tuple[int, int] = (0, 1)) -> str:
    """Return a dataset's table for notebooks. `rank` is this process's rank and the world size."""
    settings = planner.settings
    layout = planner.layout()
    rolling = (
        f"{layout.lanes:,} groups of {planner.census.groups.rows:,} rows at a time"
        if layout.slots
        else "only batches"
    )
    facts = {
        "windows": f"{planner.windows:,} of {planner.available.sum():,} per epoch, each {shape}",
        "target": repr(planner.rule.window.target),
        "batches": f"of {settings.batch_size:,}, "
        + _order(planner)
        + f" with seed {settings.seed}" * bool(settings.shuffle),
        "memory": f"{format_bytes(settings.memory)}, which holds {'all rows' if layout.resident else rolling}",
    }
    if share := _share_of_rank(planner, *rank):
        facts["share"] = share
    if planner.sampling:
        facts["windows"] = f"{planner.available.sum():,} to choose from, each {shape}"
        facts["batches"] = f"chosen by {_sampler(planner)}"
    counts = zip(planner.strata.names, planner.available.tolist(), planner.quotas.tolist(), strict=False)
    rows = (
        (repr(label), available, kept, f"{kept / planner.windows:.2%}")
        for label, available, kept in counts
        if available
    )
    header = ("class", "available") if planner.sampling else ("class", "available", "kept", "share")
    return html_card("WindowDataset", facts, header, (row[: len(header)] for row in rows))


def _share_of_rank(planner: Planner, rank: int, ranks: int) -> str:
    """Say what one of several ranks gets, since a loop under `if rank == 0:` is easily taken for the whole epoch."""
    if ranks == 1:
        return ""
    if planner.sampling:
        return f"rank {rank} of {ranks} gets one in {ranks} of its batches (with rank=0, world_size=1 it gets all)"
    # Not `planner.shares`, which raises if the ranks cannot share the epoch evenly. A repr must not.
    shares = Shares(planner.windows, ranks, planner.settings.batch_size, planner.settings.drop_last)
    return (
        f"rank {rank} of {ranks} gets {shares.rank_windows(rank):,} of these windows "
        "(with rank=0, world_size=1 it gets all)"
    )


def _sampler(planner: Planner) -> str:
    """Return the dataset's sampler in words, which are empty if it has none."""
    sampler = planner.settings.sampler
    if sampler is None:
        return ""
    return "your sampler" if isinstance(sampler, GivenSampler) else repr(sampler)


def _order(planner: Planner) -> str:
    shuffle = describe_shuffle(planner.settings.shuffle)
    return {"global": "shuffled", False: "in order"}.get(shuffle, f"shuffled ({shuffle})")
