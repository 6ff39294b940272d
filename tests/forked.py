"""Python programs in processes of their own, forked from one that has imported torch, which takes seconds.

A test of what a fresh interpreter does must use `subprocess` instead.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["torch._dynamo", "pandas", "shardwin.cli", "shardwin.dataset", "shardwin.ingest", __name__]
)


class Program:
    """A program that starts at once, with this process's environment. `finish` gives its status and its output."""

    def __init__(self, code, *arguments, folder=None):
        self._files = tempfile.TemporaryDirectory()
        script = Path(self._files.name, "program.py")
        script.write_text(code)
        given = script, list(map(str, arguments)), folder or os.getcwd(), dict(os.environ)
        self._process = _context.Process(target=_run, args=given)
        self._process.start()

    @property
    def pid(self):
        return self._process.pid

    def has_ended(self):
        return not self._process.is_alive()

    def output_so_far(self):
        path = Path(self._files.name, "out")
        return path.read_text() if path.exists() else ""

    def finish(self, seconds=240):
        with self._files as folder:
            self._process.join(seconds)
            self._process.kill()
            self._process.join()
            return self._process.exitcode, *(Path(folder, name).read_text() for name in ("out", "err"))


def _run(script, arguments, folder, environment):
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(script.with_name(name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # As in a fresh interpreter.
    sys.argv = [str(script), *arguments]
    runpy.run_path(str(script), run_name="__main__")
