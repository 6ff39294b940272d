"""Whether training waits for the loader, for which stage, and what to change."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardwin.metrics.counters import STAGES, Tally

NOTICEABLE = 0.05
"""The share of its time that training must wait for the loader to count as holding it up."""

_STARVED = 0.2


@dataclass(frozen=True)
class Outline:
    """What is known of a rank's pass when it begins. `done` batches of the epoch came before it.

    `cluster` is "in process", "remote" or None.
    """

    epoch: int
    rank: int
    workers: int
    done: int
    total_batches: int
    resident: bool
    cluster: str | None
    codec: str | None


@dataclass(frozen=True)
class Verdict:
    wait_share: float
    bound: str
    text: str


def judge(outline: Outline, caller: Tally | None, makers: Sequence[Tally]) -> Verdict:
    """`makers` made the batches. `caller` timed the training loop, which a plain DataLoader's workers cannot."""
    timed = [tally for tally in ([caller] if caller else makers) if tally.batches]
    if not timed:
        return Verdict(0.0, "unknown", "No batch has been handed over yet.")
    if not all(tally.filled or tally.ended for tally in timed):
        return Verdict(_wait_share(timed, 1.0), "unknown", "The buffer is still filling.")
    progress = sum(tally.batches for tally in timed) / max(outline.total_batches - outline.done, 1)
    # The wait for the buffer to fill comes once in a pass, so a pass under way bears only its part of it.
    weight = 1.0 if all(tally.ended for tally in timed) else min(progress, 1.0)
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
    if outline.workers and sum(_wait_share([tally], weight) for tally in makers) < share / 2:
        cause = "processes"
    else:
        cause = _cause(outline, makers, weight)
    bound, phrase = _BOUNDS[cause]
    return Verdict(share, bound, f"{lead}: bound by {phrase}. {_remedy(cause, outline, makers)}")


def _wait_share(tallies: Sequence[Tally], weight: float) -> float:
    spared = (1 - weight) * sum(tally.startup_seconds for tally in tallies)
    seconds = sum(tally.seconds for tally in tallies) - spared
    return min((sum(tally.wait_seconds for tally in tallies) - spared) / seconds, 1.0) if seconds > 0 else 0.0


def _cause(outline: Outline, makers: Sequence[Tally], weight: float) -> str:
    blame = dict.fromkeys(STAGES, 0.0)
    for tally in (tally for tally in makers if tally.batches):
        later = {stage: seconds - tally.startup_waits[stage] for stage, seconds in tally.waits.items()}
        # What no stage has timed is the bookkeeping around the gather, which weighs in with small batches.
        later["gather"] += max(tally.wait_seconds - tally.startup_seconds - sum(later.values()), 0.0)
        # Reads run beside the gather. If rows still come late, a faster gather would only starve for longer.
        if later["starved"] > _STARVED * (later["starved"] + later["gather"]):
            later["starved"], later["gather"] = later["starved"] + later["gather"], 0.0
        for stage in STAGES:
            blame[stage] += later[stage] + weight * tally.startup_waits[stage]
    stage = max(STAGES, key=blame.__getitem__)
    return _read_cause(outline, makers) if stage == "starved" else stage


def _read_cause(outline: Outline, makers: Sequence[Tally]) -> str:
    """Where the read tasks spent most of their time."""
    read, decode, landing, task, travel = (
        sum(getattr(tally, f"{name}_seconds") for tally in makers)
        for name in ("read", "decode", "landing", "task", "travel")
    )
    seconds = {"disk": read, "decode": decode, "upload" if makers[0].route == "rows" else "convert": landing}
    # Rows from another process are landed after their task.
    seconds["index"] = task - read - decode - (0 if outline.cluster == "remote" else landing)
    if outline.cluster:
        seconds["network" if outline.cluster == "remote" else "queue"] = travel
    return max(seconds, key=seconds.__getitem__)


def _remedy(cause: str, outline: Outline, makers: Sequence[Tally]) -> str:
    if outline.resident and cause not in ("gather", "transfer", "transform", "processes"):
        if not outline.workers:
            return "The rows now stay in the buffer, so later epochs do not read them again."
        return "The rows fit in the buffer: keep them there with num_workers=0, or persistent_workers=True."
    if cause == "decode" and outline.codec not in (None, "none"):
        return f"Ingest with --codec {'lz4 or ' * (outline.codec != 'lz4')}none, or use more cores."
    return _GATHER_REMEDIES[makers[0].route] if cause == "gather" else _REMEDIES[cause]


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
