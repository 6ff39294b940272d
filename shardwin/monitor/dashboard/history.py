"""The samples that datasets and commands broadcast, sorted by name and turned into curves over time."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from shardwin.monitor.broadcast import Sample

SECONDS_KEPT = 600
_NAMES_KEPT = 12
_PASSES_KEPT = 16
_LEAST_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 1.0

Point = dict[str, float]
"""The `time`, in seconds since the first sample of all began, and each curve's value then."""


@dataclass(frozen=True)
class CurveSegment:
    rank: int
    before: Point
    after: Point


class _Curve:
    """The curve of one pass or one command. It never joins another, so there is a gap where nothing ran."""

    def __init__(self, sample: Sample, when: float) -> None:
        self.latest = sample
        self._changed = when
        self._base: Sample | None = None
        self._point: Point | None = None
        self._paused = False

    def overtakes(self, sample: Sample) -> bool:
        """Whether a newer sample has come before this one."""
        known, new = ((each["seconds"], each["state"] != "running") for each in (self.latest, sample))
        return new < known

    def extend(self, sample: Sample, when: float) -> CurveSegment | None:
        """The rates are those since the point before."""
        if sample["seconds"] > self.latest["seconds"]:
            self._changed = when
            if self._paused:
                self._base = sample
                self._point = None
                self._paused = False
        elif when - self._changed > pause_seconds(sample):
            self._paused = True  # As for a validation in the middle of an epoch.
        self.latest = sample

        seconds = _gain("seconds", sample, self._base)
        is_whole = self._base is None and sample["state"] != "running"
        # Over a moment a rate is all noise, so the moment counts towards the next point.
        if seconds <= (0 if is_whole else _LEAST_SECONDS):
            return None
        point = {"time": when} | _values(sample, self._base, seconds)
        before = self._point or point | {"time": when - seconds}
        self._base = sample
        self._point = point
        return CurveSegment(sample.get("rank", 0), before, point)


def pause_seconds(sample: Sample) -> float:
    """Return how long the caller must stay away for that to be more than a training step."""
    steps = sample["seconds"] - sample["wait_seconds"] if sample["kind"] == "dataset" else 0
    return max(3 * steps / max(sample.get("batches", 0), 1), _LEAST_PAUSE_SECONDS)


def _gain(name: str, sample: Sample, base: Sample | None) -> float:
    return max(float(sample[name] - (base[name] if base else 0)), 0.0)


def _values(sample: Sample, base: Sample | None, seconds: float) -> Point:
    if sample["kind"] == "command":
        return {"mb_per_second": _gain("bytes", sample, base) / 1e6 / seconds}
    # A batch counts once its step has, or the first point of each pass would have one batch too many for its time.
    stepped = [each["windows"] - each["windows_in_step"] if each else 0 for each in (base, sample)]
    return {
        "windows_per_second": max(stepped[1] - stepped[0], 0) / seconds,
        "read_mb_per_second": _gain("bytes_read", sample, base) / 1e6 / seconds,
        "wait_share": min(_gain("wait_seconds", sample, base) / seconds, 1.0),
        "buffer_fill": sample["buffer_fill"],
    }


@dataclass
class StatusRow:
    """One rank's datasets of one name, or one run of a command. Instants are of the scheduler's clock.

    It was last `heard` of, and last `moved` on by a batch or some bytes. While `waiting`, it asks for a batch.
    """

    latest: Sample
    heard: float
    moved: float
    waiting: bool = False
    disconnected: bool = False
    curves: dict[tuple[str, float], _Curve] = field(default_factory=dict)

    @property
    def running(self) -> bool:
        return self.latest["state"] == "running" and not self.disconnected

    def add(self, sample: Sample, when: float, origin: float) -> CurveSegment | None:
        key = _pass_of(sample)
        is_new = key not in self.curves
        curve = self.curves.setdefault(key, _Curve(sample, when - origin))
        if curve.overtakes(sample):
            return None
        has_moved = is_new or _work(sample) > _work(curve.latest)
        if has_moved:
            self.moved = when
        # An older dataset of this name, which stands still or is closed late, must not hide the one in use.
        if has_moved or key == _pass_of(self.latest):
            self.waiting = sample["seconds"] > curve.latest["seconds"]
            self.latest = sample
            self.heard = when
            self.disconnected = False
        self.curves[key] = self.curves.pop(key)  # To the end, as the one last heard of.
        for old in list(self.curves)[:-_PASSES_KEPT]:
            del self.curves[old]
        return curve.extend(sample, when - origin)


def _pass_of(sample: Sample) -> tuple[str, float]:
    return sample["source"], sample["began"]


def _work(sample: Sample) -> float:
    return float(sample["batches"] if sample["kind"] == "dataset" else sample["bytes"] + sample["done"])


