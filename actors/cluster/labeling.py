"""Computes a teacher's labels on a Ray cluster. A node receives only what the labeled seat observed."""

import itertools
from collections.abc import Iterable, Iterator

import msgspec

from actors.cluster.ray_client import RayCluster
from speedrun.planner.teachers import LabelRequest, label_states

_REQUESTS_PER_TASK = 32


def label_on_cluster(cluster: RayCluster, requests: Iterable[LabelRequest]) -> Iterator[list[str]]:
    """Yield the result of `label_states` for each request, in order.

    Raises:
        ClusterError: A task failed, or a node has a different version of SpeedRun.
    """
    request_groups = itertools.batched(requests, _REQUESTS_PER_TASK, strict=False)
    task_arguments = ((msgspec.msgpack.encode(group),) for group in request_groups)
    for encoded_labels in cluster.stream_results(_label_requests, task_arguments):
        if encoded_labels is not None:
            yield from msgspec.msgpack.decode(encoded_labels, type=list[list[str]])


def _label_requests(encoded_requests: bytes) -> bytes:
    """Label a group of requests. This is the task that runs on a node."""
    requests = msgspec.msgpack.decode(encoded_requests, type=list[LabelRequest])
    return msgspec.msgpack.encode([label_states(request) for request in requests])
