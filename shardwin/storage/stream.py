"""One long request to a bucket, whose answer is taken piece by piece in little memory."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from shardwin.storage.bucket import Bucket, PastTheEnd

_PIECE_BYTES = 2**18
_LONGEST_SKIP = 2**22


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
