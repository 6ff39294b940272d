"""From samples to curves and to the page's words, on a clock that the test sets."""

import pytest
from bokeh.document import Document

from shardwin.monitor.dashboard import tables
from shardwin.monitor.dashboard import tables as wording
from shardwin.monitor.dashboard.history import History
from shardwin.monitor.dashboard.page import Page
from tests.monitor.dashboard.samples import command_sample, dataset_sample


def history_of(samples):
    history = History()
    for when, sample in samples.items():
        history.add(when, sample)
    return history


def train(history):
    return history.names["dataset", "train"]


def lines(history):
    """Each segment's two times, and the windows/s at its end."""
    return [
        (s.before["time"], s.after["time"], s.after["windows_per_second"]) for s in train(history).segments
    ]


def steady(seconds, batches, **figures):
    return dataset_sample(seconds=seconds, batches=batches, windows=10 * batches, **figures)


def test_rates_are_those_since_the_last_point_of_the_same_pass():
    history = history_of(
        {
            100: dataset_sample(seconds=2, bytes_read=8e6, windows=100, wait_seconds=2),
            101: dataset_sample(seconds=2.01, bytes_read=9e6, windows=110, wait_seconds=2),
            102: dataset_sample(seconds=4, bytes_read=10e6, windows=500, wait_seconds=2.5),
            103: dataset_sample(seconds=3, bytes_read=9e6, windows=300, wait_seconds=2),
            110: dataset_sample(began=5, seconds=1, windows=30),
        }
    )
    assert lines(history) == [(0, 2, 50), (2, 4, 200), (11, 12, 30)]
    rates = [(s.after["read_mb_per_second"], s.after["wait_share"]) for s in train(history).segments]
    assert rates == [(4, 1), (1, 0.25), (0, 0)]


def test_a_pause_within_a_pass_is_a_gap():
    paused = dict.fromkeys(range(3, 30), steady(2, 200))
    history = history_of(
        {1: steady(1, 100), 2: steady(2, 200), **paused, 30: steady(30, 250), 31: steady(31, 350)}
    )
    assert lines(history) == [(0, 1, 1000), (1, 2, 1000), (30, 31, 1000)]


