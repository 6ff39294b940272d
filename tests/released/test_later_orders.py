"""States mean the windows that these orders give, so what they give must never change."""

from pathlib import Path

import pytest

import shardwin as sw
from tests.released import programs

SHUFFLES = {"global": "global", "revisits": sw.Shuffle(per_visit=5)}
DIGESTS = {
    "global": "99484d 99484d 99484d 663d7b 663d7b 663d7b 111598 111598 111598 a111de d4ba5e cc62c8",
    "revisits": "ac5029 ea1101 90d68e fc058a ef86e7 fb9d7b 02efb3 c2b9ce 88d8c1 f9e4ad 992b17 196508",
}


def digests(shuffle):
    corpus = sw.open(Path(__file__).parent / "e477045" / "store")
    found = [
        programs.digest(programs.dataset(corpus, shuffle=shuffle, memory=memory, **programs.DATASETS[name]))
        for name in ("equal", "thinned and repeated", "forecast")
        for memory in ("200kB", programs.OUT_OF_CORE, programs.RESIDENT)
    ]
    state = programs.interrupted(corpus, "moved into memory", shuffle)
    return " ".join(
        each[:6] for each in (*found, *programs.resumed(corpus, "moved into memory", shuffle, state))
    )


@pytest.mark.parametrize("name", SHUFFLES)
@pytest.mark.usefixtures("whole_visits")
def test_an_order_stays_as_it_is(name):
    assert digests(SHUFFLES[name]) == DIGESTS[name]
