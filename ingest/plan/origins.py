"""A part's sources and its place, where no record of them is left: what the names of its series show."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardwin.errors import ShardwinWarning
from shardwin.ingest.discover.files import natural_rank, real_path
from shardwin.ingest.plan.records import lost_record
from shardwin.store.index import PartIndex
from shardwin.store.manifest import Manifest

# A file's name, and then what --series or --time-reset added.
_SERIES = re.compile(r"(.*?\.\w+)(#.*|@\d+)?|([^#]*)(#.*)", re.DOTALL)
_URL_AS_PATH = re.compile(r"^/(\w+):/")


def guess_origin(part: PartIndex, manifests: Sequence[Manifest]) -> PartIndex:
    """One of `manifests` added the part. The parts of one command lie in the order of their first files."""
    state = manifests[-1].ingest
    if len({manifest.ingest.get("batch") for manifest in manifests}) > 1:
        warnings.warn(
            "The order in which several commands added their sources was lost with the index. Those sources are "
            "now in the order of their names, and a saved state is refused if that is another order.",
            ShardwinWarning,
            stacklevel=1,
        )
    root = _URL_AS_PATH.sub(r"\1://", state.get("root", ""))
    files = Counter(map(_file_of, part.series_names))
    by_id = {_file_of(name) for name in part.series_names if name.startswith(f"{_file_of(name)}#")}
    sources = [
        lost_record(real_path(f"{root}/{name}"), name, count, name in by_id) for name, count in files.items()
    ]
    return replace(part, order=(state.get("batch", 0), *natural_rank(sources[0]["name"])), sources=sources)


def _file_of(series: str) -> str:
    match = _SERIES.fullmatch(series)
    return (match[1] or match[3]) if match else series
