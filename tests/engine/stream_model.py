"""A model of a CUDA device on the CPU, in which any missing wait gives wrong values.

Operations are queued on streams and run later: as late as the rules allow ("lazy"); with one kind of stream
always as far ahead as the rules allow ("side", "caller"); or in a seeded random legal order. Memory is reused
as torch's caching allocators do it: a block of the device at once on its own stream, unless it was shared with
another; a pinned block once the copies from it have run. As in CUDA, a cast to 16 bits gives every NaN the bits
0x7FFF. The device's time, `now`, passes only in the steps of `train`, or when a test moves it on.
"""

import math
import random
import threading
import weakref
from collections import deque
from contextlib import contextmanager

import numpy as np
import torch

from shardwin.engine import cuda

POISON = 0xFB


class Stream:
    def __init__(self, model, side):
        self.model, self.side, self.queue, self.queued = model, side, deque(), 0
        model.streams.append(self)

    @property
    def done(self):
        return self.queued - len(self.queue)

    def wait_event(self, event):
        self.put(event)

    def query(self):
        return not self.queue

    def put(self, operation):
        with self.model.lock:
            self.queue.append(operation)
            self.queued += 1
            self.model.stir()

    def can_step(self):
        return bool(self.queue) and (not isinstance(self.queue[0], Event) or self.queue[0].query())

    def run_to(self, count):
        while self.done < count:
            operation = self.queue[0]
            operation.stream.run_to(operation.count) if isinstance(operation, Event) else operation()
            self.queue.popleft()


class Event:
    def __init__(self, stream):
        self.stream, self.count = stream, stream.queued

    def query(self):
        return self.stream.done >= self.count

    def synchronize(self):
        with self.stream.model.lock:
            self.stream.model.waiters.append(threading.current_thread())
            self.stream.run_to(self.count)


class Stamp(Event):
    def __init__(self, stream):
        stream.put(lambda: setattr(self, "time", stream.model.now))
        super().__init__(stream)

    def elapsed_time(self, later):
        assert self.query() and later.query(), "CUDA refuses to time an event that has not happened"
        return 1000 * (later.time - self.time)


class Block:
    def __init__(self, size, stream):
        """`stream` is None for pinned memory."""
        self.bytes, self.stream = np.full(size, POISON, np.uint8), stream
        self.sharers, self.events = set(), []


class Lease:
    def __init__(self, block):
        self.__array_interface__ = block.bytes.__array_interface__


class Model(cuda.Gpu):
    def __init__(self, schedule="lazy", total=2**34):
        super().__init__(torch.device("cpu"))
        self.schedule, self.random, self.total = schedule, random.Random(schedule), total
        self.lock, self.local = threading.RLock(), threading.local()
        self.streams, self.blocks, self.freed, self.free, self.waiters = [], {}, deque(), [], []
        self.default, self.allocated = Stream(self, side=False), 0
        self.now = 0.0
        self.events = weakref.WeakSet()
        """The events that were asked for and are still alive."""

    def install(self, monkeypatch):
        monkeypatch.setattr(cuda, "gpu_count", lambda: 1)
        monkeypatch.setattr(cuda, "open_gpu", lambda device: self)
        return self

    def current_stream(self):
        return getattr(self.local, "stream", self.default)

    def new_stream(self, side=True):
        return Stream(self, side)

    @contextmanager
    def on(self, stream):
        before, self.local.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self.local.stream = before

    def adopt(self):
        pass

    def mark(self, stream):
        with self.lock:
            self.events.add(event := Event(stream))
            return event

    def stamp(self, stream):
        with self.lock:
            self.events.add(event := Stamp(stream))
            return event

    def train(self, seconds):
        """Queue a step that takes the device that long."""
        self.current_stream().put(lambda: setattr(self, "now", self.now + seconds))

    def empty(self, shape, dtype):
        return self._allocate(shape, dtype, self.current_stream())

    def pinned(self, shape, dtype):
        return self._allocate(shape, dtype, None)

    def share(self, tensor, stream):
        self._block(tensor).sharers.add(stream)

    def holds(self, tensor):
        return (block := self._block(tensor)) is not None and block.stream is not None

    def is_pinned(self, tensor):
        return (block := self._block(tensor)) is not None and block.stream is None

    def copy(self, source, out):
        assert self.is_pinned(source) and self.holds(out), "a copy from pageable memory would block"
        assert source.stride() == out.stride(), "torch would copy through pageable memory"
        self._queue(lambda source, out: out.copy_(source), (source, out))
        self._block(source).sharers.add(self.current_stream())

    def launch(self, function, *tensors):
        assert all(map(self.holds, tensors)), "a kernel was given host memory"

        def kernel(*aliases):
            function(*aliases)
            source, out = aliases[0], aliases[-1]
            if out.dtype in (torch.float16, torch.bfloat16) and source.dtype != out.dtype:
                out.view(torch.int16)[out.isnan()] = 0x7FFF

        self._queue(kernel, tensors)

    def memory(self):
        return self.total - self.allocated, self.total

    def fetch(self, tensor):
        """What a kernel on the current stream will see in `tensor`; valid after `finish`."""
        seen = torch.empty_like(tensor)
        self.launch(seen.copy_, tensor)
        return seen

    def finish(self):
        with self.lock:
            for stream in sorted(self.streams, key=lambda stream: stream.side != (self.schedule == "side")):
                stream.run_to(stream.queued)

    def stir(self):
        if self.schedule == "lazy":
            return
        seeded = isinstance(self.schedule, int)
        while ready := [
            s for s in self.streams if s.can_step() and (seeded or s.side == (self.schedule == "side"))
        ]:
            if seeded and self.random.random() < 0.55:
                return
            stream = self.random.choice(ready)
            stream.run_to(stream.done + 1)

    def _queue(self, function, tensors):
        """As on a GPU, a queued operation knows addresses, and keeps no tensor alive."""
        aliases = [
            torch.from_numpy(self._block(t).bytes)
            .view(t.dtype)
            .as_strided(t.shape, t.stride(), t.storage_offset())
            for t in tensors
        ]
        self.current_stream().put(lambda: function(*aliases))

    def _block(self, tensor):
        return self.blocks.get(tensor.untyped_storage().data_ptr())

    def _allocate(self, shape, dtype, stream):
        size = math.prod(shape) * dtype.itemsize
        rounded = size + 8 - size % 8
        with self.lock:
            while self.freed:
                self.free.append(self.freed.popleft())
            for block in reversed(self.free):
                if (len(block.bytes), block.stream) == (rounded, stream) and all(
                    e.query() for e in block.events
                ):
                    self.free.remove(block)
                    break
            else:
                if stream is not None and rounded > self.total - self.allocated:
                    raise torch.OutOfMemoryError("out of memory")
                self.allocated += rounded * (stream is not None)
                block = Block(rounded, stream)
                self.blocks[block.bytes.ctypes.data] = block
        lease = Lease(block)
        weakref.finalize(lease, self._release, block).atexit = False
        return torch.from_numpy(np.asarray(lease))[:size].view(dtype).view(shape)

    def _release(self, block):
        block.events, block.sharers = [Event(s) for s in block.sharers if s is not block.stream], set()
        self.freed.append(block)
