import threading

import pytest

import shardwin as sw
from shardwin.io import cancellable, lease


def refuse(thread):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize(
    "start",
    [
        lambda: cancellable.side_by_side(str, [1], 1),
        lambda: cancellable.best_effort().__enter__(),
        lambda: lease.kept_alive(bool).__enter__(),
    ],
)
def test_a_refused_thread_says_what_to_do(monkeypatch, start):
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(sw.ShardwinError, match="refuses another thread"):
        start()


def test_a_request_that_was_refused_its_thread_is_not_made_later(monkeypatch):
    threads, inbox = cancellable._Threads(), cancellable.Inbox()
    with monkeypatch.context() as patch, pytest.raises(sw.ShardwinError, match="refuses another thread"):
        patch.setattr(threading.Thread, "start", refuse)
        threads.start(lambda: "refused", inbox)
    threads.start(lambda: "made", inbox)
    assert inbox.get() == ("made", None)
