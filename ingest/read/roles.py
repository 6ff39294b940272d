"""Which columns of a table are the features, the label, the time and so on."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardwin.errors import listing
from shardwin.ingest.options import Options, Selector, flag
from shardwin.ingest.sources.cf import counts_time
from shardwin.ingest.sources.dates import NO_TIME
from shardwin.ingest.sources.table import (
    DATETIME,
    DURATION,
    NOT_NUMBERS,
    OTHER,
    TEXT,
    CellError,
    Cells,
    Column,
    SourceError,
    SourceTable,
    first_true,
    name_key,
    position_in,
)

# Spreadsheets and data frames give every date a time of day.
_MIDNIGHT = r"[ T]00:00(:00(\.0+)?)?$"


def add_joined_time(table: SourceTable, columns: Sequence[int]) -> int:
    """Append a column with the text of these columns, joined by spaces, and return its index."""
    name = " ".join(table.columns[column].name for column in columns)
    return table.add(Column(name, DATETIME), _joined, columns)


def _joined(rows: range, columns: list[Cells]) -> Cells:
    import pyarrow.compute as pc

    texts = [pc.utf8_trim_whitespace(_as_text(cells).fill_null("")) for cells in columns]
    for text in texts:
        if (empty := pc.equal(text, "").to_numpy(zero_copy_only=False)).any():
            raise CellError(first_true(empty), NO_TIME)
    texts[0] = pc.replace_substring_regex(texts[0], _MIDNIGHT, "")
    return pc.binary_join_element_wise(*texts, " ")


def _as_text(cells: Cells) -> Cells:
    if not isinstance(cells, np.ndarray):
        return cells
    if cells.dtype.kind != "m":
        return pa.array(cells.astype(cells.dtype.newbyteorder("=")), from_pandas=True).cast(pa.string())
    if (outside := (cells < np.timedelta64(0, "D")) | (cells >= np.timedelta64(1, "D"))).any():
        raise CellError(first_true(outside), f"{cells[outside][0]} is not a time of day. Correct it.")
    return pa.array(cells.astype("m8[ns]")).cast(pa.int64()).cast(pa.time64("ns")).cast(pa.string())


@dataclass
class Roles:
    """Positions in `SourceTable.columns`. `not_dropped` are the names in --drop that the table does not have.

    `series` are the columns of a row's id. `indexes` have no role, unless one is the time for lack of another.
    `by_position` are the features and targets that a number chose, so that their names do not count. If the time
    is only each series' start, `steps` are the columns of the row's number in its series and of any frequency.
    """

    features: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    label: int | None = None
    time: int | None = None
    series: list[int] = field(default_factory=list)
    indexes: list[int] = field(default_factory=list)
    not_dropped: list[Selector] = field(default_factory=list)
    by_position: set[int] = field(default_factory=set)
    steps: list[int] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [*self.features, *self.targets, *self.mask]

    @property
    def cells(self) -> list[int]:
        return [column for column in (self.label, self.time, *self.series, *self.steps) if column is not None]


class ColumnFinder:
    """Finds columns by name or key, then by name in any case and spacing, then by position."""

    def __init__(self, table: SourceTable) -> None:
        self._table = table
        self._count = sum(not column.implied for column in table.columns)
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._keys: dict[str, list[int]] = defaultdict(list)
        for i, column in enumerate(table.columns):
            self._exact[column.name].append(i)
            if column.key:
                self._keys[column.key].append(i)

    def find(self, selector: Selector) -> list[int]:
        """Return the indexes of the columns that a selector names, which may be none."""
        text = str(selector).strip()
        found = self._keys.get(text)
        if not found and isinstance(selector, str):
            found = self._exact.get(text) or self._loosely(text)
        if not found and self.misfit(selector) is None:
            position = position_in(selector, self._count)
            found = [] if position is None else [position]
        return found or []

    def by_position(self, selectors: Sequence[Selector]) -> set[int]:
        """Return the columns that these selectors choose by their position."""
        positions = ((position_in(selector, self._count), selector) for selector in selectors)
        return {
            index for index, selector in positions if index is not None and self.find(selector) == [index]
        }

    def misfit(self, selector: Selector) -> str | None:
        return next(
            (m.reason for m in self._table.misfits if name_key(m.key) == name_key(str(selector))), None
        )

    def many(self, name: str, selectors: Sequence[Selector]) -> list[int]:
        found = []
        for selector in selectors:
            columns = self.find(selector)
            if not columns:
                names = dict.fromkeys(column.key or column.name for column in self._table.columns)
                advice = " For files without labels, pass --background." if name == "label" else ""
                advice = self._table.advice or advice
                unknown = f"it has no such column; it has {listing(names)}. Name one of them.{advice}"
                raise SourceError(f"{flag(name)} {selector!r}: {self.misfit(selector) or unknown}")
            found += columns
        return list(dict.fromkeys(found))

    def one(self, name: str, selector: Selector | None) -> int | None:
        if selector is None:
            return None
        found = self.many(name, [selector])
        if len(found) > 1:
            names = listing(self._table.columns[i].name for i in found)
            raise SourceError(f"{flag(name)} {selector!r} names {len(found)} columns ({names}). Name one.")
        if self._table.columns[found[0]].dtype == OTHER:
            raise SourceError(f"{flag(name)} {selector!r} holds {NOT_NUMBERS[OTHER]}. Convert it to either.")
        return found[0]

    def each(self, name: str, selectors: Sequence[Selector]) -> list[int]:
        """A column for each selector. "a,b" is two, unless a column is called so."""
        pieces: list[Selector] = []
        for selector in selectors:
            is_list = isinstance(selector, str) and not self.find(selector)
            pieces += str(selector).split(",") if is_list else [selector]
        found = (self.one(name, piece) for piece in pieces)
        return list(dict.fromkeys(column for column in found if column is not None))

    def _loosely(self, text: str) -> list[int]:
        key = name_key(text)
        columns = self._table.columns
        return [
            i
            for i, column in enumerate(columns)
            if key in (name_key(column.name), name_key(column.key or "\0"))
        ]


def find_roles(table: SourceTable, options: Options) -> Roles:
    finder = ColumnFinder(table)
    unlabeled = (
        options.background is not None and options.label is not None and not finder.find(options.label)
    )
    roles = Roles(
        targets=finder.many("targets", options.targets),
        mask=finder.many("mask", options.mask),
        label=None if unlabeled else finder.one("label", options.label),
        series=finder.each("series", options.listed("series")),
        by_position=finder.by_position([*options.features, *options.targets]),
        not_dropped=[
            s for s in options.drop if not finder.find(s) and not finder.misfit(s) and s not in table.left_out
        ],
    )
    if unlabeled:
        table.note(f"Files without {options.label!r} have the label {options.background!r} throughout.")
    if table.id_column is not None and table.id_column not in roles.series:
        roles.series.append(table.id_column)
    times = finder.each("time", options.listed("time"))
    chosen = finder.many("features", options.features)
    dropped = {column for selector in options.drop for column in finder.find(selector)}
    taken = {*roles.numbers, *roles.cells, *times, *dropped}
    free = [i for i in range(len(table.columns)) if i not in taken]
    roles.indexes = [i for i in free if table.columns[i].index and i not in chosen]
    own = [i for i in free if not table.columns[i].index and not table.columns[i].implied]
    roles.features = [i for i in chosen if i not in taken] if chosen else own
    if len(times) > 1:
        roles.time = add_joined_time(table, times)
    else:
        told = [i for i in roles.indexes if _tells_time(table, i)]
        told = [i for i in told if not table.columns[i].constant or options.freq or table.freq is not None]
        told.sort(key=lambda i: table.columns[i].implied or name_key(table.columns[i].name) != "time")
        roles.time = next(iter(times or told), None)
    roles.steps = _steps(table, times or [roles.time], options)
    for i in roles.indexes:
        if i not in roles.cells and not table.columns[i].implied:
            table.note(
                f"Column {table.columns[i].name!r} is an index, and is left out. A flag that names it keeps it."
            )
    _check_misfits(table, options)
    _check_numbers(table, roles)
    _check_flags(table, roles, options)
    for column in (table.columns[i] for i in roles.features if not chosen and counts_time(table.columns[i])):
        table.warnings.add(
            f"the feature {column.name!r} counts {column.unit}. If it is the time, name it in --time."
        )
    for selector in options.features:
        if taken.issuperset(finder.find(selector)):
            table.warnings.add(
                f"{selector!r} is no feature despite --features, since another flag names it too."
            )
    return roles


def _tells_time(table: SourceTable, position: int) -> bool:
    column = table.columns[position]
    is_from_rate = column.implied and table.rate is not None
    return column.dtype in (DATETIME, DURATION) or counts_time(column) or is_from_rate


def _steps(table: SourceTable, times: Sequence[int | None], options: Options) -> list[int]:
    """Return the columns that turn each series' start into its rows' times, or none if the time is no start."""
    are_starts = all(i is not None and table.columns[i].constant for i in times)
    if not are_starts or table.step_column is None:
        if options.freq:
            raise SourceError(
                "--freq counts on from one start for each series of --series-from, and it has none. Name that "
                "column in --time, or leave out --freq."
            )
        return []
    if options.freq is None and table.freq is None:
        raise SourceError(
            "its time is only the start of each series. Pass the step between rows, as in --freq 15min."
        )
    return [table.step_column, *([table.freq] if isinstance(table.freq, int) and not options.freq else [])]


def _check_flags(table: SourceTable, roles: Roles, options: Options) -> None:
    if roles.time is None:
        if options.sort:
            raise SourceError(
                "--sort puts the rows in the order of their time, and it has none. Pass --time."
            )
        for name in filter(options.given, ("time_format", "time_reset")):
            table.warnings.add(f"{flag(name)} does nothing without --time.")
    if roles.label is not None:
        check_label_every(table, roles.label, options)


def check_label_every(table: SourceTable, label: int, options: Options) -> None:
    if options.label_every and not table.columns[label].implied:
        raise SourceError(
            f"--label {options.label!r} has a label in every row. Leave out --label-every, or name the key of a "
            "shorter array."
        )


def name_as_stored(table: SourceTable, found: Sequence[int], wanted: Sequence[str], roles: Roles) -> None:
    """Give the columns that were chosen by position the store's names for those positions."""
    names = [table.columns[i].name for i in found]
    if len(names) != len(wanted) or names == list(wanted) or roles.by_position.isdisjoint(found):
        return
    if sorted(names) == sorted(wanted):
        table.warnings.add(
            f"columns are chosen by position, so its {listing(names, 4)} go into the store's {listing(wanted, 4)}. "
            "To match them by name, pass their names."
        )
    table.note(f"Columns that are chosen by position are called {listing(wanted, 4)} in every file.")
    table.columns = list(table.columns)
    for index, name in zip(found, wanted, strict=True):
        if index in roles.by_position:
            table.columns[index] = replace(table.columns[index], name=name)


