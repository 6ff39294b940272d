from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shardwin.engine.host import single_threaded


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_only_the_calling_thread_is_limited():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        single_threaded()
        assert in_new_thread(lambda: single_threaded() or torch.get_num_threads()) == 1
        assert torch.get_num_threads() == in_new_thread(torch.get_num_threads) == 3
    finally:
        torch.set_num_threads(before)
