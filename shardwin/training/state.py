"""A position in training, and its versioned form as JSON: the *state*."""

import hashlib
import json
from dataclasses import dataclass, is_dataclass, replace
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.plan.balance import Balance
from shardwin.plan.orders.choice import order_name
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.planner import Planner
from shardwin.plan.settings import ShuffleChoice, describe_shuffle, shuffle_named
from shardwin.util.arithmetic import Ints

FORMAT_VERSION = 2

_SLAB_VALUES = 2**13


@dataclass(frozen=True)
class Position:
    """An epoch on a `version` of the store, after `segments` in groups of `group_chunks`. It names no rank.

    An epoch that has begun is finished in its `order`, which is as `describe_shuffle` names it. That need not be the
    dataset's own: `memory` may have shortened its visits, or the state may be from before True was a true permutation.
    """

    epoch: int
    version: int | None
    group_chunks: int | None = None
    segments: tuple[EpochSegment, ...] = ()
    order: bool | str | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Position":
        """Undo `dataclasses.asdict`."""
        segments = tuple(EpochSegment(**each) for each in fields["segments"])
        return cls(fields["epoch"], fields["version"], fields["group_chunks"], segments, fields["order"])

    def next_epoch(self) -> "Position":
        return Position(self.epoch + 1, self.version)

    def at_epoch(self, epoch: int) -> "Position":
        """Return the start of that epoch, unless this is a position in it."""
        return self if epoch == self.epoch else Position(epoch, self.version)

    def continued_in(self, segment: EpochSegment) -> tuple[EpochSegment, ...]:
        """Return the epoch's segments when it goes on with the settings of `segment`, which may be the last one's."""
        same = self.segments and replace(self.segments[-1], done=segment.done) == segment
        return self.segments if same else (*self.segments, segment)

    @property
    def progress(self) -> tuple[int, ...]:
        """Greater for a later position in the same run."""
        return self.epoch, *(segment.done for segment in self.segments)


def identity(planner: Planner) -> dict[str, Any]:
    """Return what must be the same for a position to mean the same windows. The wording is part of the format."""
    view = planner.view
    spans = view.spans
    rule = planner.rule
    window = rule.window
    settings = planner.settings
    stored = [
        sorted((field, a.digest) for field, a in part.arrays.items()) for part in view.snapshot.summaries
    ]
    rows = _digest_of_arrays(spans.starts, spans.stops)
    if spans.context is not None:
        rows += f", reaching back to {_digest_of_arrays(spans.context)}"
    balance = settings.balance or Balance()
    return {
        "data": f"{view.snapshot.part_starts[-1]} rows, {_digest(rule.schema.chunk_rows, stored)}",
        "view": f"{spans.lengths.sum()} rows of {len(spans)} series, {rows}",
        "columns": f"{len(view.columns)}, {_digest(view.column_names)}",
        "window length": window.length,
        "window stride": window.stride,
        **({"window offset": window.offset} if window.offset else {}),
        "window dilation": window.dilation,
        **({"window min_length": window.min_length} if window.min_length else {}),
        **({"window cover": True} if window.cover else {}),
        "window target": _described(window.target),
        "window layout": window.layout,
        "window max_gap": rule.max_gap,
        "window nan": window.nan,
        "balance": f"{planner.windows} windows, {_digest(planner.quotas.tolist())}",
        **({"balance by": _strata(planner, balance)} if balance.keys else {}),
        "read_fraction": float(balance.read_fraction),
        "shuffle": describe_shuffle(settings.shuffle),
        "seed": settings.seed,
    }


def _described(target: Any) -> Any:
    """Return a target as plain JSON.

    Scaling is no part of a state, and options that releases lacked show only if used.
    """
    if isinstance(target, dict):
        return {key: _described(each) for key, each in target.items()}
    if not is_dataclass(target):
        return target
    fields = {
        name: value
        for name, value in vars(target).items()
        if name != "normalize" and (name, value) not in (("nan", None), ("missing", "drop"))
    }
    lists = {name: _digest(value) for name, value in fields.items() if isinstance(value, tuple)}
    return {"kind": type(target).__name__} | fields | lists


