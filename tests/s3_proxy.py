"""An HTTP proxy on loopback that delays requests and makes some of them go wrong."""

import os
import random
import re
import socket
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

FAULTS = ("drop", "fail", "cut", "lose")
"""Closed unanswered; answered with 503; closed half way through the answer; carried out, but closed unanswered.

Two more can be asked for: "stall" never answers, and "flip" changes a bit of the answer.
"""

_conditional_write = threading.Lock()
"""S3 checks a condition and writes in one step. SeaweedFS 4.09 takes two, so such writes pass one at a time."""


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    head: str
    body: bytes = field(repr=False)
    """Its first 64 kB."""

    @property
    def range(self):
        """First and last byte, where both are given."""
        found = re.search(r"range: bytes=(\d+)-(\d+)", self.head, re.IGNORECASE)
        return found and (int(found[1]), int(found[2]))


def at_random(share, faults=FAULTS, seed=0):
    rng = random.Random(seed)
    return lambda request: rng.choice(faults) if rng.random() < share else None


class Proxy:
    """`fault(request)` gives the name of a fault, a whole answer as bytes, or None. It can be changed at any time."""

    def __init__(self, target, delay=0.0, fault=lambda request: None):
        self.delay, self.fault = delay, fault
        self.requests, self.faults, self.most_in_flight = [], [], 0
        self._target = ("127.0.0.1", int(target.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._clients, self._delayed = set(), set()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def close(self):
        """From now on connections are refused."""
        _shut(self._listener)
        self._acceptor.join()
        self._listener.close()
        for client in list(self._clients):
            _shut(client)

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._clients.add(client)
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with suppress(OSError, EOFError), client, socket.create_connection(self._target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while self._exchange(client, server):
                pass
        self._clients.discard(client)

    def _exchange(self, client, server):
        head = _head(client)
        body = _exactly(client, _length(head))
        request = Request(*head.decode().split()[:2], head.decode(), body[: 2**16])
        self.requests.append(request)
        if fault := self.fault(request):
            self.faults.append(fault)
        self._delayed.add(client)
        self.most_in_flight = max(self.most_in_flight, len(self._delayed))
        time.sleep(self.delay)
        self._delayed.discard(client)
        if fault == "stall":
            client.recv(1)
        elif fault == "fail" or isinstance(fault, bytes):
            client.sendall(answer(503, "SlowDown") if fault == "fail" else fault)
            return request.method != "HEAD"
        elif fault != "drop":
            with _conditional_write if request.method == "PUT" and b"\nif-" in head else nullcontext():
                server.sendall(head + body)
                return _relay(server, client, request, fault)
        return False


def answer(status, code, details=""):
    body = f"<Error><Code>{code}</Code>{details}</Error>"
    return f"HTTP/1.1 {status} {code}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _relay(server, client, request, fault):
    head = _head(server)
    size = 0 if request.method == "HEAD" else _length(head)
    if fault == "lose":
        return False
    client.sendall(head)
    if b"transfer-encoding: chunked" in head.lower():
        body = b""
        while not body.endswith(b"\r\n0\r\n\r\n"):
            body += _exactly(server, len(server.recv(2**16, socket.MSG_PEEK)) or 1)
        client.sendall(body[: len(body) // 2] if fault == "cut" else body)
    elif fault == "flip" and size:
        body = bytearray(_exactly(server, size))
        body[-1] ^= 1
        client.sendall(body)
    else:
        _pass_on(server, client, size // 2 if fault == "cut" else size)
    return fault != "cut"


def _pass_on(server, client, size):
    """Large answers go through a pipe uncopied, since the proxy shares its cores with what is measured."""
    if size < 2**16 or not hasattr(os, "splice"):
        client.sendall(_exactly(server, size))
        return
    import fcntl

    out, into = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2**20)
        while size:
            if not (held := os.splice(server.fileno(), into, size)):
                raise EOFError
            size -= held
            while held:
                held -= os.splice(out, client.fileno(), held)
    finally:
        os.close(out)
        os.close(into)


def _head(source):
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        seen = head + source.recv(8192, socket.MSG_PEEK)
        end = seen.find(b"\r\n\r\n")
        head += _exactly(source, max((len(seen) if end < 0 else end + 4) - len(head), 1))
    return head


def _length(head):
    found = re.search(rb"\ncontent-length: (\d+)", head, re.IGNORECASE)
    return int(found[1]) if found else 0


def _exactly(source, size):
    data = source.recv(size, socket.MSG_WAITALL) if size else b""
    if len(data) < size:
        raise EOFError
    return data


def _shut(end):
    with suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
