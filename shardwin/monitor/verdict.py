"""Whether training waits for the loader, for which stage, and what to change."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwin.engine.counters import Figures
from shardwin.monitor.info import CheaperOrder, PassInfo, SafeDtypes
from shardwin.util.units import format_bytes, format_duration

BOUNDS = {
    "memory": ("memory", "too little memory, which leaves room only for small reads and few batches ahead"),
    "disk": ("disk", "the disk"),
    "object store": ("disk", "the object store"),
    "decode": ("decoding", "decoding"),
    "convert": ("decoding", "decoding, mostly the conversion of rows"),
    "index": ("decoding", "decoding, mostly working out which windows the rows hold"),
    "queue": ("decoding", "reads that wait for Dask to run them"),
    "gather": ("gathering", "gathering"),
    "overhead": ("gathering", "the fixed work for each batch"),
    "transfer": ("transfer", "the transfer of batches to the device"),
    "upload": ("transfer", "the transfer of rows to the GPU"),
    "network": ("transfer", "the transfer of rows from the cluster"),
    "processes": ("transfer", "the transfer of batches from the DataLoader's workers"),
    "transform": ("transform", "your transform"),
}
"""By cause: the report's `bound`, and the words for it."""

# From a faster disk, decompressing or converting a smaller store can cost more time than its bytes save.
_SLOW_DISK_BYTES_PER_SECOND = 400e6

_CAUSES_OF_READING = ("disk", "object store", "decode", "convert", "index", "upload")
_CAUSES_WITH_DTYPES = ("disk", "object store", "convert", "gather", "transfer", "upload")

NOTICEABLE = 0.05
"""The share of its time that training must wait for the loader to count as holding it up."""

STILL_FILLING = "The buffer is still filling."

BATCHES_AHEAD = 4
"""A pass under way gets a verdict only after more batches than these, which a loader may take without any step."""

_ENOUGH_SECONDS = 1.0
_STARVED = 0.2
_BUSY = 0.7
_UNTIMED = (
    ": they keep up. The copy from them to the training loop is not timed; "
    "iterate over data.loader(num_workers=...) to have it timed too."
)


# For each cause of a wait, its name and what to change. Nothing is advised that the dataset has already.
#
# `tests/benchmarks/advice.py` follows the advice, and times what it gains.


def advise(
    cause: str,
    info: PassInfo,
    route: str,
    bytes_per_second: float,
    safe: Callable[[], SafeDtypes] = SafeDtypes,
) -> str:
    """Return the advice for a cause of waiting, in a pass that has read at `bytes_per_second`."""
    if info.resident and cause in (*_CAUSES_OF_READING, "queue", "network"):
        if not info.workers:
            return "The rows now stay in the buffer, so later epochs do not read them again."
        return "The rows fit in the buffer: keep them there with num_workers=0, or persistent_workers=True."
    # Finding the safe dtypes may read some rows, so it is left out where no remedy names one.
    dtypes = safe() if cause in _CAUSES_WITH_DTYPES else SafeDtypes()
    remedies = _remedies(info, route, bytes_per_second, dtypes)[cause]
    if info.direct and cause in _CAUSES_OF_READING:
        # A smaller store gains little here, since single windows cost whole chunks of a compressed one.
        raw = "ingest with --codec none" * (cause == "decode" and info.codec not in (None, "none"))
        remedies = [raw, _more_memory(info), *([remedies[-1]] if cause != "index" else ["use more cores"])]
    elif info.order == "revisits" and cause in _CAUSES_OF_READING:
        remedies = ["read less with a larger per_visit", _more_memory(info)]
    return _sentence(remedies)


def compare_orders(
    producers: Sequence[Figures], epoch_share: float, bytes_per_second: float, orders: Sequence[CheaperOrder]
) -> str:
    """Return what the orders that read less would gain and cost. The pass has made `epoch_share` of its batches."""
    size = sum(figures.bytes_read for figures in producers) / epoch_share
    requests = sum(figures.requests for figures in producers) / epoch_share
    gains = [
        f"shuffle={order.shuffle} would take about {format_duration(order.bytes / bytes_per_second)} and "
        f"{order.requests:,} requests, at a variety of {order.variety:.2f}"
        for order in orders
        if order.bytes < size or order.requests < requests
    ]
    if not gains:
        return ""
    return (
        f" At this rate, reading an epoch takes {format_duration(size / bytes_per_second)} and {requests:,.0f} "
        f"requests; {'; '.join(gains)}. A variety below 1 can train worse, and `shardwin bench` measures each order."
    )


def _sentence(remedies: list[str]) -> str:
    text = "; or ".join(filter(None, remedies))
    return f"{text[0].upper()}{text[1:]}."


