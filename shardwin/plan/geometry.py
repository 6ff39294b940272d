"""The rows that a window takes, counted from its start."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from shardwin.errors import ShardwinError
from shardwin.plan.window import ONE_ROW_RULES, Label, Static, Target, Times, Values, Window

_LONGEST_STEP = 2**52
"""No series is as long, so a longer stride gives the same windows, but would overflow."""


@dataclass(frozen=True)
class Rows:
    """The rows that an output takes: `count` of them, `step` apart, from `first` rows after a window's start."""

    first: int
    count: int = 1
    step: int = 1

    @property
    def last(self) -> int:
        return self.first + (self.count - 1) * self.step

    def meets(self, other: "Rows") -> bool:
        mine = range(self.first, self.last + 1, self.step)
        return any(row in mine for row in range(other.first, other.last + 1, other.step))


def rows_of_x(window: Window) -> Rows:
    return Rows(0, window.length, window.dilation if window.length > 1 else 1)


def rows_of(target: Label | Values | Times, x: Rows) -> Rows:
    if isinstance(target, Label):
        if target.at in ONE_ROW_RULES:
            return Rows({"first": 0, "center": x.count // 2 * x.step}.get(target.at, x.last) + target.ahead)
        return Rows(target.ahead, x.count, x.step)
    if target.steps == "each":
        return Rows(target.ahead, x.count, x.step)
    return Rows(x.last + target.ahead, target.steps or 1)


@dataclass(frozen=True)
class Geometry:
    """A window spans `reach` rows with all its outputs. Its *anchor* is the row of its class, or else its last.

    The chunk that holds the anchor owns the window, so the label index counts windows as well as rows. Up to `padding`
    rows may lie before the real ones. Rows from `scored` on must be the view's own, and not its context.
    """

    x: Rows
    anchor: int
    reach: int
    stride: int
    padding: int
    scored: int

    @classmethod
    def of(
        cls, window: Window, targets: Iterable[Target], class_rows: Sequence[tuple[object, Rows]]
    ) -> "Geometry":
        """Work out the geometry of a window and its targets.

        `class_rows` are the rows that decide its class, each with the argument that asked for them.
        """
        x = rows_of_x(window)
        padding = (x.count - (window.min_length or x.count)) * x.step
        outputs = [(target, rows_of(target, x)) for target in targets if not isinstance(target, Static)]
        taken = [*outputs, *class_rows]
        # The earliest comes first, so that its remedy serves all.
        for asker, rows in sorted(taken, key=lambda each: each[1].last):
            if rows.first < 0:
                raise ShardwinError(
                    f"{asker} begins {-rows.first:,} rows before the window does. Raise ahead, or the window's length."
                )
            if rows.last < padding:
                raise ShardwinError(
                    f"With min_length={window.min_length}, {asker} could lie wholly in the padding. Raise min_length "
                    f"to {x.count - rows.last // x.step:,}, or take it from a later row."
                )
        for target, _ in outputs:
            if isinstance(target, Values) and target.ahead < 0 and not target.allow_overlap:
                raise ShardwinError(
                    f"ahead={target.ahead} takes rows of the window itself. Pass allow_overlap=True to Values."
                )
        return cls(
            x,
            anchor=class_rows[0][1].last if class_rows else x.last,
            reach=max([x.last, *(rows.last for _, rows in taken)]) + 1,
            stride=min(window.stride, _LONGEST_STEP),
            padding=padding,
            scored=_first_scored(x, outputs),
        )

    @property
    def after(self) -> int:
        return self.reach - 1 - self.anchor

    def overlap_chunks(self, chunk_rows: int) -> int:
        """Chunks that the windows of a group need beyond its own."""
        return -(-self.anchor // chunk_rows) - (-self.after // chunk_rows)


def _first_scored(x: Rows, outputs: Sequence[tuple[Target, Rows]]) -> int:
    """Values that may overlap repeat the end of `x` for a decoder. Those rows count only if there are no others."""
    predicted = []
    repeated = []
    for target, rows in outputs:
        if (
            isinstance(target, Values)
            and target.allow_overlap
            and target.steps != "each"
            and target.ahead <= 0
        ):
            repeated.append(rows.first)
            predicted += [x.last + 1] * (rows.last > x.last)
        elif isinstance(target, Label | Values):
            predicted.append(rows.first)
    return min(predicted or repeated or [x.last])