def in_order(
    table: SourceTable, found: Sequence[int], wanted: Sequence[str], kind: str, options: Options
) -> list[int]:
    """Return the columns `found` in the order of the store's names for them."""
    names = [table.columns[i].name for i in found]
    if names == list(wanted):
        return list(found)
    key = name_key if len(set(map(name_key, wanted))) == len(wanted) else str
    positions = dict(zip(map(key, names), found, strict=True))
    known = set(map(key, wanted))
    lacking = [name for name in wanted if key(name) not in positions]
    extra = [name for name in names if key(name) not in known]
    if not lacking and len(names) == len(wanted):
        return [positions[key(name)] for name in wanted]
    details = [f"lacks {listing(lacking, 5)}"] * bool(lacking) + [f"adds {listing(extra, 5)}"] * bool(extra)
    problem = f"it has {len(names)} {kind} columns where the store has {len(wanted)}"
    remedy = (
        "The columns that come from the sources cannot change. Give it a store of its own, or make a new one "
        f"with the columns that all files share in --{kind}s"
        + ", or with --series-from columns."
        * (kind == "feature" and not options.series_from)
    ).removesuffix(".") + "."
    if extra and not lacking:
        named = getattr(options, f"{kind}s")
        remedy = f"To leave those out, {f'take them out of --{kind}s' if named else 'add them to --drop'}."
        remedy += " To keep them, give it a store of its own."
    elif len(extra) == len(lacking) and len(names) == len(wanted):
        problem = f"its {kind}s have other names than the store's"
        pairs = [f"{old}={new}" for old, new in zip(extra, lacking, strict=True)]
        remedy = (
            f"If they are the same quantities, pass --rename {shlex.join(pairs[:5])}{' ...' * (len(pairs) > 5)} "
            f"or choose the columns by position in --{kind}s. Otherwise give it a store of its own."
        )
    raise SourceError(f"{problem}: it {' and '.join(details) or 'has one name twice'}. {remedy}")


