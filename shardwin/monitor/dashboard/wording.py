"""What the page says of a dataset or a command, as plain text."""

from shardwin.metrics.broadcast import Sample
from shardwin.monitor.dashboard.history import StatusRow, pause_seconds
from shardwin.units import format_bytes, format_duration

_SILENT_SECONDS = 3


def state_in_words(row: StatusRow, now: float, is_last: bool = False) -> tuple[str, str]:
    """The words, and their tone: "good", "plain", "doubtful" or "bad".

    The page's last update stays on the screen, so it gives no ages and calls nothing running.
    """
    sample = row.latest
    silence = format_duration(now - row.heard)
    tone = "bad" if sample["state"] == "failed" or sample.get("failed") else "plain"
    if is_last:
        return "stopped" if sample["state"] == "running" else sample["state"], tone
    if sample["state"] != "running":
        return f"{sample['state']} {silence} ago", tone
    if row.disconnected:
        return f"disconnected {silence} ago", "bad"
    if now - row.heard > _SILENT_SECONDS:
        return f"no update for {silence}", "bad"
    if now - row.moved <= max(pause_seconds(sample), _SILENT_SECONDS):
        return "running", "good"
    standstill = format_duration(now - row.moved)
    if sample["kind"] == "command":
        return f"no progress for {standstill}", "doubtful"
    return f"{'waiting for a batch' if row.waiting else 'no batch taken'} for {standstill}", "doubtful"


def share_done(sample: Sample) -> float:
    if sample["kind"] == "dataset":
        return float(sample["progress"])
    if sample["total_bytes"]:
        return float(sample["bytes"] / sample["total_bytes"])
    return float(sample["done"] / sample["total"])


def place_in_words(row: StatusRow) -> str:
    """How far it has come."""
    sample = row.latest
    share = share_done(sample)
    if sample["kind"] == "dataset":
        batches = round(share * sample["total_batches"])
        return f"epoch {sample['epoch']}, batch {batches:,} of {sample['total_batches']:,}"
    facts = [f"{sample['done']:,} of {_counted(sample['total'], sample['unit'])}"]
    if sample["total_bytes"]:
        facts.append(f"{format_bytes(sample['bytes'])} of {format_bytes(sample['total_bytes'])}")
        facts.append(f"{_three_digits(sample['bytes'] / 1e6 / max(sample['seconds'], 1e-6))} MB/s")
    if not row.running:
        facts.append(f"in {format_duration(sample['seconds'])}")
    elif share:
        facts.append(f"about {format_duration(sample['seconds'] * (1 - share) / share)} left")
    if sample["failed"]:
        facts.append(_counted(sample["failed"], "failure"))
    return ", ".join(facts)


def failures_in_words(sample: Sample) -> list[str]:
    failures = list(sample.get("failures", ()))
    if unlisted := sample.get("failed", 0) - len(failures):
        failures.append(f"And {unlisted:,} more, which the command reports when it ends.")
    return [sample["error"], *failures] if sample["error"] else failures


def order_in_words(sample: Sample) -> str:
    """How well the order shuffles, and what it reads. It is empty before the first batch."""
    if "shuffle" not in sample:
        return ""
    over = " and ".join(
        f"{variety:.1f} over {int(batches):,} batches" for batches, variety in sample["variety"].items()
    )
    variety = (
        f"has an estimated variety of {over} (a true shuffle has 1)" if over else "is the corpus's order"
    )
    return f"shuffle={sample['shuffle']} {variety}. {_reads_in_words(sample)}"


def _reads_in_words(sample: Sample) -> str:
    read = sample["bytes_read"]
    if sample["resident"]:
        return f"This pass has read {format_bytes(read)}, and the rows stay in memory."
    if not sample["windows"]:
        return f"This pass has read {format_bytes(read)}."
    so_far = f"This pass has read {format_bytes(read)}, or {format_bytes(read / sample['windows'])} a window"
    # What lies in the buffer has been read and not yet used, which would distort an early forecast.
    if not sample["store_bytes"] or (sample["state"] != "finished" and read < 5 * sample["memory"]):
        return f"{so_far}."
    epoch = read * sample["ranks"] * sample["total_batches"] / sample["batches"]
    return f"{so_far}: {_three_digits(epoch / sample['store_bytes'])} times the store in an epoch."


def format_share(share: float) -> str:
    """A rare class never reads as 0%."""
    return f"{_three_digits(100 * share)}%"


def _three_digits(number: float) -> str:
    return f"{float(f'{number:.3g}'):,.12f}".rstrip("0").rstrip(".")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
