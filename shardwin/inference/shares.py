"""What each rank does with its windows, and how the last one to finish puts the ranks' shares together.

In an ordered pass each rank has one stretch of the windows. It stitches the rows that only its own windows touch, and
writes the parts that lie wholly among those. At a seam, the earlier rank leaves the rows that are still pending, and
the later one the outputs of its first windows. Adding those to the pending rows repeats the very steps of a single
rank, so the result is the same to the last bit. In any other order, all outputs wait on disk and are sorted at the end.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardwin.inference.result import ResultStore
from shardwin.inference.scratch import Scratch, SortedRun, in_corpus_order
from shardwin.inference.stitching import BEYOND, FinalRows, Pending, Scored, Stitcher, given_twice
from shardwin.store.index import PartIndex
from shardwin.store.segment import decode_segment, encode_segment


@dataclass
class Share:
    """What one rank has done, as plain JSON. Text is the key of a scratch file.

    The rank alone touches the corpus rows from `low` to `high`, and `starts` are those of its first and last window.
    `parts` is the index of the parts that it wrote, and `rows` are its other final rows, each with its first and stop.
    `runs` have the windows that it could not stitch, and `pending` the rows from `high` on.
    """

    low: int = 0
    high: int = 0
    starts: list[int] = field(default_factory=list)
    runs: list[SortedRun] = field(default_factory=list)
    rows: list[tuple[int, int, str]] = field(default_factory=list)
    pending: str | None = None
    parts: str | None = None


def write_alone(result: ResultStore, windows: Iterable[Scored]) -> list[PartIndex]:
    """Write the parts of an ordered pass on one rank, as its windows come."""
    stitcher = Stitcher(result.planner, result.placement)

    def final_rows() -> Iterator[FinalRows]:
        for some in windows:
            yield from stitcher.add(some)
        yield from stitcher.release(BEYOND)

    return result.write_parts(range(len(result.bounds)), final_rows())


def keep_unordered(scratch: Scratch, windows: Iterable[Scored]) -> Share:
    return Share(runs=[scratch.put_run([in_corpus_order(some)]) for some in windows])


def write_stretch(
    result: ResultStore, scratch: Scratch, windows: Iterable[Scored], rank: int, ranks: int
) -> Share:
    """Do one rank's work of an ordered pass."""
    rows = result.placement.rows
    stitcher = Stitcher(result.planner, result.placement)
    share = Share(runs=[[]])

    def keep(stream: Iterable[FinalRows]) -> None:
        for first, values in stream:
            if (stop := first + len(values)) > share.low:
                own = max(first, share.low)
                share.rows.append((own, stop, scratch.put(values[own - first :])))

    for some in windows:
        if not share.starts:
            share.starts.append(int(some.starts[0]))
            share.low = share.starts[0] + rows.last if rank else -BEYOND
        keep(stitcher.add(some))
        if at_seam := int(np.searchsorted(some.starts, share.low - rows.first)):
            share.runs[0] += scratch.put_run([some.take(slice(at_seam))])
    share.starts.append(stitcher.latest)
    share.high = stitcher.latest + rows.first + 1 if rank < ranks - 1 else BEYOND
    keep(stitcher.release(share.high))
    share.pending = scratch.put(*stitcher.pending)
    own = [
        number
        for number, (start, stop) in enumerate(result.bounds)
        if share.low <= start <= stop <= share.high
    ]
    if own:
        parts = result.write_parts(own, _kept_rows(scratch, share))
        share.parts = scratch.put(np.frombuffer(encode_segment(parts), np.uint8))
        start, stop = result.bounds[own[0]][0], result.bounds[own[-1]][1]
        share.rows = [each for each in share.rows if each[0] < start or each[1] > stop]
    return share


def write_rest(result: ResultStore, scratch: Scratch, shares: Sequence[Share]) -> list[PartIndex]:
    """Write the parts that no rank could write alone, and return all parts."""
    segments = (scratch.get(share.parts)[0].tobytes() for share in shares if share.parts)
    parts = [part for segment in segments for part in decode_segment(segment, result.schema)]
    rest = sorted(set(range(len(result.bounds))) - {part.order[-1] for part in parts})
    if not any(share.starts for share in shares):
        shares = [Share(runs=[run for share in shares for run in share.runs])]
    return parts + result.write_parts(rest, _final_rows(result, scratch, shares))


def _final_rows(result: ResultStore, scratch: Scratch, shares: Sequence[Share]) -> Iterator[FinalRows]:
    stitcher = Stitcher(result.planner, result.placement)
    for share in shares:
        if share.starts and share.starts[0] <= stitcher.latest:
            raise given_twice(result.planner, share.starts[0])
        for windows in scratch.merged(share.runs):
            yield from stitcher.add(windows)
        if share.pending and share.low < share.high:
            yield from stitcher.release(share.low)
            yield from _kept_rows(scratch, share)
            first, totals, marks = scratch.get(share.pending)
            stitcher.pending = Pending(int(first), totals, marks)
            stitcher.latest = share.starts[-1]
    yield from stitcher.release(BEYOND)


def _kept_rows(scratch: Scratch, share: Share) -> Iterator[FinalRows]:
    return (FinalRows(first, scratch.get(key)[0]) for first, _, key in share.rows)
