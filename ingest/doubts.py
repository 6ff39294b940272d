"""What only a whole command shows: flags that did nothing or were forgotten, and sources that state different units."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from shardwin.ingest.options import Options, flag
from shardwin.ingest.sources import may_be_text
from shardwin.store.index import PartIndex

_OF_TEXT = ("delimiter", "decimal", "encoding", "header", "rows_from", "footer", "empty_rows")
_OF_LABELS = ("classes", "unlabeled", "background")


def unused_flags(asked: Options, options: Options, paths: Sequence[str]) -> list[str]:
    """`asked` is what the command said, and `options` has the store's earlier settings too."""
    reasons: dict[str, str] = {}
    if paths and (options.reader or not any(map(may_be_text, paths))):
        reasons |= dict.fromkeys(_OF_TEXT, "no source is read as text")
        if options.labels_from and may_be_text(options.labels_from):
            del reasons["empty_rows"]
    if not options.has_labels:
        reasons |= dict.fromkeys(_OF_LABELS, "there is no --label, --labels-from or --label-ranges")
    elif options.labels_from and not options.labels_from.endswith(".atr"):
        reasons["background"] = "--labels-from gives every row its label"
    return [f"{flag(name)} does nothing, since {why}." for name, why in reasons.items() if asked.given(name)]


def late_flags(asked: Options, earlier: Mapping[str, Any]) -> list[str]:
    """For a command that added nothing, since the store had all its sources."""
    before = Options().inheriting(earlier)
    return [
        f"{flag(name)} does nothing to the sources that the store has already. To read them with it, use a new store."
        for name in (*_OF_TEXT, "drop", "time_format", "time_reset")
        if asked.given(name) and set(asked.names_in(name)) != set(before.names_in(name))
    ]


def late_in_place(asked: Options, parts: Iterable[PartIndex], paths: Collection[str]) -> list[str]:
    """For a command that added nothing, since the store had the sources at these `paths`."""
    kept = {bool(part.links) for part in parts for record in part.sources if record["path"] in paths}
    if asked.in_place is None or kept <= {asked.in_place}:
        return []
    if asked.in_place:
        return ["--in-place does nothing to the sources that the store has copied already. Use a new store."]
    return [
        "--no-in-place does nothing to the sources that the store has already. `shardwin materialize` copies them."
    ]


def forgotten_flags(options: Options, earlier: Mapping[str, Any]) -> list[str]:
    """Without these, new rows would fit the store and yet mean something else."""
    return [
        f"The store's earlier sources were read with {flag(name)}, and these without. If they need it too, "
        "pass it with --replace."
        for name in ("missing", "reader")
        if name in earlier and not options.given(name)
    ]


def about(source: str, doubt: str) -> str:
    return f"In {source}: {doubt}"


def in_short(doubts: Iterable[str]) -> list[str]:
    """What `about` says of many sources is said once, also where its numbers differ."""
    alike: dict[str, list[str]] = defaultdict(list)
    for doubt in sorted(doubts):
        alike[re.sub(r"^In .*?: |\d+", "", doubt) if doubt.startswith("In ") else doubt].append(doubt)
    # Doubts about one source come last, and those about whole columns cannot crowd them out.
    general = [same[0] for same in alike.values() if not same[0].startswith("In ")]
    return (
        general[:10]
        + [
            same[0] + f" There are {len(same) - 1:,} more such cases." * (len(same) > 1)
            for same in alike.values()
            if same[0].startswith("In ")
        ][:10]
    )


def differing_units(records: Iterable[Mapping[str, Any]]) -> list[str]:
    """`records` are those of all the store's sources."""
    stated: dict[str, dict[str, str]] = defaultdict(dict)
    for record in records:
        for column, unit in record.get("units", {}).items():
            stated[f"The unit of {column!r}"].setdefault(repr(unit), record["name"])
        if "rate" in record:
            stated["The sampling rate"].setdefault(f"{record['rate']:g} Hz", record["name"])
    doubts = []
    for what, sources in stated.items():
        if len(sources) > 1:
            examples = " and ".join(f"{value} in {name}" for value, name in list(sources.items())[:3])
            doubts.append(
                f"{what} is {examples}. Nothing is converted: do that in a --reader, or use two stores."
            )
    return doubts[:5]
