"""A corpus of arrays, memmaps or tensors that the caller already has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.corpus.corpus import Corpus
from shardwin.corpus.metadata import given_metadata
from shardwin.corpus.times import NANOSECOND_YEARS
from shardwin.corpus.view import View
from shardwin.errors import ShardwinError, listing
from shardwin.store.read.arrays import ArrayPart, Mappings, find_echoes
from shardwin.store.read.snapshot import Snapshot
from shardwin.store.schema import (
    DEFAULT_LABELS,
    FEATURES,
    MASK,
    MAX_CLASSES,
    TARGETS,
    TIME,
    UNLABELED,
    LabelSet,
    Schema,
    TimeAxis,
    default_block_rows,
    default_chunk_rows,
    label_field,
)

Arrays = list[NDArray[Any]]

_MISSING_TYPES = ("NoneType", "NAType")  # The second is that of pandas.NA, which cannot be compared.


def from_arrays(
    x: Any,
    labels: Any = None,
    targets: Any = None,
    mask: Any = None,
    time: Any = None,
    columns: Sequence[str] | None = None,
    *,
    classes: Sequence[Any] | None = None,
    metadata: Any = None,
) -> Corpus:
    """Make a corpus of arrays, memmaps or CPU tensors. They are not copied, so do not change them afterwards.

    Features that are mapped from a file, as by `np.load(mmap_mode=)` or `torch.load(mmap=True)`, are read as a store
    is, in long stretches.

    Args:
        x: The features: (rows, features), or (rows,) for one. A list of such arrays is several series, and
            then `labels`, `targets`, `mask` and `time` are lists too.
        labels: (rows,) integers, strings or booleans. NaN, None and "" leave a row unlabelled.
        targets: (rows,) or (rows, targets) numbers to predict, named "target0", "target1" and so on.
        mask: (rows,) or (rows, n) booleans, True where a value is valid.
        time: (rows,) numbers or `datetime64`, which never step back within a series.
        columns: The features' names; by default those of a data frame, or "0", "1" and so on.
        classes: The labels in the order of their class ids. By default integers from 0 to 65,535 are their
            own ids, and other labels are numbered in sorted order.
        metadata: Text or numbers for each series as a whole: a data frame, a dict of columns, or a list of dicts.

    Returns:
        A corpus whose series are named "0", "1" and so on.

    Examples:
        >>> corpus = sw.from_arrays(np.zeros((4, 3)), labels=["walk", "run", "walk", "walk"])
        >>> corpus.classes, corpus.class_counts
        (['run', 'walk'], [1, 3])
    """
    for name, order in (("columns", columns), ("classes", classes)):
        if isinstance(order, set | frozenset):
            raise ShardwinError(f"{name} gives an order, which a set does not have. Pass a list.")
    many = isinstance(x, list | tuple) and not (x and isinstance(x[0], list | tuple | int | float))
    features = _matrices("x", _arrays("x", x, many, None))
    fields = {FEATURES: features}
    answers: dict[str, Arrays] = {}
    settings: dict[str, Any] = {}
    if labels is not None:
        field = label_field(DEFAULT_LABELS)
        answers[field] = _vectors("labels", _arrays("labels", labels, many, features))
        fields[field], label_set = _number_classes(answers[field], classes)
        settings["label_sets"] = (label_set,)
    elif classes is not None:
        raise ShardwinError("classes= numbers the labels, so it needs labels= too.")
    if targets is not None:
        answers[TARGETS] = fields[TARGETS] = _matrices("targets", _arrays("targets", targets, many, features))
        settings["targets"] = tuple(f"target{i}" for i in range(fields[TARGETS][0].shape[1]))
        settings["target_dtype"] = fields[TARGETS][0].dtype.name
    if mask is not None:
        fields[MASK] = _masks(_arrays("mask", mask, many, features))
        settings["mask_shape"] = fields[MASK][0].shape[1:]
    if time is not None:
        fields[TIME], settings["time"] = _times(_vectors("time", _arrays("time", time, many, features)))
    width = features[0].shape[1]
    dtype = features[0].dtype
    chunk_rows = default_chunk_rows(width * dtype.itemsize)
    names = _names(getattr(x[0] if many else x, "columns", None) if columns is None else columns, width)
    schema = Schema(names, dtype.name, chunk_rows, default_block_rows(chunk_rows), **settings)
    parts = []
    mappings = Mappings()
    for i, rows in enumerate(features):
        echoes = find_echoes(rows, {field: arrays[i] for field, arrays in answers.items()})
        own = {field: arrays[i] for field, arrays in fields.items()}
        parts.append(ArrayPart(schema, str(i), own, echoes, mappings.files_of(own)))
    records = None if metadata is None else given_metadata(metadata, len(parts))
    return Corpus(View.whole(Snapshot(schema, parts, parts, metadata=records)))


def _arrays(name: str, given: Any, many: bool, features: Arrays | None) -> Arrays:
    if many and (not isinstance(given, list | tuple) or not given or len(given) != len(features or given)):
        raise ShardwinError(f"With a list of series, {name} must be a list with one array for each of them.")
    if many:
        _require_same_headers(name, given)
    arrays = [
        _array(f"{name}[{i}]" if many else name, one) for i, one in enumerate(given if many else [given])
    ]
    for i, (array, rows) in enumerate(zip(arrays, features or arrays, strict=True)):
        if len(array) != len(rows):
            raise ShardwinError(f"Series {i} has {len(rows):,} rows in x, but {len(array):,} in {name}.")
    return arrays


def _require_same_headers(name: str, series: Sequence[Any]) -> None:
    """Data frames are read by position, so columns in another order would be mixed up."""
    headers = [(i, list(one.columns)) for i, one in enumerate(series) if hasattr(one, "columns")]
    for i, header in headers[1:]:
        if header != headers[0][1]:
            raise ShardwinError(
                f"{name}[{i}] has the columns {listing(header)}, but {name}[{headers[0][0]}] has "
                f"{listing(headers[0][1])}. Give all series the same columns in the same order."
            )


def _array(name: str, given: Any) -> NDArray[Any]:
    try:
        array = np.asarray(given.detach() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ShardwinError(
            f"NumPy cannot view {name} ({error}). Pass an array or a CPU tensor, such as tensor.float().cpu(); "
            'WindowDataset(device="cuda") moves the rows to the GPU.'
        ) from error
    if np.ma.is_masked(given):
        raise ShardwinError(f"{name} has masked values. Fill them first, as with .filled(np.nan).")
    if array.ndim == 0:
        raise ShardwinError(f"{name} must be an array with one row for each time step, not {given!r}.")
    if array.dtype.kind == "U" and isinstance(given, list | tuple):
        return np.array(given, object)  # Among strings, NumPy would make the text "nan" of a NaN.
    return array


def _matrices(name: str, arrays: Arrays) -> Arrays:
    arrays = [array[:, None] if array.ndim == 1 else array for array in arrays]
    for i, array in enumerate(arrays):
        if array.ndim != 2 or not array.shape[1]:
            raise ShardwinError(
                f"{name} must be (rows, columns), but series {i} has the shape {array.shape}. "
                f"Reshape it; or, if its first axis counts series, pass list({name})."
            )
        if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
            raise ShardwinError(
                f"{name} must hold numbers, but series {i} is {array.dtype}. Convert it first."
            )
        if (array.shape[1], array.dtype.name) != (arrays[0].shape[1], arrays[0].dtype.name):
            raise ShardwinError(
                f"Series {i} of {name} has {array.shape[1]} columns of {array.dtype}, but series 0 has "
                f"{arrays[0].shape[1]} of {arrays[0].dtype}. Make them alike."
            )
    return arrays


def _vectors(name: str, arrays: Arrays) -> Arrays:
    for i, array in enumerate(arrays):
        if array.shape[1:] not in ((), (1,)):
            raise ShardwinError(
                f"{name} needs one value per row, but series {i} has the shape {array.shape}."
            )
    return [array.reshape(-1) for array in arrays]


def _masks(arrays: Arrays) -> Arrays:
    for i, array in enumerate(arrays):
        if array.ndim > 2 or array.shape[1:] != arrays[0].shape[1:]:
            raise ShardwinError(f"mask must be (rows,) or (rows, n) alike, but series {i} is {array.shape}.")
        if array.dtype != bool and not np.isin(array, (0, 1)).all():
            raise ShardwinError(f"mask must hold booleans, or 0 and 1, but series {i} has other values.")
    return [array.astype(bool, copy=False) for array in arrays]


def _times(arrays: Arrays) -> tuple[Arrays, TimeAxis]:
    kinds = {array.dtype.kind for array in arrays}
    if kinds != {"M"} and not kinds <= set("iuf"):
        raise ShardwinError(
            f"time must be numbers or datetime64, not {listing({str(a.dtype) for a in arrays})}. "
            'Convert dates with .astype("datetime64[ns]"), or those with a zone with .dt.tz_convert(None).'
        )
    for i, array in enumerate(arrays):
        for flags, problem in ((~np.isfinite(array), "is missing"), (array[1:] < array[:-1], "steps back")):
            if flags.any():
                row = int(flags.argmax()) + len(array) - len(flags)
                raise ShardwinError(
                    f"time {problem} in series {i} at row {row} ({array[row]}). Sort the rows, or pass the "
                    "stretches as separate series."
                )
    axis = TimeAxis("time", "datetime" if "M" in kinds else "float" if "f" in kinds else "int")
    for i, array in enumerate(arrays):
        if len(array) and not _fits(array[[0, -1]], axis):
            raise ShardwinError(
                f"time runs from {array[0]} to {array[-1]} in series {i}, which 64-bit times cannot hold. Dates "
                "must lie from 1678 to 2261; else pass numbers of one dtype, counted from a nearer origin."
            )
    if axis.kind == "datetime":
        return [array.astype("M8[ns]", copy=False).view(np.int64) for array in arrays], axis
    return arrays, axis


def _fits(ends: NDArray[Any], axis: TimeAxis) -> bool:
    """NumPy's casts wrap around or round without a word."""
    if axis.kind == "datetime":
        return all(int(year) + 1970 in NANOSECOND_YEARS for year in ends.astype("M8[Y]").astype(np.int64))
    limit = 2**63 if axis.kind == "int" else 2**53
    return ends.dtype.kind == "f" or all(abs(end) < limit for end in ends.tolist())


