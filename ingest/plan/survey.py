"""Settling a new store's schema from the first rows of some of its sources."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.errors import ShardwinError, listing
from shardwin.ingest.discover import SourceFile
from shardwin.ingest.labels.classes import LabelEncoder, Numbering
from shardwin.ingest.options import Options, Selector
from shardwin.ingest.read.reader import ONE_COLUMN, SourceReader, open_reader
from shardwin.ingest.sources.table import Batch, SourceError, name_key
from shardwin.ingest.sources.times import common_axis
from shardwin.ingest.tasks import Progress
from shardwin.store.codecs import encode
from shardwin.store.index import PartIndex
from shardwin.store.schema import Schema, TimeAxis, default_block_rows, default_chunk_rows

SURVEYED_FILES = 16
MAX_CHUNK_BYTES = 2**28

# A shuffled window costs whole compressed chunks. From a disk, decoding those takes far longer than it saves. From a
# bucket it pays if the rows shrink by this much.
_WORTH_COMPRESSING = 2
# Compressed chunks are this many times smaller than raw ones, which are read in part.
_SMALLER_IF_COMPRESSED = 4
_SAMPLE_BYTES = 2**19


@dataclass
class SourceSample:
    """What the first batch of a source shows. `lz4` is the share of its size that is left when compressed."""

    rows: int
    columns: tuple[str, ...]
    dtype: str
    targets: tuple[str, ...]
    target_dtype: str
    flags: int
    not_dropped: list[Selector]
    lz4: float = 1.0
    time: TimeAxis | None = None
    count_unit: str | None = None
    by_position: bool = False
    labels: Counter[Any] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)


def sample_source(
    source: SourceFile, options: Options, numbering: Numbering, progress: Progress
) -> SourceSample | str:
    """A string is the reason why the source cannot be read."""
    try:
        with open_reader(source, options) as reader:
            return _sample(reader, options, LabelEncoder(numbering, options))
    except SourceError as error:
        progress.file_ended(source.path, str(error))
        return str(error)


def check_source(
    source: SourceFile, options: Options, numbering: Numbering, schema: Schema, progress: Progress
) -> str:
    """Say why a source's first rows do not fit the store, or return ""."""
    try:
        with open_reader(source, options) as reader:
            next(reader.blocks(schema, LabelEncoder(numbering, options)))
    except SourceError as error:
        progress.file_ended(source.path, str(error))
        return str(error)
    return ""


def was_rounded(
    source: SourceFile, options: Options, numbering: Numbering, schema: Schema, progress: Progress
) -> bool:
    """Whether a source that is in the store can only have got there with --dtype."""
    rounding = replace(options, dtype=schema.dtype)
    refused = check_source(source, options, numbering, schema, Progress())
    return bool(refused) and not check_source(source, rounding, numbering, schema, Progress())


def count_labels(
    sources: Sequence[SourceFile], options: Options, axis: TimeAxis | None, progress: Progress
) -> Counter[Any]:
    """Rows by label. A source that fails here is reported when its part is written."""
    total: Counter[Any] = Counter()
    for source in sources:
        counts: Counter[Any] = Counter()
        encoder = LabelEncoder(Numbering(), options)
        try:
            with open_reader(source, options, progress) as reader:
                for labels in reader.all_labels(axis):
                    counts += encoder.count(labels)
        except SourceError:
            continue
        finally:
            progress.file_ended(source.path)
        total += counts
    return total


def with_count_unit(options: Options, samples: Iterable[SourceSample], parts: Iterable[PartIndex]) -> Options:
    """Return the options with the usual unit of plain times, if they are counts since 1970 in all files so far.

    A counter that began at zero passes through the size of each unit, and so has none.
    """
    units = [record.get("time_unit") for part in parts for record in part.sources]
    units = units or [sample.count_unit for sample in samples]
    return replace(options, count_unit=Counter(units).most_common(1)[0][0] if all(units) else None)


