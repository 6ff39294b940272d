"""The page's text as HTML: the state of each name, and the class mixes. Every name from data is escaped."""

from collections import Counter
from collections.abc import Iterable
from html import escape

from bokeh.palettes import Category10

from shardwin.monitor.dashboard import wording
from shardwin.monitor.dashboard.history import History, NameHistory, StatusRow

STYLE = """
:host { margin: 0; font-size: 14px; line-height: 1.4; overflow-wrap: anywhere; }
.bk-clearfix { display: block !important; width: 100%; }
h3 { margin: 14px 0 2px; font-size: 14px; }
p { margin: 1px 0; }
.row { padding: 7px 0; border-bottom: 1px solid #ddd; }
.head { display: flex; flex-wrap: wrap; align-items: center; gap: 2px 12px; }
.state { padding: 0 8px; border-radius: 9px; background: #e4e4e4; }
.state.good { background: #cdebd0; display: var(--while-live, inline); }
.state.doubtful { background: #ffe3a3; }
.state.bad { background: #b3261e; color: white; }
.failure { color: #b3261e; }
.note { color: #555; }
.bar { flex: none; width: 110px; height: 9px; background: #e4e4e4; }
.bar div { height: 100%; }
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


def _row(named: NameHistory, row: StatusRow, now: float, is_last: bool) -> str:
    sample = row.latest
    rank = sample.get("rank", 0)
    title = f"{named.name}, rank {rank}" if sample.get("ranks", 1) > 1 else named.name
    state, tone = wording.state_in_words(row, now, is_last)
    head = (
        f'<b>{escape(title)}</b><span class="state {tone}">{state}</span>'
        f"{_bar(wording.share_done(sample), rank_color(rank))}<span>{wording.place_in_words(row)}</span>"
    )
    body = _lines("failure", wording.failures_in_words(sample))
    body += _lines("verdict", [sample.get("verdict", "")])
    if row is named.sorted_rows()[-1]:  # The ranks have one order.
        body += _lines("note", [wording.order_in_words(sample)])
    return f'<div class="row"><div class="head">{head}</div>{body}</div>'


def _class_mix(named: NameHistory) -> str:
    """Over all ranks, in the order of the class ids."""
    samples = [row.latest for row in named.sorted_rows() if row.latest.get("class_windows")]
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
        f'<span class="share">{wording.format_share(count / total)}</span>{_bar(count / most, "#777")}'
        f'<span class="label">{escape(label)}</span></div>'
        for label, count in counts.items()
    )
    note = ""
    if others := samples[0]["classes"] - len(samples[0]["class_windows"]):
        note = (
            f"These are the rarest and the commonest of {samples[0]['classes']:,} classes. The other {others:,} "
            f"gave {wording.format_share((windows - counts.total()) / total)} of the windows; data.report() has each."
        )
    title = heading(f"{named.name}: classes of the {windows:,} windows of this pass")
    return f'{title}{_lines("note", [note])}<div class="classes">{"".join(lines)}</div>'


def _bar(share: float, color: str) -> str:
    return f'<div class="bar"><div style="width:{share:.1%};background:{color}"></div></div>'


def _lines(style: str, lines: Iterable[str]) -> str:
    return "".join(f'<p class="{style}">{escape(line)}</p>' for line in lines if line)