def _number_classes(arrays: Arrays, classes: Sequence[Any] | None) -> tuple[Arrays, LabelSet]:
    """Class ids by the rules of ingest. NaN, None and "" are unlabelled."""
    found = [_distinct(array) for array in arrays]
    present = {value for values in found for value in values if not _unlabeled(value)}
    if fractional := [v for v in present if isinstance(v, float) and not v.is_integer()]:
        raise ShardwinError(
            f"labels holds {min(fractional)}, which is no class. Pass such values as targets=."
        )
    present = {int(value) if isinstance(value, float) else value for value in present}
    own_ids = classes is None and all(type(value) is int and 0 <= value < MAX_CLASSES for value in present)
    if classes is not None:
        names = [value.item() if isinstance(value, np.generic) else value for value in classes]
        if len(set(names)) < len(names) or present - set(names):
            raise ShardwinError(f"classes must name each label once. The labels are {listing(present)}.")
    elif own_ids:
        names = list(range(max(present, default=-1) + 1))
    else:
        names = sorted(present, key=lambda value: (isinstance(value, str), value))
    if len(names) > MAX_CLASSES:
        raise ShardwinError(
            f"labels has {len(names):,} classes, over {MAX_CLASSES:,}. Pass them as targets=."
        )
    ids = {name: number for number, name in enumerate(names)}
    numbered = [
        array if own_ids and array.dtype.kind in "iu" else _look_up(array, values, ids)
        for array, values in zip(arrays, found, strict=True)
    ]
    ranked = classes is not None or not any(isinstance(name, str) for name in names)
    return numbered, LabelSet(DEFAULT_LABELS, tuple(names), ranked)


