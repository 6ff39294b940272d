"""What is known of each part without reading it, and how that is summed up from its rows."""

import json
import re
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.store.links import SourceLink
from shardwin.store.moments import Moments
from shardwin.store.schema import FEATURES, MAX_CLASSES, UNLABELED

_FEW_RUNS = 4096
_ROWS_PER_KEPT_RUN = 256

_NAME = re.compile(r"(?:labels|column|moments)-(\d+)-[0-9a-f]+")


@dataclass(frozen=True)
class ArrayRecord:
    """What the index knows of one array.

    `digest` is the CRC-32C of the array's chunk checksums in order: it exposes a misplaced shard.

    With `links`, the rows stay in those source files, `bytes` of them, and `path` has only their checksum table.
    """

    path: str
    bytes: int
    digest: int
    links: tuple[SourceLink, ...] = ()

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "ArrayRecord":
        links = tuple(map(SourceLink.from_json, fields.get("links", ())))
        return cls(fields["path"], fields["bytes"], fields["digest"], links)

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value != ()}


@dataclass(frozen=True)
class LabelIndex:
    """Class counts per chunk. `entries` is (n, 3): chunk, class id, rows; sorted, and sparse.

    The rows of a chunk that no entry counts have the class `background`. UNLABELED counts as a class.

    `runs` is (n, 2): the row where a class begins, and that class. Only a store with joined series keeps them, and
    only if they are few. They give the counts for chunks that begin elsewhere.
    """

    background: int
    entries: NDArray[np.int32]
    runs: NDArray[np.int64] | None = None

    def totals(self, rows: int, classes: int) -> NDArray[np.int64]:
        """Return the rows of each class id in a part of `rows` rows, followed by the unlabelled ones."""
        totals = np.zeros(classes + 1, np.int64)
        np.add.at(totals, self.entries[:, 1], self.entries[:, 2].astype(np.int64))
        totals[self.background] += rows - totals.sum()
        return totals


@dataclass(frozen=True)
class ColumnIndex:
    """What the index knows of an added column, as `PartIndex` does of the other columns."""

    name: str
    moments: Moments
    nonfinite_chunks: NDArray[np.int64]


class PackedNames(Sequence[str]):
    """Names that are kept compressed, and unpacked at each use. A store of daily bars has one for every row."""

    def __init__(self, names: list[str]) -> None:
        self._count = len(names)
        self._packed = zlib.compress(json.dumps(names).encode(), 1)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        names: list[str] = json.loads(zlib.decompress(self._packed))
        return iter(names)

    def __getitem__(self, which: Any) -> Any:
        return list(self)[which]


@dataclass(frozen=True)
class PartIndex:
    """One part. Parts are laid end to end by `order`, and hold their series whole and in order.

    `nonfinite_chunks` lists the chunks with a NaN or an infinity in a feature or a target; only then has the
    part a NONFINITE array. `times` is (blocks, 3): the least and the greatest time of each block, and the
    longest step to one of its rows from the row before in the same series. `sources` belongs to ingest.

    `columns` are the added ones that the part has. `series_times` is (series, 3), in a store with joined series and
    times: the first and the last time of each, and 1 if a time repeats in it.
    """

    order: tuple[int, ...]
    series_names: Sequence[str]
    series_rows: NDArray[np.int64]
    arrays: Mapping[str, ArrayRecord]
    labels: Mapping[str, LabelIndex]
    nonfinite_chunks: NDArray[np.int64]
    times: NDArray[Any]
    moments: Moments
    sources: Sequence[Mapping[str, Any]] = field(default_factory=tuple)
    columns: tuple[ColumnIndex, ...] = ()
    series_times: NDArray[Any] | None = None

    @property
    def rows(self) -> int:
        return int(self.series_rows.sum())

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays.values())

    @property
    def finite_columns(self) -> NDArray[np.bool_]:
        """Return, for each feature and then each target, whether it is known to be finite in all rows."""
        return np.asarray(self.moments[0] == self.rows)

    @property
    def links(self) -> tuple[SourceLink, ...]:
        """One for each of its sources, if the features stay there."""
        return self.arrays[FEATURES].links

    @property
    def bytes_in_place(self) -> int:
        """The share of `bytes` that lies in the source files."""
        return self.arrays[FEATURES].bytes if self.links else 0

    @property
    def path(self) -> str:
        return self.arrays[FEATURES].path.rpartition("/")[0]

    def with_links(self, links: Sequence[SourceLink]) -> "PartIndex":
        return replace(
            self, arrays={**self.arrays, FEATURES: replace(self.arrays[FEATURES], links=tuple(links))}
        )

    def source_series(self) -> dict[str, range]:
        """Return the indexes of each source's series in the part, by the name of the source."""
        edges = [0, *accumulate(record["series"] for record in self.sources)]
        return {record["name"]: range(*edges[i : i + 2]) for i, record in enumerate(self.sources)}

    def source_rows(self) -> dict[str, tuple[int, int]]:
        """Return each source's first part row and the row after its last, by the name of the source."""
        edges = [0, *accumulate(self.series_rows.tolist())]
        return {name: (edges[some.start], edges[some.stop]) for name, some in self.source_series().items()}


