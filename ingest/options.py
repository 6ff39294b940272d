"""The settings of an ingest, checked when they are made."""

import codecs
import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import numpy as np

from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.io.access import Access, is_url, split_url
from shardwin.store.checksum import crc32c
from shardwin.store.codecs import CODECS
from shardwin.store.schema import MAX_CHUNK_ROWS, ClassName

Selector = str | int
"""A column's name, an array's key, or a column's position (from the end if negative)."""

DTYPES = (
    *("float16", "float32", "float64"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)

# These say what the rows mean. The other settings only help to read a file, and may differ between runs.
# Stores keep a checksum of them in this order.
_MEANING = (
    "label",
    "labels_from",
    "label_ranges",
    "unlabeled",
    "time",
    "series",
    "features",
    "targets",
    "mask",
)
# These count only where they are given, so that the checksums in stores that never heard of them still hold.
_MORE_MEANING = (
    *("missing", "sort", "series_from", "label_every", "reader", "rows_from", "footer"),
    *("map_labels", "annotations", "freq"),
)
_PAIRS = ("rename", "map_labels")
_LISTS = ("features", "drop", "targets", "mask", "classes", "unlabeled", "missing")
# One value, or a tuple of several.
_ONE_OR_MORE = ("time", "series", "header")
_COLUMNS = ("label", "time", "series", "features", "drop", "targets", "mask")
_REMEMBERED = (
    *_MEANING,
    *_MORE_MEANING,
    *("drop", "transpose", "background", "time_format", "time_reset", "empty_rows"),
    *("delimiter", "decimal", "encoding", "header", "rename", "years_from"),
)
# Without one of these, new rows would still fit the store, but mean something else than its earlier ones.
_LASTING = ("missing", "years_from")
_LASTING_FOR_LABELS = ("map_labels", "annotations")


class AbsentReader:
    """Stands for the reader of an earlier command. A store keeps only its name, since a store must run no code."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, path: str) -> Any:
        raise ShardwinError(f"The store's sources are read by {self.__name__!r}. Pass that --reader again.")


@dataclass(frozen=True)
class Options:
    """See `ingest` for the meaning of each. `rename` and `map_labels` hold pairs that are spelled "old=new".

    Two fields are no settings. `is_new_store` says that no earlier command has settled the store's dtype and series.
    `count_unit` is the unit that the store's plain times seem to have, as counts since 1970.
    """

    label: Selector | None = None
    labels_from: str | None = None
    label_ranges: str | None = None
    label_every: int | None = None
    annotations: str | None = None
    map_labels: tuple[str, ...] = ()
    classes: tuple[ClassName, ...] = ()
    unlabeled: tuple[ClassName, ...] = ()
    background: ClassName | None = None
    time: Selector | tuple[Selector, ...] | None = None
    time_format: str | None = None
    years_from: int | None = None
    freq: str | None = None
    time_reset: str | None = None
    sort: bool = False
    series: Selector | tuple[Selector, ...] | None = None
    series_from: str | None = None
    features: tuple[Selector, ...] = ()
    drop: tuple[Selector, ...] = ()
    targets: tuple[Selector, ...] = ()
    mask: tuple[Selector, ...] = ()
    rename: tuple[str, ...] = ()
    missing: tuple[str | float, ...] = ()
    transpose: bool = False
    reader: Callable[[str], Any] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | tuple[int, ...] | None = None
    rows_from: int | None = None
    footer: int | None = None
    empty_rows: str | None = None
    dtype: str | None = None
    chunk_rows: int | None = None
    codec: str = "auto"
    in_place: bool | None = None
    join_series: bool = False
    metadata: str | None = None
    storage_options: Access = field(default_factory=lambda: Access.of(None), compare=False)
    is_new_store: bool = False
    count_unit: str | None = None

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """Make options from what a caller may pass: single values or lists, paths, NumPy scalars and dtypes."""
        options = cls(**{name: _plain(name, value) for name, value in given.items()})
        options._check()
        return options

    @property
    def has_labels(self) -> bool:
        return any(way is not None for way in (self.label, self.labels_from, self.label_ranges))

    @cached_property
    def meaning(self) -> int:
        """A checksum of the settings that would make other rows of the same file."""
        values = {name: getattr(self, name) for name in (*_MEANING, "transpose")}
        values["labels_from"] = self.labels_from is not None
        values["label_ranges"] = self.label_ranges is not None
        values["time"] = ",".join(map(str, self.listed("time"))) or None
        values["series"] = ",".join(map(str, self.listed("series"))) or None
        values |= {name: f"{name}={self._stored(name)}" for name in _MORE_MEANING if self.given(name)}
        if self.empty_rows == "keep":
            values["empty_rows"] = self.empty_rows
        spelled = [list(map(str, v)) if isinstance(v, tuple) else str(v) for v in values.values()]
        return crc32c(json.dumps(spelled).encode())

    @cached_property
    def missing_numbers(self) -> list[int | float]:
        numbers = (_number(str(value)) for value in self.missing)
        return [number for number in numbers if number is not None]

    @cached_property
    def missing_words(self) -> list[str]:
        return [str(value).strip() for value in self.missing if _number(str(value)) is None]

    def listed(self, name: str) -> tuple[Any, ...]:
        """A setting's values, whether it has none, one or several."""
        value = getattr(self, name)
        return value if isinstance(value, tuple) else () if value is None else (value,)

    def pairs(self, name: str) -> dict[str, str]:
        """Return `rename` or `map_labels` as a mapping from old to new."""
        return {old: new for old, _, new in (pair.rpartition("=") for pair in getattr(self, name))}

    def old_name_for(self, name: str) -> str | None:
        """Return the old name or pattern in --rename that fits a name in a file."""
        olds = self.pairs("rename")
        return name if name in olds else next((old for old in olds if _fits(name, old)), None)

    def renamed(self, name: str) -> str:
        old = self.old_name_for(name) if self.rename else None
        return name if old is None else self.pairs("rename")[old]

    def names_in(self, *settings: str) -> list[str]:
        """Return the names in a file that these settings may mean.

        "a,b" is one name, or two. A name that --rename gives also means the names that it replaces.
        """
        whole = [str(selector) for name in settings for selector in self.listed(name)]
        names = whole + [piece for text in whole if "," in text for piece in text.split(",")]
        return names + [old for old, new in self.pairs("rename").items() if new in names]

    def remembered(self) -> dict[str, Any]:
        return {name: self._stored(name) for name in _REMEMBERED if self.given(name)}

    def as_flags(self) -> list[str]:
        """The words of a command line with the remembered settings."""
        words = []
        for name, value in self.remembered().items():
            values = value if isinstance(value, list | tuple) else [value]
            text = f"FILE.py:{value}" if name == "reader" else ",".join(map(str, values))
            words += [flag(name)] if value is True else [flag(name), text]
        return words

    def inheriting(self, remembered: Mapping[str, Any]) -> "Options":
        """Return these options with the store's earlier settings.

        A command that names no column at all means all of them. Any other keeps those that translate values and names.
        """
        names: tuple[str, ...] = _REMEMBERED
        if any(self.given(name) for name in _MEANING):
            same_labels = all(
                remembered.get(name) == getattr(self, name) for name in ("label", "labels_from")
            )
            names = _LASTING + _LASTING_FOR_LABELS * (same_labels and self.has_labels)
        values = {name: _plain(name, remembered[name]) for name in names if name in remembered}
        values = {name: value for name, value in values.items() if not self.given(name)}
        renamed = self.pairs("rename")
        earlier = (pair for pair in remembered.get("rename", ()) if pair.rpartition("=")[0] not in renamed)
        values["rename"] = (*self.rename, *earlier)
        if "reader" in values:
            values["reader"] = AbsentReader(values["reader"])
        return replace(self, **values)

    def _stored(self, name: str) -> Any:
        value = getattr(self, name)
        if name == "missing":
            return [*map(str, self.missing_numbers), *self.missing_words]
        return getattr(value, "__name__", type(value).__name__) if name == "reader" else value

    def given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not getattr(Options, name) and value != ()

    def _check(self) -> None:
        ways = [name for name in ("label", "labels_from", "label_ranges") if self.given(name)]
        if len(ways) > 1:
            raise ShardwinError(
                f"{flag(ways[0])} and {flag(ways[1])} both say where the labels are. Pass one, and add the "
                "other label set with `shardwin relabel`."
            )
        for name in _COLUMNS:
            for selector in [self.label] if name == "label" and self.label is not None else self.listed(name):
                if isinstance(selector, bool) or not isinstance(selector, str | int):
                    raise ShardwinError(f"{flag(name)} takes names or positions, not {selector!r}.")
        for name, choices in _CHOICES.items():
            if self.given(name):
                one_of(flag(name), getattr(self, name), choices)
        if self.time_format is not None and "%" not in str(self.time_format):
            one_of("--time-format, unless it is a strptime format,", self.time_format, _TIME_FORMATS)
        lines = self.listed("header")
        for line in lines:
            whole_number("--header", line, int(len(lines) > 1))
        for name, least in (("rows_from", 1), ("footer", 0), ("years_from", 1678)):
            if self.given(name):
                whole_number(flag(name), getattr(self, name), least)
        if self.label_every is not None:
            whole_number("--label-every", self.label_every, 1)
            if self.label is None and self.labels_from is None:
                raise ShardwinError("--label-every spreads the labels of --label or --labels-from. Pass one.")
        if "" in self.pairs("rename").values():
            raise ShardwinError(
                "--rename needs a new name after each '='. To leave a column out, pass --drop."
            )
        if self.sort and self.time_reset == "split":
            raise ShardwinError(
                "After --sort time never steps back, so --time-reset splits nothing. Pass one."
            )
        if self.in_place is not None and not isinstance(self.in_place, bool):
            raise ShardwinError(f"in_place is True, False or None, not {self.in_place!r}.")
        if self.reader is not None and not callable(self.reader):
            raise ShardwinError(f"reader is a function that takes a path, not {self.reader!r}.")
        for value in self.missing:
            if isinstance(value, bool) or not isinstance(value, str | int | float):
                raise ShardwinError(f"--missing takes numbers or words, not {value!r}.")
        if self.chunk_rows is not None and whole_number("--chunk-rows", self.chunk_rows, 1) > MAX_CHUNK_ROWS:
            raise ShardwinError(f"--chunk-rows is at most {MAX_CHUNK_ROWS}, not {self.chunk_rows}.")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ShardwinError(f"--delimiter is one character, 'tab' or 'space', not {self.delimiter!r}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ShardwinError(f"--encoding {self.encoding!r} is unknown; try utf-8 or cp1252.") from None


_TIME_FORMATS = ("dayfirst", "monthfirst", "yearfirst", "s", "ms", "us", "ns", "epoch", "excel")
_CHOICES = {
    "codec": ("auto", *CODECS),
    "dtype": DTYPES,
    "decimal": (".", ","),
    "time_reset": ("error", "split"),
    "series_from": ("groups", "first-axis", "lists", "columns"),
    "annotations": ("beats", "nearest-beat", "rhythms"),
    "empty_rows": ("skip", "keep"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _fits(name: str, pattern: str) -> bool:
    """Only * is special, since names have brackets around their units."""
    escaped = re.sub(r"[\[?]", r"[\g<0>]", pattern)
    return fnmatchcase(name.casefold(), escaped.casefold())


def _number(text: str) -> int | float | None:
    """Return the number that a text spells, which is the same for "-200" and "-200.0", or None."""
    try:
        number = float(text)
    except ValueError:
        return None
    if text.strip().lstrip("+-").isdecimal():
        return int(text)  # With all its digits.
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _pairs(name: str, value: Any) -> tuple[str, ...]:
    """Return "old=new" for each old one of a mapping, or of words such as "a", "b=c", where both become c."""
    if isinstance(value, Mapping):
        groups = [(old if isinstance(old, tuple) else [old], new) for old, new in value.items()]
        words = [
            f"{'' if old is None else old}={'' if new is None else new}"
            for olds, new in groups
            for old in olds
        ]
    elif isinstance(value, str):
        words = next(csv.reader([value]))
    elif value is None or isinstance(value, list | tuple):
        words = list(map(str, value or ()))
    else:
        raise ShardwinError(f"{name} is a dict from old to new, not {value!r}.")
    pairs: dict[str, str] = {}
    waiting = []
    for word in words:
        old, equals, new = word.rpartition("=")
        waiting.append(old if equals else word)
        while equals and waiting:
            if pairs.setdefault(old := waiting.pop(0).strip(), new.strip()) != new.strip():
                raise ShardwinError(
                    f"{flag(name)} turns {old!r} into {pairs[old]!r} and into {new!r}. Keep one."
                )
    if waiting:
        raise ShardwinError(f"{flag(name)} takes OLD=NEW, and {waiting[-1]!r} has no '='.")
    return tuple(f"{old}={new}" for old, new in pairs.items())


def _plain(name: str, value: Any) -> Any:
    if name in _PAIRS:
        return _pairs(name, value)
    if name == "storage_options":
        return Access.of(value)
    if name in _LISTS:
        many = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(_plain("", item) for item in (value if many else [] if value is None else [value]))
    if value is None:
        return None
    if name in _ONE_OR_MORE and isinstance(value, Iterable) and not isinstance(value, str | set):
        values = tuple(dict.fromkeys(_plain("", item) for item in value))
        return values if len(values) > 1 else next(iter(values), None)
    if name == "metadata" and not isinstance(value, str | os.PathLike):
        return None  # A table in memory need not travel with the tasks.
    if name in ("labels_from", "label_ranges", "metadata"):
        if not isinstance(value, str | os.PathLike):
            raise ShardwinError(f"{flag(name)} is a path, not {value!r}.")
        if is_url(value):
            split_url(str(value).replace("{", "").replace("}", ""))  # It will be stored: no credentials.
            return value
        path = os.path.expanduser(value)
        return path if name == "labels_from" else os.path.abspath(path)
    if name == "dtype":
        try:
            return np.dtype(value).name
        except TypeError:
            return str(value)
    if name == "delimiter":
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(value, str(value))
    return value.item() if isinstance(value, np.generic) else value
