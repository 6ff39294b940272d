"""Reading and writing an object of a bucket piece by piece, in bounded memory."""

import math
import queue
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from shardwin.io import cancellable
from shardwin.io.bucket import PIECE_BYTES, Bucket, KeysExpired, PastTheEnd
from shardwin.util.threads import raise_if_abandoned

_PIECE_BYTES = 2**18
_LONGEST_SKIP = 2**22

_QUICK_BYTES = 2**20
_PIECES_IN_FLIGHT = 3
_ABORT_SECONDS = 1.0
_RENEWALS = 3
_END = b""


class ObjectStream:
    """The bytes of an object up to `end`, for reads whose offsets rise. The request is made at the first read.

    It retries nothing. A read that it cannot serve is made on its own, and the next one opens a new request.
    """

    def __init__(self, bucket: Bucket, path: str, end: int) -> None:
        self.path = path
        self._bucket = bucket
        self._end = end
        self._answer: Iterator[Any] | None = None
        self._held: deque[tuple[int, memoryview]] = deque()  # Pieces of the answer, each with its offset.
        self._received = 0

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> bool:
        """Fill `buffers` in turn from `offset` on, and return whether that worked."""
        stop = offset + sum(map(len, buffers))
        first = self._held[0][0] if self._held else self._received
        if stop > self._end or (self._answer and offset < first):
            return False
        if self._answer is None or offset > self._received + _LONGEST_SKIP:
            self._open(offset)
        while self._received < stop:
            while self._held and self._held[0][0] + len(self._held[0][1]) <= offset:
                self._held.popleft()
            if not self._receive():
                return False
        for buffer in buffers:
            for begin, piece in self._held:
                low, high = max(begin, offset), min(begin + len(piece), offset + len(buffer))
                if low < high:
                    buffer[low - offset : high - offset] = piece[low - begin : high - begin]
            offset += len(buffer)
        return True

    def finish(self) -> None:
        """Take a short rest of the answer, since a connection can only be used again after its answer has ended."""
        while self._end - self._received <= 4 * _PIECE_BYTES and self._receive():
            self._held.clear()

    def _open(self, offset: int) -> None:
        def get(store: Any) -> Iterator[Any]:
            answer = store.get(self.path, options={"range": (offset, self._end)})
            pieces: Iterator[Any] = iter(answer.stream(min_chunk_size=_PIECE_BYTES))
            return pieces

        self._held.clear()
        self._received = offset
        try:
            self._answer = self._bucket.request(get, hedge=True)
        except PastTheEnd:
            self._answer = None

    def _receive(self) -> bool:
        answer = self._answer
        piece = self._bucket.attempt(lambda _: next(answer, None), _PIECE_BYTES)[0] if answer else None
        if piece is None:
            self._answer = None
            return False
        self._held.append((self._received, memoryview(piece).cast("B")))
        self._received += len(self._held[-1][1])
        return True


class ObjectWriter:
    """A small object is one request; a larger one is sent in pieces. Neither is seen before `finish`.

    obstore gives a whole upload up when its keys expire. So where keys can be renewed, the pieces are also kept
    in a temporary file, from which a new upload begins.
    """

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self._held: list[bytes] = []
        self._size = self._sent = 0
        self._upload: _MultipartUpload | None = None
        self._kept: IO[bytes] | None = None
        self._renewals_left = _RENEWALS

    def write(self, data: bytes | memoryview, /) -> None:
        self._held.append(bytes(data))
        self._size += len(self._held[-1])
        if self._size - self._sent >= PIECE_BYTES:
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
        if self._size > self._sent:
            self._send_held()
        try:
            self._send(_END)
        except OSError:
            # If only the last answer was lost, its repeat is refused although the object is there.
            with suppress(OSError):
                if bucket.request(lambda store: store.head(key))["size"] == self._size:
                    return
            raise

    def close(self) -> None:
        """Give up an upload that has not been finished."""
        self._drop_kept()
        if self._upload:
            self._upload.abort()

    def _send_held(self) -> None:
        piece = b"".join(self._held)
        self._held = []
        try:
            if not self._sent and self._bucket.renews_keys:
                self._kept = tempfile.TemporaryFile()  # noqa: SIM115
            if self._kept:
                self._kept.write(piece)
                self._kept.flush()
        except OSError:  # The upload can do without, as long as its keys last.
            self._drop_kept()
        self._sent = self._size
        self._send(piece)

    def _send(self, piece: bytes) -> None:
        """Hand a piece over. If the keys have expired, begin again with new ones, from the first piece."""
        self._upload = self._upload or _MultipartUpload(self._bucket, self._key)
        try:
            self._upload.send(piece)
        except KeysExpired:
            if not self._kept or not self._renewals_left:
                raise
            self._renewals_left -= 1
            self._bucket.reconnect(self._upload.store)
            self._upload = upload = _MultipartUpload(self._bucket, self._key)
            self._kept.seek(0)
            while earlier := self._kept.read(PIECE_BYTES):
                upload.send(earlier)
            if piece == _END:
                upload.send(_END)

    def _drop_kept(self) -> None:
        if self._kept:
            with suppress(OSError):
                self._kept.close()
            self._kept = None


class _MultipartUpload:
    """One multipart upload, which another thread feeds to obstore."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket = bucket
        self._key = key
        self.store = bucket.store
        self._pieces: queue.Queue[bytes] = queue.Queue(1)
        self._inbox = cancellable.Inbox()
        self._ended = False
        cancellable.start(self._stream, self._inbox)

    def send(self, piece: bytes) -> None:
        """Hand a piece over, or with `_END` wait until the object is there."""
        is_taken = False
        while not is_taken and self._inbox.empty():
            raise_if_abandoned()
            with suppress(queue.Full):
                self._pieces.put(piece, timeout=0.1)
                is_taken = True
        if is_taken and piece != _END:
            return
        outcome = cancellable.wait(
            self._inbox, math.inf
        )  # obstore's own time-outs and retries bound this wait.
        self._ended = True
        if outcome and outcome[1]:
            failure = self._bucket.explain(outcome[1])
            del outcome  # Its text may hold credentials, and debuggers show the locals of a traceback.
            raise failure
        if not is_taken:
            raise OSError("the upload has ended early")

    def abort(self) -> None:
        """Have the server drop the pieces, which it would otherwise keep and charge for."""
        if not self._ended:
            self._ended = True
            with suppress(queue.Empty):
                self._inbox.get(timeout=_ABORT_SECONDS)

    def _stream(self) -> None:
        store = self._bucket.upload_store
        store.put(self._key, self._drain(), chunk_size=PIECE_BYTES, max_concurrency=_PIECES_IN_FLIGHT)

    def _drain(self) -> Iterator[bytes]:
        while not self._ended:
            try:
                piece = self._pieces.get(timeout=0.1)
            except queue.Empty:
                continue
            if piece == _END:
                return
            yield piece
        raise InterruptedError("the upload is given up")
