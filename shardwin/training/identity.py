"""A dataset's *identity*: what must be the same for a position to mean the same batches, as values and digests."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.plan.balance import Balance
from shardwin.plan.planner import Planner
from shardwin.plan.settings import describe_shuffle
from shardwin.util.arithmetic import Ints

Identity = dict[str, Any]

_SLAB_VALUES = 2**13


def identity(planner: Planner) -> Identity:
    """Return what decides the windows and their order. The wording is part of a state's format."""
    view = planner.view
    spans = view.spans
    rule = planner.rule
    window = rule.window
    settings = planner.settings
    stored = [
        sorted((field, a.digest) for field, a in part.arrays.items()) for part in view.snapshot.summaries
    ]
    rows = _digest_of_arrays(spans.starts, spans.stops)
    if spans.context is not None:
        rows += f", reaching back to {_digest_of_arrays(spans.context)}"
    balance = settings.balance or Balance()
    return {
        "data": f"{view.snapshot.part_starts[-1]} rows, {_digest(rule.schema.chunk_rows, stored)}",
        "view": f"{spans.lengths.sum()} rows of {len(spans)} series, {rows}",
        "columns": f"{len(view.columns)}, {_digest(view.column_names)}",
        "window length": window.length,
        "window stride": window.stride,
        **({"window offset": window.offset} if window.offset else {}),
        "window dilation": window.dilation,
        **({"window min_length": window.min_length} if window.min_length else {}),
        **({"window cover": True} if window.cover else {}),
        "window target": _described(window.target),
        "window layout": window.layout,
        "window max_gap": rule.max_gap,
        "window nan": window.nan,
        "balance": f"{planner.windows} windows, {_digest(planner.quotas.tolist())}",
        **({"balance by": _strata(planner, balance)} if balance.keys else {}),
        "read_fraction": float(balance.read_fraction),
        "shuffle": describe_shuffle(settings.shuffle),
        "seed": settings.seed,
        **({"sampler": repr(settings.sampler)} if settings.sampler else {}),
    }


def identity_of_values(scales: Mapping[str, NDArray[Any]], statics: Mapping[str, NDArray[Any]]) -> Identity:
    """Return what decides a window's values besides its rows. States of format 1 have none of this.

    `scales` are each output's mean and std. They are rounded, since another processor may sum in another order.
    """
    rounded = []
    for mean, std in scales.values():
        narrow = std.astype(np.float32)
        with np.errstate(all="ignore"):
            rounded += [narrow, np.round(mean / narrow, 4) + 0.0]  # The sum turns -0.0 into 0.0.
    return {
        **({"normalize": f"statistics {_digest_of_values(rounded)}"} if scales else {}),
        **({"Static": f"metadata {_digest_of_values(statics.values())}"} if statics else {}),
    }


def differences(first: Identity, second: Identity, form: str = "{} was {!r} and is {!r}") -> str:
    """Put the differences between two identities into words. The result is empty if there are none."""
    differing = [name for name in second | first if first.get(name) != second.get(name)]
    return "; ".join(form.format(name, first.get(name), second.get(name)) for name in differing)


def _described(target: Any) -> Any:
    """Return a target as plain JSON, without its statistics. Options that releases lacked show only if used."""
    if isinstance(target, dict):
        return {key: _described(each) for key, each in target.items()}
    if not is_dataclass(target):
        return target
    fields = {
        name: value
        for name, value in vars(target).items()
        if name != "normalize" and (name, value) not in (("nan", None), ("missing", "drop"))
    }
    lists = {name: _digest(value) for name, value in fields.items() if isinstance(value, tuple)}
    return {"kind": type(target).__name__} | fields | lists


def _strata(planner: Planner, balance: Balance) -> str:
    of_series = planner.strata.of_series
    series = None if of_series is None else _digest_of_arrays(of_series)
    return f"{len(planner.strata)} strata, {_digest(list(map(_described, balance.keys)), series)}"


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


def _digest_of_values(arrays: Iterable[NDArray[Any]]) -> str:
    return hashlib.sha256(b"".join(array.astype("<f4").tobytes() for array in arrays)).hexdigest()[:12]


def _digest_of_arrays(*arrays: Ints) -> str:
    """Return the `_digest` of the arrays as lists, without making lists that would take ten times their memory."""
    digest = hashlib.sha256()
    for number, values in enumerate(arrays):
        digest.update(b"], [" if number else b"[[")
        for first in range(0, len(values), _SLAB_VALUES):
            text = json.dumps(values[first : first + _SLAB_VALUES].tolist())[1:-1]
            digest.update((", " * bool(first) + text).encode())
    digest.update(b"]]")
    return digest.hexdigest()[:12]
