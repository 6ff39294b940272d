"""Ingesting quietly, and reading a whole store back as plain arrays."""

import io
import os
import re
import shlex
import shutil
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shardwin as sw
from shardwin import ShardwinError, ShardwinWarning
from shardwin.cli import main
from shardwin.ingest import ingest, remove
from shardwin.io.opening import open_storage
from shardwin.store.read.snapshot import open_snapshot


def contents(store, version=None):
    """`x`, `y` (ids), `labels` (as written, None for none), `time`, and so on, of all rows in order."""
    snapshot = open_snapshot(open_storage(store), version)
    schema = snapshot.schema
    fields = {
        field: np.concatenate(
            [schema.spec(field).empty(0), *(p.read(field, 0, p.rows) for p in snapshot.parts)]
        )
        for field in schema.fields
    }
    sets = {s.name: [[*s.classes, None][i] for i in fields[f"labels:{s.name}"]] for s in schema.label_sets}
    return SimpleNamespace(
        schema=schema,
        fields=fields,
        x=fields["features"],
        y=fields.get("labels:default"),
        time=fields.get("time"),
        sets=sets,
        labels=sets.get("default"),
        classes=list(schema.label_sets[0].classes) if sets else None,
        columns=list(schema.columns),
        names=snapshot.series_names,
        rows=np.diff(snapshot.series_starts).tolist(),
        parts=[summary.arrays["features"].path for summary in snapshot.summaries],
        complete=snapshot.complete,
        version=snapshot.version,
    )


def ingested(sources, out, **options):
    report = ingest(sources, out, quiet=True, **options)
    result = contents(out)
    result.notes = " ".join(report.notes)
    return result


def refusal(sources, out, **options):
    with pytest.raises(ShardwinError) as caught:
        ingest(sources, out, quiet=True, **options)
    return str(caught.value)


def warned(words, sources, out, **options):
    with pytest.warns(ShardwinWarning, match=re.escape(words)):
        return ingested(sources, out, **options)


def remove_if_there(store, name):
    """A `remove` that was cut short after its commit still finishes, and then finds no such series."""
    try:
        remove(store, name, threads=1, quiet=True)
    except ShardwinError as error:
        if f"There is no series {name!r}" not in str(error):
            raise


def commanded(line):
    """The store `s` after `shardwin ingest LINE -o s`, in the working folder."""
    assert main(["ingest", *shlex.split(line), "-o", "s", "-q"]) == 0
    return contents("s")


def nanoseconds(times):
    return np.array(times, "M8[ns]").view(np.int64).tolist()


def assert_same(one, other):
    assert (one.schema, one.names, one.rows) == (other.schema, other.names, other.rows)
    for field, values in one.fields.items():
        np.testing.assert_array_equal(values, other.fields[field])


def write(path, content):
    """Text, bytes, or an array as .npy."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        np.save(file := io.BytesIO(), content)
        content = file.getvalue()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def recording(number, rows=40, labels=(0, 0, 1)):
    """Two features that say where they came from, and a label in the last column."""
    place = number * 1000 + np.arange(rows)
    return np.column_stack([place, -place, np.resize(labels, rows)]).astype(np.float32)


def advised(error, name):
    """The arguments of the `shardwin NAME` command that an error advises."""
    return shlex.split(re.findall(rf"shardwin ({name} [^`\n]*)", str(error))[-1])


def at_once(runner, name, function, *arguments):
    """In the place of `Runner.submit`, so that nothing else writes while a store is copied."""
    future = runner.spawn(function, *arguments)
    future.exception()
    return future


def wait_long(progress):
    """A task that another process can import."""
    time.sleep(100)


def files_of(store):
    return {
        str(path.relative_to(store)): path.stat().st_mtime_ns for path in store.rglob("*") if path.is_file()
    }


def flip_a_bit(path, offset):
    """The file keeps its size and its modification time."""
    state = path.stat()
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(state.st_atime_ns, state.st_mtime_ns))


def windows_of(corpus, window, **options):
    """By series and start, the bytes of each window's x and y."""
    found = {}
    for *values, info in sw.WindowDataset(corpus, window, 64, info=True, **options):
        for i, key in enumerate(zip(info.series.tolist(), info.start.tolist(), strict=True)):
            found[key] = [np.nan_to_num(each[i].numpy(), nan=-7).tobytes() for each in values]
    return found


@contextmanager
def moments_of_death(store):
    """A list of what a kill would leave in the store before each of the block's syncs, renames and deletions."""
    moments = []

    def noting(call):
        def step(*arguments):
            paths = (os.path.join(place, name) for place, _, names in os.walk(store) for name in names)
            moments.append({path: Path(path).read_bytes() for path in paths})
            call(*arguments)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "replace", "unlink"):
            patch.setattr(os, name, noting(getattr(os, name)))
        yield moments


def put_back(store, moment):
    """Leave the store as it was at one of its `moments_of_death`."""
    shutil.rmtree(store)
    for path, content in moment.items():
        write(Path(path), content)
