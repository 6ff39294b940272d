"""From labels as they are written to class ids, and changing the class ids of written parts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.options import Options
from shardwin.ingest.sources.label_names import LabelMap, folded
from shardwin.ingest.sources.label_names import class_name as class_name
from shardwin.ingest.sources.table import CellError, Cells, SourceError, distinct, first_true
from shardwin.ingest.tasks import Progress, results_of
from shardwin.io.storage import Storage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.schema import MAX_CLASSES, UNLABELED, ClassName, LabelSet, Schema, label_field
from shardwin.store.write.amend import stored_blocks, with_labels

_TOO_MANY = f"more than {MAX_CLASSES:,} classes."

Names = Mapping[int, ClassName] | Sequence[ClassName]
"""The label that each id of a part stands for."""


@dataclass(frozen=True)
class Labels:
    """Row i has the label `values[codes[i]]`; None is no label."""

    values: list[ClassName | None]
    codes: NDArray[Any]

    @classmethod
    def of(cls, cells: Cells) -> "Labels":
        if isinstance(cells, np.ndarray) and cells.dtype.kind == "M":
            raise SourceError("its labels are dates. Name another column in --label.")
        values, codes = distinct(cells)
        return cls([class_name(value) for value in values], codes)


@dataclass(frozen=True)
class Numbering:
    """The classes by id. The first `settled` keep their ids; if it is `closed`, there are no others."""

    classes: tuple[ClassName, ...] = ()
    settled: int = 0
    closed: bool = False
    was_ranked: bool = True

    def with_given(self, given: Iterable[ClassName]) -> "Numbering":
        """Return the numbering that --classes gives, or this one if there is no such flag."""
        classes = tuple(class_name(value) for value in given)
        if not classes:
            return self
        if None in classes or len(set(classes)) < len(classes) or len(classes) > MAX_CLASSES:
            raise ShardwinError(
                f"--classes must be up to {MAX_CLASSES:,} different labels, not {listing(given)}."
            )
        if classes[: len(self.classes)] != self.classes:
            raise ShardwinError(
                f"--classes must begin with the store's classes, {listing(self.classes)}. "
                "To number them anew, use `shardwin relabel`."
            )
        return Numbering(tuple(value for value in classes if value is not None), len(classes), True)

    @cached_property
    def own_ids(self) -> bool:
        return not self.closed and all(_is_id(name) and name == i for i, name in enumerate(self.classes))

    def find(self, value: ClassName) -> int | None:
        exact, in_any_case = self._ids
        return exact.get(value, in_any_case.get(folded(value)))

    def extended(self, rows: Mapping[Any, int]) -> "Numbering":
        """Return the numbering with ids for these labels too.

        Among spellings that differ in case, the commonest is kept.
        """
        rarest_first = sorted(rows, key=lambda value: (rows[value], _sort_key(value)))
        new = list({folded(value): value for value in rarest_first if self.find(value) is None}.values())
        if not new:
            return self
        if self.closed:
            raise ShardwinError(f"The labels {listing(new)} are not in --classes. Add them there.")
        if self.own_ids and all(map(_is_id, new)):
            return replace(self, classes=tuple(range(max(new) + 1)))
        if not self.classes and all(isinstance(value, bool) for value in new):
            return replace(self, classes=(False, True))
        if len(self.classes) + len(new) > MAX_CLASSES:
            raise ShardwinError(f"The labels have {_TOO_MANY} Merge some.")
        return replace(self, classes=(*self.classes, *sorted(new, key=_sort_key)))

    def final(self, seen: Iterable[ClassName]) -> "Numbering":
        """The numbering that `seen` would have had if all had been known from the start."""
        return replace(self, classes=self.classes[: self.settled]).extended(dict.fromkeys(seen, 1))

    def label_set(self, name: str) -> LabelSet:
        numbers = [value for value in self.classes if not isinstance(value, str)]
        unchanged = self.was_ranked and len(self.classes) == self.settled
        return LabelSet(name, self.classes, unchanged or sorted(numbers) == list(self.classes))

    @cached_property
    def _ids(self) -> tuple[dict[Any, int], dict[Any, int]]:
        ids = {value: i for i, value in enumerate(self.classes)}
        return ids, {folded(value): i for value, i in reversed(ids.items())}


class LabelEncoder:
    """The class ids of one task. A label that the numbering lacks gets a stand-in id, to be replaced later."""

    for_quantities = "For a quantity to predict, pass --targets instead of --label."
    """The advice about labels that are no classes."""

    def __init__(self, numbering: Numbering, options: Options) -> None:
        self._numbering = numbering
        self._map = LabelMap(options)
        self._missing = {class_name(value) for value in options.missing}
        self.names: dict[int, ClassName] = {}
        self.notes: set[str] = set()
        self._codes: dict[Any, int] = {}
        self._spare = MAX_CLASSES - 1

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        ids = np.full(len(labels.values), UNLABELED, np.int32)
        for code, value in enumerate(map(self._map, labels.values)):
            try:
                ids[code] = UNLABELED if value is None else self._code(value)
            except ValueError as error:
                if (rows := labels.codes == code).any():
                    raise CellError(first_true(rows), f"the label {value!r} {error}") from None
        return ids.take(labels.codes)

    def count(self, labels: Labels) -> Counter[Any]:
        """Rows by label, without those that have none. A label that can get no id is an error."""
        self.encode(labels)
        counts: Counter[Any] = Counter()
        for value, rows in zip(
            map(self._map, labels.values), np.bincount(labels.codes).tolist(), strict=False
        ):
            if rows and value is not None:
                counts[value] += rows
        return counts

    @property
    def is_crowded(self) -> bool:
        """Whether the labels so far, perhaps of a file that failed, leave little room for others."""
        return len(self.names) > MAX_CLASSES // 2

    def _code(self, value: ClassName) -> int:
        if value not in self._codes:
            self._codes[value] = code = self._new_code(value)
            self.names.setdefault(code, value)
        return self._codes[value]

    def _new_code(self, value: ClassName) -> int:
        numbering = self._numbering
        if value in self._missing:
            self.notes.add(
                f"The label {value!r} is a class despite --missing. For no label, pass --unlabeled."
            )
        code = numbering.find(value)
        if code is not None:
            if numbering.classes[code] != value:
                self.notes.add(
                    f"The label {value!r} counts as {numbering.classes[code]!r}. "
                    "To keep them apart, list both in --classes."
                )
            return code
        if numbering.closed:
            raise ValueError("is not in --classes. Add it there, or to --unlabeled.")
        if isinstance(value, float):
            raise ValueError(f"is not a whole number. {self.for_quantities}")
        if numbering.own_ids and _is_id(value) and value not in self.names:
            return int(value)
        # Stand-ins count down from the top, away from the labels that are their own ids.
        while self._spare in self.names:
            self._spare -= 1
        if self._spare < len(numbering.classes):
            raise ValueError(f"makes {_TOO_MANY} {self.for_quantities}")
        return self._spare


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < MAX_CLASSES


def _sort_key(value: Any) -> tuple[bool, Any]:
    return isinstance(value, str), value


def labels_in(part: PartIndex, label_set: str, names: Names) -> dict[int, ClassName]:
    index = part.labels[label_set]
    return {i: names[i] for i in {index.background, *np.unique(index.entries[:, 1]).tolist()} - {UNLABELED}}


def renumbered(
    runner: Runner,
    storage: Storage,
    schema: Schema,
    version: int,
    label_set: str,
    parts: Sequence[tuple[PartIndex, Names]],
    numbering: Numbering,
) -> list[PartIndex]:
    """Return each part with the ids of `numbering`, or as it is if it has them. `version` is the one to come."""
    moves = [{i: numbering.find(name) for i, name in labels_in(p, label_set, n).items()} for p, n in parts]
    tasks = {
        position: partial(_rewrite, storage, schema, version, label_set, parts[position][0], move)
        for position, move in enumerate(moves)
        if any(old != new for old, new in move.items())
    }
    rewritten = dict(zip(tasks, results_of(runner, "renumber", list(tasks.values())), strict=True))
    return [rewritten.get(position, part) for position, (part, _) in enumerate(parts)]


def _rewrite(
    storage: Storage,
    schema: Schema,
    version: int,
    label_set: str,
    part: PartIndex,
    move: Mapping[int, int | None],
    progress: Progress,
) -> PartIndex:
    # One entry more than there are classes, for the index UNLABELED, which is -1.
    table = np.full(MAX_CLASSES + 1, UNLABELED, np.int32)
    table[list(move)] = np.array(list(move.values()), np.int32)
    blocks = (table[ids] for ids in stored_blocks(storage, schema, part, label_field(label_set)))
    return with_labels(storage, schema, version, part, label_set, blocks)
