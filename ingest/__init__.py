"""Raw files to a store, and the upkeep of a store.

The data's way is discover/, plan/, read/ (over the formats in sources/), labels/ and write/.
"""

from shardwin.ingest.api import ingest
from shardwin.ingest.report import IngestError, IngestReport
from shardwin.ingest.upkeep.columns import add_columns
from shardwin.ingest.upkeep.materialize import materialize
from shardwin.ingest.upkeep.relabel import relabel
from shardwin.ingest.upkeep.remove import gc, remove
from shardwin.ingest.upkeep.repair import repair
from shardwin.ingest.upkeep.upgrade import upgrade
from shardwin.ingest.upkeep.verify import verify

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