def test_slow_steps_are_no_pause():
    history = history_of({when: steady(when // 5 * 5, when // 5) for when in range(10, 21)})
    assert lines(history) == [(0, 10, 2), (10, 15, 2), (15, 20, 2)]


def test_a_short_pass_is_drawn_and_a_moment_of_a_long_one_is_not():
    history = history_of({1: steady(0.125, 1, state="finished"), 2: steady(0.125, 1, began=1)})
    assert lines(history) == [(0, 0.125, 80)]


def test_the_row_of_a_name_follows_the_dataset_in_use():
    history = history_of({1: steady(1, 5), 2: steady(1, 7, source="b"), 3: steady(1, 5)})
    (row,) = train(history).rows.values()
    assert row.latest["source"] == "b"
    history.add(4, steady(4, 6))
    history.add(5, steady(1, 7, source="b", state="stopped"))
    assert (row.latest["source"], row.running) == ("a", True)


def test_the_end_of_a_pass_is_not_undone_by_a_late_sample():
    history = history_of({1: steady(1, 5, state="stopped"), 2: steady(1, 5)})
    assert not train(history).rows[0].running


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ({19: steady(19, 900)}, "running"),
        ({}, "no update for 19 s"),
        ({19: steady(1, 50)}, "no batch taken for 19 s"),
        ({19: steady(19, 50, wait_seconds=18)}, "waiting for a batch for 19 s"),
        ({2: steady(2, 99, state="finished")}, "finished 18 s ago"),
    ],
)
def test_the_state_in_words(later, words):
    history = history_of({1: steady(1, 50), **later})
    history.disconnect("another")
    assert wording.state_in_words(train(history).rows[0], 20)[0] == words


def test_a_command_in_words():
    sample = command_sample(seconds=1000, done=490, bytes=10**12, failed=7, failures=["a", "b"])
    (row,) = history_of({0: sample}).names["command", "ingest"].rows.values()
    words = "490 of 2,000 files, 1TB of 4TB, 1,000 MB/s, about 50.0 min left, 7 failures"
    assert wording.place_in_words(row) == words
    assert wording.failures_in_words(sample)[2].startswith("And 5 more")
    row.disconnected = True
    assert "left" not in wording.place_in_words(row)


@pytest.mark.parametrize(
    ("figures", "end"),
    [
        ({"bytes_read": 3000}, "3kB, or 100B a window."),
        ({"bytes_read": 6000}, "200B a window: 1.8 times the store in an epoch."),
        ({"bytes_read": 3000, "state": "finished", "total_batches": 3}, "0.3 times the store in an epoch."),
        ({"bytes_read": 3000, "windows": 0}, "has read 3kB."),
        ({"resident": True}, "the rows stay in memory."),
    ],
)
def test_the_cost_of_an_epoch_is_forecast_once_the_buffer_hardly_counts(figures, end):
    facts = {"shuffle": "True", "variety": {"32": 0.61}, "memory": 1000, "store_bytes": 20_000}
    words = wording.order_in_words(steady(1, 3, ranks=2, resident=False, **facts) | figures)
    assert "variety of 0.6 over 32 batches" in words and words.endswith(end)


def test_classes_are_summed_over_ranks_and_those_left_out_are_marked():
    mix = {"classes": 500, "class_windows": [("rare", 1), ("common", 599_999)], "classified_windows": 10**6}
    html = tables.class_mixes(history_of({rank: dataset_sample(rank=rank, **mix) for rank in (0, 1)}))
    assert "2,000,000 windows" in html and ">0.0001%<" in html and "The other 498 gave 40%" in html


def test_the_page_stays_bounded_and_keeps_what_is_running():
    history, document = History(), Document()
    page = Page(history)
    page.fill(document)
    assert "Nothing has begun" in document.get_model_by_name("summary").text
    for when in range(100, 1100, 100):
        history.add(when, steady(when, when))
        page.refresh()
    assert document.get_model_by_name("curves of train").data["time"] == list(range(400, 1100, 100))
    for number in range(14):
        history.add(2000 + number, command_sample(name=f"step {number}", state="finished"))
    page.refresh()
    assert [name for _, name in history.names] == ["train", *(f"step {number}" for number in range(3, 14))]
    assert "no longer shown: 3." in document.get_model_by_name("summary").text


def test_a_batch_counts_towards_the_rate_once_its_step_has():
    """Steps of 1 s on batches of 10. The last sample comes after the last step."""
    samples = {n: steady(n, n + 1, windows_in_step=10) for n in (1, 2)}
    history = history_of(samples | {3: steady(3, 3, state="finished")})
    assert [rate for _, _, rate in lines(history)] == [10, 10, 10]


def of_rank(rank, ranks, process, **figures):
    mix = {"classes": 1, "class_windows": [("a", 100)], "classified_windows": 100}
    return steady(
        1, 5, rank=rank, ranks=ranks, process=process, client=process, source=process, **mix | figures
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("end", ["finished", "killed"])
def test_a_new_run_takes_the_place_of_all_ranks_of_the_last(ranks, end):
    state = "finished" if end == "finished" else "running"
    history = history_of({rank: of_rank(rank, 2, f"old {rank}", state=state) for rank in (0, 1)})
    for rank in (0, 1):
        history.disconnect(f"old {rank}")
    assert len(train(history).rows) == 2
    for rank in range(ranks):
        history.add(10 + rank, of_rank(rank, ranks, f"new {rank}", state="finished"))
        assert f"the {100 * (rank + 1)} windows" in tables.class_mixes(history)
        assert list(train(history).rows) == list(range(rank + 1))


def test_a_rank_that_hangs_on_from_another_job_is_shown_but_not_counted():
    history = history_of({0: of_rank(1, 2, "old"), 9: of_rank(0, 1, "new")})
    assert len(train(history).rows) == 2 and "the 100 windows" in tables.class_mixes(history)


def test_an_exception_marks_the_unfinished_and_the_last_work_of_its_process_alone():
    def states():
        return {named.name: named.rows[0].latest["state"] for named in history.names.values()}

    history = history_of(
        {
            0: steady(1, 9, name="early", state="finished"),
            1: steady(1, 5),
            2: steady(1, 9, name="validation", state="finished"),
            3: steady(1, 5, name="another's", process="q", state="stopped"),
            4: {"kind": "failure", "process": "p", "instant": 4, "error": "KeyError: 1"},
            5: steady(2, 6, state="stopped"),
        }
    )
    assert states() == {
        "early": "finished",
        "train": "failed",
        "validation": "failed",
        "another's": "stopped",
    }
    assert train(history).rows[0].latest["error"] == "KeyError: 1"
    history.add(6, steady(1, 5, began=5))
    assert states()["train"] == "running"


def test_equal_default_names_get_as_much_of_their_folders_as_tells_them_apart():
    def titles(*places):
        samples = [steady(1, 1, name="d.zarr", folder=folder, digest=digest) for folder, digest in places]
        return [named.title for named in history_of(dict(enumerate(samples))).names.values()]

    assert titles(("/a/tr", "1"), ("/a/tr", "1")) == ["d.zarr"]
    assert titles(("/a/tr", "1"), ("/a/va", "2")) == ["tr/d.zarr", "va/d.zarr"]
    assert titles(("/a/x", "1"), ("s3://b/x", "2")) == ["a/x/d.zarr", "b/x/d.zarr"]
    assert titles(("/a", "1"), ("/a", "2")) == ["d.zarr", "d.zarr (2)"]
