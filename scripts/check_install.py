"""Try the installed shardwin as a user would: ask for its version, and run the main job in an empty folder.

With --plain the native modules must be absent, as on free-threaded Python, and otherwise in use.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import shardwin

CHECKOUT = Path(__file__).resolve().parents[1]

if not Path(shardwin.__file__).is_relative_to(sys.prefix):
    sys.exit(f"shardwin comes from {shardwin.__file__}, and not from the environment {sys.prefix}.")

expected = "plain code is in use" if "--plain" in sys.argv else "native modules in use"
with tempfile.TemporaryDirectory() as folder:
    command = Path(sys.executable).with_name("shardwin")
    version = subprocess.check_output([command, "--version"], cwd=folder, text=True)
    print(version, end="", flush=True)
    if expected not in version:
        sys.exit(f"The version should say {expected!r}.")
    subprocess.run([sys.executable, CHECKOUT / "examples" / "main_job.py"], cwd=folder, check=True)
