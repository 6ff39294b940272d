"""A place in training, and its versioned form as JSON."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from shardwin.errors import ShardwinError
from shardwin.order.epoch import Leg
from shardwin.planner import Planner

if TYPE_CHECKING:
    from shardwin.engine import Engine

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Cursor:
    """An epoch on a `version` of the store, after `legs` in groups of `group_chunks`. It names no rank."""

    epoch: int
    version: int | None
    group_chunks: int | None = None
    legs: tuple[Leg, ...] = ()

    @classmethod
    def parse(cls, raw: Any) -> "Cursor":
        return cls(
            raw["epoch"], raw["version"], raw["group_chunks"], tuple(Leg(**leg) for leg in raw["legs"])
        )

    def json(self) -> dict[str, Any]:
        return vars(self) | {"legs": [dict(vars(leg)) for leg in self.legs]}

    def next_epoch(self) -> "Cursor":
        return Cursor(self.epoch + 1, self.version)

    def join(self, leg: Leg) -> tuple[tuple[Leg, ...], Leg]:
        """The finished legs, and the one to go on with: the last, if it has the settings of `leg`."""
        if self.legs and leg.continues(self.legs[-1]):
            return self.legs[:-1], self.legs[-1]
        return self.legs, leg

    def after(self, group_chunks: int, leg: Leg, done: int) -> "Cursor":
        """Where training is when `leg` has `done` batches behind it."""
        return Cursor(self.epoch, self.version, group_chunks, (*self.join(leg)[0], replace(leg, done=done)))

    @property
    def progress(self) -> tuple[int, ...]:
        """Greater for a later place in the same run."""
        return self.epoch, *(leg.done for leg in self.legs)


def identity(planner: Planner) -> dict[str, Any]:
    """What must be the same for a cursor to mean the same windows. The wording is part of the format."""
    view, rule, settings = planner.view, planner.rule, planner.settings
    window, spans, balance = rule.window, view.spans, settings.balance
    stored = [
        sorted((field, a.digest) for field, a in part.arrays.items()) for part in view.snapshot.summaries
    ]
    rows = _digest(spans.starts.tolist(), spans.stops.tolist())
    target = window.target and {"kind": type(window.target).__name__, **asdict(window.target)}  # type: ignore[arg-type]
    if target and target.get("columns"):
        target["columns"] = _digest(target["columns"])
    return {
        "data": f"{view.snapshot.part_starts[-1]} rows, {_digest(rule.schema.chunk_rows, stored)}",
        "view": f"{spans.lengths.sum()} rows of {len(spans)} series, {rows}",
        "columns": f"{len(view.columns)}, {_digest(view.column_names)}",
        "window length": window.length,
        "window stride": window.stride,
        "window dilation": window.dilation,
        "window target": target,
        "window layout": window.layout,
        "window max_gap": rule.max_gap,
        "window nan": window.nan,
        "balance": f"{planner.windows} windows, {_digest(planner.quotas.tolist())}",
        "read_fraction": float(balance.read_fraction) if balance else 1.0,
        "shuffle": settings.shuffle,
        "seed": settings.seed,
    }


def to_state(cursor: Cursor, marks: dict[str, Any]) -> dict[str, Any]:
    return {"shardwin_state": FORMAT_VERSION, **cursor.json(), "identity": marks}


def cursor_of(state: Any) -> Cursor:
    try:
        if state["shardwin_state"] > FORMAT_VERSION:
            raise ShardwinError(
                f"The state has format {state['shardwin_state']}, which is newer. Upgrade shardwin."
            )
        cursor = Cursor.parse(state)
        numbers = [
            cursor.epoch,
            cursor.version or 0,
            state.get("turn", 0),
            *(leg.lanes for leg in cursor.legs),
        ]
        for leg in cursor.legs:
            numbers += [
                n - 1 for n in (state["group_chunks"], leg.ranks, leg.workers, leg.batch_size, leg.done)
            ]
        if not all(type(n) is int and n >= 0 for n in numbers) or not isinstance(state["identity"], dict):
            raise ValueError("a figure is out of range")
    except (KeyError, TypeError, ValueError, IndexError) as error:
        raise ShardwinError(
            f"This is not a state that a WindowDataset or its loader() made ({error!r}). Pass what "
            "state_dict() returned, unchanged."
        ) from error
    return cursor


def engine_for(engine: "Engine", version: int | None, saved: dict[str, Any]) -> "Engine":
    """`engine`, or one on the state's `version` of its store, whichever has the `saved` identity.

    The same data may have another version number, as when it was ingested again on another machine.
    """
    hint = ""
    if _differences(saved, engine.identity):
        try:
            engine = engine.at_version(version)
        except ShardwinError as error:
            hint = f" {error}"
    if differences := _differences(saved, engine.identity):
        raise ShardwinError(
            f"The state is of other data or other rules: {differences}. Make the dataset as it was, or leave "
            f"the state out and start a new pass with set_epoch.{hint}"
        )
    return engine


def _differences(saved: dict[str, Any], marks: dict[str, Any]) -> str:
    differing = [name for name, value in marks.items() if saved.get(name) != value]
    return "; ".join(f"{name} was {saved.get(name)!r} and is {marks[name]!r}" for name in differing)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]
