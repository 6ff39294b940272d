"""What the report and the dashboard are told of a dataset and its passes."""

from shardwin.errors import ShardwinError
from shardwin.metrics.verdict import PassInfo
from shardwin.planner import Planner
from shardwin.resume.batches import WorkerBatches
from shardwin.tasks.cluster import Cluster


def dataset_name(given: object, planner: Planner) -> str:
    if given is None:
        return "shuffled" if planner.settings.shuffle else "in order"
    if not isinstance(given, str) or not given.strip():
        raise ShardwinError(f'name must be text such as "train", not {given!r}.')
    return given


def describe_pass(batches: WorkerBatches, cluster: Cluster, in_workers: bool) -> PassInfo:
    snapshot = batches.planner.view.snapshot
    return PassInfo(
        epoch=batches.position.epoch,
        rank=batches.worker.rank,
        workers=batches.worker.workers if in_workers else 0,
        done=batches.segment.done,
        total_batches=batches.total,
        resident=batches.layout.resident,
        cluster=cluster.address and ("remote" if cluster.remote else "in process"),
        codec=snapshot.schema.codec if snapshot.storage else None,
        # The buffer is full once a window has been taken from each of its lanes.
        startup_batches=-(-batches.segment.lanes // batches.segment.batch_size),
        order=batches.segment.order,
    )
