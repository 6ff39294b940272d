"""Arguments that cannot hold together are refused at construction, with the reason."""

import numpy as np
import pytest
import torch

import shardwin as sw
from shardwin import Balance, Label, Values, Window

X, ROWS = np.zeros((100, 2), np.float32), np.arange(100)
LABELLED = sw.from_arrays(X, np.repeat([3, 0, 1], [2, 88, 10]), columns=["a", "b"])
"""With windows of 4, classes 2 and 3 have none."""
BARE = sw.from_arrays(X)
SPOILT = sw.from_arrays(np.where(ROWS == 42, np.inf, 0), columns=["a"])


def make(corpus=LABELLED, window=4, batch_size=8, **options):
    return sw.WindowDataset(corpus, window, batch_size, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make(X), "sw.open or sw.from_arrays"),
        (lambda: make(window=0), "length must be a whole number"),
        (lambda: make(window=4.0), "length must be a whole number"),
        (lambda: make(window=101), "longest series has 100"),
        (lambda: make(window=Window(51, dilation=2)), "takes 101 rows"),
        (lambda: make(window=Window(100, target=Label(ahead=1))), "takes 101 rows with its target"),
        (lambda: make(batch_size=0), "batch_size"),
        (lambda: make(seed=-1), "seed"),
        (lambda: make(shuffle="no"), 'shuffle must be True, False, "once" or Shuffle'),
        (lambda: make(shuffle=16), 'shuffle must be True, False, "once" or Shuffle'),
        (lambda: make(shuffle=sw.Shuffle), 'shuffle must be True, False, "once" or Shuffle'),
        (lambda: sw.Shuffle(per_visit=0), 'per_visit must be a whole number.*"once"'),
        (lambda: sw.Shuffle(per_visit=2.5), 'per_visit must be a whole number.*"once"'),
        (lambda: sw.Shuffle(per_visit=True), 'per_visit must be a whole number.*"once"'),
        (lambda: make(memory="1kB"), "minimum is"),
        (lambda: make(transform=3), "transform must be a function"),
        (lambda: Window(4, stride=0), "stride"),
        (lambda: Window(4, layout="nchw"), "layout must be one of"),
        (lambda: Window(4, nan="fill"), "nan must be one of"),
        (lambda: Window(4, target="last"), "target must be a Label"),
        (lambda: Label("middle"), "at must be one of"),
        (lambda: Label(ahead=-1), "ahead"),
        (lambda: Values(ahead=1, steps=0), "steps"),
        (lambda: Values(0, ahead=1), "column's name"),
        (lambda: Values(0.5, ahead=1), "column's name"),
        (lambda: Values({"a", "b"}, ahead=1), "a list of them"),
        (lambda: make(BARE, Window(4, target=Label())), "no labels"),
        (lambda: make(sw.from_arrays(X, targets=ROWS)), r"Values\(ahead=0\)"),
        (lambda: make(window=Window(4, target=Values(ahead=1))), "no column to predict"),
        (
            lambda: make(window=Window(4, target=Values("z", ahead=1))),
            "names 'z', but the columns are 'a', 'b'",
        ),
        (lambda: make(window=Window(4, target=Values("a", ahead=0))), "allow_overlap"),
        (lambda: make(window=Window(4, target=Values("a", ahead=3, steps="each"))), "allow_overlap"),
        (
            lambda: make(
                sw.from_arrays(X, targets=ROWS, columns=["a", "target0"]),
                Window(4, target=Values("target0", ahead=1)),
            ),
            "both a feature and a stored target",
        ),
        (lambda: make(window=Window(4, max_gap=5)), "max_gap needs times"),
        (lambda: make(sw.from_arrays(X, time=ROWS), Window(4, max_gap="5s")), "plain numbers"),
        (lambda: make(sw.from_arrays(X, time=ROWS.astype("M8[s]")), Window(4, max_gap=5)), "timedelta"),
        (lambda: make(sw.from_arrays(X, time=ROWS), Window(4, max_gap=0.5)), "Raise max_gap"),
        (
            lambda: make(SPOILT),
            "4 windows hold a NaN or an infinity. One is in series '0', row 42, column 'a'",
        ),
        (
            lambda: make(SPOILT, Window(90, nan="drop")),
            "No window is usable: 11 hold a NaN.*shorter window.$",
        ),
        (
            lambda: make(sw.from_arrays(X, np.where(ROWS < 3, 0, np.nan))),
            "No window is usable: 97 have no label",
        ),
        (lambda: make(SPOILT, Window(4, nan="mask")), "info=True"),
        (
            lambda: make(sw.from_arrays(X, mask=np.ones((100, 3))), Window(4, nan="mask"), info=True),
            "3 columns",
        ),
        (lambda: make(sw.from_arrays(X, np.full(100, np.nan))), "97 have no label"),
        (lambda: make(dtype=torch.int32), "cannot hold the float32 features"),
        (lambda: make(sw.from_arrays(ROWS), dtype=torch.int16), "cannot hold the int64 features"),
        (lambda: make(sw.from_arrays(ROWS), dtype=torch.int64, normalize=BARE.stats()), "the scaled int64"),
        (lambda: make(dtype=torch.complex64), "dtype must be one of"),
        (lambda: make(dtype="half precision"), "dtype must be a torch dtype"),
        (lambda: make(BARE, balance="equal"), "balance needs classes"),
        (lambda: make(balance={0: 1, 1: 1}), r"Balance\(ratio=, keep=\)"),
        (lambda: Balance({0: 1}, {0: 1}), "not both"),
        (lambda: Balance(np.array([4, 1])), "ratio must map labels"),
        (lambda: Balance(keep="equal"), "keep must map labels"),
        (lambda: Balance(keep={0: -1}), "keep must map labels"),
        (lambda: Balance(keep={0: np.nan}), "keep must map labels"),
        (lambda: Balance("equal", read_fraction=0), "above 0 and at most 1"),
        (lambda: Balance(read_fraction=0.5), "needs ratio or keep"),
        (lambda: make(balance=Balance(keep={"0": 0.5})), "names '0', but the classes are 0, 1, 2, 3"),
        (lambda: make(balance=Balance({0: 1})), "lacks 1"),
        (lambda: make(balance=Balance({0: 1, 1: 1, 3: 1})), "3, of which there is no window"),
        (lambda: make(balance=Balance({0: 1000, 1: 1})), "less than one window"),
        (lambda: make(balance=Balance(keep={0: 0, 1: 0})), "keeps 0 of 97"),
        (lambda: make(balance=Balance(keep={1: 2}), shuffle=False), "keep cannot be above 1"),
        (lambda: BARE.stats().save("/no/such/folder/stats.json"), "Cannot save statistics"),
        (lambda: sw.Stats.load(__file__), "Stats.save wrote"),
    ],
)
def test_the_reason_is_given(call, message):
    with pytest.raises(sw.ShardwinError, match=message):
        call()


def test_a_target_column_that_x_does_not_show_is_no_overlap():
    corpus = sw.from_arrays(np.c_[ROWS, -ROWS], columns=["a", "b"])
    x, y = make(corpus.select(columns="a"), Window(2, target=Values("b", ahead=0))).lookup(0, 5)
    assert (x.tolist(), y.tolist()) == ([[5], [6]], [-6])
    x, y = make(corpus, Window(2, dilation=2, target=Values("a", ahead=1, steps="each"))).lookup(0, 5)
    assert (x[:, 0].tolist(), y[:, 0].tolist()) == ([5, 7], [6, 8])
