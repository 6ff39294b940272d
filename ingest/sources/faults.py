"""What can be wrong with a source, and whose fault an exception is."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from shardwin.errors import ShardwinError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_TOO_BUSY = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class SourceError(Exception):
    """What is wrong with one source. Whoever catches it adds the file's name."""


class CellError(SourceError):
    """A bad value. `row` counts in the batch, and `column` among those asked for."""

    def __init__(self, row: int, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.row = int(row)
        self.column = int(column)


@contextmanager
def explaining_the_system() -> Iterator[None]:
    """For a block that uses a source. Any other exception is no news about the file, and passes."""
    try:
        yield
    except MemoryError as error:
        raise SourceError(
            "memory ran out while it was read. Pass fewer --threads, or split the file."
        ) from error
    except OSError as error:
        reason = error.strerror or error
        if error.errno in _NO_ROOM:
            folder = tempfile.gettempdir()
            raise SourceError(f"it needs room in {folder} ({reason}). Make some, or set TMPDIR.") from error
        remedy = "Pass fewer --threads" if error.errno in _TOO_BUSY else "Check or copy it again"
        raise SourceError(f"it cannot be read ({reason}). {remedy}.") from error


@contextmanager
def blaming_the_file() -> Iterator[None]:
    """For a block that only parses a source, since the parsers of damaged files raise all kinds."""
    try:
        with explaining_the_system():
            yield
    except (SourceError, ShardwinError, Warning):
        raise
    except ImportError as error:
        raise SourceError(
            f"the library that reads it does not load ({error}). Install that again."
        ) from error
    except NotImplementedError as error:
        raise SourceError(
            f"it uses what its library cannot read ({error}). Pass a --reader for it."
        ) from error
    except Exception as error:
        problem = f"{type(error).__name__}: {str(error)[:200]}"
        raise SourceError(f"it is damaged or cut short ({problem}). Copy or save it again.") from error


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """For the import of a format's library."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SourceError(f"reading it needs {error.name}: pip install 'shardwin[{extra}]'.") from None
