"""torchdata's StatefulDataLoader with two workers: stop after some steps, and go on in a new loader.

python examples/with_torchdata.py corpus.zarr
"""

import sys

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardwin as sw


def make_loader(store):
    data = sw.WindowDataset(sw.open(store), 32, 32, balance="equal")
    return StatefulDataLoader(data, batch_size=None, num_workers=2)


def forever(loader):
    """The epoch is in the loader's state and advances by itself, so the loop need only count steps."""
    while True:
        yield from loader


def main(store):
    loader = make_loader(store)
    batches = forever(loader)
    for _ in range(7):
        next(batches)
    state = loader.state_dict()

    resumed = make_loader(store)
    resumed.load_state_dict(state)
    steps = 2 * len(resumed.dataset)
    pairs = zip(range(steps), batches, forever(resumed), strict=False)
    equal = sum(torch.equal(x, again) for _, (x, _), (again, _) in pairs)
    print(f"After the restart, {equal} of {steps} batches equal those of the unbroken run.")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
