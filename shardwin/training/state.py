"""A position in training, and its versioned form as JSON: the *state*.

Every state has the same keys, and no value is or holds a dict. torch.distributed.checkpoint flattens dicts, and loads
only the keys that the state of a new dataset has.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.plan.orders.choice import order_name
from shardwin.plan.orders.epoch import EpochSegment
from shardwin.plan.settings import ShuffleChoice, shuffle_named
from shardwin.training.identity import Identity

FORMAT_VERSION = 2

_LEG = ("ranks", "workers", "batch_size", "drop_last", "lanes", "done")


@dataclass(frozen=True)
class Position:
    """An epoch on a `version` of the store, after `segments` in groups of `group_chunks`. It names no rank.

    An epoch that has begun is finished in its `order`, which is as `describe_shuffle` names it. That need not be the
    dataset's own: `memory` may have shortened its visits, or the state may be from before True was a true permutation.
    Likewise it keeps `each_by_last`, as in `Settings`. `digest` is of the windows that a sampler has named so far.
    """

    epoch: int
    version: int | None
    group_chunks: int | None = None
    segments: tuple[EpochSegment, ...] = ()
    order: bool | str | None = None
    each_by_last: bool = False
    digest: int = 0

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Position":
        """Undo `dataclasses.asdict`."""
        return replace(cls(**fields), segments=tuple(EpochSegment(**each) for each in fields["segments"]))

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


@dataclass(frozen=True)
class State:
    """A position with the identity of its dataset.

    `members` are the versions of a concat's stores. `turn` is the DataLoader worker whose batch comes next. A state
    that was saved in format 1 does not `know_values`: its identity says nothing of statistics and metadata.
    """

    position: Position
    identity: Identity
    members: list[int | None]
    turn: int = 0
    knows_values: bool = True

    def to_dict(self) -> dict[str, Any]:
        position = self.position
        return {
            "shardwin_state": FORMAT_VERSION,
            "epoch": position.epoch,
            "version": position.version,
            "members": self.members,
            "group_chunks": position.group_chunks,
            "order": position.order,
            "each_by_last": position.each_by_last,
            "legs": [[getattr(segment, name) for name in _LEG] for segment in position.segments],
            "digest": position.digest,
            "turn": self.turn,
            "identity": json.dumps(self.identity),
        }

    @classmethod
    def from_dict(cls, state: Any, shuffle: ShuffleChoice) -> "State":
        """Parse a state of any format so far. `shuffle` is the dataset's."""
        try:
            if state["shardwin_state"] > FORMAT_VERSION:
                raise ShardwinError(
                    f"The state has format {state['shardwin_state']}, which is newer. Upgrade shardwin."
                )
            knows_values = state["shardwin_state"] > 1
            if not knows_values:
                state = _migrated(state, shuffle)
            identity = dict(json.loads(state["identity"]))
            return cls(_position(state), identity, list(state["members"]), state["turn"], knows_values)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise ShardwinError(
                f"This is not a state that a WindowDataset or its loader() made ({error!r}). Pass what "
                "state_dict() returned, unchanged."
            ) from error


def _position(state: dict[str, Any]) -> Position:
    order = state["order"] if state["legs"] else None
    legs = [dict(zip(_LEG, leg, strict=True)) for leg in state["legs"]]
    segments = tuple(EpochSegment(order_name(_order(order), leg["lanes"]), **leg) for leg in legs)
    numbers = [state["epoch"], state["version"] or 0, state["turn"], state["digest"]]
    for segment in segments:
        positive = state["group_chunks"], segment.ranks, segment.workers, segment.batch_size, segment.done
        numbers += [segment.lanes - (segment.order == "revisits"), *(number - 1 for number in positive)]
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise ValueError("a figure is out of range")
    return Position(
        state["epoch"],
        state["version"],
        state["group_chunks"],
        segments,
        order,
        bool(state["each_by_last"]),
        state["digest"],
    )


def _order(name: Any) -> ShuffleChoice:
    try:
        return shuffle_named(name)
    except ShardwinError:
        raise ValueError("its order is unknown") from None


def _migrated(state: dict[str, Any], shuffle: ShuffleChoice) -> dict[str, Any]:
    """Return a state of format 1 in format 2.

    In format 1, True stood for the order that is now "once". Such a state suits a dataset with either.
    """
    identity = state["identity"]
    order = identity["shuffle"]
    if order is True:
        order = "once"
        identity = identity | {"shuffle": "once" if shuffle == "once" else "global"}
    return state | {
        "members": [],
        "order": order,
        "each_by_last": True,
        "legs": [[leg[name] for name in _LEG] for leg in state["legs"]],
        "digest": 0,
        "turn": state.get("turn", 0),
        "identity": json.dumps(identity),
    }
