"""The page's text as HTML: the state of each name, and the class mixes. Every name from data is escaped."""

from collections import Counter
from collections.abc import Iterable
from html import escape

from bokeh.palettes import Category10

from shardwin.monitor.broadcast import Sample
from shardwin.monitor.dashboard.history import History, NameHistory, StatusRow, pause_seconds
from shardwin.util.units import format_bytes, format_duration

_SILENT_SECONDS = 3

STYLE = """
:host { margin: 0; font-size: 14px; line-height: 1.4; overflow-wrap: anywhere; }
.bk-clearfix { display: block !important; width: 100%; }
h3 { margin: 14px 0 2px; font-size: 14px; }
p { margin: 1px 0; }
.row { padding: 7px 0; border-bottom: 1px solid #ddd; }
.head { display: flex; flex-wrap: wrap; align-items: center; gap: 2px 12px; }
.state { padding: 0 8px; border-radius: 9px; background: #e4e4e4; }
.state.good { background: #cdebd0; display: var(--while-live, inline); }
.state.doubtful { background: #ffe3a3; filter: var(--once-stale, none); }
.state.bad { background: #b3261e; color: white; }
.failure { color: #b3261e; }
.note { color: #555; }
.bar { flex: none; width: 110px; height: 9px; background: #e4e4e4; filter: var(--once-stale, none); }
.bar div { height: 100%; }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; }
.legend span { display: flex; align-items: center; gap: 5px; }
.legend .bar { width: 18px; height: 3px; }
.classes { columns: 340px; column-gap: 28px; }
.class { display: flex; align-items: center; gap: 8px; break-inside: avoid; border-bottom: 1px solid #eee; }
.class .label { flex: 1; }
.class .bar { width: 70px; }
.class .share { min-width: 5em; text-align: right; }
"""

_NOTHING_YET = (
    "<p>Nothing has begun yet. Pass this cluster's client as <code>client=</code> to a "
    "<code>WindowDataset</code>, to <code>ingest</code> or to another long command.</p>"
)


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
    """Say how far a pass or a command has come."""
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
    """Say how well the order shuffles, and what it reads. The text is empty before the first batch."""
    if "shuffle" not in sample:
        return ""
    if sample.get("sampler"):
        return f"The windows are chosen by {sample['sampler']}. {_reads_in_words(sample)}"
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


def rank_color(rank: int) -> str:
    return Category10[10][rank % 10]


def summary(history: History, now: float) -> str:
    is_last = bool(history.ending)
    rows = [_row(named, row, now, is_last) for named in history.names.values() for row in named.sorted_rows()]
    if history.dropped:
        rows.append(_lines("note", [f"Older names that are no longer shown: {history.dropped:,}."]))
    return "".join(rows) or _NOTHING_YET


def class_mixes(history: History) -> str:
    return "".join(_class_mix(named) for named in history.names.values())


def heading(text: str) -> str:
    return f"<h3>{escape(text)}</h3>"


def chart_heading(named: NameHistory) -> str:
    """Return the title of a name's charts, and a legend if they have the curves of several ranks."""
    ranks = sorted(named.charted_ranks)
    entries = "".join(f"<span>{_bar(1, rank_color(rank))}rank {rank}</span>" for rank in ranks)
    return heading(named.title) + (f'<div class="legend">{entries}</div>' if any(ranks) else "")


def _row(named: NameHistory, row: StatusRow, now: float, is_last: bool) -> str:
    sample = row.latest
    rank = sample.get("rank", 0)
    title = f"{named.title}, rank {rank}" if sample.get("ranks", 1) > 1 else named.title
    state, tone = state_in_words(row, now, is_last)
    head = (
        f'<b>{escape(title)}</b><span class="state {tone}">{state}</span>'
        f"{_bar(share_done(sample), rank_color(rank))}<span>{place_in_words(row)}</span>"
    )
    body = _lines("failure", failures_in_words(sample))
    body += _lines("verdict", [sample.get("verdict", "")])
    if row is named.sorted_rows()[-1]:  # The ranks have one order.
        body += _lines("note", [order_in_words(sample)])
    return f'<div class="row"><div class="head">{head}</div>{body}</div>'


def _class_mix(named: NameHistory) -> str:
    """Return the table of the class mix over all ranks, in the order of the class ids."""
    samples = [row.latest for row in named.rows_of_latest_run() if row.latest.get("class_windows")]
    if not samples:
        return ""
    windows = sum(sample["classified_windows"] for sample in samples)
    total = max(windows, 1)
    counts: Counter[str] = Counter()
    for sample in samples:
        for label, count in sample["class_windows"]:
            counts[label] += count
    most = max(*counts.values(), 1)
    lines = (
        f'<div class="class" title="{count:,} windows">'
        f'<span class="share">{format_share(count / total)}</span>{_bar(count / most, "#777")}'
        f'<span class="label">{escape(label)}</span></div>'
        for label, count in counts.items()
    )
    note = ""
    if others := samples[0]["classes"] - len(samples[0]["class_windows"]):
        note = (
            f"These are the rarest and the commonest of {samples[0]['classes']:,} classes. The other {others:,} "
            f"gave {format_share((windows - counts.total()) / total)} of the windows; data.report() has each."
        )
    title = heading(f"{named.title}: classes of the {windows:,} windows of this pass")
    return f'{title}{_lines("note", [note])}<div class="classes">{"".join(lines)}</div>'


def _bar(share: float, color: str) -> str:
    return f'<div class="bar"><div style="width:{share:.1%};background:{color}"></div></div>'


def _lines(style: str, lines: Iterable[str]) -> str:
    return "".join(f'<p class="{style}">{escape(line)}</p>' for line in lines if line)