def _distinct(array: NDArray[Any]) -> list[Any]:
    if array.dtype.kind not in "biufUTO":
        raise ShardwinError(f"labels must be integers, strings or booleans, not {array.dtype}.")
    if array.dtype != object:
        return list(np.unique(array).tolist())
    if odd := [kind for kind in set(map(type, array.tolist())) if not _is_label_type(kind)]:
        raise ShardwinError(f"labels must be integers, strings or booleans, not {odd[0].__name__}.")
    return [value.item() if isinstance(value, np.generic) else value for value in set(array.tolist())]


def _is_label_type(kind: type) -> bool:
    return issubclass(kind, str | int | float | np.number | np.bool_) or kind.__name__ in _MISSING_TYPES


def _look_up(array: NDArray[Any], values: list[Any], ids: dict[Any, int]) -> NDArray[np.int32]:
    if array.dtype == object:
        return np.array([ids.get(value, UNLABELED) for value in array.tolist()], np.int32)
    table = np.array([ids.get(value, UNLABELED) for value in values], np.int32)
    return table[np.searchsorted(np.array(values, array.dtype), array)]


def _unlabeled(value: Any) -> bool:
    return type(value).__name__ in _MISSING_TYPES or value == "" or value != value


def _names(columns: Sequence[Any] | None, width: int) -> tuple[str, ...]:
    columns = [columns] if isinstance(columns, str) else columns
    names = tuple(map(str, range(width) if columns is None else columns))
    if len(names) != width or len(set(names)) != width:
        raise ShardwinError(
            f"columns must be {width} different names, one per column of x, not {listing(names)}."
        )
    return names
