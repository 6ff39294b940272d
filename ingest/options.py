"""The settings of an ingest, checked when they are made."""

import codecs
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwin.errors import ShardwinError, one_of, whole_number
from shardwin.storage.access import Access, is_url, split_url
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
_LISTS = ("features", "drop", "targets", "mask", "classes", "unlabeled")
_REMEMBERED = (
    *_MEANING,
    *("drop", "transpose", "background", "time_format", "time_reset"),
    *("delimiter", "decimal", "encoding", "header"),
)


@dataclass(frozen=True)
class Options:
    """See `ingest` for the meaning of each."""

    label: Selector | None = None
    labels_from: str | None = None
    label_ranges: str | None = None
    classes: tuple[ClassName, ...] = ()
    unlabeled: tuple[ClassName, ...] = ()
    background: ClassName | None = None
    time: Selector | None = None
    time_format: str | None = None
    time_reset: str | None = None
    series: Selector | None = None
    features: tuple[Selector, ...] = ()
    drop: tuple[Selector, ...] = ()
    targets: tuple[Selector, ...] = ()
    mask: tuple[Selector, ...] = ()
    transpose: bool = False
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: int | None = None
    dtype: str | None = None
    chunk_rows: int | None = None
    codec: str = "auto"
    storage_options: Access = field(default_factory=lambda: Access.of(None), compare=False)

    @classmethod
    def of(cls, **given: Any) -> "Options":
        """From what a caller may pass: single values or lists, paths, NumPy scalars and dtypes."""
        options = cls(**{name: _plain(name, value) for name, value in given.items()})
        options._check()
        return options

    @property
    def has_labels(self) -> bool:
        return any(way is not None for way in (self.label, self.labels_from, self.label_ranges))

    @property
    def meaning(self) -> int:
        """A checksum of the settings that would make other rows of the same file."""
        values = {name: getattr(self, name) for name in (*_MEANING, "transpose")}
        values["labels_from"] = self.labels_from is not None
        values["label_ranges"] = self.label_ranges is not None
        spelled = [list(map(str, v)) if isinstance(v, tuple) else str(v) for v in values.values()]
        return crc32c(json.dumps(spelled).encode())

    def remembered(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _REMEMBERED if self._given(name)}

    def inheriting(self, remembered: Mapping[str, Any]) -> "Options":
        """A command that names no column at all means the store's earlier settings."""
        if any(self._given(name) for name in _MEANING):
            return self
        unset = [name for name in _REMEMBERED if name in remembered and not self._given(name)]
        return replace(self, **{name: _plain(name, remembered[name]) for name in unset})

    def _given(self, name: str) -> bool:
        value = getattr(self, name)
        return value is not None and value is not getattr(Options, name) and value != ()

    def _check(self) -> None:
        ways = [name for name in ("label", "labels_from", "label_ranges") if self._given(name)]
        if len(ways) > 1:
            raise ShardwinError(
                f"{flag(ways[0])} and {flag(ways[1])} both say where the labels are. Pass one, and add the "
                "other label set with `shardwin relabel`."
            )
        for name in ("label", "time", "series", "features", "drop", "targets", "mask"):
            value = getattr(self, name)
            for selector in value if name in _LISTS else [] if value is None else [value]:
                if isinstance(selector, bool) or not isinstance(selector, str | int):
                    raise ShardwinError(f"{flag(name)} takes names or positions, not {selector!r}.")
        for name, choices in _CHOICES.items():
            if self._given(name):
                one_of(flag(name), getattr(self, name), choices)
        if self.time_format is not None and "%" not in str(self.time_format):
            one_of("--time-format, unless it is a strptime format,", self.time_format, _TIME_FORMATS)
        if self.header is not None:
            whole_number("--header", self.header, 0)
        if self.chunk_rows is not None and whole_number("--chunk-rows", self.chunk_rows, 1) > MAX_CHUNK_ROWS:
            raise ShardwinError(f"--chunk-rows is at most {MAX_CHUNK_ROWS}, not {self.chunk_rows}.")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ShardwinError(f"--delimiter is one character, 'tab' or 'space', not {self.delimiter!r}.")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ShardwinError(f"--encoding {self.encoding!r} is unknown; try utf-8 or cp1252.") from None


_TIME_FORMATS = ("dayfirst", "monthfirst", "s", "ms", "us", "ns", "excel")
_CHOICES = {
    "codec": ("auto", *CODECS),
    "dtype": DTYPES,
    "decimal": (".", ","),
    "time_reset": ("error", "split"),
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _plain(name: str, value: Any) -> Any:
    if name == "storage_options":
        return Access.of(value)
    if name in _LISTS:
        many = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(_plain("", item) for item in (value if many else [] if value is None else [value]))
    if value is None:
        return None
    if name in ("labels_from", "label_ranges"):
        if not isinstance(value, str | os.PathLike):
            raise ShardwinError(f"{flag(name)} is a path, not {value!r}.")
        if is_url(value):
            split_url(str(value).replace("{", "").replace("}", ""))  # It will be stored: no credentials.
            return value
        path = os.path.expanduser(value)
        return os.path.abspath(path) if name == "label_ranges" else path
    if name == "dtype":
        try:
            return np.dtype(value).name
        except TypeError:
            return str(value)
    if name == "delimiter":
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(value, str(value))
    return value.item() if isinstance(value, np.generic) else value
