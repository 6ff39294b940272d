"""What the report and the dashboard know of a dataset and its passes, apart from the counters."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class PassInfo:
    """What is known of a rank's pass when it begins. `done` batches of the epoch came before it.

    `cluster` is "in process", "remote" or None. The buffer fills during a worker's first `startup_batches`.
    `enough_memory` is 0, unless `memory` is so little that it makes reads and bundles small; then it is a size
    that does not. `itemsize` is of x, and `stored_itemsize` of the store's features. `can_skip_groups` says
    that a lower `read_fraction` would read less.
    """

    epoch: int
    rank: int
    workers: int
    done: int
    total_batches: int
    resident: bool
    cluster: str | None
    codec: str | None
    startup_batches: int = 1
    order: str = "lanes"
    ranks: int = 1
    lanes: int = 0
    memory: int = 0
    enough_memory: int = 0
    itemsize: int = 4
    stored_itemsize: int = 4
    store_bytes: int = 0
    object_store: bool = False
    disk_cache: bool = False
    can_skip_groups: bool = False
    has_sampler: bool = False

    @property
    def direct(self) -> bool:
        """Whether rows are read straight into the batches."""
        return self.order == "global" and not self.resident


@dataclass(frozen=True)
class PlanOutline:
    """What the dashboard shows of a dataset's plan.

    `sampler` is in words, and empty without one. `variety` is an estimate by the number of batches, and empty for an
    ordered pass and for a sampler. Of the `classes` that an epoch holds,
    those with the ids in `shown_classes` get a line each.
    """

    shuffle: str
    sampler: str
    variety: dict[str, float]
    classes: int
    shown_classes: list[int]


@dataclass(frozen=True)
class CheaperOrder:
    """A rough estimate of what one rank's epoch would read with `shuffle`, and its variety over 32 batches."""

    shuffle: str
    bytes: int
    requests: int
    variety: float


@dataclass(frozen=True)
class SafeDtypes:
    """Which of the dtypes that save time would keep every column's variation.

    `bfloat16` is for the batches, `float16` for the store, and `unscaled` is the batches' own without `normalize`.
    """

    bfloat16: bool = True
    float16: bool = True
    unscaled: bool = True


@dataclass(frozen=True)
class DatasetInfo:
    """What the report and the dashboard know of a dataset.

    The functions look at the whole plan or at the store, so they are called only when they are needed. `origin`
    tells apart datasets whose default names are equal: it gives the store's folder, and a digest of the rows.
    """

    name: str
    origin: Callable[[], tuple[str, str]]
    safe_dtypes: Callable[[], SafeDtypes]
    outline: Callable[[PassInfo], PlanOutline]
    cheaper_orders: Callable[[PassInfo], list[CheaperOrder]]
