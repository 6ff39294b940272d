"""Raw files to a store, and the upkeep of a store.

The data's way is discover/, plan/, read/ (over the formats in sources/), labels/ and write/.
"""

from shardwin.ingest.api import ingest
from shardwin.ingest.collecting import gc
from shardwin.ingest.columns import add_columns
from shardwin.ingest.materializing import materialize
from shardwin.ingest.relabeling import relabel
from shardwin.ingest.removing import remove
from shardwin.ingest.repairing import repair
from shardwin.ingest.report import IngestError, IngestReport
from shardwin.ingest.upgrading import upgrade
from shardwin.ingest.verification import verify

__all__ = [
    "IngestError",
    "IngestReport",
    "add_columns",
    "gc",
    "ingest",
    "materialize",
    "relabel",
    "remove",
    "repair",
    "upgrade",
    "verify",
]
