import gc
import threading
import time
import weakref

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


def test_an_error_is_freed_without_the_garbage_collector():
    """Its traceback holds the frames of a pass, and with them CUDA objects that a forked worker must not destroy."""

    class Broken(Exception):
        pass

    def items():
        yield 0
        raise Broken

    ahead = Background(items(), 2, "test").start()
    gc.disable()
    try:
        list(ahead)
    except Broken as error:
        raised = weakref.ref(error)
    finally:
        ahead.close()
        alive = raised()
        gc.enable()
    assert alive is None
