"""The position in a DataLoader worker, and how the workers of one DataLoader agree on it.

A worker is only told that its dataset is iterated again. That may be a new pass of the DataLoader, or a wrapper
that goes round within one, in which case workers drift apart. So a worker that has finished an epoch goes on to
the next by itself, and the group starts anew only if a pass was left early or the position was moved.
"""

from torch.utils.data import get_worker_info

from shardwin.errors import ShardwinError
from shardwin.training.position import Pass, Plan, SharedStart, Start, WorkerGroup
from shardwin.training.state import Position


class WorkerTracker:
    """Stands in for the `Tracker` in a worker of the group `name`. `pass_id` is the same for all in one pass."""

    def __init__(self, shared: SharedStart, name: str) -> None:
        self._shared = shared
        self._name = name
        self._group_pass: str | None = None
        self._next = shared.read().position
        self._turn = 0
        self._pass: Pass | None = None
        self._loaded = False
        self._epoch_set: int | None = None
        self.pass_id = ""

    def start(self) -> Position:
        return self._next if self._epoch_set is None else self._next.at_epoch(self._epoch_set)

    def epoch(self) -> int:
        return self.start().epoch

    def position(self) -> tuple[Position, int]:
        """Return the position after this worker's last batch, and the worker whose batch comes next."""
        if self._pass and self._pass.number is not None:
            worker, workers = _worker()
            return self._pass.position, (worker + 1) % workers
        return self.start(), self._turn

    def load(self, position: Position, turn: int) -> None:
        self._next = position
        self._turn = turn
        self._loaded = True
        self._pass = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch_set = epoch

    def join(self) -> None:
        """Agree with the other workers on where the next pass starts.

        Call this when the dataset is asked for an iterator.
        """
        left_early = self._pass is not None and not self._pass.finished
        self._pass = None
        with self._shared.edit() as start:
            group = start.groups.get(self._name)
            # Or else another worker has already decided on this pass.
            decides = group is None or (group.pass_id == self._group_pass and not group.led)
            if self._loaded:
                # StatefulDataLoader gives each worker the state after its own last batch. The furthest holds.
                if group is None or decides or self._next.progress > group.position.progress:
                    start.move(self._next)
                    group = start.assign(self._name, turn=self._turn)
            elif group is None or (decides and group.moves != start.moves):
                group = start.assign(self._name)
            elif decides and left_early:
                group = self._restart(start, group)
            self._loaded = False
            self._follow(group)

    def begin(self, plan: Plan) -> Pass:
        with self._shared.edit() as start:
            group = self._group(start)
            self._follow(group)
            self._next = position = self.start()
            self._epoch_set = None
            first = not group.led and group.moves == start.moves and (group.begun is None or not start.passes)
            group.begun = max(position.epoch, group.begun or 0)
            if first:
                start.passes += 1
                start.uncounted = True
        if first:
            self._shared.warn_if_stuck(start)
        self.pass_id = f"{group.pass_id}-{position.epoch}"
        batches = plan(position, self._turn)
        self._pass = Pass(batches, batches.numbers, self._end)
        return self._pass

    def _restart(self, start: Start, group: WorkerGroup) -> WorkerGroup:
        """Start again after a pass that was left early. If another worker has gone on to a later epoch, all must."""
        if group.begun is None or group.begun <= self._next.epoch:
            return start.assign(self._name)
        self._next = self._next.at_epoch(group.begun)
        self._turn = 0
        start.move(self._next)
        group.moves = start.moves
        return group

    def _follow(self, group: WorkerGroup) -> None:
        if group.pass_id != self._group_pass:
            self._group_pass = group.pass_id
            self._next = group.position
            self._turn = group.turn

    def _end(self, ended: Pass) -> None:
        """Note that this worker has finished. The epoch ends when all workers that have batches have done so."""
        batches = ended.batches
        epoch = batches.position.epoch
        self._next = batches.position.next_epoch()
        self._turn = 0
        if not ended.numbers and batches.busy_workers > 0:
            return
        with self._shared.edit() as start:
            group = self._group(start)
            if group.pass_id == self._group_pass and group.moves == start.moves and not group.led:
                group.finished[str(_worker()[0])] = epoch
                if sum(each >= epoch for each in group.finished.values()) >= batches.busy_workers:
                    start.move(self._next)
                    group.moves = start.moves

    def _group(self, start: Start) -> WorkerGroup:
        if self._name not in start.groups:
            raise ShardwinError(
                f"More than {len(start.groups)} DataLoader passes with workers were begun on one WindowDataset "
                "before this one ended. Give each DataLoader a dataset of its own."
            )
        return start.groups[self._name]


def _worker() -> tuple[int, int]:
    worker = get_worker_info()
    assert worker is not None
    return worker.id, worker.num_workers