def choose_schema(samples: Sequence[SourceSample], options: Options, in_bucket: bool) -> Schema:
    """Choose a schema without label sets.

    It has the columns of most samples, so that one odd file does not set them.
    """
    shapes = [(frozenset(map(name_key, s.columns)), len(s.targets), s.flags, not s.time) for s in samples]
    usual = Counter(shapes).most_common(1)[0][0]
    alike = [sample for sample, shape in zip(samples, shapes, strict=True) if shape == usual]
    if unknown := [name for name in options.drop if all(name in s.not_dropped for s in samples)]:
        raise ShardwinError(
            f"--drop names {listing(unknown)}, but there is no such column; the features are "
            f"{listing(alike[0].columns)}. Correct the name."
        )
    first = alike[0]
    dtype = np.result_type(*(s.dtype for s in samples if s.by_position), *(s.dtype for s in alike))
    row_bytes = dtype.itemsize * len(first.columns)
    codec = options.codec
    if codec == "auto":
        codec = "lz4" if in_bucket and compressed_share(alike) * _WORTH_COMPRESSING <= 1 else "none"
    usual_rows = default_chunk_rows(row_bytes) // (1 if codec == "none" else _SMALLER_IF_COMPRESSED)
    chunk_rows = options.chunk_rows or max(usual_rows, 1)
    if chunk_rows * row_bytes > MAX_CHUNK_BYTES:
        raise ShardwinError(f"--chunk-rows is at most {MAX_CHUNK_BYTES // row_bytes} for rows this wide.")
    return Schema(
        first.columns,
        dtype.name,
        chunk_rows,
        default_block_rows(chunk_rows),
        codec,
        targets=first.targets,
        target_dtype=np.result_type(*(sample.target_dtype for sample in alike)).name,
        mask_shape={0: None, 1: ()}.get(first.flags, (first.flags,)),
        time=common_axis([s.time for s in alike if s.time]) if first.time else None,
        joined=options.join_series,
    )


def compressed_share(samples: Sequence[SourceSample]) -> float:
    return float(np.average([s.lz4 for s in samples], weights=[s.rows for s in samples]))


def _sample(reader: SourceReader, options: Options, encoder: LabelEncoder) -> SourceSample:
    table = reader.table
    roles = reader.roles
    batch = next(reader.batches())
    dtype = options.dtype or reader.natural_dtype(roles.features, batch)
    splits_columns = options.series_from == "columns"
    sample = SourceSample(
        table.rows * (len(roles.features) if splits_columns else 1),
        ONE_COLUMN if splits_columns else tuple(table.columns[i].name for i in roles.features),
        dtype,
        tuple(table.columns[i].name for i in roles.targets),
        dtype
        if table.is_text and roles.targets and dtype == "float64"
        else _target_dtype(reader, batch, options),
        len(roles.mask),
        roles.not_dropped,
        by_position=roles.by_position.issuperset(roles.features),
    )
    sample.lz4 = _lz4_share(reader.numbers(batch, roles.features, sample.dtype))
    times = None
    if reader.time_parser and roles.time is not None:
        with reader.at([roles.time]):
            times, sample.time = reader.time_parser.parse(batch.cells(roles.time))
        sample.count_unit = reader.time_parser.seeming_unit
    if options.has_labels:
        with reader.at([roles.label]):
            sample.labels = encoder.count(reader.labels(batch, sample.time, times, reader.ids(batch)))
    sample.notes = reader.notes
    sample.warnings = reader.warnings
    return sample


def _target_dtype(reader: SourceReader, batch: Batch, options: Options) -> str:
    """A --dtype that makes the features small is no reason to round the targets."""
    natural = reader.natural_dtype(reader.roles.targets, batch)
    return options.dtype if options.dtype in ("float32", "float64") else natural


def _lz4_share(values: NDArray[Any]) -> float:
    # The end of the batch, since recordings often begin with a flat stretch.
    rows = np.ascontiguousarray(values[-max(_SAMPLE_BYTES // values[0].nbytes, 1) :])
    return min(len(encode("lz4", rows)) / rows.nbytes, 1)
