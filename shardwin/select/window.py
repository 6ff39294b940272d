"""What a window is and what its target is, as the caller says it."""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from shardwin.errors import ShardwinError, one_of, whole_number

ONE_ROW_RULES = ("last", "first", "center")

_LONGEST_STEP = 2**52
"""No series is as long, so a longer stride gives the same windows, but would overflow."""


class Default(enum.Enum):
    TARGET = "a Label where the corpus has labels"

    def __repr__(self) -> str:
        return "..."


@dataclass(frozen=True)
class Label:
    """A class as the target: `y` is (B,) int64, or with "each" (B, T).

    Args:
        at: Whose label counts. That of the window's "last", "first" or "center" (number length // 2) row; over all
            its rows, the highest id ("max") or the commonest ("majority", ties to the higher id); or one for each
            step ("each", balanced by the last, with -100 for a row without a label).
        ahead: Take the labels this many rows later, to predict what is yet to come.
        name: The label set, if it is not the default one.

    Example:
        >>> window = sw.Window(64, target=sw.Label("last", ahead=10))
    """

    at: Literal["last", "first", "center", "max", "majority", "each"] = "last"
    ahead: int = 0
    name: str | None = None

    def __post_init__(self) -> None:
        one_of("at", self.at, (*ONE_ROW_RULES, "max", "majority", "each"))
        object.__setattr__(self, "ahead", whole_number("ahead", self.ahead, 0))


@dataclass(frozen=True)
class Values:
    """Numbers as the target, for regression and forecasting: `y` is (B, C) for C columns.

    Args:
        columns: Names of stored targets or of features. By default all the stored targets.
        ahead: How many rows after the window's last the values lie; 0 is that row itself.
        steps: With a number n, `y` is (B, n, C), for n rows in a row from there. With "each" it is (B, T, C), for
            the row `ahead` after each of the window's.
        allow_overlap: Allow a target that the model can read in `x`, which is otherwise an error.

    Example:
        >>> next_day = sw.Window(96, target=sw.Values("load", ahead=1, steps=24))
    """

    columns: str | Sequence[str] | None = None
    _: KW_ONLY
    ahead: int
    steps: int | Literal["each"] | None = None
    allow_overlap: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "ahead", whole_number("ahead", self.ahead, 0))
        if self.steps not in (None, "each"):
            object.__setattr__(self, "steps", whole_number('steps, unless it is "each",', self.steps, 1))
        if self.columns is not None:
            # A set would put the columns of y in another order in each process.
            listed = isinstance(self.columns, Iterable) and not isinstance(
                self.columns, str | set | frozenset
            )
            names = tuple(self.columns) if listed else (self.columns,)
            if not all(isinstance(name, str) for name in names):
                raise ShardwinError(
                    f"Values takes a column's name or a list of them, as in corpus.columns, not {self.columns!r}."
                )
            object.__setattr__(self, "columns", names)


@dataclass(frozen=True)
class Window:
    """How rows become `x` and `y`. No window, with its target, crosses a series, a split or a gap.

    Args:
        length: The rows in a window, T.
        stride: Rows between the starts of windows.
        offset: From where strides count. By default from the first row after each split or gap; with "series",
            from the first row of the whole series.
        dilation: Rows between a window's own: the one at `start` holds start, start + dilation, and so on.
        target: A `Label`, a `Values`, or None for no `y`. By default the last row's label, if the corpus has labels.
        layout: The shape of `x`: "time" (B, T, F), "channels" (B, F, T), "flat" (B, T*F) or "image" (B, T, F, 1).
        max_gap: A longer step in time is a gap: a timedelta, text such as "30s", or a number for plain times.
        nan: What a NaN or an infinity does to a window: "error"; "drop" it; "mask", which puts 0 and says where in
            `info.mask`; or "keep".

    Example:
        >>> window = sw.Window(64, stride=16, layout="channels", nan="drop")
        >>> x, y = next(iter(sw.WindowDataset(sw.open("corpus.zarr"), window, batch_size=8)))
        >>> x.shape[::2]
        torch.Size([8, 64])
    """

    length: int
    _: KW_ONLY
    stride: int = 1
    dilation: int = 1
    target: Label | Values | Default | None = Default.TARGET
    layout: Literal["time", "channels", "flat", "image"] = "time"
    max_gap: Any = None
    nan: Literal["error", "drop", "mask", "keep"] = "error"
    offset: Literal["series"] | None = None

    def __post_init__(self) -> None:
        for name in ("length", "stride", "dilation"):
            object.__setattr__(self, name, whole_number(f"The window's {name}", getattr(self, name), 1))
        if self.offset is not None:
            one_of("offset, unless it is None,", self.offset, ("series",))
        one_of("layout", self.layout, ("time", "channels", "flat", "image"))
        one_of("nan", self.nan, ("error", "drop", "mask", "keep"))
        if self.target is Ellipsis:  # type: ignore[comparison-overlap]
            object.__setattr__(self, "target", Default.TARGET)
        if not isinstance(self.target, Label | Values | Default | None):
            raise ShardwinError(f"target must be a Label, a Values or None, not {self.target!r}.")


@dataclass(frozen=True)
class Rows:
    """`count` rows, `step` apart, from `first` rows after a window's start."""

    first: int
    count: int = 1
    step: int = 1

    @property
    def last(self) -> int:
        return self.first + (self.count - 1) * self.step

    def meets(self, other: "Rows") -> bool:
        mine = range(self.first, self.last + 1, self.step)
        return any(row in mine for row in range(other.first, other.last + 1, other.step))


@dataclass(frozen=True)
class Geometry:
    """The rows that a window takes. Its *anchor* is its label's row, or else its last; it lies at `anchor`.

    The chunk that holds the anchor owns the window, so the label index counts windows as well as rows.
    """

    x: Rows
    y: Rows | None
    anchor: int
    stride: int

    @classmethod
    def of(cls, window: Window) -> "Geometry":
        x = Rows(0, window.length, window.dilation if window.length > 1 else 1)
        target = window.target
        stride = min(window.stride, _LONGEST_STEP)
        if isinstance(target, Label):
            row = {"first": 0, "center": x.count // 2 * x.step}.get(target.at, x.last) + target.ahead
            y = Rows(row) if target.at in ONE_ROW_RULES else Rows(target.ahead, x.count, x.step)
            return cls(x, y, row, stride)
        if isinstance(target, Values):
            if target.steps == "each":
                return cls(x, Rows(target.ahead, x.count, x.step), x.last, stride)
            return cls(x, Rows(x.last + target.ahead, target.steps or 1), x.last, stride)
        return cls(x, None, x.last, stride)

    @property
    def reach(self) -> int:
        """Rows from the start to the last that the window or its target takes."""
        return max(self.x.last, self.y.last if self.y else 0) + 1

    @property
    def after(self) -> int:
        return self.reach - 1 - self.anchor

    def overlap_chunks(self, chunk_rows: int) -> int:
        """Chunks that the windows of a group need beyond its own."""
        return -(-self.anchor // chunk_rows) - (-self.after // chunk_rows)
