"""A state that format 1 wrote. Users have such states, so nothing in this file may be updated to fit the code.

The epoch ran on 3 ranks with 2 workers each, then on 2 ranks with all rows in memory, then on one small rank.
"""

import hashlib
import json

import numpy as np
import pytest

import shardwin as sw
from tests.runs import RESIDENT, plain, windows
from tests.stores import positions, write_store

STATE = json.loads("""
{
 "shardwin_state": 1,
 "epoch": 2,
 "version": 1,
 "group_chunks": 1,
 "legs": [
  {
   "ranks": 3,
   "workers": 2,
   "batch_size": 16,
   "drop_last": false,
   "lanes": 4,
   "done": 7
  },
  {
   "ranks": 2,
   "workers": 1,
   "batch_size": 25,
   "drop_last": false,
   "lanes": 0,
   "done": 5
  },
  {
   "ranks": 1,
   "workers": 1,
   "batch_size": 10,
   "drop_last": false,
   "lanes": 15,
   "done": 13
  }
 ],
 "identity": {
  "data": "7500 rows, e10caa8f7ed2",
  "view": "7500 rows of 3 series, 22a8bee049c3",
  "columns": "32, a77b4db8b7b1",
  "window length": 12,
  "window stride": 1,
  "window dilation": 1,
  "window target": {
   "kind": "Label",
   "at": "last",
   "ahead": 0,
   "name": null
  },
  "window layout": "time",
  "window max_gap": null,
  "window nan": "error",
  "balance": "1748 windows, ceac1db03182",
  "read_fraction": 0.5,
  "shuffle": true,
  "seed": 3
 }
}
""")


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("store"))


def make_corpus(path):
    """Without a random generator, whose stream could change."""
    rows = np.arange(2500)
    labels = [
        np.select([(rows + 97 * i) % 410 < 45, rows % (500 + i) < 30], [1, 2]).astype("i4") for i in range(3)
    ]
    x = [positions(i, len(rows), 32) for i in range(3)]
    return sw.open(write_store(path, x, labels, chunk_rows=32, codec="none"))


def make(corpus, batch_size=10, memory="300kB", **options):
    balance = sw.Balance(keep={0: 0.05, 2: 1.5}, read_fraction=0.5)
    return sw.WindowDataset(
        corpus, 12, batch_size, balance=balance, seed=3, memory=memory, info=True, **options
    )


def digest(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


@pytest.mark.parametrize("options", [{"batch_size": 33, "memory": RESIDENT}, {"memory": "500kB"}])
def test_the_same_windows_remain_under_any_settings(corpus, options):
    data = make(corpus, **options)
    data.load_state_dict(STATE)
    assert data.state_dict()["legs"] == [list(leg.values()) for leg in STATE["legs"]]
    rest = windows(plain(data))
    assert (len(rest), digest(rest)) == (1032, "74ae2dfc9a69b9ef")


def test_the_same_settings_go_on_in_the_same_order(corpus):
    """This also fails if `memory` is spent otherwise, which changes the order of every user's run."""
    data = make(corpus, shuffle="once")
    data.load_state_dict(STATE)
    rest, next_epoch = ([keys for keys, _ in plain(data)] for _ in range(2))
    assert rest[0][:4] == [(0, 1049), (2, 1518), (0, 2383), (0, 1241)]
    assert (digest(rest), digest(next_epoch)) == ("5704253aab70e7f1", "ad391cc185d1b396")
