"""Python processes for tasks that would hold the GIL, as opening thousands of small files does.

They are plain subprocesses. Those of `multiprocessing` either run the caller's script again, which then needs a
`__main__` guard, or are forks, which keep the writer's lock and hang in some libraries.
"""

import os
import pickle
import selectors
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any, TypeVar, cast

from shardwin.ingest.tasks import Progress, Stopped

T = TypeVar("T")

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_POLL_SECONDS = 0.1


class TaskProcesses:
    """One for each thread that is in `run`. None outlives `close`, or this process."""

    def __init__(self) -> None:
        self._idle: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        # A frozen program's executable is that program.
        self._usable = bool(sys.executable) and not getattr(sys, "frozen", False)

    def run(self, task: Callable[[Progress], T], progress: Progress) -> T:
        """Run a task in another process.

        It must be safe to run twice: after any failure, tasks run in this process and raise their errors here.
        """
        if self._usable:
            try:
                result, doubts = self._in_a_process(task, progress)
            except Stopped:
                raise
            except Exception:  # The process has died or cannot start, or the task cannot be pickled.
                self.close()
            else:
                for doubt in doubts:
                    warnings.warn(doubt, stacklevel=1)
                return cast("T", result)
        return task(progress)

    def close(self) -> None:
        """A process that is at work ends with its task, or when that is stopped."""
        with self._lock:
            self._usable = False
            while self._idle:
                _end(self._idle.pop())

    def _in_a_process(self, task: Callable[[Progress], object], progress: Progress) -> Any:
        with self._lock:
            process = self._idle.pop() if self._idle else _start()
        try:
            answer = _ask(process, task, progress)
        except BaseException:
            _end(process)
            raise
        with self._lock:
            if self._usable:
                self._idle.append(process)
            else:
                _end(process)
        return answer


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the caller to handle.
    )


def _ask(process: "subprocess.Popen[bytes]", task: object, progress: Progress) -> Any:
    assert process.stdin and process.stdout
    process.stdin.write(ForkingPickler.dumps(task))  # Only this pickler passes storage_options on.
    process.stdin.flush()
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        while not selector.select(_POLL_SECONDS):
            progress.advance(0)
    return pickle.load(process.stdout)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def serve() -> None:
    """Tasks run beside the thread that waits for them, so the caller's death ends this process at once."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    try:
        while True:
            task = pickle.load(sys.stdin.buffer)
            threading.Thread(target=_answer, args=(task, answers)).start()
    except BaseException as error:
        os._exit(0 if isinstance(error, EOFError) else 1)


def _answer(task: Callable[[Progress], object], answers: IO[bytes]) -> None:
    try:
        with warnings.catch_warnings(record=True) as caught:
            result = task(Progress())
        pickle.dump((result, [each.message for each in caught]), answers)
        answers.flush()
    except BaseException:
        os._exit(1)
