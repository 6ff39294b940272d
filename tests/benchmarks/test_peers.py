"""The benchmarks compare like with like. Nothing is timed here."""

import numpy as np
import pytest

from tests.benchmarks import gpu
from tests.benchmarks.peers import PEERS
from tests.benchmarks.work import Work

SMALL = Work("small", gigabytes=0.02, columns=16, window=32, batch=8)
EXTRAS = {"LitData": "litdata", "tensorstore,": "tensorstore", "xbatcher": "xbatcher"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return SMALL.files(tmp_path_factory.mktemp("bench"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("peer", list(PEERS)[1:])
def test_a_peer_serves_the_windows_that_shardwin_keeps(files, peer):
    pytest.importorskip(EXTRAS.get(peer.split()[0], "zarr"), exc_type=ModuleNotFoundError)
    windows = SMALL.windows(files)
    windows = windows[windows[:, 0] < 2][:40]
    _, batches = PEERS[peer][0](SMALL, files, windows, PEERS[peer][1][-("preads" in peer)])
    got = [(x.numpy().tobytes(), int(y)) for xs, ys in batches() for x, y in zip(xs, ys, strict=True)]
    series, labels = [files.x(0), files.x(1)], np.stack(files.labels)
    assert len(got) == 40
    assert sorted(got) == sorted((series[n][s : s + 32].tobytes(), labels[n, s + 31]) for n, s, _ in windows)


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_the_gpu_benchmark_runs_through_on_the_cpu(capsys):
    gpu.main(["--device", "cpu", "--seconds", "0.001", "--balances", "equal"], SMALL)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("No GPU") and sum("%" in line and line.endswith("|") for line in lines) == 7
    assert sum(line.startswith("Target") for line in lines) == 2
