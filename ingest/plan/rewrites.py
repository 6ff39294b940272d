"""Which parts are written again, and which of their sources are read for that. The others' rows are copied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwin.ingest.discover import SourceFile, exists
from shardwin.ingest.options import Options
from shardwin.ingest.plan.catalog import Catalog, KnownSources, PlannedPart
from shardwin.ingest.plan.records import is_lost
from shardwin.ingest.report import IngestReport
from shardwin.ingest.upkeep.verify import damaged_parts
from shardwin.io.tasks import Runner
from shardwin.store.audit import audit_part
from shardwin.store.index import PartIndex
from shardwin.store.write.writer import StoreWriter


@dataclass
class Rewrites:
    """The choice of parts to write again.

    `sources` has all sources of the store by name, and `known` are those that the command names.
    """

    store: StoreWriter
    catalog: Catalog
    sources: Mapping[str, SourceFile]
    known: KnownSources
    options: Options
    replace: bool
    repair: bool

    def __post_init__(self) -> None:
        self._altered: set[str] = set()

    def plan(self, runner: Runner, report: IngestReport, show_bar: bool) -> list[PlannedPart]:
        """The sources that keep a part from being written go in `report`."""
        wanted = {*self.known.unconfirmed, *(self.known.changed if self.replace else ())}
        holding = wanted | set(self.known.stored if self.repair else ())
        # Only its checksums show every change of a source that is read in place.
        in_place = holding | set(self.known.stored if self.replace else ())
        parts = [
            part
            for part in self.store.parts.values()
            if (in_place if part.links else holding).intersection(_names(part))
        ]
        # Rows are copied only from a part that has been checked, or damage would get a sound checksum.
        suspects = [part for part in parts if not self.replace or not wanted.issuperset(_names(part))]
        damaged = self._damaged(suspects, runner, show_bar)
        wanted |= self._altered.intersection(self.known.stored if self.replace else ())
        planned = []
        for part in parts:
            names = wanted.intersection(_names(part))
            holds_others_up = (names or self.repair) and (self._altered - wanted).intersection(_names(part))
            if part.path in damaged or holds_others_up:
                failures = self._obstacles(part, names)
                report.failed |= failures
                names = set() if failures else names | {n for n in _names(part) if not self._why_not(n)}
            if names:
                sources = tuple(self.sources[name] for name in _names(part) if name in names)
                planned.append(
                    PlannedPart(part.order, sources, part.path, not self.replace, part.path in damaged)
                )
        return planned

    def _damaged(self, parts: Sequence[PartIndex], runner: Runner, show_bar: bool) -> set[str]:
        """The paths of those whose damage is in their own rows. Any other is mended on the way, or is in a source."""
        if not parts or not self.store.manifest:
            return set()
        damaged = set()
        for part, found in damaged_parts(
            runner, self.store.storage, self.store.manifest.schema, parts, show_bar
        ):
            self._altered |= {_names(part)[each.source] for each in found if each.source is not None}
            if self.store.restore(each for each in found if each.source is None):
                damaged.add(part.path)
        return damaged

    def _obstacles(self, part: PartIndex, wanted: set[str]) -> dict[str, str]:
        """Return, by path, the sources of a damaged part that can be neither read nor copied, and those they hold up.

        A repair must not quietly take in other rows than the part had.
        """
        reasons = {
            name: reason for name in _names(part) if name not in wanted and (reason := self._why_not(name))
        }
        if len(reasons) < len(part.sources):
            reasons = {name: reason for name, reason in reasons.items() if not self._can_copy(part, name)}
        failures = {
            self.sources[name].path: f"its part is damaged, and {why}" for name, why in reasons.items()
        }
        for name in wanted if failures else ():
            blocker = self.sources[next(iter(reasons))].path
            failures[self.sources[name].path] = f"it shares a damaged part with {blocker}. See to that first."
        return failures

    def _why_not(self, name: str) -> str | None:
        """Say why a file may not give the rows that the store has of it, or return None."""
        source = self.sources[name]
        if not exists(source.path):
            return (
                "it is gone. Put it back, or name its new path too. If it is gone for good, `shardwin remove` it, "
                "in one command with any changed source of its part."
            )
        if is_lost(self.catalog.records[name]):
            return "the store's record of it was lost. Name it too."
        change = self.catalog.change_of(source, self.options)
        if name in self._altered:
            change = change or "it has changed since it was ingested."
        return change and f"{change} Name it and pass --replace to take it as it is."

    def _can_copy(self, part: PartIndex, name: str) -> bool:
        """Whether a source's rows in a damaged part are sound, which only checksum tables can show."""
        assert self.store.manifest is not None
        schema = self.store.manifest.schema
        if not schema.has_tables:
            return False
        found = audit_part(self.store.storage, schema, part, lambda size: None, [part.source_rows()[name]])
        return all(damage.content is not None for damage in found)


def _names(part: PartIndex) -> list[str]:
    return [record["name"] for record in part.sources]