def grid_slices(offset: int, rows: int, size: int) -> Iterator[tuple[int, slice]]:
    """Cut `rows` rows that begin at row `offset` at the multiples of `size`: each cell's number and rows."""
    for cell in range(offset // size, -(-(offset + rows) // size) if rows else 0):
        yield cell, slice(max(cell * size - offset, 0), min((cell + 1) * size - offset, rows))


class LabelCounter:
    """Builds a `LabelIndex` from a part's class ids, given in order."""

    def __init__(self, chunk_rows: int, keep_runs: bool = False) -> None:
        self._chunk_rows = chunk_rows
        self._runs = [np.empty((0, 2), np.int64)] if keep_runs else None
        self._rows = 0
        self._keys = [np.empty(0, np.int64)]
        self._counts = [np.empty(0, np.int64)]

    def add(self, labels: NDArray[np.int32]) -> None:
        if not len(labels):
            return
        changes = np.ones(len(labels), bool)
        np.not_equal(labels[1:], labels[:-1], out=changes[1:])
        changes[-self._rows % self._chunk_rows :: self._chunk_rows] = True
        starts = np.flatnonzero(changes)
        keys = (self._rows + starts) // self._chunk_rows * (MAX_CLASSES + 1) + labels[starts] - UNLABELED
        keys, counts = _summed(keys, np.diff(starts, append=len(labels)))
        self._keys.append(keys)
        self._counts.append(counts)
        if self._runs is not None:
            self._runs.append(class_runs(labels, self._rows))
        self._rows += len(labels)
        if self._runs and sum(map(len, self._runs)) > _FEW_RUNS + self._rows // _ROWS_PER_KEPT_RUN:
            self._runs = None

    def finish(self) -> LabelIndex:
        keys, counts = _summed(np.concatenate(self._keys), np.concatenate(self._counts))
        chunks, shifted = np.divmod(keys, MAX_CLASSES + 1)
        # The class that is in the most chunks saves the most entries.
        background = int(np.bincount(shifted, minlength=1).argmax())
        entries = np.stack([chunks, shifted + UNLABELED, counts], axis=1)[shifted != background]
        runs = None
        if self._runs:
            runs = np.concatenate(self._runs)
            runs = runs[class_runs(runs[:, 1], 0)[:, 0]]
        return LabelIndex(background + UNLABELED, entries.astype(np.int32), runs)


def class_runs(labels: NDArray[Any], first: int) -> NDArray[np.int64]:
    """Return the runs of the labels that begin at row `first`, in the form of `LabelIndex.runs`."""
    starts = np.flatnonzero(np.diff(labels, prepend=UNLABELED - 1))
    return np.column_stack([first + starts, labels[starts]])


class TimeRanges:
    """Builds `PartIndex.times` and `series_times` from a part's times, given in order."""

    def __init__(self, block_rows: int, dtype: str) -> None:
        self._block_rows = block_rows
        self._dtype = dtype
        self._blocks: list[list[Any]] = []
        self._rows = 0
        self._last: Any = None
        self._series: list[list[Any]] = []

    def begin_series(self) -> None:
        self._last = None
        self._series.append([0, 0, 0])

    def add(self, times: NDArray[Any]) -> None:
        for block, rows in grid_slices(self._rows, len(times), self._block_rows):
            some = times[rows]
            begins = self._last is None
            steps = time_steps(some, some[0] if begins else self._last)
            step = steps.max()
            if self._series:
                first, _, repeats = self._series[-1]
                self._series[-1] = [
                    some[0] if begins else first,
                    some[-1],
                    int(repeats or not steps[begins:].all()),
                ]
            if block == len(self._blocks):
                self._blocks.append([some[0], some[-1], step])
            low, high, longest = self._blocks[block]
            self._blocks[block] = [min(low, some[0]), max(high, some[-1]), max(longest, step)]
            self._last = some[-1]
        self._rows += len(times)

    def finish(self) -> NDArray[Any]:
        return np.array(self._blocks, self._dtype).reshape(-1, 3)

    def by_series(self) -> NDArray[Any]:
        return np.array(self._series, self._dtype).reshape(-1, 3)


def time_steps(times: NDArray[Any], before: Any) -> NDArray[Any]:
    """The step to each of some rising times. One too long for 64 bits counts as the longest there is."""
    steps = np.diff(times, prepend=before)
    if steps.dtype.kind == "i":
        steps[steps < 0] = np.iinfo(np.int64).max
    return steps


def nonfinite_bits(*values: NDArray[Any]) -> NDArray[np.uint8]:
    """Rows of the NONFINITE array: one bit per column of the features and then the targets."""
    return np.packbits(~np.hstack([np.isfinite(some) for some in values]), axis=1, bitorder="little")


def _summed(
    keys: NDArray[np.int64], counts: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    unique, inverse = np.unique(keys, return_inverse=True)
    return unique, np.bincount(inverse, counts, len(unique)).astype(np.int64)


def later_path(part: PartIndex, kind: str, version: int) -> str:
    return f"{part.path}/{kind}-{version}-{uuid.uuid4().hex[:8]}"


def written_for(folder: str) -> int:
    """The version in the name of an array's folder; 0 for all that were written with their part."""
    match = _NAME.fullmatch(folder)
    return int(match[1]) if match else 0
