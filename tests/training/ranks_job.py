"""What each rank does under torchrun: `python -m tests.training.ranks_job JOB STORE FOLDER`.

Findings go to FOLDER/JOB-RANK.pt, for test_torchrun.py to judge.
"""

import os
import runpy
import signal
import sys
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import shardwin as sw
from tests.runs import EXAMPLES, ROLLING, dataset, example, plain

KILLED_AT = 25
AWKWARD = {
    "a window more than full batches": {
        "batch_size": 7,
        "balance": sw.Balance(keep={0: 0, 1: 0, 2: 274 / 285}),
    },
    "workers": {"batch_size": 13, "workers": 2},
    "drop_last": {"batch_size": 13, "drop_last": True},
    "resident": {"batch_size": 13, "memory": "50MB"},
    "one short batch": {"batch_size": 300, "memory": "50MB"},
}


class Interrupted(Exception):
    pass


@contextmanager
def watching(at_batch=lambda number: None, **options):
    """The first values of the windows that the examples' datasets hand over, by `shuffle`."""
    seen, real = {True: [], False: []}, sw.WindowDataset

    def make(*args, shuffle=True, **given):
        def note(batch, _):
            at_batch(len(seen[True]))
            seen[shuffle].append(batch[0][:, 0, 0].tolist())
            return batch

        return real(*args, shuffle=shuffle, transform=note, **given | options)

    with mock.patch.object(sw, "WindowDataset", make):
        yield seen


def interrupt_at(step):
    def at_batch(number):
        if number == step:
            raise Interrupted

    return at_batch


def awkward(store, folder):
    # Made and measured first, when only the launcher's environment tells the rank.
    made = {
        name: dataset(store, **{key: value for key, value in options.items() if key != "workers"})
        for name, options in AWKWARD.items()
    }
    lengths = {name: len(data) for name, data in made.items()}
    dist.init_process_group("gloo")
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    model, found = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 1)), {}
    for name, data in made.items():
        loader = DataLoader(data, batch_size=None, num_workers=AWKWARD[name].get("workers", 0))
        if dist.get_rank() == 1 and len(data) > 1:
            next(iter(data))  # A peek on one rank must not put it out of step.
        epochs = [[], []]
        for epoch in epochs:
            for batch in loader:
                model(batch[0]).mean().backward()
                epoch += plain([batch])
        found[name] = lengths[name], epochs, data.state_dict()
    found["ordered"] = plain(dataset(store, 13, shuffle=False, balance=None))
    return found | {"disagreements": disagreements(store, dist.get_rank())}


def disagreements(store, rank):
    """The error of each way in which the last rank may differ, or None."""
    odd = rank == 2
    corpus = sw.open(store)
    late = dataset(store)
    late.set_epoch(int(odd))
    cases = {
        "seed": dataset(store, seed=int(odd)),
        "view": dataset(corpus.select(series=[0, 4]) if odd else corpus),
        "batch_size": dataset(store, 8 + odd).loader(num_workers=1),
        "shuffle": dataset(store, shuffle=not odd),
        "memory": dataset(store, shuffle="once", memory="50MB" if odd else ROLLING),
        "epoch": late,
        "sampler": dataset(store, balance=None, sampler=range(odd, odd + 99)),
        "memory that does not matter": dataset(store, memory="50MB" if odd else ROLLING),
        "datasets of their own": dataset(store, seed=rank, rank=0, world_size=1),
    }
    errors = dict.fromkeys(cases)
    # Last, because ranks that differ in it are no longer in the same loop afterwards.
    for name in sorted(cases, key="shuffle".__eq__):
        dist.barrier()
        try:
            next(iter(cases[name]))
        except sw.ShardwinError as error:
            errors[name] = str(error)
    return errors


def killed(store, folder):
    def at_batch(number):
        if number == KILLED_AT:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.argv[1:] = [store, str(folder / "broken.pt")]
    with watching(at_batch, memory=ROLLING), mock.patch("torch.cuda.is_available", lambda: False):
        runpy.run_path(str(EXAMPLES / "ddp.py"), run_name="__main__")


def restarted(store, folder):
    dist.init_process_group("gloo")
    found = {}
    for name in ("broken", "unbroken"):
        with watching(memory=ROLLING) as found[name]:
            example("ddp").train(store, folder / f"{name}.pt", "cpu")
    lightning = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "enable_progress_bar": False}
    for name, options in (("with_accelerate", {}), ("with_lightning", lightning)):
        main = partial(example(name).main, store, **options)
        with watching() as found[name]:
            main(folder / name)
        with watching(interrupt_at(KILLED_AT)), suppress(Interrupted):
            main(folder / f"{name}-broken")
        dist.barrier()
        with watching() as found[name, "resumed"]:
            main(folder / f"{name}-broken")
    return found | {"prepared": [prepared(store, dispatch) for dispatch in (True, False)]}


def prepared(store, dispatch):
    from accelerate import Accelerator, DataLoaderConfiguration

    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
    try:
        next(iter(accelerator.prepare(DataLoader(dataset(store, None), batch_size=8))))
    except sw.ShardwinError as error:
        return str(error)


if __name__ == "__main__":
    job, store, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # The default way to meet is a server that listens on every interface.
    meeting = {"init_method": f"file://{folder / job}.meeting", "rank": rank, "world_size": ranks}
    dist.init_process_group = partial(dist.init_process_group, **meeting)
    torch.save(globals()[job](store, folder), folder / f"{job}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
