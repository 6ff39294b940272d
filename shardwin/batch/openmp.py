"""Keeping torch's operations in the loader's own threads from fanning out.

Each thread that did would get a team of OpenMP threads, spinning against those of the training step.
`torch.set_num_threads` would change the default for the caller's threads too; OpenMP's own limit is by thread.
"""

import threading

import torch
from threadpoolctl import ThreadpoolController

# Found here and once: searching the loaded libraries from another thread can deadlock with an import.
_openmp = ThreadpoolController().select(user_api="openmp")
_local = threading.local()


def single_threaded() -> None:
    """Limit OpenMP to one thread for the rest of this thread's life. The main thread is left alone."""
    if not getattr(_local, "done", False) and threading.current_thread() is not threading.main_thread():
        _local.done = True
        torch.get_num_threads()  # The first call in a thread sets its count, and must not come after ours.
        _openmp.limit(limits=1)
