"""Both CUDA routes beside a pinned DataLoader, on generated data: python -m tests.benchmarks.gpu"""

import argparse
import tempfile
import time
import warnings
from dataclasses import replace

import torch

from tests.benchmarks.peers import memmap_loader
from tests.benchmarks.work import Work, set_cache


def settle(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def steady(batches, device, seconds, step=None):
    """Windows per second over as many epochs as it takes, after the first batch, and the share spent waiting."""
    began, count, waited = None, 0, 0.0
    while not began or time.perf_counter() - began < seconds:
        asked = time.perf_counter()
        for x, y in batches():
            x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
            if step or not began:
                settle(device)  # So that a wait on the GPU's side counts as well.
            if not began:
                began = asked = time.perf_counter()
                continue
            count, waited = count + len(x), waited + time.perf_counter() - asked
            if step:
                step(x, y)
                settle(device)
            if (asked := time.perf_counter()) - began > seconds:
                break
    settle(device)
    elapsed = time.perf_counter() - began
    return count / elapsed, waited / elapsed


def trainer(columns, device):
    nn = torch.nn
    layers = [
        nn.Conv1d(columns, 256, 7),
        nn.ReLU(),
        nn.Conv1d(256, 256, 7),
        nn.ReLU(),
        nn.AdaptiveAvgPool1d(1),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(256, 3)).to(device)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.transpose(1, 2)), y).backward()
        optimizer.step()

    return step


def compare(work, folder, device, seconds):
    files = work.files(folder)
    windows, results = work.windows(files), {}
    paths, baseline = memmap_loader(work, files, windows, 8, pin_memory=device.type == "cuda")
    set_cache([*paths, files.store()], warm=True)
    results["DataLoader, 8 workers, pinned"] = steady(baseline, device, seconds)[0]
    routes = {"Batches route": {"buffer": "host"}, "Rows route": {"buffer": "device"}}
    routes["Rows route, resident"] = {"buffer": "device", "memory": 8 * work.memory}
    for name, options in routes.items():
        with work.dataset(files, device=device, **options) as data:
            results[name] = steady(lambda data=data: data, device, seconds)[0]
    for name, speed in results.items():
        print(f"| {name} | {work.balance} | {speed:,.0f} | {speed / next(iter(results.values())):.1f}x |")


def main(arguments=None, work=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=10, help="for each figure")
    options, work = parser.parse_args(arguments), work or Work("gpu")
    device = options.device
    print(
        torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU",
        "- torch",
        torch.__version__,
    )
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        work.files(folder).store()
        print("| Loader | Balance | Windows/s | Against the DataLoader |\n|---|---|---|---|")
        for balance in (None, "equal"):
            compare(replace(work, balance=balance), folder, device, options.seconds)
        with work.dataset(work.files(folder), device=device, buffer="device") as data:
            speed, waiting = steady(lambda: data, device, options.seconds, trainer(work.columns, device))
        print(
            f"Training on the rows route: {speed:,.0f} windows/s, waiting for data {waiting:.1%} of the time."
        )


if __name__ == "__main__":
    main()
