"""For each cause of a wait, its name and what to change. Nothing is advised that the dataset has already.

`tests/benchmarks/advice.py` follows the advice, and times what it gains.
"""

from shardwin.metrics.info import PassInfo
from shardwin.units import format_bytes

BOUNDS = {
    "memory": ("memory", "too little memory, which leaves room only for small reads and few batches ahead"),
    "disk": ("disk", "the disk"),
    "object store": ("disk", "the object store"),
    "decode": ("decoding", "decoding"),
    "convert": ("decoding", "decoding, mostly the conversion of rows"),
    "index": ("decoding", "decoding, mostly working out which windows the rows hold"),
    "queue": ("decoding", "reads that wait for Dask to run them"),
    "gather": ("gathering", "gathering"),
    "overhead": ("gathering", "the fixed work for each batch"),
    "transfer": ("transfer", "the transfer of batches to the device"),
    "upload": ("transfer", "the transfer of rows to the GPU"),
    "network": ("transfer", "the transfer of rows from the cluster"),
    "processes": ("transfer", "the transfer of batches from the DataLoader's workers"),
    "transform": ("transform", "your transform"),
}
"""By cause: the report's `bound`, and the words for it."""

# From a faster disk, decompressing or converting a smaller store can cost more time than its bytes save.
_SLOW_DISK_BYTES_PER_SECOND = 400e6

_CAUSES_OF_READING = ("disk", "object store", "decode", "convert", "index", "upload")
_CHEAPER_ORDERS = {
    "global": "read far less with shuffle=sw.Shuffle(per_visit=16)",
    "revisits": "read less with a larger per_visit",
}


def advise(cause: str, info: PassInfo, route: str, bytes_per_second: float) -> str:
    """The pass has read at `bytes_per_second`."""
    if info.resident and cause in (*_CAUSES_OF_READING, "queue", "network"):
        if not info.workers:
            return "The rows now stay in the buffer, so later epochs do not read them again."
        return "The rows fit in the buffer: keep them there with num_workers=0, or persistent_workers=True."
    if info.order in _CHEAPER_ORDERS and cause in _CAUSES_OF_READING:
        cheaper = _sentence([_CHEAPER_ORDERS[info.order], _more_memory(info)])
        return f"{cheaper} `shardwin bench --step-seconds` names the best order that keeps up."
    return _sentence(_remedies(info, route, bytes_per_second)[cause])


def _sentence(remedies: list[str]) -> str:
    text = "; or ".join(filter(None, remedies))
    return f"{text[0].upper()}{text[1:]}."


def _more_memory(info: PassInfo) -> str:
    sizes = f"from {format_bytes(info.memory)} to {format_bytes(info.enough_memory)}"
    return f"raise memory {sizes}" if info.enough_memory else ""


def _remedies(info: PassInfo, route: str, bytes_per_second: float) -> dict[str, list[str]]:
    """By cause, from the easiest. One that does not apply is empty."""
    more_memory = _more_memory(info)
    skip_groups = "read less with Balance(..., read_fraction=0.25)" * info.can_skip_groups
    store_halves = "ingest with --dtype float16" * (info.stored_itemsize > 2)
    if bytes_per_second < _SLOW_DISK_BYTES_PER_SECOND:
        smaller_store = [store_halves, "ingest with --codec zstd" * (info.codec == "none")]
    else:
        smaller_store = [store_halves and f"{store_halves} and keep that with dtype=torch.float16"]
    faster_codec = f"ingest with --codec {'lz4 or ' * (info.codec != 'lz4')}none"
    halve_batches = "halve the bytes with dtype=torch.bfloat16" * (info.itemsize > 2)
    cache = (
        "give the disk cache a cache_size that holds the store"
        if info.disk_cache
        else "keep the rows on a local disk for later epochs with sw.open(..., cache=, cache_size=)"
    )
    gathering = {
        "host": [halve_batches, 'cut windows on a GPU with device="cuda"'],
        "batches": ['cut windows on the GPU with buffer="device"', halve_batches],
        "rows": ["raise batch_size: the GPU cuts the windows, and the time goes to launching that for each"],
    }
    return {
        "memory": [more_memory],
        "disk": [skip_groups, *smaller_store, "use a faster disk"],
        "object store": [
            more_memory and f"{more_memory}, which keeps more requests in flight",
            skip_groups,
            store_halves,
            cache,
        ],
        "decode": [faster_codec * (info.codec not in (None, "none")), skip_groups, "use more cores"],
        "convert": [
            "ingest with the --dtype that you train in and leave normalize out",
            'use buffer="device"',
        ],
        "index": [more_memory, skip_groups, "use more cores"],
        "queue": [
            more_memory,
            "leave client= out",
            "if all its threads are busy, give it more threads: sw.dashboard(threads=64)",
        ],
        "gather": gathering[route],
        "overhead": ["raise batch_size"],
        "transfer": ['send each row once with buffer="device"', halve_batches],
        "upload": [skip_groups, store_halves, 'send only the windows with buffer="host", if few are kept'],
        "network": ["leave client= out, or pass that of sw.dashboard(), to read in this process"],
        "processes": ["use num_workers=0, which copies nothing"],
        "transform": ["make transform cheaper, since it runs in the training loop's thread"],
    }
