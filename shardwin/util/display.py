"""Showing things to people: tables for notebooks and terminals, and the optional packages that draw."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib.util import find_spec
from itertools import islice

from shardwin.errors import ShardwinError, printable

_SHOWN_ROWS = 20


def html_card(
    title: str, facts: Mapping[str, object], header: Sequence[str] = (), rows: Iterable[Sequence[object]] = ()
) -> str:
    """A title, some facts by name, and a table if there are `rows`."""
    html = f"<b>{_text(title)}</b>" + _table(
        _cell("th", name, "left") + _cell("td", fact, "left") for name, fact in facts.items()
    )
    if shown := list(islice(rows, _SHOWN_ROWS + 1)):
        shown[_SHOWN_ROWS:] = [["..."] * len(header)] * (len(shown) > _SHOWN_ROWS)
        lines = [("th", header), *(("td", row) for row in shown)]
        html += _table("".join(_cell(tag, value, "right") for value in row) for tag, row in lines)
    # The classes keep Jupyter from typesetting what stands between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def _table(rows: Iterable[str]) -> str:
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _cell(tag: str, value: object, side: str) -> str:
    return f'<{tag} style="text-align:{side}">{_text(value)}</{tag}>'


def _text(value: object) -> str:
    return escape(printable(f"{value:,}" if isinstance(value, int) else value))


def table_lines(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Indented, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for label, *cells in table:
        yield (f"    {label:<{widths[0]}}  " + "  ".join(map(str.rjust, cells, widths[1:]))).rstrip()


def plain_text(value: object, most: int) -> str:
    """Return text for a picture: at most `most` characters, and no dollar sign that matplotlib takes for a formula."""
    text = printable(value)
    if len(text) > most:
        text = f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"
    return text.replace("$", r"\$")


def require(purpose: str, extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ShardwinError(f"{purpose} needs {' and '.join(missing)}: pip install 'shardwin[{extra}]'.")
