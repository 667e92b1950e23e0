"""Connects to Ray and runs tasks. A task is a function from bytes to bytes, and each result arrives once, in order."""

import collections
import contextlib
import functools
import hashlib
import itertools
import os
import socket
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Self
from urllib.parse import urlsplit

from actors.errors import ClusterError
from actors.infra.source_bundle import list_package_files
from speedrun.infra.validation import require_extra

if TYPE_CHECKING:
    from ray import ObjectRef

type Task = Callable[..., bytes]

_MAX_TASK_RETRIES = 5
_POLL_INTERVAL_SECONDS = 0.2
_CONNECT_TIMEOUT_SECONDS = 10
# This also bounds the number of finished results that wait for an earlier one.
_MAX_PENDING_TASKS_PER_CPU = 2


class RayCluster:
    """A connection to a running Ray cluster, as a context manager.

    If the program is already connected to Ray, that connection is used and is left open on exit.

    Args:
        address: `HOST:PORT`, `ray://HOST:PORT` or `auto`.

    Attributes:
        cpu_count: The number of CPUs in the cluster, or 1 if it reports none.
        gpu_count: The number of GPUs in the cluster.

    Raises:
        ClusterError: `address` is malformed, or no cluster can be joined there.
    """

    def __init__(self, address: str) -> None:
        require_extra("ray", "--ray", "ray")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        import ray

        self._ray = ray
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            self._connect(address.strip())
        resources = ray.cluster_resources()
        self.cpu_count = max(int(resources.get("CPU", 0)), 1)
        self.gpu_count = int(resources.get("GPU", 0))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_connection:
            self._ray.shutdown()

    def put_object(self, value: bytes) -> ObjectRef:
        """Store `value` in the cluster, which transfers it once per node, and return a reference to it.

        A task whose argument is the reference receives the value.
        """
        return self._ray.put(value)

    def stream_results(
        self, task: Task, task_arguments: Iterable[tuple[object, ...]], *, gpus_per_task: int = 0
    ) -> Generator[bytes | None]:
        """Call `task` on the cluster once for each tuple of arguments. Closing the generator cancels pending tasks.

        Ray retries a task if its worker or its node dies.

        Yields:
            Each result, in the order of `task_arguments`. While the next result is not ready, None is yielded at
            regular intervals, so that a caller that waits in a thread can be cancelled.

        Raises:
            ClusterError: A task failed, or a node has a different version of SpeedRun.
        """
        # `max_calls=0` reuses a worker after a GPU task, so that its loaded models are kept.
        remote_options = self._ray.remote(num_gpus=gpus_per_task, max_retries=_MAX_TASK_RETRIES, max_calls=0)
        remote_function = remote_options(_run_task)
        submissions = (
            remote_function.remote(task, _compute_source_digest(), *arguments) for arguments in task_arguments
        )
        max_pending_count = _MAX_PENDING_TASKS_PER_CPU * self.cpu_count
        pending_references: collections.deque[ObjectRef] = collections.deque()
        try:
            while True:
                pending_references.extend(itertools.islice(submissions, max_pending_count - len(pending_references)))
                if not pending_references:
                    return
                ready_references, _ = self._ray.wait([pending_references[0]], timeout=_POLL_INTERVAL_SECONDS)
                yield self._get_result(pending_references.popleft()) if ready_references else None
        finally:
            if self._ray.is_initialized():
                for reference in pending_references:
                    self._ray.cancel(reference, force=True)

    def _connect(self, address: str) -> None:
        if address != "auto":
            _check_address_reachable(address)
        try:
            self._ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, RuntimeError, ValueError) as error:
            single_line_message = " ".join(str(error).split())
            raise ClusterError(f"cannot join the Ray cluster at {address}: {single_line_message}") from None

    def _get_result(self, reference: ObjectRef) -> bytes:
        try:
            result: bytes | None = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            # Ray's message is the remote traceback, whose last line names the cause.
            message_lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            cause = message_lines[-1] if message_lines else type(error).__name__
            cluster_error = ClusterError(f"a task failed on the cluster: {cause}")
            cluster_error.add_note(str(error))
            raise cluster_error from None
        if result is None:
            raise ClusterError(
                "a node has a different version of SpeedRun from this machine. Install the same source on every node"
            )
        return result


def connect_to_cluster(address: str | None) -> contextlib.AbstractContextManager[RayCluster | None]:
    """Return a context manager for the cluster at `address`, or one that yields None if `address` is None."""
    return contextlib.nullcontext() if address is None else RayCluster(address)


@functools.cache
def _compute_source_digest() -> str:
    """Return the SHA-256 digest of the installed files that a task can use."""
    contents = (path.read_bytes() for name, path in list_package_files().items() if not name.startswith("trainers/"))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def _run_task(task: Task, expected_digest: str, *arguments: object) -> bytes | None:
    """Call `task` on a node. Return None if the node's source differs, because its results might differ too."""
    return task(*arguments) if expected_digest == _compute_source_digest() else None


def _check_address_reachable(address: str) -> None:
    """Raise `ClusterError` if nothing listens at `address`. Ray itself would keep retrying for many minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError("expected HOST:PORT, ray://HOST:PORT or auto")
        socket.create_connection((url.hostname, url.port), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise ClusterError(f"no Ray cluster at {address!r}: {getattr(error, 'strerror', None) or error}") from None