def _more_memory(info: PassInfo) -> str:
    sizes = f"from {format_bytes(info.memory)} to {format_bytes(info.enough_memory)}"
    return f"raise memory {sizes}" if info.enough_memory else ""


def _remedies(info: PassInfo, route: str, bytes_per_second: float, safe: SafeDtypes) -> dict[str, list[str]]:
    """Return the remedies for each cause, from the easiest. One that does not apply is empty."""
    more_memory = _more_memory(info)
    skip_groups = "read less with Balance(..., read_fraction=0.25)" * info.can_skip_groups
    store_halves = "ingest with --dtype float16" * (info.stored_itemsize > 2 and safe.float16)
    if bytes_per_second < _SLOW_DISK_BYTES_PER_SECOND:
        smaller_store = [store_halves, "ingest with --codec zstd" * (info.codec == "none")]
    else:
        smaller_store = [store_halves and f"{store_halves} and keep that with dtype=torch.float16"]
    faster_codec = f"ingest with --codec {'lz4 or ' * (info.codec != 'lz4')}none"
    halve_batches = "halve the bytes with dtype=torch.bfloat16" * (info.itemsize > 2 and safe.bfloat16)
    cache = (
        "give the disk cache a cache_size that holds the store"
        if info.disk_cache
        else "keep the rows on a local disk for later epochs with sw.open(..., cache=, cache_size=)"
    )
    larger_batches = (
        "make the batches larger, by batch_size or in the sampler" if info.has_sampler else "raise batch_size"
    )
    gathering = {
        "host": [halve_batches, 'cut windows on a GPU with device="cuda"'],
        "copies": [halve_batches, "use more cores"],
        "batches": ['cut windows on the GPU with buffer="device"', halve_batches],
        "rows": [f"{larger_batches}: the GPU cuts the windows, and the time goes to launching that for each"],
    }
    transfer = ['send each row once with buffer="device"', halve_batches]
    if info.direct:  # No buffer holds the rows, so none can move to a GPU.
        gathering = {route: [halve_batches, "use more cores"]}
        once = 'send each row once with buffer="device" and shuffle="once", which can train worse'
        fit = 'send each row once with buffer="device" and a memory that holds the corpus'
        transfer = [halve_batches, fit if info.has_sampler else once]
    if route == "copies":  # Only CUDA can hold the buffer.
        transfer = [halve_batches, f"{larger_batches}, which makes fewer and larger copies"]
    return {
        "memory": [more_memory],
        "disk": [skip_groups, *smaller_store, "use a faster disk"],
        "object store": [
            more_memory and f"{more_memory}, which keeps more requests in flight",
            skip_groups,
            store_halves,
            cache,
        ],
        "decode": [faster_codec * (info.codec not in (None, "none")), skip_groups, "use more cores"],
        "convert": [
            "ingest with the --dtype that you train in and leave normalize out" * safe.unscaled,
            "use more cores",
        ],
        "index": [more_memory, skip_groups, "use more cores"],
        "queue": [
            more_memory,
            "leave client= out",
            "if all its threads are busy, give it more threads: sw.dashboard(threads=64)",
        ],
        "gather": gathering[route],
        "overhead": [larger_batches],
        "transfer": transfer,
        "upload": [skip_groups, store_halves, 'send only the windows with buffer="host", if few are kept'],
        "network": ["leave client= out, or pass that of sw.dashboard(), to read in this process"],
        "processes": ["use num_workers=0, which copies nothing"],
        "transform": ["make transform cheaper, since it runs in the training loop's thread"],
    }


@dataclass(frozen=True)
class Verdict:
    wait_share: float
    bound: str
    text: str


