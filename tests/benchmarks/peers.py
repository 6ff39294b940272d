"""Other ways to serve the same windows.

Each peer takes the workload, its files, the windows and one setting. It prepares its own copy of the data,
and returns that copy's paths and a function that opens it and yields (x, y).
"""

import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, pairwise

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import shardwin as sw


class Windows(Dataset):
    """`open_reader()` is called once in each process, and gives a function of (series, start)."""

    def __init__(self, windows, open_reader):
        self.windows, self.open_reader, self.read = windows, open_reader, None

    def __len__(self):
        return len(self.windows)

    def __getitem__(self, number):
        self.read = self.read or self.open_reader()
        series, start, label = self.windows[number].tolist()
        return torch.from_numpy(self.read(series, start)), label


def slicer(arrays, length):
    return lambda series, start: arrays[series][start : start + length]


def loader_of(work, windows, workers, open_reader, **options):
    options["multiprocessing_context"] = "fork" if workers else None
    return lambda: DataLoader(Windows(windows, open_reader), work.batch, num_workers=workers, **options)


def in_batches(work, windows):
    return (windows[first : first + work.batch] for first in range(0, len(windows), work.batch))


def copy_windows(pool, arrays, batch, out):
    def copy(half):
        for i, (series, start, _) in enumerate(batch[half].tolist(), half.start):
            out[i] = arrays[series][start : start + out.shape[1]]

    halves = [slice(0, len(batch) // 2), slice(len(batch) // 2, len(batch))]
    # Threads only pay where a window is long enough to be worth releasing the GIL for.
    list((pool.map if out[0].nbytes > 2**15 else map)(copy, halves))
    return torch.from_numpy(out[: len(batch)]), torch.from_numpy(batch[:, 2])


def shardwin(work, files, windows, options):
    return [files.store()], lambda: work.dataset(files, **options)


def memmap_loader(work, files, windows, workers, **options):
    """Copy-on-write, so that torch takes the slice as it is and collating is the only copy."""
    return [files.joined()], loader_of(
        work, windows, workers, lambda: slicer(files.mapped("c"), work.window), **options
    )


def memmap_by_hand(work, files, windows, setting):
    """Two threads overwrite one batch in place, so the caller cannot keep it."""

    def batches():
        arrays = files.mapped()
        out = np.empty((work.batch, work.window, work.columns), np.float32)
        with ThreadPoolExecutor(2) as pool:
            for batch in in_batches(work, windows):
                yield copy_windows(pool, arrays, batch, out)

    return [files.joined()], batches


def strided_select(work, files, windows, advice):
    """One `index_select` for each batch, on a strided view of all mapped rows, into one batch that it overwrites."""
    path = files.joined()
    starts, labels = torch.from_numpy(windows[:, 0] * files.rows + windows[:, 1]), torch.tensor(windows[:, 2])

    def batches():
        with path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        mapped.madvise(getattr(mmap, f"MADV_{advice}"))
        rows = torch.frombuffer(mapped, dtype=torch.float32)
        view = rows.unfold(0, work.window * work.columns, work.columns)
        out = torch.empty(work.batch, work.window, work.columns)
        flat = out.view(work.batch, -1)
        for some, y in zip(starts.split(work.batch), labels.split(work.batch), strict=True):
            if len(some) < work.batch:
                out, flat = out[: len(some)], flat[: len(some)]
            torch.index_select(view, 0, some, out=flat)
            yield out, y

    return [path], batches


def random_reads(work, files, windows, setting):
    """A `pread` for each window on many threads, which fill one of two batches while the caller has the other."""
    threads, direct = setting
    path, size, local = files.joined(), work.window * work.columns * 4, threading.local()

    def read(descriptor, offsets, outs):
        for offset, out in zip(offsets, outs, strict=True):
            if not direct:
                os.preadv(descriptor, [out], offset)
                continue
            if not hasattr(local, "pages"):
                local.pages = np.frombuffer(mmap.mmap(-1, size // 4096 * 4096 + 8192), np.uint8)
            skip = offset % 4096
            os.preadv(descriptor, [local.pages[: -(-(skip + size) // 4096) * 4096]], offset - skip)
            out[:] = local.pages[skip : skip + size]

    def batches():
        outs = np.empty((2, work.batch, size), np.uint8)
        with (
            open(os.open(path, os.O_RDONLY | os.O_DIRECT * direct), "rb", 0) as file,
            ThreadPoolExecutor(threads) as pool,
        ):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

            def begin(number, batch):
                offsets = ((batch[:, 0] * files.rows + batch[:, 1]) * work.columns * 4).tolist()
                out = outs[number % 2, : len(batch)]
                reads = [
                    pool.submit(read, file.fileno(), offsets[i::threads], out[i::threads])
                    for i in range(threads)
                ]
                return reads, out.view(np.float32).reshape(len(batch), work.window, -1), batch[:, 2]

            begun = (begin(*each) for each in enumerate(in_batches(work, windows)))
            for (reads, x, y), _ in pairwise(chain(begun, [None])):
                for each in reads:
                    each.result()
                yield torch.from_numpy(x), torch.from_numpy(y)

    return [path], batches


def file_pool(work, files, windows, setting):
    """Whole .pth files in half the memory are shuffled there, while a thread loads the next half."""
    paths = files.pth()
    count = max(work.memory // 2 // paths[0].stat().st_size, 1)

    def load(numbers):
        return {number: torch.load(paths[number])["x"].numpy() for number in numbers.tolist()}

    def batches():
        order = np.random.default_rng(0).permutation(len(paths))
        lots = [order[first : first + count] for first in range(0, len(order), count)]
        with ThreadPoolExecutor(1) as loading, ThreadPoolExecutor(2) as pool:
            coming = loading.submit(load, lots[0])
            for lot, following in zip(lots, [*lots[1:], order[:0]], strict=True):
                arrays = coming.result()
                coming = loading.submit(load, following)
                for batch in in_batches(work, windows[np.isin(windows[:, 0], lot)]):
                    yield copy_windows(
                        pool, arrays, batch, np.empty((len(batch), work.window, work.columns), "f4")
                    )

    return paths, batches


def in_store(files, windows):
    """The peers that read Zarr read shardwin's own store: its feature arrays, and the windows by part and row."""
    snapshot = sw.open(files.store())._view.snapshot
    rows = snapshot.series_starts[windows[:, 0]] + windows[:, 1]
    parts = snapshot.part_at(rows)
    paths = [files.store() / part.arrays["features"].path for part in snapshot.parts]
    return paths, np.stack([parts, rows - snapshot.part_starts[parts], windows[:, 2]], axis=1)


def zarr_loader(work, files, windows, workers):
    import zarr

    paths, windows = in_store(files, windows)
    return paths, loader_of(
        work, windows, workers, lambda: slicer([zarr.open_array(p, mode="r") for p in paths], work.window)
    )


def tensorstore_reads(work, files, windows, cache_share):
    """One read per window, a batch of them in flight, each straight into its place in the batch."""
    import tensorstore as ts

    paths, windows = in_store(files, windows)

    def batches():
        context = ts.Context({"cache_pool": {"total_bytes_limit": int(work.memory * cache_share)}})
        specs = [
            {"driver": "zarr3", "kvstore": f"file://{path}", "recheck_cached_data": False} for path in paths
        ]
        arrays = [ts.open(spec, context=context).result() for spec in specs]
        for batch in in_batches(work, windows):
            out = np.empty((len(batch), work.window, work.columns), np.float32)
            target = ts.array(out, copy=False, write=True)
            rows = enumerate(batch.tolist())
            for write in [
                target[i].write(arrays[n][s : s + work.window].translate_to[0]) for i, (n, s, _) in rows
            ]:
                write.result()
            yield torch.from_numpy(out), torch.from_numpy(batch[:, 2])

    return paths, batches


def xbatcher_windows(work, files, windows, setting):
    """Without Dask, which is slower. Its generators list every window, so it gets two parts only."""
    import xarray
    import xbatcher

    paths, windows = in_store(files, windows)

    def open_reader():
        def generator(path):
            array = xarray.open_zarr(path.parent, chunks=None, consolidated=False)["features"]
            return xbatcher.BatchGenerator(
                array, {"time": work.window, "feature": work.columns}, {"time": work.window - 1}
            )

        generators = [generator(path) for path in paths[:2]]
        return lambda series, start: generators[series][start].values

    # Listing the windows takes longer than this peer is timed for, so it is done before the clock starts.
    read = open_reader()
    return paths[:2], loader_of(work, windows[windows[:, 0] < 2], 0, lambda: read)


def litdata_windows(work, files, windows, workers):
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    from litdata import StreamingDataset
    from litdata.streaming import Cache
    from litdata.streaming.temporal import TemporalArrayLoader

    def make(path):
        path.mkdir()
        cache = Cache(str(path), chunk_size=1, item_loader=TemporalArrayLoader())
        for number in range(files.series):
            cache[number] = {"x": files.x(number)}
        cache.done()
        cache.merge()

    path = files.made("litdata", make)

    def open_reader():
        dataset = StreamingDataset(str(path), item_loader=TemporalArrayLoader())
        return lambda series, start: dataset.read_window(series, start, work.window)["x"]

    return [path], loader_of(work, windows, workers, open_reader)


# By name: the peer, the settings to try, and whether it is fast enough to be timed for a whole epoch.
PEERS = {
    "shardwin": (shardwin, [{}], True),
    "Memory-mapped Dataset in DataLoader": (memmap_loader, [0, 2], False),
    "Hand-tuned memmap, one batch overwritten": (memmap_by_hand, [None], True),
    "index_select on a strided view": (strided_select, ["NORMAL", "RANDOM"], True),
    "Random preads on many threads": (random_reads, [(2, False), (16, False), (8, True), (32, True)], True),
    "Whole .pth files pooled in half the memory": (file_pool, [None], False),
    "LitData read_window in DataLoader": (litdata_windows, [0, 2], False),
    "tensorstore, 256 reads in flight": (tensorstore_reads, [0, 1], False),
    "zarr Dataset in DataLoader": (zarr_loader, [0, 2], False),
    "xbatcher without Dask": (xbatcher_windows, [None], False),
}
