"""How a pass or a command stands, and the text that the dashboard is sent of it."""

from shardwin.errors import printable

_MOST_CHARACTERS = 300


def failure_text(error: BaseException | None) -> str:
    """Return an error as one short line. That is empty for no error, and for a generator that its caller has closed."""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    words = " ".join(str(error).split())
    return shortened(f"{type(error).__name__}: {words}".removesuffix(": "))


def shortened(text: str) -> str:
    """Return the text shortened and escaped, since Dask cannot send a file name that is not valid Unicode."""
    return printable(text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 1] + "…")


def state_of(error: str, finished: bool, ended: bool) -> str:
    """Return the word for the state of a pass. One that has `ended` without having `finished` was "stopped"."""
    if error:
        return "failed"
    if finished:
        return "finished"
    return "stopped" if ended else "running"
