"""Changing the class ids of written parts. Only their label arrays are written again."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from shardwin.ingest.labels.classes import Numbering
from shardwin.ingest.tasks import Progress, results_of
from shardwin.storage.protocol import Storage
from shardwin.store.index import PartIndex
from shardwin.store.schema import MAX_CLASSES, UNLABELED, ClassName, Schema, label_field
from shardwin.store.write.label_writer import stored_blocks, with_labels
from shardwin.tasks.runner import Runner

Names = Mapping[int, ClassName] | Sequence[ClassName]
"""The label that each id of a part stands for."""


def labels_in(part: PartIndex, label_set: str, names: Names) -> dict[int, ClassName]:
    index = part.labels[label_set]
    return {i: names[i] for i in {index.background, *np.unique(index.entries[:, 1]).tolist()} - {UNLABELED}}


def renumbered(
    runner: Runner,
    storage: Storage,
    schema: Schema,
    version: int,
    label_set: str,
    parts: Sequence[tuple[PartIndex, Names]],
    numbering: Numbering,
) -> list[PartIndex]:
    """Each part with the ids of `numbering`; the same object if it has them. `version` is the one to come."""
    moves = [{i: numbering.find(name) for i, name in labels_in(p, label_set, n).items()} for p, n in parts]
    tasks = {
        place: partial(_rewrite, storage, schema, version, label_set, parts[place][0], move)
        for place, move in enumerate(moves)
        if any(old != new for old, new in move.items())
    }
    rewritten = dict(zip(tasks, results_of(runner, "renumber", list(tasks.values())), strict=True))
    return [rewritten.get(place, part) for place, (part, _) in enumerate(parts)]


def _rewrite(
    storage: Storage,
    schema: Schema,
    version: int,
    label_set: str,
    part: PartIndex,
    move: Mapping[int, int | None],
    progress: Progress,
) -> PartIndex:
    # One entry more than there are classes, for the index UNLABELED, which is -1.
    table = np.full(MAX_CLASSES + 1, UNLABELED, np.int32)
    table[list(move)] = np.array(list(move.values()), np.int32)
    blocks = (table[ids] for ids in stored_blocks(storage, schema, part, label_field(label_set)))
    return with_labels(storage, schema, version, part, label_set, blocks)
