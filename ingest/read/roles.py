"""Which columns of a table are the features, the label, the time and so on."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from shardwin.errors import listing
from shardwin.ingest.options import Options, Selector, flag
from shardwin.ingest.sources.table import DATETIME, OTHER, TEXT, SourceError, SourceTable, name_key

_NOT_NUMBERS = {TEXT: "text", DATETIME: "dates", OTHER: "neither numbers nor text"}


@dataclass
class Roles:
    """Positions in `SourceTable.columns`. `not_dropped` are the names in --drop that the table does not have."""

    features: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    label: int | None = None
    time: int | None = None
    series: int | None = None
    not_dropped: list[Selector] = field(default_factory=list)

    @property
    def numbers(self) -> list[int]:
        return [*self.features, *self.targets, *self.mask]

    @property
    def cells(self) -> list[int]:
        return [column for column in (self.label, self.time, self.series) if column is not None]


class ColumnFinder:
    """Finds columns by name or key, then by name in any case and spacing, then by position."""

    def __init__(self, table: SourceTable) -> None:
        self._table = table
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._keys: dict[str, list[int]] = defaultdict(list)
        for i, column in enumerate(table.columns):
            self._exact[column.name].append(i)
            if column.key:
                self._keys[column.key].append(i)

    def find(self, selector: Selector) -> list[int]:
        """None found is an empty list."""
        text = str(selector).strip()
        count = len(self._table.columns)
        found = self._keys.get(text)
        if not found and isinstance(selector, str):
            found = self._exact.get(text) or self._loosely(text)
        if not found and self.misfit(selector) is None and re.fullmatch(r"-?\d{1,9}", text):
            found = [int(text) % count] if -count <= int(text) < count else []
        return found or []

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
            raise SourceError(f"{flag(name)} {selector!r} holds {_NOT_NUMBERS[OTHER]}. Convert it to either.")
        return found[0]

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
    columns = table.columns
    unlabeled = (
        options.background is not None and options.label is not None and not finder.find(options.label)
    )
    roles = Roles(
        targets=finder.many("targets", options.targets),
        mask=finder.many("mask", options.mask),
        label=None if unlabeled else finder.one("label", options.label),
        time=finder.one("time", options.time),
        series=finder.one("series", options.series),
        not_dropped=[s for s in options.drop if not finder.find(s) and not finder.misfit(s)],
    )
    if unlabeled:
        table.notes.append(
            f"Files without {options.label!r} have the label {options.background!r} throughout."
        )
    chosen = finder.many("features", options.features)
    dropped = {column for selector in options.drop for column in finder.find(selector)}
    taken = {*roles.numbers, *roles.cells, *dropped}
    for i in sorted({i for i, column in enumerate(columns) if column.index} - taken - set(chosen)):
        if columns[i].dtype == DATETIME and roles.time is None:
            roles.time = i
        else:
            table.notes.append(
                f"Column {i} is an index, and is left out. To keep it, name it in --time or so."
            )
        taken.add(i)
    roles.features = [i for i in chosen or range(len(columns)) if i not in taken]
    _check_misfits(table, options)
    _check_numbers(table, roles)
    return roles


def in_order(
    table: SourceTable, found: Sequence[int], wanted: Sequence[str], kind: str, options: Options
) -> list[int]:
    """The columns `found`, in the order of the store's names for them."""
    names = [table.columns[i].name for i in found]
    if names == list(wanted):
        return list(found)
    key = name_key if len(set(map(name_key, wanted))) == len(wanted) else str
    places = dict(zip(map(key, names), found, strict=True))
    known = set(map(key, wanted))
    lacking = [name for name in wanted if key(name) not in places]
    extra = [name for name in names if key(name) not in known]
    if not lacking and len(names) == len(wanted):
        return [places[key(name)] for name in wanted]
    details = [f"lacks {listing(lacking, 5)}"] * bool(lacking) + [f"adds {listing(extra, 5)}"] * bool(extra)
    remedy = (
        f"Give it a store of its own, or make a new one with the columns that all files share in --{kind}s."
    )
    if extra and not lacking:
        named = getattr(options, f"{kind}s")
        remedy = f"To leave those out, {f'take them out of --{kind}s' if named else 'add them to --drop'}."
        remedy += " To keep them, give it a store of its own."
    raise SourceError(
        f"it has {len(names)} {kind} columns where the store has {len(wanted)}: it {' and '.join(details)}. "
        f"A store's columns cannot change. {remedy}"
    )


def _check_misfits(table: SourceTable, options: Options) -> None:
    dropped = {name_key(str(selector)) for selector in options.drop}
    misfits = [misfit for misfit in table.misfits if name_key(misfit.key) not in dropped]
    for misfit in misfits:
        if misfit.matters and not options.features:
            raise SourceError(f"{misfit.reason} To go on without it, pass --features or --drop.")
    if misfits:
        table.notes.append(f"Left out, as they are not columns: {listing(m.key for m in misfits)}.")


def _check_numbers(table: SourceTable, roles: Roles) -> None:
    for column in (table.columns[i] for i in roles.numbers):
        if column.dtype in _NOT_NUMBERS:
            raise SourceError(
                f"column {column.name!r} holds {_NOT_NUMBERS[column.dtype]}, and features must be numbers. "
                "Name it in --time, --label or --series, or leave it out with --drop."
            )
    if not roles.features:
        raise SourceError("it has no column left to be a feature. Check --features and --drop.")
    names = [table.columns[i].name for i in (*roles.features, *roles.targets)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise SourceError(f"two columns are called {twice!r}. Rename one, or drop one by its position.")
