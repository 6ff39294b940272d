"""What the tests of object storage share."""

import hashlib
import json
from contextlib import closing

import shardwin as sw
from tests.forked import Program


def dataset(corpus, **settings):
    """By default too small for the twins, so that every epoch reads them again."""
    usual = {"window": sw.Window(16, stride=8), "batch_size": 128, "memory": "4MB", "info": True}
    return sw.WindowDataset(corpus, **usual | settings)


def digest(batches):
    total, count = hashlib.sha256(), 0
    for x, y, info in batches:
        total.update(b"".join(tensor.numpy().tobytes() for tensor in (x, y, info.series, info.start)))
        count += 1
    assert count > 1
    return total.hexdigest()


def epoch(corpus, number=0, **settings):
    with closing(dataset(corpus, **settings)) as data:
        data.set_epoch(number)
        return digest(data)


def feature_bytes(proxy):
    """Bytes of rows that were asked of the server since the last call."""
    requests, proxy.requests = proxy.requests, []
    return sum(r.range[1] - r.range[0] + 1 for r in requests if "/features/" in r.path and r.range)


def launch(code, *arguments):
    """A Python process that has `arguments` in a list of that name."""
    start = "import json, sys; arguments = json.loads(sys.argv[1]); import shardwin as sw\n"
    return Program(start + code, json.dumps(arguments, default=str))


def output_of(program, seconds=120):
    status, out, err = program.finish(seconds)
    assert status == 0, err
    return out
