"""Python processes for tasks that would hold the GIL, as opening thousands of small files does.

They are plain subprocesses. Those of `multiprocessing` either run the caller's script again, which then needs a
`__main__` guard, or are forks, which keep the writer's lock and hang in some libraries.
"""

import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, cast

from shardwin.ingest.tasks import Progress, Stopped
from shardwin.monitor.broadcast import TaskNews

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
                progress.remote_news = None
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
    with Connection(os.dup(process.stdout.fileno())) as answers:
        while True:
            if answers.poll(_POLL_SECONDS):
                answer = answers.recv()
                if not isinstance(answer, TaskNews):
                    return answer
                progress.remote_news = answer
            progress.advance(0)


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def serve() -> None:
    """Tasks run beside the thread that waits for them, so the caller's death ends this process at once."""
    answers = Connection(os.dup(1))
    os.dup2(2, 1)  # What a library prints must not get among the answers.
    try:
        while True:
            task = pickle.load(sys.stdin.buffer)
            threading.Thread(target=_answer, args=(task, answers)).start()
    except BaseException as error:
        os._exit(0 if isinstance(error, EOFError) else 1)


def _answer(task: Callable[[Progress], object], answers: "Connection[Any, Any]") -> None:
    """Send a task's news while it runs, and then its result with its warnings."""
    try:
        progress = Progress()
        with warnings.catch_warnings(record=True) as caught, ThreadPoolExecutor(1) as pool:
            future = pool.submit(task, progress)
            while not wait([future], _POLL_SECONDS).done:
                answers.send(progress.news())
        answers.send(progress.news())
        answers.send((future.result(), [each.message for each in caught]))
    except BaseException:
        os._exit(1)