def judge(
    info: PassInfo,
    caller: Figures | None,
    producers: Sequence[Figures],
    cheaper_orders: Callable[[PassInfo], list[CheaperOrder]] = lambda _: [],
    safe_dtypes: Callable[[], SafeDtypes] = SafeDtypes,
) -> Verdict:
    """Return whether training waits, and why.

    `producers` made the batches. `caller` timed the training loop, which a plain DataLoader's workers cannot.
    """
    timed = [figures for figures in ([caller] if caller else producers) if figures.batches]
    if not timed:
        return Verdict(0.0, "unknown", "No batch has been handed over yet.")
    if not all(figures.filled or figures.ended for figures in timed):
        return Verdict(_wait_share(timed, 1.0), "unknown", STILL_FILLING)
    progress = sum(figures.batches for figures in timed) / max(info.total_batches - info.done, 1)
    if not any(_has_timed_training(figures, progress) for figures in timed):
        return Verdict(0.0, "unknown", "No verdict yet: too few training steps have been timed.")
    # The wait for the buffer to fill comes once in a pass, so a pass under way bears only its part of it.
    weight = 1.0 if all(figures.ended for figures in timed) else min(progress, 1.0)
    share = _wait_share(timed, weight)
    lead = (
        f"Training waited {share:.0%} of the time"
        if caller
        else f"The workers were busy {share:.0%} of the time"
    )
    if share < NOTICEABLE:
        return Verdict(
            share, "nothing", f"{lead}: the loader is not what holds it up." if caller else lead + _UNTIMED
        )
    # Workers deliver in turn, so the wait of any one of them holds training up.
    if info.workers and sum(_wait_share([figures], weight) for figures in producers) < share / 2:
        cause = "processes"
    else:
        cause = _cause(info, producers, weight)
    bound, phrase = BOUNDS[cause]
    bytes_per_second = sum(figures.bytes_read / figures.seconds for figures in producers if figures.seconds)
    advice = advise(cause, info, producers[0].route, bytes_per_second, safe_dtypes)
    if info.direct and cause in ("disk", "object store", "decode") and bytes_per_second:
        epoch_share = sum(figures.batches for figures in producers) / info.total_batches
        advice += compare_orders(producers, epoch_share, bytes_per_second, cheaper_orders(info))
    return Verdict(share, bound, f"{lead}: bound by {phrase}. {advice}")


def _has_timed_training(figures: Figures, progress: float) -> bool:
    """Whether the pass has seen enough of the training loop to compare its waits with.

    A step is timed only when the loop comes back for the next batch, so during the first, all the time so far has
    been waiting. Workers and prefetchers take a few batches ahead without any step.
    """
    if figures.ended and (progress >= 1 or figures.batches > 1):
        return True
    return figures.batches > BATCHES_AHEAD or figures.seconds - figures.wait_seconds >= _ENOUGH_SECONDS


def _wait_share(timed: Sequence[Figures], weight: float) -> float:
    spared = (1 - weight) * sum(figures.startup_seconds for figures in timed)
    seconds = sum(figures.seconds for figures in timed) - spared
    return (
        min((sum(figures.wait_seconds for figures in timed) - spared) / seconds, 1.0) if seconds > 0 else 0.0
    )


def _cause(info: PassInfo, producers: Sequence[Figures], weight: float) -> str:
    blame: defaultdict[str, float] = defaultdict(float)
    for figures in producers:
        for cause, seconds in _waits_by_cause(info, figures, weight).items():
            blame[cause] += seconds * bool(figures.batches)
    cause = max(blame, key=blame.__getitem__)
    return _read_cause(info, producers) if cause == "starved" else cause


def _waits_by_cause(info: PassInfo, figures: Figures, weight: float) -> dict[str, float]:
    later = {stage: seconds - figures.startup_waits[stage] for stage, seconds in figures.waits.items()}
    waits = {stage: seconds + weight * figures.startup_waits[stage] for stage, seconds in later.items()}
    # What no stage has timed is the work around each bundle and each read, of which little memory makes many.
    overhead = max(figures.wait_seconds - figures.startup_seconds - sum(later.values()), 0.0)
    if _lacks_room_to_read(info, figures):
        waits["memory"] = waits.pop("starved") + overhead
    elif later["starved"] > _STARVED * (later["starved"] + later["gather"] + overhead):
        # Reads run beside the gather. If rows still come late, a faster gather would only starve for longer.
        waits["starved"] += waits.pop("gather") + overhead
    elif overhead > waits["gather"]:
        waits["memory" if info.enough_memory else "overhead"] = waits.pop("gather") + overhead
    else:
        waits["gather"] += overhead
    return waits


def _lacks_room_to_read(info: PassInfo, figures: Figures) -> bool:
    """Whether memory is short, and for much of the wait no row was on its way."""
    reading = figures.read_seconds + figures.decode_seconds + figures.placing_seconds
    if info.cluster:
        reading += figures.travel_seconds
    return bool(info.enough_memory) and not info.resident and reading < _BUSY * figures.wait_seconds


def _read_cause(info: PassInfo, producers: Sequence[Figures]) -> str:
    """Return where the read tasks spent most of their time."""
    read, decode, placing, task, travel = (
        sum(getattr(figures, f"{name}_seconds") for figures in producers)
        for name in ("read", "decode", "placing", "task", "travel")
    )
    seconds = {
        "object store" if info.object_store else "disk": read,
        "decode": decode,
        "upload" if producers[0].route == "rows" else "gather" if info.direct else "convert": placing,
    }
    seconds["index"] = task - read - decode - placing
    if info.cluster:
        seconds["network" if info.cluster == "remote" else "queue"] = travel
    return max(seconds, key=seconds.__getitem__)
