"""A real S3 server on loopback: SeaweedFS, with dummy keys."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

BUCKET = "bucket"
KEYS = {"access_key_id": "dummy-key-id-4711", "secret_access_key": "dummy-secret-0815"}
MISSING = "SeaweedFS is not installed: .ci/run puts it in .tools/, or put `weed` on the PATH"

_LISTENERS = ("master", "volume", "filer", "s3")


def find_weed():
    return shutil.which("weed", path=Path(__file__).parents[1] / ".tools/seaweedfs/bin") or shutil.which(
        "weed"
    )


def environment(endpoint):
    """The variables that keep an S3 client from asking anything but `endpoint`."""
    return {"AWS_EC2_METADATA_DISABLED": "true", "AWS_METADATA_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1"}


def foreign_variables():
    """Those of the machine that would give a client real credentials or another server."""
    prefixes = ("AWS_", "AZURE_", "GOOGLE_")
    return [name for name in os.environ if name.startswith(prefixes) or name.lower().endswith("_proxy")]


def bucket_at(endpoint, retries=8):
    """A plain client, which shares no code with the package. A new server may answer 500 to a first write."""
    from obstore.store import S3Store

    settings = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": retries}}
    return S3Store(BUCKET, endpoint=endpoint, **KEYS, **settings)


def upload(folder, endpoint, prefix):
    bucket = bucket_at(endpoint)
    # The server would compress any other type, and unpack megabytes for every small range.
    attributes = {"Content-Type": "application/zstd"}
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.put(
                f"{prefix}/{path.relative_to(folder)}", path, attributes=attributes, use_multipart=False
            )
    return f"s3://{BUCKET}/{prefix}"


@contextmanager
def seaweedfs(folder):
    """The endpoint of a server that keeps its data in `folder`, with one empty bucket."""
    folder = Path(folder)
    key = {"accessKey": KEYS["access_key_id"], "secretKey": KEYS["secret_access_key"]}
    identity = {"name": "tests", "credentials": [key], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    # A new server makes one volume at once, but waits 15 s before it makes another. Release 4.18 holds up all
    # writes for that long, whatever it is told.
    (folder / "master.toml").write_text("[master.volume_growth]\ncopy_1 = 1\n")
    (folder / "data").mkdir()
    names = [f"{listener}.port{kind}" for listener in _LISTENERS for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    flags = {
        "dir": "data",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3": "true",
        "s3.ip.bind": "127.0.0.1",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 16384,
        "volume.max": 32,
        "volume.minFreeSpace": 0,
        **ports,
    }
    command = [find_weed(), "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            endpoint = f"http://127.0.0.1:{ports['s3.port']}"
            _await(server, endpoint, folder / "log")
            yield endpoint
        finally:
            server.kill()
            for port in ports.values():  # It makes these whatever it is told.
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()


def _free_ports(count):
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def _await(server, endpoint, log):
    """The first write makes the bucket."""
    deadline, bucket = time.monotonic() + 90, bucket_at(endpoint, 0)
    while server.poll() is None and time.monotonic() < deadline:
        try:
            bucket.put("ready", b"yes")
            return
        except Exception:  # Of many kinds, as its parts come up.
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")
