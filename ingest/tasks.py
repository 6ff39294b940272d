"""The task that writes one part. It is picklable, and safe to run twice."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from shardwin.ingest.classes import Coder, Numbering
from shardwin.ingest.discovery import Source, digest_of, stamp
from shardwin.ingest.labelers import labels_digest
from shardwin.ingest.options import Options
from shardwin.ingest.reader import Block, Reader, open_reader
from shardwin.ingest.series import Piece, by_id, in_time_order, whole_file
from shardwin.ingest.sources.table import SourceError
from shardwin.ingest.watch import Watch
from shardwin.storage.protocol import Storage
from shardwin.store.index import PartIndex
from shardwin.store.schema import FEATURES, UNLABELED, ClassName, Schema
from shardwin.store.write.part_writer import PartWriter

HELD_BYTES = 2**26


@dataclass(frozen=True)
class Pack:
    """The sources of one part. If it `replaces` a part, either all of them get in or none."""

    order: tuple[int, ...]
    sources: tuple[Source, ...]
    replaces: str | None = None

    @property
    def size(self) -> int:
        return sum(source.size for source in self.sources)


@dataclass
class Outcome:
    """`names` says which label each id in the part stands for. `failures` has reasons by path."""

    part: PartIndex | None = None
    names: dict[int, ClassName] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class PartTask:
    storage: Storage
    schema: Schema
    options: Options
    numbering: Numbering
    pack: Pack

    def __call__(self, watch: Watch) -> Outcome:
        outcome = Outcome()
        while sources := [source for source in self.pack.sources if source.path not in outcome.failures]:
            with PartWriter(self.storage, self.schema) as writer:
                if records := self._fill(writer, sources, outcome, watch):
                    outcome.part = writer.finish(self.pack.order, records)
                    break
            self.storage.delete(writer.path)
            if self.pack.replaces:
                break
        return outcome

    def _fill(
        self, writer: PartWriter, sources: Sequence[Source], outcome: Outcome, watch: Watch
    ) -> list[dict[str, Any]]:
        """The records of the sources that got in; none if the part must be begun again without one."""
        records, coder = [], Coder(self.numbering, self.options)
        for source in sources:
            series: list[str] = []
            record: dict[str, Any] = {}
            try:
                with closing(self._pieces(source, coder, outcome, record, watch)) as pieces:
                    # A small file is read to its end first, so that a bad row in it does not spoil the part.
                    for piece in chain(_read_ahead(pieces) if len(sources) > 1 else (), pieces):
                        if series[-1:] != [piece.name]:
                            series.append(piece.name)
                            writer.begin_series(piece.name)
                        writer.append(self._complete(piece))
            except SourceError as error:
                outcome.failures[source.path] = str(error)
                if series or self.pack.replaces or coder.is_crowded:
                    return []
            else:
                records.append(record | {"series": len(series)})
        outcome.names = coder.names
        outcome.notes = list(dict.fromkeys(outcome.notes + sorted(coder.notes)))
        return records

    def _pieces(
        self, source: Source, coder: Coder, outcome: Outcome, record: dict[str, Any], watch: Watch
    ) -> Any:
        before = stamp(source.path)
        with open_reader(source, self.options) as reader:
            blocks = _watched(reader, reader.blocks(self.schema, coder), source.size, watch)
            pieces = (whole_file if self.options.series is None else by_id)(source.name, blocks)
            if self.schema.time:
                pieces = in_time_order(pieces, self.schema.time, self.options.time_reset == "split")
            rows, reordered = 0, False
            for piece in pieces:
                reordered |= bool(piece.rows[0] != rows or piece.rows[-1] != rows + len(piece.rows) - 1)
                rows += len(piece.rows)
                yield piece
            record.update(
                path=str(source.path),
                name=source.name,
                size=before[0],
                modified=before[1],
                digest=digest_of(source.path),
                labels=labels_digest(source, self.options),
                meaning=self.options.meaning,
                reordered=reordered,
            )
        if stamp(source.path) != before:
            raise SourceError("it changed while it was being read. Run again once it is fully written.")
        outcome.notes += reader.notes
        outcome.warnings |= reader.warnings

    def _complete(self, piece: Piece) -> dict[str, Any]:
        """Label sets that `relabel` added have nothing to say about new rows."""
        unlabeled = np.broadcast_to(np.int32(UNLABELED), len(piece.rows))
        return dict.fromkeys(self.schema.fields, unlabeled) | piece.fields


def _read_ahead(pieces: Iterator[Piece]) -> list[Piece]:
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.fields[FEATURES].nbytes + 1000
        if size > HELD_BYTES:
            break
    return held


def _watched(reader: Reader, blocks: Iterator[Block], size: int, watch: Watch) -> Iterator[Block]:
    for block in blocks:
        watch.advance(size * min(len(block.fields[FEATURES]) / reader.table.rows, 1))
        yield block
