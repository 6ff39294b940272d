"""The packages that only showing needs."""

from importlib.util import find_spec

from shardwin.errors import ShardwinError


def require(purpose: str, extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ShardwinError(f"{purpose} needs {' and '.join(missing)}: pip install 'shardwin[{extra}]'.")
