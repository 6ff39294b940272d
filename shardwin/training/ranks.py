"""Which rank this process is."""

import os

import torch.distributed

from shardwin.errors import ShardwinError, whole_number


def given_rank(rank: object, world_size: object) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ShardwinError("Give both rank and world_size, or neither to take them from torch.distributed.")
    index = whole_number("rank", rank, 0)
    size = whole_number("world_size", world_size, 1)
    if index >= size:
        raise ShardwinError(f"rank counts from 0, so it must be below world_size={size}, not {index}.")
    return index, size


def detect_rank() -> tuple[int, int]:
    """Rank and world size from torch.distributed, else from the launcher's RANK and WORLD_SIZE."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank = os.environ.get("RANK")
    size = os.environ.get("WORLD_SIZE", "1")
    if size == "1" and rank in (None, "0"):
        return 0, 1
    if rank is None or not (rank.isdigit() and size.isdigit() and int(rank) < int(size)):
        raise ShardwinError(
            f"The environment has WORLD_SIZE={size} and RANK={rank}, which does not tell this process's rank. "
            "Start torch.distributed before using the dataset, or pass rank= and world_size=."
        )
    return int(rank), int(size)
