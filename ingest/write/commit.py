"""Carrying out a plan: settle the schema, have tasks write the parts, and commit each as it ends."""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from shardwin.errors import ShardwinWarning, listing, printable
from shardwin.ingest.discover import SourceFile
from shardwin.ingest.labels.classes import Names, labels_in, renumbered
from shardwin.ingest.options import Options
from shardwin.ingest.plan import survey
from shardwin.ingest.plan.catalog import ALONE_FROM_BYTES, PlannedPart
from shardwin.ingest.plan.copies import Originals, twin_warnings
from shardwin.ingest.plan.plan import IngestPlan
from shardwin.ingest.plan.relabelled import gives_no_labels
from shardwin.ingest.processes import TaskProcesses
from shardwin.ingest.report import IngestReport, Messages, classes_line, counted, in_short, schema_lines
from shardwin.ingest.tasks import Progress, results_of, run_all
from shardwin.ingest.upkeep.common import commit_with_changed_series
from shardwin.ingest.write.joining import Ended, Joining, join_stored_series, refuse_unknown_order
from shardwin.ingest.write.kept import carried, fields_but_labels, have_same_rows
from shardwin.ingest.write.moved import record_moves, reuses_a_path
from shardwin.ingest.write.part import PartResult, PartTask
from shardwin.io.access import is_url
from shardwin.io.local import LocalStorage
from shardwin.io.tasks import Runner
from shardwin.store.index import PartIndex
from shardwin.store.label_sets import with_lacking
from shardwin.store.manifest import Manifest
from shardwin.store.schema import DEFAULT_LABELS, MOMENTS, Schema, label_field
from shardwin.store.series import names_as_read
from shardwin.store.write.writer import StoreWriter
from shardwin.util.threads import core_count
from shardwin.util.units import format_bytes

T = TypeVar("T")

PROCESSES_FROM_FILES = 2000  # Fewer are read before a process has started.


