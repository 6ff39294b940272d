"""Comparing the sources that are read in place with their checksums."""

from collections.abc import Callable, Sequence

from shardwin.storage.protocol import MISSING, unreadable
from shardwin.store.checksum_table import BAD_TABLE, BadTable, table_file
from shardwin.store.damage import Damage, DamagedFileError
from shardwin.store.file_checksums import FileChecksums
from shardwin.store.linked_array import CHANGED, GONE, LinkedArray, LinkedFile, unreadable_source
from shardwin.store.scratch import scratch


def audit_links(
    array: LinkedArray, advance: Callable[[float], None], spans: Sequence[tuple[int, int]] | None
) -> list[Damage]:
    """Every byte of each source is compared: of all, or of those with some of these `spans` of the part's rows."""
    wanted = {file.number for span in spans or [(0, array.rows)] for file, *_ in array.stretches(*span)}
    found = []
    entries = []
    for file in (array.files[number] for number in sorted(wanted)):
        try:
            entries.append(_entries_of(file, array.spec.chunk_rows, advance))
        except DamagedFileError as error:
            found.append(error.damage)
    try:
        array.table.read_all()
    except BadTable:
        is_known = len(entries) == len(array.files)
        content = table_file(b"".join(entries), array.table.digest) if is_known else None
        found.append(Damage(array.table.key, BAD_TABLE, content))
    except OSError as error:
        raise unreadable(array.storage, array.table.key, error) from error
    return found


def _entries_of(file: LinkedFile, chunk_rows: int, advance: Callable[[float], None]) -> bytes:
    def read(offset: int, size: int) -> memoryview:
        data = scratch(size)
        if file.storage.read_into(file.key, offset, [data]) < size:
            raise file.error(CHANGED)
        advance(size)
        return data

    try:
        if problem := file.problem_with_size():
            raise file.error(problem)
        checksum, entries = FileChecksums(file.link, chunk_rows, read).finish()
    except MISSING:
        raise file.error(GONE) from None
    except OSError as error:
        raise unreadable_source(file.url, error) from error
    if checksum != file.link.checksum:
        raise file.error(CHANGED)
    return entries
