"""Changing the class ids of written parts. Only their label arrays are written again."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from shardwin.ingest.classes import Numbering
from shardwin.ingest.watch import Watch, run_all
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
    result = [part for part, _ in parts]
    stale = [place for place, move in enumerate(moves) if any(old != new for old, new in move.items())]

    def call(place: int) -> partial[PartIndex]:
        return partial(_rewrite, storage, schema, version, label_set, result[place], moves[place])

    with closing(run_all(runner, "renumber", stale, call, lambda _: 0, False)) as rounds:
        for ended in rounds:
            for place, part in ended:
                result[place] = part
    return result


def _rewrite(
    storage: Storage,
    schema: Schema,
    version: int,
    label_set: str,
    part: PartIndex,
    move: Mapping[int, int | None],
    watch: Watch,
) -> PartIndex:
    table = np.full(MAX_CLASSES + 1, UNLABELED, np.int32)
    table[list(move)] = np.array(list(move.values()), np.int32)
    blocks = (table[ids] for ids in stored_blocks(storage, schema, part, label_field(label_set)))
    return with_labels(storage, schema, version, part, label_set, blocks)
