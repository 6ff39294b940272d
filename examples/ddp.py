"""DistributedDataParallel with checkpoints in mid-epoch. Kill it, start it again, and it goes on where it was.

    torchrun --nproc-per-node 2 examples/ddp.py corpus.zarr checkpoint.pt

The second start may have another number of ranks.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shardwin as sw

WINDOW, EPOCHS, SAVE_EVERY = 32, 3, 10


def train(store, checkpoint, device):
    corpus = sw.open(store)
    options = {"normalize": corpus.stats(), "device": device}
    # No sampler and no rank: the dataset asks torch.distributed, and serves only this rank's share.
    data = sw.WindowDataset(corpus, WINDOW, 32, balance="equal", **options)
    print(data)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(WINDOW * len(corpus.columns), len(corpus.classes)))
    model = nn.parallel.DistributedDataParallel(model.to(device))
    optimizer = torch.optim.Adam(model.parameters())
    parts = {"model": model, "optimizer": optimizer, "data": data}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)

    for epoch in range(data.epoch, EPOCHS):
        for step, (x, y) in enumerate(data, 1):
            loss = nn.functional.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % SAVE_EVERY == 0:
                save(parts, checkpoint)
        save(parts, checkpoint)
        if dist.get_rank() == 0:
            print(f"Epoch {epoch}: loss {loss.item():.4f}")

    if dist.get_rank() == 0:
        # A rank that iterates alone must say so with world_size=1, or it would get only its share of the windows.
        whole = sw.WindowDataset(corpus, WINDOW, 32, shuffle=False, rank=0, world_size=1, **options)
        with torch.no_grad():
            right = torch.cat([model.module(x).argmax(1) == y for x, y in whole])
        print(f"Accuracy {right.float().mean():.3f} on all {len(right):,} training windows")


def save(parts, checkpoint):
    """The data's state names no rank, so one rank's copy resumes them all."""
    if dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{checkpoint}.new")
        os.replace(f"{checkpoint}.new", checkpoint)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(sys.argv[1], Path(sys.argv[2]), device)
    dist.destroy_process_group()
