"""The other tests of this folder, on modules that are built with the address and undefined-behaviour sanitizers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCES = sorted((HERE.parents[1] / "shardwin" / "native").glob("*.c"))

PROGRAM = """
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import pytest

for path in Path(sys.argv[1]).glob("*.so"):
    spec = spec_from_file_location(f"shardwin.native.{path.stem}", path)
    sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
from shardwin.native import kernels

modules = kernels.engine, kernels.moments
assert all(module.__file__.startswith(sys.argv[1]) for module in modules)
sys.exit(pytest.main(sys.argv[2:]))
"""


def library(name):
    found = subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True, check=True)
    return found.stdout.strip()


def cpp_runtime():
    """A conda environment brings its own, and its torch needs that one."""
    own = Path(sys.base_prefix) / "lib" / "libstdc++.so.6"
    return own if own.exists() else library("libstdc++.so")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_the_sanitizers_find_nothing(tmp_path):
    if not os.path.isabs(library("libasan.so")):
        pytest.skip("this gcc has no sanitizers")
    for source in SOURCES:
        flags = ["-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        include = f"-I{sysconfig.get_paths()['include']}"
        subprocess.run(["gcc", *flags, include, source, "-o", tmp_path / f"{source.stem}.so"], check=True)
    environment = os.environ | {
        "LD_PRELOAD": f"{library('libasan.so')} {cpp_runtime()}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=16",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    arguments = [
        HERE,
        f"--ignore={__file__}",
        "-qxs",
        "-pno:cacheprovider",
        "-ppytest_timeout",
        f"--basetemp={tmp_path / 'tests'}",
    ]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:] + done.stderr[-3000:]
