"""Each example of a sampler trains a model that needs what the sampler gives."""

from tests.test_examples import figures, run  # noqa: F401


def test_ranking(run):  # noqa: F811
    assert figures("rank correlation #", run("ranking.py"))[0] > 0.45


def test_stateful_rnn(run):  # noqa: F811
    carried, single = figures("accuracy #", run("stateful_rnn.py"))
    assert carried > 0.85 and single < 0.7


def test_jittered_events(run):  # noqa: F811
    jittered, plain = figures("accuracy #", run("jittered_events.py"))
    assert jittered > 0.9 and plain < 0.8


def test_positive_pairs(run):  # noqa: F811
    before, after = figures("accuracy #", run("positive_pairs.py"))
    assert before < 0.7 and after > 0.9
