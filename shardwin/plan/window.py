"""What a window is and what its target is, as the caller says it."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from shardwin.corpus.stats import Stats
from shardwin.errors import ShardwinError, one_of, whole_number

ONE_ROW_RULES = ("last", "first", "center")

CALENDAR_FIELDS = ("year", "quarter", "month", "day", "weekday", "dayofyear", "hour", "minute", "second")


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
            step ("each", balanced by the last label in the window, with -100 for a row without one).
        ahead: Take the labels this many rows later, to predict what is yet to come.
        name: The label set, if it is not the default one.
        missing: What becomes of a window that has no label: "drop" it, or "keep" it with a `y` of -100, which
            torch's losses ignore. Those that are kept count as one more class, named None.

    Examples:
        >>> window = sw.Window(64, target=sw.Label("last", ahead=10))
    """

    at: Literal["last", "first", "center", "max", "majority", "each"] = "last"
    ahead: int = 0
    name: str | None = None
    missing: Literal["drop", "keep"] = field(default="drop", kw_only=True)

    def __post_init__(self) -> None:
        one_of("at", self.at, (*ONE_ROW_RULES, "max", "majority", "each"))
        object.__setattr__(self, "ahead", whole_number("ahead", self.ahead, 0))
        one_of("missing", self.missing, ("drop", "keep"))


@dataclass(frozen=True)
class Values:
    """Numbers as the target, for regression and forecasting: `y` is (B, C) for C columns.

    Args:
        columns: Names of stored targets or of features. By default all the stored targets.
        ahead: How many rows after the window's last the values lie; 0 is that row itself. Below 0 they begin inside
            the window, as a decoder's inputs do, which needs `allow_overlap`.
        steps: With a number n, `y` is (B, n, C), for n rows in a row from there. With "each" it is (B, T, C), for
            the row `ahead` after each of the window's.
        allow_overlap: Allow a target that the model can read in `x`, which is otherwise an error.
        normalize: Statistics to scale the values by. Their `invert` takes predictions back.
        nan: With "mask", a NaN or an infinity becomes 0 and costs no window, and `y` is a pair `(values, mask)`.
            By default the window's `nan` decides.

    Examples:
        >>> next_day = sw.Window(96, target=sw.Values("load", ahead=1, steps=24))
    """

    columns: str | Sequence[str] | None = None
    _: KW_ONLY
    ahead: int
    steps: int | Literal["each"] | None = None
    allow_overlap: bool = False
    normalize: Stats | None = field(default=None, repr=False)
    nan: Literal["mask"] | None = None

    def __post_init__(self) -> None:
        _check_rows(self)
        if self.nan is not None:
            one_of("The nan of Values, unless it is None,", self.nan, ("mask",))
        if self.columns is not None:
            object.__setattr__(self, "columns", _names("Values", "a column's name", self.columns))


@dataclass(frozen=True, kw_only=True)
class Times:
    """The times of some rows as an output: (B,), or with `steps` (B, n). Dates are int64 nanoseconds.

    Args:
        ahead: How many rows after the window's last they lie, as in `Values`. It may be negative.
        steps: A number of rows in a row from there, or "each" for one after each of the window's.
        calendar: In place of the times, these fields of the date in the corpus's zone, as int64 on a last axis:
            "year", "quarter", "month", "day", "weekday" (Monday is 0), "dayofyear", "hour", "minute" or "second".

    Examples:
        >>> marks = sw.Times(ahead=1, steps=24, calendar=["hour", "weekday"])
    """

    ahead: int = 0
    steps: int | Literal["each"] | None = None
    calendar: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        _check_rows(self)
        if self.calendar is not None:
            object.__setattr__(self, "calendar", _names("calendar", "a field's name", self.calendar))
            for name in self.calendar or [""]:
                one_of("Each field of calendar", name, CALENDAR_FIELDS)


