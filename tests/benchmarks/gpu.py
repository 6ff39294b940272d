"""The CUDA routes in each order, alone and beside a model, on generated data: python -m tests.benchmarks.gpu"""

import argparse
import sys
import tempfile
import time
import traceback
import warnings
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import repeat

import torch

import shardwin as sw
from tests.benchmarks.peers import memmap_loader
from tests.benchmarks.work import Work, set_cache

RESIDENT_TARGET = 1_000_000
IDLE_TARGET = 0.02
BALANCES = {"equal": "equal", "none": None}
REVISITS = sw.Shuffle(per_visit=8)


def loaders(work):
    """The options of each dataset. Out of core the global order has no buffer, and so no rows route."""
    resident = {"buffer": "device", "memory": 8 * work.memory}
    return {
        "Rows route, resident": resident,
        "Rows route, resident, once": resident | {"shuffle": "once"},
        "Rows route": {"buffer": "device", "shuffle": "once"},
        "Rows route, 8 per visit": {"buffer": "device", "shuffle": REVISITS},
        "Batches route": {"buffer": "host", "shuffle": "once"},
        "Batches route, 8 per visit": {"buffer": "host", "shuffle": REVISITS},
        "The default": {},
    }


def settled(device):
    """The time at which the device has done all that was asked of it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def steady(batches, device, seconds, step=lambda x, y: None):
    """Windows per second after the first batch, over as many epochs as it takes. The host runs ahead freely."""
    began, count = None, 0
    while True:
        for x, y in batches():
            step(x.to(device, non_blocking=True), y.to(device, non_blocking=True))
            if began is None:
                began = settled(device)
                continue
            count += len(x)
            if time.perf_counter() - began > seconds:
                return count / (settled(device) - began)


def next_epoch(data):
    data.set_epoch(data.epoch + 1)
    return data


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


def time_baseline(work, files, device, seconds):
    paths, batches = memmap_loader(work, files, work.windows(files), 8, pin_memory=device.type == "cuda")
    set_cache(paths, warm=True)
    print(f"| DataLoader, 8 workers, pinned | {steady(batches, device, seconds):,.0f} | | |")


def time_loader(name, make, device, seconds, columns):
    """*Idle* is the speed that training loses against the same steps on one batch that stays on the device."""
    step = trainer(columns, device)
    with closing(make()) as data:
        batch = next(iter(data))
        steady(partial(next_epoch, data), device, seconds / 2)  # It brings a resident corpus to the device.
        speed = steady(partial(next_epoch, data), device, seconds)
        steady(lambda: repeat(batch), device, seconds / 4, step)
        unfed = steady(lambda: repeat(batch), device, seconds / 2, step)
        idle = 1 - steady(partial(next_epoch, data), device, seconds, step) / unfed
        report = data.report(quiet=True)
    print(f"| {name} | {speed:,.0f} | {idle:.1%} | {report['wait_share']:.1%}, {report['bound']} |")
    return speed, idle


def attempt(name, job, failures):
    """The result of `job`, or None. One failure must not cost the other figures."""
    try:
        return job()
    except Exception:
        traceback.print_exc()
        failures.append(name)
        return None


def compare(work, folder, device, seconds, failures):
    files = work.files(folder)
    print(f"\n| Loader, balance={work.balance} | Windows/s | Idle beside the model | Its report() |")
    print("|---|---|---|---|")
    attempt(
        f"DataLoader, balance={work.balance}", partial(time_baseline, work, files, device, seconds), failures
    )
    figures = {}
    for name, options in loaders(work).items():
        make = partial(work.dataset, files, device=device, **options)
        job = partial(time_loader, name, make, device, seconds, work.columns)
        figures[name] = attempt(f"{name}, balance={work.balance}", job, failures)
    if resident := figures["Rows route, resident"]:
        print(
            f"\nTarget of {RESIDENT_TARGET:,} windows/s, resident: {verdict(resident[0] >= RESIDENT_TARGET)}."
        )
    if rolling := figures["Rows route"]:
        print(f"Target of under {IDLE_TARGET:.0%} idle, rows route: {verdict(rolling[1] < IDLE_TARGET)}.")


def verdict(met):
    return "met" if met else "missed"


def main(arguments=None, work=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each figure")
    parser.add_argument(
        "--gigabytes", type=float, default=3, help="of the corpus, which is written three times"
    )
    parser.add_argument("--balances", nargs="+", choices=BALANCES, default=list(BALANCES))
    options = parser.parse_args(arguments)
    work = work or Work("gpu", options.gigabytes)
    device = options.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "No GPU"
    print(f"{name} - torch {torch.__version__}")
    failures = []
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        set_cache([work.files(folder).store()], warm=True)
        for balance in map(BALANCES.get, options.balances):
            compare(replace(work, balance=balance), folder, device, options.seconds, failures)
    if failures:
        sys.exit("Failed: " + "; ".join(failures))


if __name__ == "__main__":
    main()
