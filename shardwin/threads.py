"""Telling the package's own threads from the caller's."""

import threading
from collections.abc import Callable

_local = threading.local()


def adopt_thread() -> None:
    _local.ours = True


def outside_our_threads(close: Callable[[], object]) -> None:
    """Call `close`, which joins threads. The garbage collector can ask for that from one of them."""
    if getattr(_local, "ours", False):
        threading.Thread(target=close, name="shardwin-close", daemon=True).start()
    else:
        close()
