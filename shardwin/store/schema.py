"""What every part of a store holds, and the shape of each of its arrays."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

ClassName = int | float | str | bool

FORMAT_VERSION = 2
UNLABELED = -1
MAX_CLASSES = 65_536
MAX_CHUNK_ROWS = 2**20
DEFAULT_LABELS = "default"

FEATURES = "features"
TARGETS = "targets"
MASK = "mask"
TIME = "time"
NONFINITE = "nonfinite"
MOMENTS = "moments"

_LEAST_UNIT_BYTES = 2**15
_ALIGN_FROM_BYTES = 2**18
_PAGE_BYTES = 4096


def label_field(name: str) -> str:
    return f"labels:{name}"


def column_field(name: str) -> str:
    """Return the name of the field that holds an added column's values."""
    return f"column:{name}"


def moments_field(name: str) -> str:
    """Return the name of the field that holds an added column's moments."""
    return f"{MOMENTS}:{name}"


def has_row_per_block(field: str) -> bool:
    return field == MOMENTS or field.startswith(moments_field(""))


def default_chunk_rows(row_bytes: int) -> int:
    """A power of two near 400 kB. Narrow rows stop at 4,096, so that short groups stay possible."""
    return int(2 ** min(max(round(math.log2(409_600 / row_bytes)), 0), 12))


def default_block_rows(chunk_rows: int) -> int:
    return chunk_rows * -(-8192 // chunk_rows)


@lru_cache(maxsize=64)
def rows_in_a_unit(chunk_rows: int, row_bytes: int) -> int:
    """Return how many uncompressed rows share one entry of the checksum table."""
    least = -(-_LEAST_UNIT_BYTES // row_bytes)
    return next((rows for rows in range(least, chunk_rows) if chunk_rows % rows == 0), chunk_rows)


@dataclass(frozen=True)
class LabelSet:
    """A named way of labelling the rows.

    `classes[id]` is the label as the user wrote it, and `ranked` says that the order of the ids was chosen.
    """

    name: str
    classes: tuple[ClassName, ...]
    ranked: bool = True


@dataclass(frozen=True)
class TimeAxis:
    """Times are 64-bit: nanoseconds since 1970 (UTC if there is a zone), or plain numbers."""

    name: str
    kind: Literal["datetime", "int", "float"]
    zone: str | None = None

    @property
    def dtype(self) -> str:
        return "float64" if self.kind == "float" else "int64"


@dataclass(frozen=True)
class AddedColumn:
    """A feature or a target with an array of its own. Its function saw the first `sees` added columns."""

    name: str
    field: str
    sees: int


@dataclass(frozen=True)
class ArraySpec:
    """One array of a part. `row_shape` is its shape after the first axis."""

    dtype: str
    row_shape: tuple[int, ...]
    chunk_rows: int
    codec: str
    dimensions: tuple[str, ...]

    @cached_property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.row_shape)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def alignment(self) -> int:
        """Large raw chunks start on page boundaries, as direct I/O likes them."""
        return _PAGE_BYTES if self.codec == "none" and self.chunk_bytes >= _ALIGN_FROM_BYTES else 1

    @property
    def chunk_pitch(self) -> int:
        """The bytes from one raw chunk to the next, with its checksum and padding."""
        return -(-(self.chunk_bytes + 4) // self.alignment) * self.alignment

    @cached_property
    def unit_rows(self) -> int:
        """The rows that one entry of a checksum table stands for. The rule is part of the format."""
        return rows_in_a_unit(self.chunk_rows, self.row_bytes) if self.codec == "none" else self.chunk_rows

    def empty(self, rows: int) -> np.ndarray[Any, np.dtype[Any]]:
        return np.empty((rows, *self.row_shape), self.dtype)


@dataclass(frozen=True)
class Schema:
    """Features, targets and masks are cut into *chunks*; the narrow arrays and the moments into *blocks*.

    A block is a whole number of chunks. `mask_shape` is () for one flag per row, (n,) for n, None for no
    mask. The first label set is the default one. `format` is the store's.

    `columns` and `targets` are those that came from the sources. With `joined`, the stored series that have one id
    are read as one.
    """

    columns: tuple[str, ...]
    dtype: str
    chunk_rows: int
    block_rows: int
    codec: str = "none"
    chunks_per_shard: int = 1024
    label_sets: tuple[LabelSet, ...] = ()
    targets: tuple[str, ...] = ()
    target_dtype: str = "float32"
    mask_shape: tuple[int, ...] | None = None
    time: TimeAxis | None = None
    format: int = FORMAT_VERSION
    joined: bool = False
    added: tuple[AddedColumn, ...] = ()

    @property
    def has_tables(self) -> bool:
        """Whether each array has a checksum table."""
        return self.format >= 2

    @property
    def value_count(self) -> int:
        """Features, then targets: the columns that the moments and the non-finite flags describe."""
        return len(self.columns) + len(self.targets)

    @property
    def fields(self) -> list[str]:
        """The arrays of the user's own rows, which every part has."""
        optional = {TARGETS: self.targets, MASK: self.mask_shape is not None, TIME: self.time}
        labels = [label_field(labels.name) for labels in self.label_sets]
        return [FEATURES, *(field for field, present in optional.items() if present), *labels]

    def added_to(self, field: str) -> tuple[str, ...]:
        """The names of the columns that were added to FEATURES or TARGETS."""
        return tuple(column.name for column in self.added if column.field == field)

    def added_dtype(self, field: str) -> str:
        """An added column needs NaN, so beside whole numbers it has a float that holds those too."""
        dtype = np.dtype(self.spec(field).dtype)
        return (dtype if dtype.kind == "f" else np.result_type(dtype, np.float32)).name

    def as_read(self) -> "Schema":
        """Return the schema that readers see, to whom added columns and joined series are like any others."""
        features = self.added_to(FEATURES)
        targets = self.added_to(TARGETS)
        return replace(
            self,
            columns=self.columns + features,
            dtype=self.added_dtype(FEATURES) if features else self.dtype,
            targets=self.targets + targets,
            target_dtype=self.added_dtype(TARGETS) if targets else self.target_dtype,
            joined=False,
            added=(),
        )

    def spec(self, field: str) -> ArraySpec:
        chunk = self.chunk_rows
        block = self.block_rows
        if field == FEATURES:
            return ArraySpec(self.dtype, (len(self.columns),), chunk, self.codec, ("time", "feature"))
        if field == TARGETS:
            return ArraySpec(self.target_dtype, (len(self.targets),), chunk, self.codec, ("time", "target"))
        if field == MASK:
            shape = self.mask_shape or ()
            return ArraySpec("bool", shape, chunk, "lz4", ("time", "flag")[: 1 + len(shape)])
        if field == TIME and self.time:
            return ArraySpec(self.time.dtype, (), block, "lz4", ("time",))
        if field == NONFINITE:
            return ArraySpec("uint8", (-(-self.value_count // 8),), block, "lz4", ("time", "byte"))
        if field == MOMENTS:
            return ArraySpec("float64", (5, self.value_count), 1, "none", ("block", "moment", "value"))
        if field.startswith(label_field("")):
            return ArraySpec("int32", (), block, "lz4", ("time",))
        for column in self.added:
            if field == column_field(column.name):
                return ArraySpec(self.added_dtype(column.field), (), chunk, "none", ("time",))
            if field == moments_field(column.name):
                return ArraySpec("float64", (5,), 1, "none", ("block", "moment"))
        raise KeyError(field)
