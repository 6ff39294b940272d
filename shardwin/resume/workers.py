"""A DataLoader worker's own view of where its passes start."""

from shardwin.resume import frameworks as callers
from shardwin.resume.position import Ledger, Start
from shardwin.resume.state import Cursor

_NO_ERA = -1


class Member:
    """A worker joins a crew for each pass of its DataLoader.

    A wrapper may go round the dataset again within such a pass. Workers drift apart on these *laps*, so
    each counts its epochs for itself.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.crew: str | None = None
        self._fetcher: object = None
        self._restored: Start | None = None
        self._lap: Start | None = None
        self._next_lap: Cursor | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(Member(self._ledger))

    def restore(self, cursor: Cursor, turn: int) -> None:
        self._restored, self._next_lap = Start(cursor, _NO_ERA, turn), None

    def aim(self, cursor: Cursor) -> None:
        """`set_epoch` was called in this worker."""
        self._next_lap = self._next_lap and cursor

    def join(self) -> None:
        fetcher = callers.fetcher()
        if self._next_lap and fetcher is not None and fetcher is self._fetcher:
            self._lap = Start(self._next_lap, _NO_ERA)
        else:
            self.crew = self._ledger.enlist(self._restored)
            self._fetcher, self._restored, self._lap, self._next_lap = fetcher, None, None, None

    def start(self) -> Start:
        if own := self._restored or self._lap:
            return own
        return self._ledger.crew_start(self.crew) if self.crew else self._ledger.start()

    def begin(self) -> Start:
        """This worker is about to cut its first batch."""
        if self.crew and not self._lap:
            self._ledger.crew_begin(self.crew, complete=callers.fetching())
        return self.start()

    def end(self, start: Start, busy_workers: int | None) -> None:
        """`busy_workers` is None for a worker that had no batch, where others had."""
        self._next_lap = start.cursor.next_epoch()
        if self.crew and not self._lap and busy_workers is not None:
            self._ledger.crew_end(self.crew, busy_workers)