def _check_misfits(table: SourceTable, options: Options) -> None:
    dropped = {name_key(str(selector)) for selector in options.drop}
    misfits = [misfit for misfit in table.misfits if name_key(misfit.key) not in dropped]
    for misfit in misfits:
        if misfit.matters and not options.features:
            raise SourceError(f"{misfit.reason} To go on without it, pass --features or --drop.")
    if misfits:
        table.notes.append(f"Left out, as they are not columns: {listing(m.key for m in misfits)}.")


def _remedy(table: SourceTable, column: Column) -> str:
    if column.dtype == DATETIME and column.constant:
        return "If it is each series' start, name it in --time and the step in --freq. Or leave it out with --drop."
    if column.dtype in (DATETIME, DURATION):
        return "Name it in --time, or leave it out with --drop if another column is the time."
    if column.dtype != TEXT:
        return f"Convert it in a --reader, or leave it out with --drop.{table.advice}"
    words = " If it has numbers and words for no value, name those in --missing." * table.is_text
    return (
        "Name it in --time (a date and a clock as --time Date,Time), --label or --series; or, if none of it "
        f"is needed, in --drop.{words}"
    )


def _check_numbers(table: SourceTable, roles: Roles) -> None:
    for column in (table.columns[i] for i in roles.numbers):
        if column.dtype in NOT_NUMBERS:
            raise SourceError(
                f"column {column.name!r} holds {NOT_NUMBERS[column.dtype]}, and features must be numbers. "
                f"{_remedy(table, column)}"
            )
    if not roles.features:
        raise SourceError("it has no column left to be a feature. Check --features and --drop.")
    names = [table.columns[i].name for i in (*roles.features, *roles.targets)]
    if len(set(names)) < len(names):
        levels = ", or name all the lines of the header, as in --header 1,2" * table.is_text
        twice = next(name for name in names if names.count(name) > 1)
        raise SourceError(
            f"two columns are called {twice!r}. Rename one by position, as in --rename 0=NEW{levels}."
        )