@dataclass
class IngestRun:
    store: StoreWriter
    runner: Runner
    options: Options
    plan: IngestPlan
    report: IngestReport
    messages: Messages

    def __post_init__(self) -> None:
        self._numbering = self.plan.numbering
        self._label_rows: Counter[Any] = Counter()
        self._warnings: set[str] = set()
        self._confirmed = 0
        self._processes = TaskProcesses()
        self._files = len(self.plan.sources)
        self._bytes = sum(self.plan.sizes)
        self._schema: Schema

    def preview(self) -> None:
        """A dry run: it reads the first rows of every source."""
        self.messages.note(*self.plan.warnings)
        samples = self._survey(everything=True)
        if not samples or not self._settle_schema(samples):
            return
        good = [source for source in self.plan.sources if source.path in samples]
        for source, reason in self._each(good, survey.check_source, self._schema):
            if reason:
                self.report.failed[source.path] = reason
                del samples[source.path]
        schema = self._schema
        rows = sum(sample.rows for sample in samples.values())
        share = survey.compressed_share(list(samples.values())) if samples and schema.codec != "none" else 1
        values = np.dtype(schema.dtype).itemsize * len(schema.columns) * share
        if self.options.in_place:
            values = schema.spec(MOMENTS).row_bytes / schema.block_rows
        values += np.dtype(schema.target_dtype).itemsize * len(schema.targets) + 4 * bool(schema.time)
        self.report.ingested = list(samples)
        self.report.rows = rows
        self.report.bytes = int(rows * values)
        if self.options.has_labels:
            self.report.classes = list(self._numbering.classes)
            self.messages.say(classes_line(self._numbering.classes) + " (in the first rows of each source)")
        for warning in in_short({warning for sample in samples.values() for warning in sample.warnings}):
            warnings.warn(printable(warning), ShardwinWarning, stacklevel=3)
        size = format_bytes(self.report.bytes)
        self.messages.say(
            f"Dry run: {counted(len(samples), 'source')} would add about {rows:,} rows and {size}."
        )

    def write(self) -> None:
        began = time.perf_counter()
        if self.options.join_series and self.store.parts:
            join_stored_series(self.store, self.runner, self.plan.insisted, self.messages)
        if self.plan.parts and self._settle_schema(self._survey(everything=False)):
            with closing(self._processes):
                self._count_labels()
                self._write_parts()
        self._finish()
        if self._confirmed:
            self.messages.say(f"Confirmed that the store has {counted(self._confirmed, 'more source')}.")
        if self.report.ingested:
            seconds = time.perf_counter() - began
            speed = format_bytes(sum(self.plan.sizes) / seconds)
            self.messages.say(
                *([classes_line(self._numbering.classes)] if self.options.has_labels else []),
                f"Ingested {counted(len(self.report.ingested), 'source')}, {counted(self.report.rows, 'row')}, as "
                f"{format_bytes(self.report.bytes)} in {seconds:.1f} s ({speed}/s).",
            )
        twins = twin_warnings(self.store.parts.values(), set(self.report.ingested))
        for warning in [*self.plan.warnings, *twins, *in_short(self._warnings)]:
            warnings.warn(printable(warning), ShardwinWarning, stacklevel=3)

    def _write_parts(self) -> None:
        if not self.store.parts:
            self._commit(False)  # So that a killed first run leaves a store that says it is incomplete.
        if reuses_a_path(self.store, self.plan):
            record_moves(self.store, self.plan)
        originals = Originals(self.store, self.plan, self.options)
        # Each task is made late, so that it knows the classes that earlier ones found.
        tasks = map(self._task, self.plan.parts)
        rounds = run_all(
            self.runner,
            "ingest",
            tasks,
            self.plan.sizes,
            not self.messages.quiet,
            files=[len(planned.sources) for planned in self.plan.parts],
            failures=lambda result: [f"{path}: {reason}" for path, reason in result.failures.items()],
        )
        with closing(rounds):
            results: Iterable[Ended] = (
                [self._without_copies(self.plan.parts[i], result, originals) for i, result in ended]
                for ended in rounds
            )
            if self._schema.joined:
                results = Joining(self.store, self.plan, self._write_now).accepted(results)
            for ended in results:
                self._add(ended)

    def _without_copies(
        self, planned: PlannedPart, result: PartResult, originals: Originals
    ) -> tuple[PlannedPart, PartResult]:
        """Refuse the new sources that repeat earlier ones. Reading a file shows that at no further cost."""
        part = None if planned.replaces else result.part
        if part and (copies := dict(originals.copies_in(part, self._schema))):
            failures = result.failures | copies
            rest = tuple(source for source in planned.sources if source.path not in failures)
            if not self._schema.joined:  # Or else `Joining` writes the part again.
                result = self._write_now(replace(planned, sources=rest)) if rest else PartResult()
            result.failures |= failures
        return planned, result

    def _write_now(self, planned: PlannedPart) -> PartResult:
        return results_of(self.runner, "ingest", [self._task(planned)])[0]

    def _task(self, planned: PlannedPart) -> Callable[[Progress], PartResult]:
        """A part that is written again leaves its features in place if it did before."""
        old = self.store.parts[planned.replaces] if planned.replaces else None
        options = self.options
        if old:
            options = replace(options, in_place=bool(old.links) and options.in_place is not False)
        schema = self._with_classes()
        task = PartTask(
            self.store.storage, schema, options, self._numbering, planned, old, self._cores(planned)
        )
        return self._placed(planned, task)

    def _placed(self, planned: PlannedPart, task: Callable[[Progress], T]) -> Callable[[Progress], T]:
        """Small files take their time in Python, so only processes can share them.

        A reader may not work in another process, and one that is stopped would leave downloads and uploads behind.
        """
        has_cores = self.runner.client is None and min(self.runner.threads, core_count()) > 1
        are_many = self._files >= PROCESSES_FROM_FILES and len(planned.sources) > 1
        is_local = not any(
            map(is_url, [self.store.storage.url, *(source.path for source in planned.sources)])
        )
        if has_cores and are_many and is_local and not self.options.reader:
            return partial(self._processes.run, task)
        return task

    def _cores(self, planned: PlannedPart) -> int:
        """A large file gets its share of the threads. A cluster's workers share out their own."""
        largest = max((source.size for source in planned.sources), default=0)
        if self.runner.remote or largest < ALONE_FROM_BYTES:
            return 1
        return max(round(self.runner.threads * largest / self._bytes), 1)

    def _survey(self, everything: bool) -> dict[str, survey.SourceSample]:
        """Samples by path, spread over the sources; from further ones only if none of those can be read."""
        sources = self.plan.sources
        step = 1 if everything else -(-len(sources) // survey.SURVEYED_FILES)
        samples: dict[str, survey.SourceSample] = {}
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

    def _settle_schema(self, samples: dict[str, survey.SourceSample]) -> bool:
        if not samples:
            return False
        if self.store.manifest and self.store.parts:
            self._schema = self.store.manifest.schema
            if not all(np.can_cast(sample.dtype, self._schema.dtype) for sample in samples.values()):
                self._recall_dtype()
        else:
            in_bucket = not isinstance(self.store.storage, LocalStorage)
            self._schema = survey.choose_schema(list(samples.values()), self.options, in_bucket)
        self.options = survey.with_count_unit(self.options, samples.values(), self.store.parts.values())
        if self._schema.joined and not self._schema.time:
            refuse_unknown_order(self.plan, self.options)
        self._label_rows = sum((sample.labels for sample in samples.values()), Counter[Any]())
        self._numbering = self._numbering.extended(self._label_rows)
        self.report.columns = list(self._schema.columns)
        self.messages.say(*schema_lines(self._schema))
        self.messages.note(*(note for sample in samples.values() for note in sample.notes))
        return True

    def _recall_dtype(self) -> None:
        """The first release did not keep --dtype among a store's settings, but a source of the store may show it."""
        if self.options.dtype is None and self.plan.unchanged:
            ((_, rounded),) = self._each([self.plan.unchanged], survey.was_rounded, self._schema)
            if rounded:
                self.options = replace(self.options, dtype=self._schema.dtype)
                self.plan = replace(self.plan, settings={**self.plan.settings, "dtype": self._schema.dtype})

    def _count_labels(self) -> None:
        """Labels that are not their own ids are counted first, so that each part is written once.

        In place, a second pass over the sources would cost more than writing the labels again.
        """
        numbering = self._numbering
        if not self.options.has_labels or numbering.closed or numbering.own_ids or self.options.in_place:
            self._label_rows.clear()
            return
        axis = self._schema.time
        tasks = [
            self._placed(planned, partial(survey.count_labels, planned.sources, self.options, axis))
            for planned in self.plan.parts
        ]
        files = [len(planned.sources) for planned in self.plan.parts]
        counts = results_of(
            self.runner, "labels", tasks, self.plan.sizes, quiet=self.messages.quiet, files=files
        )
        self._label_rows = sum(counts, Counter[Any]())
        self._numbering = self.plan.numbering.extended(self._label_rows)

    def _add(self, ended: Ended) -> None:
        plans = []
        written: list[tuple[PartIndex, Names]] = []
        changed: dict[str, None] = {}
        label_sets = self._other_label_sets(self._schema)
        for planned, result in ended:
            self.report.failed |= result.failures
            self.messages.note(*result.notes)
            self._warnings |= result.warnings
            part = result.part
            if part and planned.confirms:
                part = self._confirm(planned, part, result.names)
            if part is None:
                continue
            if self.options.has_labels:
                found = labels_in(part, DEFAULT_LABELS, result.names).values()
                self._numbering = self._numbering.extended(dict.fromkeys(found, 1))
            if planned.replaces:
                old = self.store.parts[planned.replaces]
                if self._schema.joined and not have_same_rows(old, part, fields_but_labels(self._schema)):
                    changed |= dict.fromkeys(
                        name for each in (old, part) for name in names_as_read(each, True)
                    )
                part = carried(self.store, self._schema, old, part, label_sets, self._warnings)
            elif label_sets:
                for name in label_sets:
                    part = with_lacking(part, name, part.source_series())
                self.store.describe([part])
            plans.append(planned)
            written.append((part, result.names))
        if parts := self._renumbered(written):
            self._commit(False, parts, [planned.replaces for planned in plans if planned.replaces], changed)
            for planned, part in zip(plans, parts, strict=True):
                self._count(part, {source.name for source in planned.sources})

    def _count(self, part: PartIndex, read: set[str]) -> None:
        """The sources that were only copied from the part's predecessor are not reported."""
        rows = sum(stop - start for name, (start, stop) in part.source_rows().items() if name in read)
        self.report.ingested += [record["path"] for record in part.sources if record["name"] in read]
        self.report.rows += rows
        self.report.bytes += (part.bytes - part.bytes_in_place) * rows // max(part.rows, 1)

    def _confirm(self, planned: PlannedPart, new: PartIndex, names: Names) -> PartIndex | None:
        """Return `new` if it is to be committed. Without --replace, no other rows may get in than the store had."""
        assert planned.replaces is not None and self.store.manifest is not None
        manifest = self.store.manifest
        old = self.store.parts[planned.replaces]
        if not have_same_rows(old, new, fields_but_labels(self._schema)) or not self._same_labels(
            old, new, names
        ):
            for source in planned.sources:
                self.report.failed[source.path] = (
                    "it, or another file of its part, now gives other rows or labels than the store had. "
                    "Pass --replace too, to take it as it is."
                )
            return None
        if planned.damaged:
            return new
        confirmed = replace(old, sources=new.sources)
        self.store.commit(manifest.schema, [confirmed], [old.path], manifest.complete, manifest.ingest)
        self.report.skipped += [source.path for source in planned.sources]
        self._confirmed += len(planned.sources)
        return None

    def _same_labels(self, old: PartIndex, new: PartIndex, names: Names) -> bool:
        if gives_no_labels(self.options):
            return True
        known = all(
            self._numbering.find(name) == i for i, name in labels_in(new, DEFAULT_LABELS, names).items()
        )
        return known and have_same_rows(old, new, [label_field(DEFAULT_LABELS)])

    def _finish(self) -> None:
        # Only a command that changes the store anyway, or may, notes where the sources lie now.
        is_changing = self.store.manifest and not self.store.manifest.complete
        if is_changing or (self.plan.replace and not self.report.failed):
            record_moves(self.store, self.plan)
        manifest = self.store.manifest
        if manifest and not self.store.parts and not manifest.retired:
            self.store.discard()
        elif manifest and not manifest.complete and self.plan.completes:
            self._schema = manifest.schema
            parts = self._in_final_numbering() if self.options.has_labels else []
            self._commit(True, parts, [part.path for part in parts])
        if manifest := self.store.manifest:
            self.report.version = manifest.version
            self.report.columns = list(manifest.schema.columns)
            self.report.classes = list(self._numbering.classes)
            if self.report.ingested and self.plan.appends:
                for name in self._other_label_sets(manifest.schema):
                    self.messages.note(
                        f"New rows have no label in {name!r}; `shardwin relabel --replace` gives them one."
                    )
                if names := listing(column.name for column in manifest.schema.added):
                    self.messages.note(f"New rows have no {names} until `shardwin add-columns` is run again.")

    def _in_final_numbering(self) -> list[PartIndex]:
        """The parts whose ids change, once a late label has shown the numbering so far to be wrong."""
        classes = self._numbering.classes
        parts = list(self.store.parts.values())
        seen = {name for part in parts for name in labels_in(part, DEFAULT_LABELS, classes).values()}
        seen |= {name for name in classes if name in self._label_rows}
        self._numbering = self._numbering.final(seen)
        renumbered = self._renumbered([(part, classes) for part in parts])
        return [new for new, old in zip(renumbered, parts, strict=True) if new is not old]

    def _renumbered(self, parts: Sequence[tuple[PartIndex, Names]]) -> list[PartIndex]:
        if not self.options.has_labels:
            return [part for part, _ in parts]
        schema = self._with_classes()
        version = self.store.next_version
        return renumbered(
            self.runner, self.store.storage, schema, version, DEFAULT_LABELS, parts, self._numbering
        )

    def _commit(
        self,
        complete: bool,
        parts: Sequence[PartIndex] = (),
        replaced: Sequence[str] = (),
        changed: Collection[str] = (),
    ) -> None:
        """`changed` are the joined series in which rows were replaced."""
        manifest = self.store.manifest
        state = self.plan.state(complete, manifest.ingest if manifest else {})
        new = Manifest(self.store.next_version, self._with_classes(), complete=complete, ingest=state)
        commit_with_changed_series(self.store, new, parts, replaced, changed, "had rows replaced")

    def _with_classes(self) -> Schema:
        if not self.options.has_labels:
            return self._schema
        sets = {labels.name: labels for labels in self._schema.label_sets}
        sets[DEFAULT_LABELS] = self._numbering.label_set(DEFAULT_LABELS)
        return replace(self._schema, label_sets=tuple(sets.values()))

    def _other_label_sets(self, schema: Schema) -> list[str]:
        """Return the label sets that `relabel` added, and to which this command gives no labels."""
        own = None if gives_no_labels(self.options) else DEFAULT_LABELS
        return [labels.name for labels in schema.label_sets if labels.name != own]

    def _each(
        self, sources: Sequence[SourceFile], look: Callable[..., T], *more: Any
    ) -> list[tuple[SourceFile, T]]:
        tasks = [partial(look, source, self.options, self._numbering, *more) for source in sources]
        return list(
            zip(sources, results_of(self.runner, "survey", tasks, files=[1] * len(tasks)), strict=True)
        )
