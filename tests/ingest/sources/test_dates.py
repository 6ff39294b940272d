"""Dates in other spellings than ISO 8601."""

import numpy as np
import pyarrow as pa
import pytest

from shardwin.ingest.sources.dates import DateParser
from shardwin.ingest.sources.table import CellError


def parsed(text):
    cells = pa.array([text])
    return DateParser(None, lambda: [cells]).parse(cells)[0].view("M8[ns]")[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Sept. 3, 2024", "2024-09-03"),
        ("Tues 3. Febr 68", "2068-02-03"),
        ("3-MAY-69", "1969-05-03"),
        ("1/Feb/2024", "2024-02-01"),
        ("2024.3.1", "2024-03-01"),
        ("20240301 1:05 pm", "2024-03-01T13:05"),
        ("3/3/24", "2024-03-03"),
        ("\uff12\uff10\uff12\uff14/\uff10\uff13/\uff10\uff11", "2024-03-01"),
    ],
)
def test_spellings(text, expected):
    assert parsed(text) == np.datetime64(expected)


@pytest.mark.parametrize(
    "text", ["01-02-03", "05/Mar/13", "1 Mar", "Mar 2024", "1 marraskuu 2024", "1 2 2024"]
)
def test_nothing_is_guessed_or_filled_in(text):
    with pytest.raises(CellError, match="not a date"):
        parsed(text)