@dataclass(frozen=True)
class Static:
    """Numbers that describe a window's whole series as an output: (B, C) for C columns of its metadata.

    Args:
        columns: A name or a list of names, as in `corpus.series[i].metadata`.

    Examples:
        >>> window = sw.Window(64, target={"class": sw.Label(), "patient": sw.Static(["age", "weight"])})
    """

    columns: str | Sequence[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", _names("Static", "a column's name", self.columns))
        if not self.columns:
            raise ShardwinError("Static needs the name of at least one metadata column.")


Target = Label | Values | Times | Static


def _check_rows(target: Values | Times) -> None:
    if isinstance(target.ahead, bool) or not hasattr(target.ahead, "__index__"):
        raise ShardwinError(f"ahead must be a whole number, not {target.ahead!r}.")
    object.__setattr__(target, "ahead", int(target.ahead))
    if target.steps not in (None, "each"):
        object.__setattr__(target, "steps", whole_number('steps, unless it is "each",', target.steps, 1))


def _names(taker: str, what: str, given: Any) -> tuple[str, ...]:
    # A set would put the columns of y in another order in each process.
    listed = isinstance(given, Iterable) and not isinstance(given, str | set | frozenset)
    names = tuple(given) if listed else (given,)
    if not all(isinstance(name, str) for name in names):
        raise ShardwinError(f"{taker} takes {what} or a list of them, not {given!r}.")
    return names


@dataclass(frozen=True)
class Window:
    """How rows become `x` and `y`. No window, with its target, crosses a series, a split or a gap.

    Args:
        length: The rows in a window, T.
        stride: Rows between the starts of windows.
        offset: From where strides count. By default from the first row after each split or gap; with "series",
            from the first row of the whole series; with "random", from another row in each epoch.
        dilation: Rows between a window's own: the one at `start` holds start, start + dilation, and so on.
        target: A `Label`, `Values`, `Times` or `Static`; a dict of them, for a `y` with the same keys; or None for
            no `y`. By default the last row's label, if the corpus has labels.
        layout: The shape of `x`: "time" (B, T, F), "channels" (B, F, T), "flat" (B, T*F) or "image" (B, T, F, 1).
        max_gap: A longer step in time is a gap: a timedelta, text such as "30s", or a number for plain times.
        nan: What a NaN or an infinity does to a window: "error"; "drop" it; "mask", which puts 0 and says where in
            `info.mask`; or "keep".
        min_length: Also serve windows that have only this many real rows. They are padded on the left with zeros,
            and `info.mask` is False there.
        cover: Where the strides stop short of the end of a series, a split or a gap, add a last window that ends
            there, so that the last rows are served too.

    Examples:
        >>> window = sw.Window(64, stride=16, layout="channels", nan="drop")
        >>> x, y = next(iter(sw.WindowDataset(sw.open("corpus.zarr"), window, batch_size=8)))
        >>> x.shape[::2]
        torch.Size([8, 64])
    """

    length: int
    _: KW_ONLY
    stride: int = 1
    dilation: int = 1
    target: Target | Mapping[str, Target] | Default | None = Default.TARGET
    layout: Literal["time", "channels", "flat", "image"] = "time"
    max_gap: Any = None
    nan: Literal["error", "drop", "mask", "keep"] = "error"
    offset: Literal["series", "random"] | None = None
    min_length: int | None = None
    cover: bool = False

    def __post_init__(self) -> None:
        for name in ("length", "stride", "dilation"):
            object.__setattr__(self, name, whole_number(f"The window's {name}", getattr(self, name), 1))
        if self.offset is not None:
            one_of("offset, unless it is None,", self.offset, ("series", "random"))
        if self.min_length is not None:
            object.__setattr__(self, "min_length", whole_number("min_length", self.min_length, 1))
            if self.min_length > self.length:
                raise ShardwinError(
                    f"min_length cannot be above the length, {self.length}, and is {self.min_length}."
                )
        if self.cover not in (True, False):
            raise ShardwinError(f"cover must be True or False, not {self.cover!r}.")
        object.__setattr__(self, "cover", bool(self.cover))
        if self.cover and self.offset == "random":
            raise ShardwinError(
                'cover=True fixes the last window, and offset="random" moves all of them. Leave one out. A random '
                "offset already reaches every row over the epochs."
            )
        one_of("layout", self.layout, ("time", "channels", "flat", "image"))
        one_of("nan", self.nan, ("error", "drop", "mask", "keep"))
        if self.target is Ellipsis:  # type: ignore[comparison-overlap]
            object.__setattr__(self, "target", Default.TARGET)
        valid = isinstance(self.target, Target | Default | None)
        if isinstance(self.target, Mapping) and self.target:
            object.__setattr__(self, "target", dict(self.target))
            valid = all(
                isinstance(key, str) and isinstance(each, Target) for key, each in self.target.items()
            )
        if not valid:
            raise ShardwinError(
                "target must be a Label, Values, Times or Static, a dict from names to those, or None, "
                f"not {self.target!r}."
            )
