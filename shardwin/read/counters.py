"""What a pass has done so far, and where its time went."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from shardwin.plan.arithmetic import Ints
from shardwin.store.shards import ReadCost


@dataclass
class Counters:
    """Of one pass in one process. Each figure has one thread that writes it.

    `read_seconds` and `decode_seconds` are summed over the read threads. `starved_seconds` is the time that
    cutting stood still for want of rows, and `wait_seconds` the time that the caller waited for batches.
    """

    epoch: int = 0
    total_batches: int = 0
    batches: int = 0
    windows: int = 0
    bytes_read: int = 0
    bytes_transferred: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    starved_seconds: float = 0.0
    gather_seconds: float = 0.0
    wait_seconds: float = 0.0
    buffer_fill: float = 0.0
    class_windows: Counter[int] = field(default_factory=Counter)
    began: float = field(default_factory=time.perf_counter)
    ended: float | None = None

    def add_read(self, cost: ReadCost) -> None:
        self.bytes_read += cost.bytes
        self.read_seconds += cost.read_seconds
        self.decode_seconds += cost.decode_seconds

    def add_cut(self, classes: Ints) -> None:
        counts = np.bincount(classes)
        self.class_windows.update({label: int(counts[label]) for label in np.flatnonzero(counts).tolist()})

    @property
    def seconds(self) -> float:
        return (self.ended or time.perf_counter()) - self.began
