"""How a pass or a command has ended, in the words of the dashboard."""

from shardwin.errors import printable

_ERROR_CHARACTERS = 300


def failure_text(error: BaseException | None) -> str:
    """In one short line. It is empty for no error, and for a generator that its caller has closed."""
    if error is None or isinstance(error, GeneratorExit):
        return ""
    words = " ".join(str(error).split())
    return shortened(f"{type(error).__name__}: {words}".removesuffix(": "))


def shortened(text: str) -> str:
    return printable(text if len(text) <= _ERROR_CHARACTERS else text[: _ERROR_CHARACTERS - 1] + "…")


def state_of(error: str, finished: bool, ended: bool) -> str:
    """What has `ended` without having `finished` was "stopped" by its caller."""
    if error:
        return "failed"
    if finished:
        return "finished"
    return "stopped" if ended else "running"
