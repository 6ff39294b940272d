"""Every window of 16 rows of a 100,000 x 2,000 matrix, as images. Written out they would be 12.8 GB."""

import numpy as np

import shardwin as sw

matrix = np.random.default_rng(0).random((100_000, 2_000), dtype=np.float32)

# The windows are cut from `matrix` itself, so only a few batches are held beside it.
data = sw.WindowDataset(sw.from_arrays(matrix), sw.Window(16, layout="image"), batch_size=64)

print("A batch has the shape", tuple(next(iter(data)).shape))
print(f"{sum(len(x) for x in data):,} windows in {len(data):,} batches")
