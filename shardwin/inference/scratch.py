"""The files in which ranks keep what cannot go into the store yet, and an external merge sort of windows on them."""

import io
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwin.inference.stitching import Scored
from shardwin.io.storage import Storage

FOLDER = "scratch"

_PIECE_BYTES = 2**20
_RUNS_AT_ONCE = 16

SortedRun = list[str]
"""The keys of the files that hold some windows in corpus order."""


class Scratch:
    """One rank's folder inside the store. It can read the files of other ranks too."""

    def __init__(self, storage: Storage, rank: int) -> None:
        self.storage = storage
        self.folder = f"{FOLDER}/{rank}"

    def put(self, *arrays: Any) -> str:
        """Write arrays as an .npz, whose checksums are checked when it is read, and return its key."""
        content = io.BytesIO()
        np.savez(content, *arrays)
        key = f"{self.folder}/{uuid.uuid4().hex}.npz"
        with self.storage.create(key) as file:
            file.write(content.getvalue())
        return key

    def get(self, key: str) -> list[NDArray[Any]]:
        with np.load(io.BytesIO(self.storage.read(key))) as arrays:
            return list(arrays.values())

    def put_run(self, windows: Iterable[Scored]) -> SortedRun:
        return [self.put(*piece) for piece in _in_pieces(windows)]

    def merged(self, runs: Sequence[SortedRun]) -> Iterator[Scored]:
        """Yield the windows of all runs in corpus order. Many runs are first merged into fewer, to bound the memory."""
        while len(runs) > _RUNS_AT_ONCE:
            groups = (runs[first : first + _RUNS_AT_ONCE] for first in range(0, len(runs), _RUNS_AT_ONCE))
            runs = [self.put_run(self.merged(group)) for group in groups]
        streams = [(Scored(*self.get(key)) for key in run) for run in runs]
        heads = {stream: head for stream in streams if (head := next(stream, None))}
        while heads:
            # No later piece has a window before the earliest end of those in hand.
            bound = min(head.starts[-1] for head in heads.values())
            taken = []
            for stream, head in list(heads.items()):
                count = int(np.searchsorted(head.starts, bound, "right"))
                taken.append(head.take(slice(count)))
                rest = head.take(slice(count, None)) if count < len(head.starts) else next(stream, None)
                if rest:
                    heads[stream] = rest
                else:
                    del heads[stream]
            yield in_corpus_order(_joined(taken))


def in_corpus_order(windows: Scored) -> Scored:
    return windows.take(windows.starts.argsort(kind="stable"))


def _joined(some: Sequence[Scored]) -> Scored:
    return Scored(*map(np.concatenate, zip(*some, strict=True)))


def _in_pieces(stream: Iterable[Scored]) -> Iterator[Scored]:
    """Yield the same windows in pieces of about one size."""
    held: list[Scored] = []
    for windows in stream:
        size = max(_PIECE_BYTES // (8 + windows.values[0].nbytes), 1)
        held.append(windows)
        if sum(len(each.starts) for each in held) >= size:
            whole = _joined(held)
            *full, rest = (
                whole.take(slice(first, first + size)) for first in range(0, len(whole.starts) + 1, size)
            )
            yield from full
            held = [rest] if len(rest.starts) else []
    if held:
        yield _joined(held)
