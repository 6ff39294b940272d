import threading
import time

from shardwin.util.threads import Background


def test_an_item_that_a_waiting_consumer_has_not_woken_up_to_is_not_ahead():
    """The producer asks before it gives the GIL away. A wrong answer leaves every gather to one thread."""
    answers = []

    def items():
        for number in range(20):
            time.sleep(0.002)
            while not ahead._asking or ahead._ready.qsize():
                time.sleep(0.001)
            yield number
            answers.append(ahead.empty())

    ahead = Background(items(), 2, "test")
    assert list(ahead.start()) == list(range(20))
    ahead.close()
    assert answers == [True] * 20


def test_an_item_that_nobody_has_asked_for_is_ahead():
    made = threading.Event()

    def items():
        yield 0
        made.set()
        yield 1

    ahead = Background(items(), 2, "test").start()
    assert made.wait(60) and not ahead.empty()
    ahead.close()
