"""One run of ingest: decide what is left to do, have tasks do it, and commit each part as it ends."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardwin.errors import ShardwinWarning, printable
from shardwin.ingest import survey
from shardwin.ingest.agenda import Agenda
from shardwin.ingest.discovery import Source
from shardwin.ingest.options import Options
from shardwin.ingest.renumber import Names, labels_in, renumbered
from shardwin.ingest.report import IngestReport, Voice, classes_line, counted, schema_lines
from shardwin.ingest.tasks import Outcome, Pack, PartTask
from shardwin.ingest.watch import Watch, run_all
from shardwin.store.index import PartIndex
from shardwin.store.schema import DEFAULT_LABELS, Schema
from shardwin.store.write.label_writer import carry_labels
from shardwin.store.write.writer import StoreWriter, part_path
from shardwin.tasks.runner import Runner
from shardwin.units import format_bytes

T = TypeVar("T")


@dataclass
class Run:
    store: StoreWriter
    runner: Runner
    options: Options
    agenda: Agenda
    report: IngestReport
    voice: Voice

    def __post_init__(self) -> None:
        self._numbering = self.agenda.numbering
        self._foreseen: Counter[Any] = Counter()
        self._warnings: set[str] = set()
        self._schema: Schema

    def preview(self) -> None:
        """A dry run: it reads the first rows of every source."""
        samples = self._survey(everything=True)
        if not samples or not self._settle_schema(samples):
            return
        good = [source for source in self.agenda.sources if source.path in samples]
        for source, reason in self._each(good, survey.check_source, self._schema):
            if reason:
                self.report.failed[source.path] = reason
                del samples[source.path]
        schema, rows = self._schema, sum(sample.rows for sample in samples.values())
        share = survey.compressed_share(list(samples.values())) if samples and schema.codec != "none" else 1
        values = np.dtype(schema.dtype).itemsize * len(schema.columns) * share
        values += np.dtype(schema.target_dtype).itemsize * len(schema.targets) + 4 * bool(schema.time)
        self.report.ingested, self.report.rows, self.report.bytes = list(samples), rows, int(rows * values)
        if self.options.has_labels:
            self.report.classes = list(self._numbering.classes)
            self.voice.say(classes_line(self._numbering.classes) + " (in the first rows of each source)")
        size = format_bytes(self.report.bytes)
        self.voice.say(
            f"Dry run: {counted(len(samples), 'source')} would add about {rows:,} rows and {size}."
        )

    def write(self) -> None:
        began = time.perf_counter()
        if self.agenda.packs and self._settle_schema(self._survey(everything=False)):
            self._foresee_labels()
            if not self.store.parts:
                self._commit(False)
            with closing(self._run("ingest", self.agenda.packs, self._part_task)) as rounds:
                for ended in rounds:
                    self._add(ended)
        self._finish()
        if self.report.ingested:
            seconds = time.perf_counter() - began
            speed = format_bytes(sum(pack.size for pack in self.agenda.packs) / seconds)
            self.voice.say(
                *([classes_line(self._numbering.classes)] if self.options.has_labels else []),
                f"Ingested {counted(len(self.report.ingested), 'source')}, {counted(self.report.rows, 'row')}, as "
                f"{format_bytes(self.report.bytes)} in {seconds:.1f} s ({speed}/s).",
            )
        for warning in sorted(self._warnings)[:10]:
            warnings.warn(printable(warning), ShardwinWarning, stacklevel=3)

    def _survey(self, everything: bool) -> dict[str, survey.Sample]:
        """Samples by path, spread over the sources; from further ones only if none of those can be read."""
        sources = self.agenda.sources
        step = 1 if everything else -(-len(sources) // survey.SURVEYED_FILES)
        samples: dict[str, survey.Sample] = {}
        failed = {}
        for offset in range(step):
            for source, result in self._each(sources[offset::step], survey.sample_source):
                if isinstance(result, str):
                    failed[source.path] = result
                else:
                    samples[source.path] = result
            if samples:
                break
        if everything or not samples:
            self.report.failed |= failed
        return samples

    def _settle_schema(self, samples: dict[str, survey.Sample]) -> bool:
        if not samples:
            return False
        if self.store.manifest and self.store.parts:
            self._schema = self.store.manifest.schema
        else:
            self._schema = survey.choose_schema(list(samples.values()), self.options)
        self._foreseen = sum((sample.labels for sample in samples.values()), Counter[Any]())
        self._numbering = self._numbering.extended(self._foreseen)
        self.report.columns = list(self._schema.columns)
        self.voice.say(*schema_lines(self._schema))
        self.voice.note(note for sample in samples.values() for note in sample.notes)
        return True

    def _foresee_labels(self) -> None:
        """Labels that are not their own ids are counted first, so that each part is written once."""
        if not self.options.has_labels or self._numbering.closed or self._numbering.own_ids:
            self._foreseen.clear()
            return

        def call(pack: Pack) -> Callable[[Watch], Counter[Any]]:
            return partial(survey.count_labels, pack.sources, self.options, self._schema.time)

        with closing(self._run("labels", self.agenda.packs, call)) as rounds:
            self._foreseen = sum((counts for ended in rounds for _, counts in ended), Counter[Any]())
        self._numbering = self.agenda.numbering.extended(self._foreseen)

    def _part_task(self, pack: Pack) -> PartTask:
        return PartTask(self.store.storage, self._with_classes(), self.options, self._numbering, pack)

    def _add(self, ended: Sequence[tuple[Pack, Outcome]]) -> None:
        written: list[tuple[PartIndex, Names]] = []
        replaced = []
        for pack, outcome in ended:
            self.report.failed |= outcome.failures
            self.voice.note(outcome.notes)
            self._warnings |= outcome.warnings
            if (part := outcome.part) is None:
                continue
            if self.options.has_labels:
                found = labels_in(part, DEFAULT_LABELS, outcome.names).values()
                self._numbering = self._numbering.extended(dict.fromkeys(found, 1))
            if pack.replaces:
                replaced.append(pack.replaces)
                part = self._carry_labels(self.store.parts[pack.replaces], part)
            written.append((part, outcome.names))
        if parts := self._renumbered(written):
            self._commit(False, parts, replaced)
            self.report.ingested += [record["path"] for part in parts for record in part.sources]
            self.report.rows += sum(part.rows for part in parts)
            self.report.bytes += sum(array.bytes for part in parts for array in part.arrays.values())

    def _carry_labels(self, old: PartIndex, new: PartIndex) -> PartIndex:
        """A part that is written again keeps what `relabel` gave to its unchanged sources."""
        for labels in self._schema.label_sets:
            if labels.name != DEFAULT_LABELS or not self.options.has_labels:
                version = self.store.next_version
                new, whole = carry_labels(self.store.storage, self._schema, version, old, new, labels.name)
                if not whole:
                    self._warnings.add(
                        f"Rows lost their labels in {labels.name!r}. Run `shardwin relabel` again."
                    )
        return new

    def _finish(self) -> None:
        manifest = self.store.manifest
        if manifest and not self.store.parts:
            self.store.discard()
        elif manifest and not manifest.complete and self.agenda.completes:
            self._schema = manifest.schema
            parts = self._in_final_numbering() if self.options.has_labels else []
            self._commit(True, parts, [part_path(part) for part in parts])
        if manifest := self.store.manifest:
            self.report.version, self.report.columns = manifest.version, list(manifest.schema.columns)
            self.report.classes = list(self._numbering.classes)
            for labels in manifest.schema.label_sets if self.report.ingested and self.agenda.appends else ():
                if labels.name != DEFAULT_LABELS or not self.options.has_labels:
                    self.voice.note(
                        [f"New rows have no label in {labels.name!r}; `shardwin relabel` gives them one."]
                    )

    def _in_final_numbering(self) -> list[PartIndex]:
        """The parts whose ids change, once a late label has shown the numbering so far to be wrong."""
        classes, parts = self._numbering.classes, list(self.store.parts.values())
        seen = {name for part in parts for name in labels_in(part, DEFAULT_LABELS, classes).values()}
        seen |= {name for name in classes if name in self._foreseen}
        self._numbering = self._numbering.final(seen)
        renumbered = self._renumbered([(part, classes) for part in parts])
        return [new for new, old in zip(renumbered, parts, strict=True) if new is not old]

    def _renumbered(self, parts: Sequence[tuple[PartIndex, Names]]) -> list[PartIndex]:
        if not self.options.has_labels:
            return [part for part, _ in parts]
        schema, version = self._with_classes(), self.store.next_version
        return renumbered(
            self.runner, self.store.storage, schema, version, DEFAULT_LABELS, parts, self._numbering
        )

    def _commit(self, complete: bool, parts: Sequence[PartIndex] = (), replaced: Sequence[str] = ()) -> None:
        self.store.commit(self._with_classes(), parts, replaced, complete, self.agenda.state(complete))

    def _with_classes(self) -> Schema:
        if not self.options.has_labels:
            return self._schema
        sets = {labels.name: labels for labels in self._schema.label_sets}
        sets[DEFAULT_LABELS] = self._numbering.label_set(DEFAULT_LABELS)
        return replace(self._schema, label_sets=tuple(sets.values()))

    def _run(self, name: str, packs: Sequence[Pack], call: Callable[[Pack], Callable[[Watch], T]]) -> Any:
        return run_all(self.runner, name, packs, call, lambda pack: pack.size, not self.voice.quiet)

    def _each(self, sources: Sequence[Source], look: Callable[..., T], *more: Any) -> list[tuple[Source, T]]:
        def call(source: Source) -> Callable[[Watch], T]:
            return partial(look, source, self.options, self._numbering, *more)

        with closing(run_all(self.runner, "survey", sources, call, lambda _: 0, False)) as rounds:
            return sorted((pair for ended in rounds for pair in ended), key=lambda pair: pair[0].rank)
