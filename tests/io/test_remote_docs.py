"""The code of docs/object-storage.md."""

from pathlib import Path

import numpy as np

from shardwin.cli import main
from tests.pages import blocks, commands
from tests.s3_server import KEYS
from tests.stores import positions

PAGE = (Path(__file__).parents[2] / "docs" / "object-storage.md").read_text()


def test_the_page_runs(s3, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, value in {"endpoint_url": s3.endpoint, **KEYS}.items():
        monkeypatch.setenv(f"AWS_{name.upper()}", value)
    np.save("0.npy", np.c_[positions(0, 1023), np.arange(1023) % 2])
    s3.bucket.put(f"{s3.prefix}/raw/0.npy", Path("0.npy"))
    Path("options.json").write_text("{}")
    page, names = PAGE.replace("s3://bucket", s3.url), {}
    exec("\n".join(blocks(page, "python")), names)
    assert not any(main(command) for command in commands(page))
    assert names["x"].shape == (256, 512, 3) and list(Path("cache").rglob("parts~*"))
    assert "1,023" in capsys.readouterr().out
