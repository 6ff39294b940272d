"""Streaming a new object, in bounded memory and without knowing its size."""

import math
import queue
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shardwin.storage import cancellable
from shardwin.storage.bucket import PIECE_BYTES, Bucket
from shardwin.threads import raise_if_abandoned

_QUICK_BYTES = 2**20
_PIECES_IN_FLIGHT = 3
_ABORT_SECONDS = 1.0


class ObjectWriter:
    """A small object is one request; a larger one is sent in pieces. Neither is seen before `finish`."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._held: list[bytes] = []
        self._size = self._sent = 0
        self._pieces: queue.Queue[bytes] = queue.Queue(1)
        self._inbox = cancellable.Inbox()
        self._aborted = self._ended = False

    def write(self, data: bytes | memoryview, /) -> None:
        self._held.append(bytes(data))
        self._size += len(self._held[-1])
        if self._size - self._sent >= PIECE_BYTES:
            if not self._sent:
                cancellable.start(self._stream, self._inbox)
            self._send_held()

    def finish(self) -> None:
        bucket = self._bucket
        key = self._key
        if not self._sent:
            data = b"".join(self._held)

            def put(store: Any) -> None:
                (store if len(data) < _QUICK_BYTES else bucket.upload_store).put(
                    key, data, use_multipart=False
                )

            bucket.request(put, len(data))
            return
        if self._held:
            self._send_held()
        self._hand_over(b"")
        if failure := self._outcome():
            # If only the last answer was lost, its repeat is refused although the object is there.
            with suppress(OSError):
                if bucket.request(lambda store: store.head(key))["size"] == self._size:
                    return
            raise failure

    def abort(self) -> None:
        """Have the server drop the pieces, which it would otherwise keep and charge for."""
        self._aborted = True
        if self._sent and not self._ended:
            with suppress(queue.Empty):
                self._inbox.get(timeout=_ABORT_SECONDS)

    def _send_held(self) -> None:
        piece = b"".join(self._held)
        self._held = []
        self._sent = self._size
        self._hand_over(piece)

    def _hand_over(self, piece: bytes) -> None:
        while self._inbox.empty():
            raise_if_abandoned()
            with suppress(queue.Full):
                return self._pieces.put(piece, timeout=0.1)
        raise self._outcome() or OSError("the upload has ended early")

    def _outcome(self) -> OSError | None:
        """obstore's own time-outs and retries bound this wait."""
        outcome = cancellable.wait(self._inbox, math.inf)
        self._ended = True
        return self._bucket.explain(outcome[1]) if outcome and outcome[1] else None

    def _stream(self) -> None:
        store = self._bucket.upload_store
        store.put(self._key, self._drain(), chunk_size=PIECE_BYTES, max_concurrency=_PIECES_IN_FLIGHT)

    def _drain(self) -> Iterator[bytes]:
        while not self._aborted:
            try:
                piece = self._pieces.get(timeout=0.1)
            except queue.Empty:
                continue
            if not piece:
                return
            yield piece
        raise InterruptedError("the upload is given up")
