"""The task that writes one part. It is picklable, and safe to run twice."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from shardwin.ingest.discover import SourceFile, digest_of, stamp
from shardwin.ingest.labels.classes import LabelEncoder, Numbering
from shardwin.ingest.labels.labelers import labels_digest
from shardwin.ingest.options import Options
from shardwin.ingest.plan.catalog import PlannedPart
from shardwin.ingest.read.reader import open_reader
from shardwin.ingest.read.series import Piece, series_of
from shardwin.ingest.sources.table import SourceError
from shardwin.ingest.tasks import Progress
from shardwin.ingest.write.kept import OldPart
from shardwin.ingest.write.scan import scanning
from shardwin.io.storage import Storage
from shardwin.store.index import PartIndex
from shardwin.store.schema import FEATURES, UNLABELED, ClassName, Schema
from shardwin.store.write.part_writer import KnownMoments, PartWriter
from shardwin.store.write.shard_writer import TaskThreads, Turns

HELD_BYTES = 2**26
_HAND_OVER_BYTES = 2**17  # Less is written sooner than another thread wakes.


@dataclass
class PartResult:
    """What the task of one part wrote.

    `names` says which label each id in the part stands for. `failures` has reasons by path.
    """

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
    planned: PlannedPart
    old: PartIndex | None = None
    """The part that it replaces. Those of its sources that are not planned are copied from it."""
    cores: int = 1

    def __call__(self, progress: Progress) -> PartResult:
        result = PartResult()
        # Rows cannot be taken out of a part, so after a source fails halfway it is begun again without it.
        while sources := [source for source in self.planned.sources if source.path not in result.failures]:
            with (
                closing(TaskThreads(self.cores)) as threads,
                PartWriter(self.storage, self.schema, threads, bool(self.options.in_place)) as writer,
            ):
                if records := self._fill(writer, threads, sources, result, progress):
                    result.part = writer.finish(self.planned.order, records)
                    break
            self.storage.delete(writer.path)
            if self.planned.replaces:
                break
        return result

    def _fill(
        self,
        writer: PartWriter,
        threads: TaskThreads,
        sources: Sequence[SourceFile],
        result: PartResult,
        progress: Progress,
    ) -> list[dict[str, Any]]:
        """The records of the sources that got in; none if the part must be begun again without one."""
        records = []
        encoder = LabelEncoder(self.numbering, self.options)
        old = OldPart(self.storage, self.schema, self.old) if self.old else None
        by_name = {source.name: source for source in sources}
        removed = {r["name"]: r["removed"] for r in (self.old.sources if self.old else ()) if "removed" in r}
        for source in [by_name.get(r["name"], r) for r in self.old.sources] if self.old else sources:
            if not isinstance(source, SourceFile):
                assert old is not None
                old.copy(old.series_of[source["name"]], writer, progress)
                records.append(dict(source))
                continue
            series: list[str] = []
            record: dict[str, Any] = {"removed": removed[source.name]} if source.name in removed else {}
            try:
                with (
                    closing(self._pieces(source, threads, encoder, result, record, progress)) as pieces,
                    closing(Turns(threads)) as turns,
                ):
                    # A small file is read to its end first, so that a bad row in it does not spoil the part.
                    for piece, known in chain(_read_ahead(pieces) if len(sources) > 1 else (), pieces):
                        if series[-1:] != [piece.name]:
                            series.append(piece.name)
                            turns.run(partial(writer.begin_series, piece.name))
                        has_work = not (writer.in_place and known)
                        is_large = piece.fields[FEATURES].nbytes >= _HAND_OVER_BYTES
                        take_turn = turns.start if has_work and is_large else turns.run
                        take_turn(partial(writer.append, self._complete(piece), known))
            except SourceError as error:
                result.failures[source.path] = str(error)
                progress.file_ended(source.path, str(error))
                if series or self.planned.replaces or encoder.is_crowded:
                    return []
            else:
                progress.file_ended(source.path)
                if writer.in_place:
                    writer.link(*record.pop("link"))
                records.append(record | {"series": len(series)})
        result.names = (dict(enumerate(self.numbering.classes)) if old else {}) | encoder.names
        result.notes = list(dict.fromkeys(result.notes + sorted(encoder.notes)))
        return records

    def _pieces(
        self,
        source: SourceFile,
        threads: TaskThreads,
        encoder: LabelEncoder,
        result: PartResult,
        record: dict[str, Any],
        progress: Progress,
    ) -> Generator[tuple[Piece, KnownMoments], None, None]:
        """Yield the pieces of a source, each with the moments that are known of it.

        Then fill in its `record`, which has a "link" if it is read in place.
        """
        before = stamp(source.path)
        with (
            open_reader(source, self.options, progress) as reader,
            scanning(reader, self.schema, self.cores) as scan,
        ):
            reader.table.threads = threads
            blocks = reader.blocks(self.schema, encoder)
            pieces = series_of(source.name, blocks, self.options, self.schema.time, reader.table.warnings)
            rows = 0
            reordered = "removed" in record
            for piece in (piece for piece in pieces if piece.name not in record.get("removed", ())):
                reordered |= not piece.follows(rows)
                rows += len(piece.rows)
                if reader.linker:
                    reader.linker.take(piece.rows)
                yield piece, scan.moments_of(piece.fields[FEATURES]) if scan else {}
            if not rows:
                raise SourceError(
                    "it has only series that were removed. Remove it too, with `shardwin remove`."
                )
            if reader.linker:
                link, entries = reader.linker.finish()
                record["link"] = link.placed(source.path, self.storage), entries
            record.update(
                path=str(source.path),
                name=source.name,
                size=before[0],
                modified=before[1],
                digest=digest_of(source.path),
                labels=labels_digest(source, self.options),
                meaning=self.options.meaning,
                reordered=reordered,
                **reader.facts,
            )
        if stamp(source.path) != before:
            raise SourceError("it changed while it was being read. Run again once it is fully written.")
        result.notes += reader.notes
        result.warnings |= reader.warnings

    def _complete(self, piece: Piece) -> dict[str, Any]:
        """Label sets that `relabel` added have nothing to say about new rows."""
        if len(piece.fields) == len(self.schema.fields):
            return piece.fields
        unlabeled = np.broadcast_to(np.int32(UNLABELED), len(piece.rows))
        return dict.fromkeys(self.schema.fields, unlabeled) | piece.fields


def _read_ahead(pieces: Iterator[tuple[Piece, KnownMoments]]) -> list[tuple[Piece, KnownMoments]]:
    held = []
    size = 0
    for piece, known in pieces:
        held.append((piece, known))
        # A piece costs memory even if its rows are next to none.
        size += piece.fields[FEATURES].nbytes + 1000
        if size > HELD_BYTES:
            break
    return held
