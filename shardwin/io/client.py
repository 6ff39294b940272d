"""A Dask client that can be carried into other processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardwin.errors import ShardwinError
from shardwin.io.tasks import Runner, in_process


class Cluster:
    """Where a dataset's tasks run: with `client`, or without one in local threads.

    A client hangs after a fork and cannot be pickled, so another process connects anew by its address.
    """

    def __init__(self, client: Any) -> None:
        if client is not None and not (hasattr(client, "submit") and getattr(client, "scheduler", None)):
            raise ShardwinError(f"client must be a running distributed.Client, not {client!r}.")
        self._client = client
        self._pid = os.getpid()
        self.address: str | None = client and client.scheduler.address
        self._security = client and client.security

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_client": None}

    @property
    def remote(self) -> bool:
        """Whether tasks run in other processes, and so must send their rows back."""
        return self.address is not None and not in_process(self.address)

    @property
    def own_client(self) -> Any:
        """The client that was given, in the process where it works; else None."""
        return self._client if self._pid == os.getpid() else None

    @contextmanager
    def runner(self, threads: int, most: int = 0) -> Iterator[Runner]:
        """Give a runner for the block.

        On a large cluster it runs up to `most` tasks at a time, two for each thread there.
        """
        with self.connected() as client:
            if self.remote and most > threads:
                threads = max(threads, min(most, 2 * sum(client.nthreads().values())))
            with Runner(threads, client) as runner:
                yield runner

    @contextmanager
    def connected(self) -> Iterator[Any]:
        if self.own_client is not None and self._client.status != "running":
            raise ShardwinError(
                f"The client of {self.address} is {self._client.status}. Keep it open while the dataset is used."
            )
        if self.address is None or self.own_client is not None:
            yield self._client
            return
        if not self.remote:
            raise ShardwinError(
                "The cluster of client= lives inside another process, where a DataLoader worker cannot reach "
                "it. Use num_workers=0, which is also the fastest, or a cluster with a tcp:// address."
            )
        import distributed

        connect: Any = distributed.Client
        try:
            client = connect(self.address, security=self._security, set_as_default=False)
        except OSError as error:
            raise ShardwinError(
                f"No Dask scheduler answers at {self.address} ({error}). Check it."
            ) from error
        with client:
            yield client