def _strata(planner: Planner, balance: Balance) -> str:
    of_series = planner.strata.of_series
    series = None if of_series is None else _digest_of_arrays(of_series)
    return f"{len(planner.strata)} strata, {_digest(list(map(_described, balance.keys)), series)}"


def to_state(position: Position, marks: dict[str, Any]) -> dict[str, Any]:
    """Return the state of a position. `marks` are the dataset's `identity`."""
    return {
        "shardwin_state": FORMAT_VERSION,
        "epoch": position.epoch,
        "version": position.version,
        "group_chunks": position.group_chunks,
        "order": position.order,
        "legs": [{key: v for key, v in vars(each).items() if key != "order"} for each in position.segments],
        "identity": marks,
    }


def read_state(state: Any, shuffle: ShuffleChoice) -> tuple[Position, dict[str, Any]]:
    """Return a state's position and its identity, which the caller compares. `shuffle` is the dataset's."""
    try:
        if state["shardwin_state"] > FORMAT_VERSION:
            raise ShardwinError(
                f"The state has format {state['shardwin_state']}, which is newer. Upgrade shardwin."
            )
        if state["shardwin_state"] == 1:
            state = _migrated(state, shuffle)
        order = state["order"] if state["legs"] else None
        segments = tuple(
            EpochSegment(order_name(_order(order), leg["lanes"]), **leg) for leg in state["legs"]
        )
        numbers = [state["epoch"], state["version"] or 0, state.get("turn", 0)]
        for segment in segments:
            positive = state["group_chunks"], segment.ranks, segment.workers, segment.batch_size, segment.done
            numbers += [
                segment.lanes - (segment.order == "revisits"),
                *(number - 1 for number in positive),
            ]
        if not all(type(number) is int and number >= 0 for number in numbers):
            raise ValueError("a figure is out of range")
        return Position(state["epoch"], state["version"], state["group_chunks"], segments, order), dict(
            state["identity"]
        )
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise ShardwinError(
            f"This is not a state that a WindowDataset or its loader() made ({error!r}). Pass what "
            "state_dict() returned, unchanged."
        ) from error


def _order(name: Any) -> ShuffleChoice:
    try:
        return shuffle_named(name)
    except ShardwinError:
        raise ValueError("its order is unknown") from None


def _migrated(state: dict[str, Any], shuffle: ShuffleChoice) -> dict[str, Any]:
    """Return a state of format 1 in format 2.

    In format 1, True stood for the order that is now "once". Such a state suits a dataset with either.
    """
    order = state["identity"]["shuffle"]
    if order is not True:
        return state | {"order": order}
    identity = state["identity"] | {"shuffle": "once" if shuffle == "once" else "global"}
    return state | {"order": "once", "identity": identity}


def differences(saved: dict[str, Any], marks: dict[str, Any]) -> str:
    """Between two identities, in words; empty if there are none."""
    differing = [name for name in marks | saved if saved.get(name) != marks.get(name)]
    return "; ".join(f"{name} was {saved.get(name)!r} and is {marks.get(name)!r}" for name in differing)


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


def _digest_of_arrays(*arrays: Ints) -> str:
    """Return the `_digest` of the arrays as lists, without making lists that would take ten times their memory."""
    digest = hashlib.sha256()
    for number, values in enumerate(arrays):
        digest.update(b"], [" if number else b"[[")
        for first in range(0, len(values), _SLAB_VALUES):
            text = json.dumps(values[first : first + _SLAB_VALUES].tolist())[1:-1]
            digest.update((", " * bool(first) + text).encode())
    digest.update(b"]]")
    return digest.hexdigest()[:12]
