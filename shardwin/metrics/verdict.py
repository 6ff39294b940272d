"""Whether training waits for the loader, for which stage, and what to change."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shardwin.metrics.advice import BOUNDS, advise, compare_orders
from shardwin.metrics.counters import Figures
from shardwin.metrics.info import CheaperOrder, PassInfo

NOTICEABLE = 0.05
"""The share of its time that training must wait for the loader to count as holding it up."""

_STARVED = 0.2
_BUSY = 0.7
_UNTIMED = (
    ": they keep up. The copy from them to the training loop is not timed; "
    "iterate over data.loader(num_workers=...) to have it timed too."
)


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
) -> Verdict:
    """Return whether training waits, and why.

    `producers` made the batches. `caller` timed the training loop, which a plain DataLoader's workers cannot.
    """
    timed = [figures for figures in ([caller] if caller else producers) if figures.batches]
    if not timed:
        return Verdict(0.0, "unknown", "No batch has been handed over yet.")
    if not all(figures.filled or figures.ended for figures in timed):
        return Verdict(_wait_share(timed, 1.0), "unknown", "The buffer is still filling.")
    progress = sum(figures.batches for figures in timed) / max(info.total_batches - info.done, 1)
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
    advice = advise(cause, info, producers[0].route, bytes_per_second)
    if info.direct and cause in ("disk", "object store", "decode") and bytes_per_second:
        epoch_share = sum(figures.batches for figures in producers) / info.total_batches
        advice += compare_orders(producers, epoch_share, bytes_per_second, cheaper_orders(info))
    return Verdict(share, bound, f"{lead}: bound by {phrase}. {advice}")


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
