"""The reprs of a corpus and a dataset."""

from xml.etree import ElementTree

import numpy as np

import shardwin as sw

MARKUP = "<script>alert('&')</script>"


def rows_of(thing):
    root = ElementTree.fromstring(thing._repr_html_())
    assert {element.tag for element in root.iter()} == {"div", "b", "table", "tr", "th", "td"}
    return [[cell.text for cell in row] for row in root.iter("tr")]


def test_a_corpus_and_a_dataset_show_their_counts_and_names_as_text():
    labels = np.array([MARKUP] * 500 + ["rest"] * 1500)
    corpus = sw.from_arrays(np.zeros((2000, 2), np.float32), labels=labels, columns=[MARKUP, "b"])
    assert "2,000 rows x 2 columns in 1 series" in repr(corpus)
    assert rows_of(corpus)[-2:] == [[repr(MARKUP), "500", "25.00%"], ["'rest'", "1,500", "75.00%"]]
    assert ["columns", f"2 of float32: {MARKUP!r}, 'b'"] in rows_of(corpus)
    data = sw.WindowDataset(corpus, 11, 32, balance="equal")
    assert "980 of 1,990 windows (11, 2)" in repr(data)
    assert rows_of(data)[-2:] == [
        [repr(MARKUP), "490", "490", "50.00%"],
        ["'rest'", "1,500", "490", "50.00%"],
    ]


def test_no_labels_and_many():
    x = np.zeros((500, 2), np.float32)
    for thing in (bare := sw.from_arrays(x), sw.WindowDataset(bare, 4, 8)):
        assert len(rows_of(thing)) == 4
    rows = rows_of(sw.from_arrays(x, labels=np.arange(500)))
    assert len(rows) == 4 + 1 + 21 and rows[-1] == ["..."] * 3
