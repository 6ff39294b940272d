"""The package works once installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAM = """
import subprocess, sys, numpy as np, shardwin as sw, shardwin.ingest
from shardwin.native import kernels
assert all(module.__file__.startswith(sys.argv[1]) for module in (sw, sw.ingest, kernels))
np.save("a.npy", np.c_[np.arange(100.0), np.arange(100) % 2])
subprocess.run([sys.argv[1] + "/bin/shardwin", "ingest", "a.npy", "-o", "s.zarr", "--label", "-1"], check=True)
x, y = next(iter(sw.WindowDataset(sw.open("s.zarr"), 4, 2, shuffle=False)))
print(x[1, :, 0].tolist(), y.tolist(), bool(kernels.engine))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git without a compiler"])
def test_an_installed_copy_ingests_and_loads(tmp_path, source):
    project, site, pip = tmp_path / "project", tmp_path / "site", (sys.executable, "-m", "pip")
    for name in ("shardwin", "ingest"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, project)
    offline, env = ("--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"), dict(os.environ)
    if source == "wheel":
        run(*pip, "wheel", *offline, "-w", tmp_path, project)
        (target,) = tmp_path.glob("shardwin-*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-mt"],
        ):
            run("git", *command, cwd=project)
        target, env["CC"] = f"git+{project.as_uri()}", "false"
    run(*pip, "install", *offline, "--target", site, target, env=env)
    output = run(sys.executable, "-c", PROGRAM, site, cwd=tmp_path, env=env | {"PYTHONPATH": str(site)})
    compiled = source == "wheel" and shutil.which("cc") is not None
    assert output.endswith(f"[1.0, 2.0, 3.0, 4.0] [1, 0] {compiled}\n")
