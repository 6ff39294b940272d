"""Which source of the store a file is, also after its folder was moved or copied.

A file is a known source if it has that source's path; or its file name and contents; or its file name, in a folder
whose other files show that it is the source's folder at a new path; or its size, modification time and
contents, while the source's own path no longer has those. A file name alone shows nothing: each day's
folder may have a data.csv.
"""

import posixpath
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import islice

from shardwin.errors import listing
from shardwin.ingest.discover import SourceFile, describe, exists, stamp
from shardwin.ingest.options import Options
from shardwin.ingest.plan.records import Contents, Record, is_lost
from shardwin.ingest.sources.paths import path_values
from shardwin.ingest.sources.urls import locate

_WITNESSES = 16

Move = tuple[str, str]
"""A folder's old path and its new one."""


class Matches:
    """Which files are sources of the store.

    `records` has the known files by path, and `copies` are the paths of files that repeat one of those.

    `outside` are the paths that do not lie in the folder of the store's first sources. `replace` says that the
    user means to replace something.
    """

    def __init__(
        self,
        records: Iterable[Record],
        sources: Sequence[SourceFile],
        outside: Collection[str],
        contents: Contents,
        options: Options,
        replace: bool,
    ) -> None:
        self.records: dict[str, Record] = {}
        self.copies: set[str] = set()
        self.warnings: list[str] = []
        self.is_gone = cache(lambda path: not exists(locate(path, options.storage_options)))
        self._contents = contents
        self._options = options
        self._by_path = {record["path"]: record for record in records}
        self._by_name = {record["name"]: record for record in self._by_path.values()}
        self._paths = sorted(self._by_path)
        self._claimed: dict[str, SourceFile] = {}
        self._moves: dict[Move, None] = {}
        self._is_move = cache(self._has_moved)
        self._is_root = cache(self._has_the_names)
        for source in sources:
            if record := self._by_path.get(source.path):
                self._claim(source, record)
        self._match_lost(self._unmatched(sources))
        self._match_contents(self._unmatched(sources), outside)
        self._match_renamed(self._unmatched(sources), not replace or options.join_series)
        self._match_places(self._unmatched(sources), replace)

    def place_of(self, record: Record) -> str:
        """Return where a source that the command does not name is likely to be now."""
        path: str = record["path"]
        moved = (new + path[len(old) :] for old, new in self._moves if path.startswith(f"{old}/"))
        return next((place for place in moved if self.is_gone(path) and not self.is_gone(place)), path)

    def _match_lost(self, sources: Sequence[SourceFile]) -> None:
        """Match the sources of which only the name is known. Their rows are compared later."""
        lost = {record["name"]: record for record in self._by_path.values() if is_lost(record)}
        for source in sources if lost else ():
            names = [tail for tail in _tails(source.path) if tail in lost and tail not in self._claimed]
            if names:
                self._claim(source, lost[names[0]])

    def _match_contents(self, sources: Sequence[SourceFile], outside: Collection[str]) -> None:
        """Match files by their contents.

        Where several records fit one, take that whose path ends most like the file's.
        """
        sizes = {(posixpath.basename(r["path"]), r["size"]) for r in self._by_path.values()}
        alike = [source for source in sources if (posixpath.basename(source.path), source.size) in sizes]
        by_tail: dict[tuple[str, int | None], list[Record]] = defaultdict(list)
        for record in self._by_path.values() if alike else ():
            for tail in _tails(record["path"]):
                by_tail[tail, record["digest"]].append(record)
        pairs = [(tail, source) for source in alike for tail in _tails(source.path)]
        for tail, source in sorted(pairs, key=lambda pair: -pair[0].count("/")):
            for record in by_tail.get((tail, self._contents.digest(source)), ()):
                if source.path in self.records or source.path in self.copies:
                    break
                self._try_contents(source, record, source.path in outside)

    def _try_contents(self, source: SourceFile, record: Record, outside: bool) -> None:
        """Twins in two subfolders of one corpus have different names, and are different sources."""
        named_alike = source.path.endswith(f"/{record['name']}")
        if first := self._claimed.get(record["name"]):
            if outside and named_alike and self._fits(source, record) and self._contents.same(first, record):
                self.copies.add(source.path)
        elif (outside or named_alike or self.is_gone(record["path"])) and self._fits(source, record):
            self._claim(source, record)
            self._moves[_move(record["path"], source.path)] = None

    def _match_renamed(self, sources: Sequence[SourceFile], may_rotate: bool) -> None:
        """Match files that were renamed. With `may_rotate`, a file that has taken the old name is a new source."""
        by_stamp: dict[tuple[int, int], list[Record]] = defaultdict(list)
        for record in self._by_path.values() if sources else ():
            by_stamp[record["size"], record["modified"]].append(record)
        candidates = cache(lambda own: self._that_have_left(by_stamp[own]))
        waiting = list(sources)
        for source in waiting:
            by_digest = candidates((source.size, source.modified))
            for record in by_digest.get(self._contents.digest(source), ()) if by_digest else ():
                holder = self._claimed.get(record["name"])
                if holder and (holder.path != record["path"] or not may_rotate):
                    continue
                if self._fits(source, record):
                    if holder:
                        del self.records[holder.path]
                        waiting.append(holder)
                    self._claim(source, record)
                    break

    def _that_have_left(self, records: Sequence[Record]) -> dict[int | None, list[Record]]:
        """Return, by their digests, those of the sources whose path now has no file or another."""
        found: dict[int | None, list[Record]] = defaultdict(list)
        for record in records:
            holder = self._claimed.get(record["name"])
            if holder and holder.path == record["path"]:
                there = holder.size, holder.modified
            else:
                there = stamp(locate(record["path"], self._options.storage_options))
            if there != (record["size"], record["modified"]):
                found[record["digest"]].append(record)
        return found

    def _match_places(self, sources: Sequence[SourceFile], replace: bool) -> None:
        by_tail: dict[str, list[Record]] = defaultdict(list)
        for record in self._by_path.values() if sources else ():
            for tail in _tails(record["path"]):
                by_tail[tail].append(record)
        doubtful = []
        for source in sources:
            nearest = next((by_tail[tail] for tail in _tails(source.path) if tail in by_tail), [])
            only = nearest[0] if len(nearest) == 1 else None
            if not nearest or self._try_moves(source, [_move(only["path"], source.path)] if only else []):
                continue
            if only and source.path.endswith(f"/{only['name']}"):
                doubtful.append((source, only))
        self._settle([(s, r) for s, r in doubtful if self._is_free(r) and self.is_gone(r["path"])], replace)

    def _try_moves(self, source: SourceFile, guessed: Sequence[Move]) -> bool:
        for old, new in [*self._moves, *guessed]:
            inside = source.path.startswith(f"{new}/")
            record = self._by_path.get(old + source.path[len(new) :]) if inside else None
            if record and self._is_free(record) and self._is_move((old, new)):
                self._claim(source, record)
                self._moves[old, new] = None
                return True
        for name in _tails(source.path):
            record = self._by_name.get(name)
            if record and self._is_free(record) and self._is_root(source.path.removesuffix(f"/{name}")):
                self._claim(source, record)
                return True
        return False

    def _settle(self, doubtful: Sequence[tuple[SourceFile, Record]], replace: bool) -> None:
        """Decide about files that have the name of a source that is gone, and nothing else in common with it."""
        if not doubtful:
            return
        files = listing((source.path for source, _ in doubtful), 4)
        earlier = listing((record["path"] for _, record in doubtful), 4)
        if replace:
            for source, record in doubtful:
                if self._is_free(record):
                    self._claim(source, record)
            self.warnings.append(
                f"{files} replaced {earlier}, which had that name and is gone. Without --replace, a file in a new "
                "folder is added."
            )
        else:
            self.warnings.append(
                f"{files} was added beside {earlier}, which had that name and is gone. With --replace, a file in a "
                "new folder takes the place of such a source."
            )

    def _has_moved(self, move: Move) -> bool:
        old, new = move
        inside = self._paths[bisect_left(self._paths, f"{old}/") : bisect_left(self._paths, f"{old}0")]
        return self._mostly_same([(self._by_path[path], new + path[len(old) :]) for path in _some(inside)])

    def _has_the_names(self, folder: str) -> bool:
        """Whether a folder has the names of the store's sources, which were last seen in several copies of theirs."""
        return self._mostly_same(
            [(self._by_name[name], f"{folder}/{name}") for name in _some([*self._by_name])]
        )

    def _mostly_same(self, witnesses: Sequence[tuple[Record, str]]) -> bool:
        """Whether, of some sources that have a file at these paths, half or more are the same there."""
        there = (
            (record, place)
            for record, place in witnesses
            if self._by_path.get(place, record) is record and not self.is_gone(place)
        )
        verdicts = [
            self._fits(describe(place, "", (), self._options), r) for r, place in islice(there, _WITNESSES)
        ]
        return any(verdicts) and 2 * sum(verdicts) >= len(verdicts)

    def _fits(self, source: SourceFile, record: Record) -> bool:
        """Whether a file may be that source.

        Where a folder's name is an id or a label, another folder means other rows.
        """
        same_values = path_values(source.path, self._options) == path_values(record["path"], self._options)
        return same_values and self._contents.same(source, record) is not False

    def _is_free(self, record: Record) -> bool:
        return record["name"] not in self._claimed

    def _claim(self, source: SourceFile, record: Record) -> None:
        self.records[source.path] = record
        self._claimed[record["name"]] = source

    def _unmatched(self, sources: Sequence[SourceFile]) -> list[SourceFile]:
        return [each for each in sources if each.path not in self.records and each.path not in self.copies]


def _some(items: Sequence[str]) -> Sequence[str]:
    return items[:: max(len(items) // (8 * _WITNESSES), 1)]


def _tails(path: str) -> list[str]:
    """The path's ends, longest first: "a/b/c", "b/c" and "c"."""
    pieces = path.split("/")
    return ["/".join(pieces[first:]) for first in range(1, len(pieces))]


def _move(old: str, new: str) -> Move:
    """Return what is left of two paths without their common end."""
    tail = next(tail for tail in _tails(old) if new.endswith(f"/{tail}"))
    return old[: -len(tail) - 1], new[: -len(tail) - 1]
