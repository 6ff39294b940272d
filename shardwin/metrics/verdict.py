"""Whether training waits for the loader, for which stage, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwin.metrics.counters import STAGES, Figures

NOTICEABLE = 0.05
"""The share of its time that training must wait for the loader to count as holding it up."""

_STARVED = 0.2


@dataclass(frozen=True)
class PassInfo:
    """What is known of a rank's pass when it begins. `done` batches of the epoch came before it.

    `cluster` is "in process", "remote" or None. The buffer fills during a worker's first `startup_batches`.
    """

    epoch: int
    rank: int
    workers: int
    done: int
    total_batches: int
    resident: bool
    cluster: str | None
    codec: str | None
    startup_batches: int = 1
    order: str = "lanes"


@dataclass(frozen=True)
class Verdict:
    wait_share: float
    bound: str
    text: str


def judge(info: PassInfo, caller: Figures | None, producers: Sequence[Figures]) -> Verdict:
    """`producers` made the batches. `caller` timed the training loop, which a plain DataLoader's workers cannot."""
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
    bound, phrase = _BOUNDS[cause]
    return Verdict(share, bound, f"{lead}: bound by {phrase}. {_remedy(cause, info, producers)}")


def _wait_share(timed: Sequence[Figures], weight: float) -> float:
    spared = (1 - weight) * sum(figures.startup_seconds for figures in timed)
    seconds = sum(figures.seconds for figures in timed) - spared
    return (
        min((sum(figures.wait_seconds for figures in timed) - spared) / seconds, 1.0) if seconds > 0 else 0.0
    )


def _cause(info: PassInfo, producers: Sequence[Figures], weight: float) -> str:
    blame = dict.fromkeys(STAGES, 0.0)
    for figures in (figures for figures in producers if figures.batches):
        later = {stage: seconds - figures.startup_waits[stage] for stage, seconds in figures.waits.items()}
        # What no stage has timed is the bookkeeping around the gather, which weighs in with small batches.
        later["gather"] += max(figures.wait_seconds - figures.startup_seconds - sum(later.values()), 0.0)
        # Reads run beside the gather. If rows still come late, a faster gather would only starve for longer.
        if later["starved"] > _STARVED * (later["starved"] + later["gather"]):
            later["starved"] = later["starved"] + later["gather"]
            later["gather"] = 0.0
        for stage in STAGES:
            blame[stage] += later[stage] + weight * figures.startup_waits[stage]
    stage = max(STAGES, key=blame.__getitem__)
    return _read_cause(info, producers) if stage == "starved" else stage


def _read_cause(info: PassInfo, producers: Sequence[Figures]) -> str:
    """Where the read tasks spent most of their time."""
    read, decode, placing, task, travel = (
        sum(getattr(figures, f"{name}_seconds") for figures in producers)
        for name in ("read", "decode", "placing", "task", "travel")
    )
    seconds = {
        "disk": read,
        "decode": decode,
        "upload" if producers[0].route == "rows" else "convert": placing,
    }
    # Rows from another process are landed after their task.
    seconds["index"] = task - read - decode - (0 if info.cluster == "remote" else placing)
    if info.cluster:
        seconds["network" if info.cluster == "remote" else "queue"] = travel
    return max(seconds, key=seconds.__getitem__)


def _remedy(cause: str, info: PassInfo, producers: Sequence[Figures]) -> str:
    if info.resident and cause not in ("gather", "transfer", "transform", "processes"):
        if not info.workers:
            return "The rows now stay in the buffer, so later epochs do not read them again."
        return "The rows fit in the buffer: keep them there with num_workers=0, or persistent_workers=True."
    if info.order in _CHEAPER_ORDERS and cause in _CAUSES_OF_READING:
        return f"{_CHEAPER_ORDERS[info.order]}. `shardwin bench --step-seconds` names the best order that keeps up."
    if cause == "decode" and info.codec not in (None, "none"):
        return f"Ingest with --codec {'lz4 or ' * (info.codec != 'lz4')}none, or use more cores."
    return _GATHER_REMEDIES[producers[0].route] if cause == "gather" else _REMEDIES[cause]


_UNTIMED = (
    ": they keep up. The copy from them to the training loop is not timed; "
    "iterate over data.loader(num_workers=...) to have it timed too."
)

_BOUNDS = {
    "disk": ("disk", "the disk"),
    "decode": ("decoding", "decoding"),
    "convert": ("decoding", "decoding, mostly the conversion of rows"),
    "index": ("decoding", "decoding, mostly working out which windows the rows hold"),
    "queue": ("decoding", "reads that wait for Dask to run them"),
    "gather": ("gathering", "gathering"),
    "transfer": ("transfer", "the transfer of batches to the device"),
    "upload": ("transfer", "the transfer of rows to the GPU"),
    "network": ("transfer", "the transfer of rows from the cluster"),
    "processes": ("transfer", "the transfer of batches from the DataLoader's workers"),
    "transform": ("transform", "your transform"),
}

_READ_LESS = "Read less with Balance(..., read_fraction=0.25) or a larger memory"

_CAUSES_OF_READING = ("disk", "decode", "convert", "index", "upload")
_CHEAPER_ORDERS = {
    "global": "Read far less with shuffle=sw.Shuffle(per_visit=16)",
    "revisits": "Read less with a larger per_visit",
}

_REMEDIES = {
    "disk": f"{_READ_LESS}; or ingest with --dtype float16 or --codec zstd; or use a faster disk.",
    "decode": f"{_READ_LESS}, or use more cores.",
    "convert": 'Ingest with the --dtype that you train in and leave normalize out, or use buffer="device".',
    "index": "Raise memory, which makes read tasks larger and fewer; or use more cores.",
    "queue": "Leave client= out; or if all its threads are busy, give it more threads: sw.dashboard(threads=64).",
    "transfer": 'Send each row once with buffer="device", or halve the bytes with dtype=torch.bfloat16.',
    "upload": f"{_READ_LESS}, or ingest with --dtype float16.",
    "network": "Leave client= out, or pass that of sw.dashboard(), to read in this process.",
    "processes": "Use num_workers=0, which copies nothing.",
    "transform": "Make transform cheaper; it runs in the training loop's thread.",
}

_GATHER_REMEDIES = {
    "host": 'Cut windows on a GPU with device="cuda", or halve the bytes with dtype=torch.bfloat16; '
    "if batches are small, raise batch_size.",
    "batches": 'Cut windows on the GPU with buffer="device", or halve the bytes with dtype=torch.bfloat16.',
    "rows": "Raise batch_size: the GPU cuts the windows, and the time goes to launching that for each batch.",
}