@dataclass
class NameHistory:
    """All datasets or commands of one name. `count` is the segments that it has ever had.

    The page calls it by its `title`, which adds to a default name what tells it from an equal one.
    """

    kind: str
    name: str
    number: int
    folder: str = ""
    title: str = ""
    rows: dict[int | str, StatusRow] = field(default_factory=dict)
    segments: deque[CurveSegment] = field(default_factory=deque)
    count: int = 0
    charted_ranks: set[int] = field(default_factory=set)

    def add(self, sample: Sample, when: float, origin: float) -> None:
        key = sample["rank"] if self.kind == "dataset" else sample["source"]
        if self._begins_run(key, sample):
            self.rows = {other: row for other, row in self.rows.items() if row.running}
        if key not in self.rows:
            self.rows[key] = StatusRow(sample, when, when)
        if segment := self.rows[key].add(sample, when, origin):
            self.segments.append(segment)
            self.count += 1
            self.charted_ranks.add(segment.rank)
            while self.segments[0].after["time"] < segment.after["time"] - SECONDS_KEPT:
                self.segments.popleft()

    def sorted_rows(self) -> list[StatusRow]:
        return sorted(self.rows.values(), key=lambda row: row.latest.get("rank", 0))

    def rows_of_latest_run(self) -> list[StatusRow]:
        """Return the rows of the job that took a batch last. One with another number of ranks is another job."""
        ranks = max(self.rows.values(), key=lambda row: row.moved).latest.get("ranks")
        return [row for row in self.sorted_rows() if row.latest.get("ranks") == ranks]

    def _begins_run(self, key: int | str, sample: Sample) -> bool:
        """Whether a sample is the first of a new run, which takes the place of the rows that have ended."""
        own = self.rows.get(key)
        if self.kind == "command":
            return own is None
        if own and _pass_of(sample) in own.curves:
            return False
        is_restarted = own is not None and own.latest["process"] != sample["process"]
        return is_restarted or any(row.latest["ranks"] != sample["ranks"] for row in self.rows.values())


class History:
    """The recent samples of all names.

    `names` are in the order of their first samples, and `dropped` ones have made way for newer ones.

    `ending` says how the `with` block of a cluster inside the process has ended. A page was last `viewed` then.
    """

    def __init__(self) -> None:
        self.names: dict[tuple[str, str], NameHistory] = {}
        self.dropped = 0
        self.ending = ""
        self.viewed = 0.0
        self._origin: float | None = None
        self._failures: dict[str, Sample] = {}

    def add(self, when: float, sample: Sample) -> None:
        if sample["kind"] == "failure":
            self._fail(sample)
            return
        failure = self._failures.get(sample["process"])
        if failure and sample["began"] < failure["instant"]:  # A traceback had kept this pass open.
            sample = _failed(sample, failure)
        if self._origin is None:
            self._origin = when - sample["seconds"]
        key = sample["kind"], sample["name"] + sample.get("digest", "")
        if key not in self.names:
            if len(self.names) >= _NAMES_KEPT:
                del self.names[min(self.names, key=lambda key: _standing(self.names[key]))]
                self.dropped += 1
            self.names[key] = NameHistory(
                sample["kind"], sample["name"], len(self.names) + self.dropped, sample.get("folder", "")
            )
            _give_titles([named for named in self.names.values() if named.name == sample["name"]])
        self.names[key].add(sample, when, self._origin)

    def disconnect(self, client: str) -> None:
        for named in self.names.values():
            for row in named.rows.values():
                row.disconnected |= row.latest["client"] == client

    def _fail(self, failure: Sample) -> None:
        """Show a process's exception in the rows of its unfinished work, and in the one that it moved on last."""
        self._failures[failure["process"]] = failure
        every = (row for named in self.names.values() for row in named.rows.values())
        rows = sorted(
            (row for row in every if row.latest["process"] == failure["process"]), key=lambda row: row.moved
        )
        for row in rows:
            if row is rows[-1] or row.latest["state"] != "finished":
                row.latest = _failed(row.latest, failure)


def _failed(sample: Sample, failure: Sample) -> Sample:
    return sample | {"state": "failed", "error": sample["error"] or failure["error"]}


def _give_titles(namesakes: Sequence[NameHistory]) -> None:
    """Put as few of their folders before equal names as tell them apart, and number those that are still equal."""
    folders = {named.folder for named in namesakes}

    def prefix(folder: str, depth: int) -> str:
        return "".join(f"{part}/" for part in folder.split("/")[-depth:]) if folder and depth else ""

    depth = next(depth for depth in count() if len({prefix(each, depth) for each in folders}) == len(folders))
    seen: Counter[str] = Counter()
    for named in namesakes:
        title = prefix(named.folder, depth) + named.name
        seen[title] += 1
        named.title = title if seen[title] == 1 else f"{title} ({seen[title]})"


def _standing(named: NameHistory) -> tuple[bool, float]:
    """The name that stands lowest is the first to be dropped."""
    return max((row.running, row.heard) for row in named.rows.values())
