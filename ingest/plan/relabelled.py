"""Ingesting into a store whose default labels come from `relabel`, and no longer from its sources."""

from collections.abc import Mapping
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options, flag
from shardwin.store.label_sets import LABEL_WAYS

_SETTINGS = (*LABEL_WAYS, "label_every", "annotations", "map_labels", "unlabeled", "background")


def way_of(options: Options) -> dict[str, list[str]]:
    """Return the settings that decide which labels a source gives."""
    return {name: list(map(str, options.listed(name))) for name in _SETTINGS if options.given(name)}


def gives_no_labels(options: Options) -> bool:
    return not options.has_labels or options.pairs("map_labels") == {"*": ""}


def require_same_way(record: Mapping[str, Any], options: Options) -> None:
    """Raise if new rows would get other labels than `relabel` gave the earlier ones, as its `record` says."""
    if not gives_no_labels(options) and way_of(options) != record["way"]:
        raise ShardwinError(
            f"`shardwin relabel` replaced the default labels with those of {_in_words(record['way'])}, but this "
            f"command would give the new rows those of {_in_words(way_of(options))}. Pass --map-labels '*=' to add "
            "them without labels, and then run that relabel again."
        )


def _in_words(way: Mapping[str, list[str]] | None) -> str:
    return (
        " ".join(f"{flag(name)} {','.join(values)}" for name, values in way.items()) if way else "a function"
    )
