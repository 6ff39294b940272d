"""The label that a cell stands for: its one spelling, and what --map-labels makes of it."""

import math
import re
import unicodedata
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.ingest.options import Options
from shardwin.ingest.sources.numbers import NO_VALUE
from shardwin.ingest.sources.table import tidy
from shardwin.store.schema import ClassName

_NUMBER = re.compile(r"[+-]?(\d{1,30}([.,]\d*)?|\.\d+)([eE][+-]\d\d)?", re.ASCII)


def class_name(value: Any) -> ClassName | None:
    """Return the one spelling of a label: 1 for 1.0 and " 1", True for "TRUE", and None for an empty cell or NaN."""
    if isinstance(value, str):
        text = tidy(value)
        if text.lower() in NO_VALUE:
            return None
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if not _NUMBER.fullmatch(number := text.replace("\u2212", "-")):
            return text
        value = int(number) if number.lstrip("+-").isdigit() else float(number.replace(",", "."))
    if isinstance(value, float):
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if value is not None and not isinstance(value, int):
        raise ShardwinError(f"A label is a number, a string or a boolean, not {value!r}.")
    return value


def folded(value: Any) -> Any:
    """Single letters keep their case: as beat annotations, "A" and "a" are different classes."""
    is_word = isinstance(value, str) and len(value) > 1
    return unicodedata.normalize("NFKC", value).casefold() if is_word else value


class LabelMap:
    """What --map-labels and --unlabeled make of a label as it is written."""

    def __init__(self, options: Options) -> None:
        pairs = options.pairs("map_labels")
        self._new = {folded(class_name(old)): class_name(new) for old, new in pairs.items()}
        self._unlabeled = {folded(class_name(value)) for value in options.unlabeled}
        # "*" stands for the other labels in the files, and not for the rows that have none there.
        background = 0 if options.background is None and options.label_ranges else options.background
        self._not_in_files = {None, folded(class_name(background))}

    def __call__(self, label: ClassName | None) -> ClassName | None:
        key = folded(label)
        if key in self._unlabeled:
            return None
        if key in self._new:
            label = self._new[key]
        elif "*" in self._new and key not in self._not_in_files:
            label = self._new["*"]
        return None if folded(label) in self._unlabeled else label

    def of_text(self, text: str) -> Any:
        """Return a value that is equal for the texts of one class, and None for those of none."""
        return folded(self(class_name(text)))
