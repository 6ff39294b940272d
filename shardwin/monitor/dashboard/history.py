"""The samples that datasets broadcast, turned into curves over time."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

POINTS_KEPT = 1200
_SOURCES_KEPT = 64
_LEAST_SECONDS = 0.25

Sample = dict[str, Any]


@dataclass(frozen=True)
class Point:
    """The rates are those since the point before. `time` is in seconds since the first sample of all."""

    time: float
    read_mb_per_second: float
    windows_per_second: float
    wait_share: float
    buffer_fill: float
    progress: float


@dataclass
class DatasetHistory:
    """One dataset of one rank. `count` is the points that it has ever had, and `base` the last one's sample."""

    name: str
    number: int
    latest: Sample
    base: Sample | None = None
    points: deque[Point] = field(default_factory=lambda: deque(maxlen=POINTS_KEPT))
    count: int = 0
    heard: float = 0.0


class History:
    """`version` changes with every sample."""

    def __init__(self) -> None:
        self.sources: dict[str, DatasetHistory] = {}
        self.version = self._made = 0
        self._origin: float | None = None

    def add(self, when: float, sample: Sample) -> None:
        self._origin = when if self._origin is None else self._origin
        source = self.sources.get(sample["source"]) or self._new_source(sample)
        base = source.base if source.base and source.base["began"] == sample["began"] else None
        if base and sample["seconds"] < base["seconds"]:
            return  # Overtaken on its way.
        source.latest = sample
        source.heard = when
        self.version += 1

        def gain(name: str) -> float:
            return max(float(sample[name] - (base[name] if base else 0)), 0.0)

        # Over a moment a rate is all noise, so the moment counts towards the next point.
        if (seconds := gain("seconds")) > (_LEAST_SECONDS if base else 0):
            rates = gain("bytes_read") / 1e6 / seconds, gain("windows") / seconds
            waiting = min(gain("wait_seconds") / seconds, 1.0)
            source.points.append(
                Point(when - self._origin, *rates, waiting, sample["buffer_fill"], sample["progress"])
            )
            source.base = sample
            source.count = source.count + 1

    def _new_source(self, sample: Sample) -> DatasetHistory:
        if len(self.sources) >= _SOURCES_KEPT:
            del self.sources[min(self.sources, key=lambda key: self.sources[key].heard)]
        taken = {source.name for source in self.sources.values()}
        rank = f"rank {sample['rank']}"
        names = (rank if n == 1 else f"{rank}, dataset {n}" for n in range(1, _SOURCES_KEPT + 1))
        source = DatasetHistory(next(name for name in names if name not in taken), self._made, sample)
        self.sources[sample["source"]] = source
        self._made += 1
        return source
