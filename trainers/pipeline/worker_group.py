"""Starts and supervises the workers of a training phase, which are one subprocess per GPU.

Without a distributed launcher, this process starts all workers. With one, each launched process starts one worker
whenever the main process requests it, and the first failure on any node stops the workers on all nodes.
"""

import contextlib
import os
import selectors
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import cast

import msgspec

from actors.infra.child_process import ChildProcess, SerializedError, start_child_process
from speedrun.errors import SpeedRunError
from trainers.config.launcher_environment import (
    REPLICA_DIRECTORY_VARIABLE,
    SERVER_ADDRESS_VARIABLE,
    ProcessPlacement,
    get_environment_without_launcher,
)
from trainers.config.recipe import Recipe
from trainers.pipeline.control_channel import (
    ControlChannel,
    Failure,
    RunFinished,
    StartWorker,
    WorkerFinished,
    accept_channels,
    connect_to_main_process,
    find_free_port,
)
from trainers.run_directory import RunDirectory, TrainingPhase

TRAINING_WORKER_MODULE = "trainers.pipeline.worker"
_POLL_INTERVAL_SECONDS = 0.1


class WorkerGroup:
    """The main process's handle of the workers on all nodes."""

    def __init__(self, placement: ProcessPlacement | None = None, channels: Sequence[ControlChannel] = ()) -> None:
        """Create a group. Under a launcher, `channels` lead to the other launched processes."""
        self._placement = placement
        self._channels = channels

    def run_phase(self, phase: TrainingPhase, recipe: Recipe, directory: RunDirectory) -> None:
        """Run the workers of `phase` until all have finished.

        Raises:
            SpeedRunError: A worker has failed, or a node is lost.
        """
        if self._placement is None:
            _run_local_workers(phase, recipe, directory)
            return
        # Each phase has its own process group, because the launcher's store keeps the keys of an earlier group.
        request = StartWorker(phase, str(directory.path), find_free_port(), os.environ.get(SERVER_ADDRESS_VARIABLE, ""))
        for channel in self._channels:
            channel.send(request)
        running_channels = set(self._channels)
        with _start_worker(request, self._placement, {}) as worker:
            while running_channels or not worker.has_succeeded():
                # A worker also fails when it loses a peer, so the other processes' errors are read first.
                for channel in _wait_for_readable(self._channels):
                    message = channel.receive()
                    if isinstance(message, Failure):
                        worker.raise_if_error_reported()
                        raise _add_prefix(message.error, channel.peer_name)
                    running_channels.discard(channel)
                worker.raise_if_error_reported()
                worker.raise_if_failed()

    def finish(self, summary: object) -> None:
        """Send the run's `Training` summary to the other launched processes, which then exit."""
        for channel in self._channels:
            channel.send(RunFinished(msgspec.Raw(msgspec.json.encode(summary))))


@contextlib.contextmanager
def open_worker_group(placement: ProcessPlacement | None, directory: RunDirectory) -> Iterator[WorkerGroup]:
    """Connect the main process to the other launched processes, if any, and send them any error of the context."""
    if placement is None:
        yield WorkerGroup()
        return
    with accept_channels(placement, directory) as channels:
        try:
            yield WorkerGroup(placement, channels)
        except SpeedRunError as error:
            for channel in channels:
                channel.send(Failure(SerializedError.from_error(error)))
            raise


def serve_main_process(placement: ProcessPlacement, directory: RunDirectory) -> bytes:
    """Run the workers that the main process requests, and return the run's `Training` summary as JSON.

    Raises:
        SpeedRunError: The run has failed on any node, or the main process is lost.
    """
    with contextlib.closing(connect_to_main_process(placement, directory)) as channel:
        while True:
            match channel.receive():
                case StartWorker() as request:
                    _run_requested_worker(request, placement, channel)
                case Failure(error):
                    raise _add_prefix(error, f"{channel.peer_name} stopped the run")
                case RunFinished(summary):
                    return bytes(summary)


def _run_requested_worker(request: StartWorker, placement: ProcessPlacement, channel: ControlChannel) -> None:
    """Run a worker and report its result, or stop it as soon as `channel` has an error to receive."""
    try:
        _refresh_directory(request.directory)
        with (
            tempfile.TemporaryDirectory(prefix="speedrun-replica-") as replica_directory,
            _start_worker(request, placement, {REPLICA_DIRECTORY_VARIABLE: replica_directory}) as worker,
        ):
            while not worker.has_succeeded():
                if _wait_for_readable([channel]):
                    return
                worker.raise_if_error_reported()
                worker.raise_if_failed()
    except SpeedRunError as error:
        channel.send(Failure(SerializedError.from_error(error)))
    else:
        channel.send(WorkerFinished())


def _refresh_directory(path: str) -> None:
    """List the directory `path`, which makes an NFS client revalidate its cached entries."""
    try:
        os.listdir(path)
    except OSError as error:
        raise SpeedRunError(
            f"cannot read {path}: {error.strerror}. The run directory must have the same path on every node."
        ) from None


def _run_local_workers(phase: TrainingPhase, recipe: Recipe, directory: RunDirectory) -> None:
    arguments = _build_worker_arguments(phase, directory.path)
    if recipe.processes > 1:
        # This selects the static rendezvous. That of --standalone unpickles what it reads from a TCP port.
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
        arguments = ["-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={recipe.processes}", *arguments]
    with start_child_process(phase.upper(), arguments, get_environment_without_launcher()) as worker:
        worker.wait()


def _start_worker(
    request: StartWorker, placement: ProcessPlacement, extra_variables: Mapping[str, str]
) -> AbstractContextManager[ChildProcess]:
    environment = get_environment_without_launcher()
    environment |= placement._replace(master_port=request.master_port).to_environment() | dict(extra_variables)
    is_on_main_node = placement.rank == placement.local_rank
    if request.server_address and is_on_main_node:
        environment[SERVER_ADDRESS_VARIABLE] = request.server_address
    arguments = _build_worker_arguments(request.phase, Path(request.directory))
    return start_child_process(request.phase.upper(), arguments, environment)


def _build_worker_arguments(phase: TrainingPhase, run_path: Path) -> list[str]:
    return ["-m", TRAINING_WORKER_MODULE, str(run_path), phase]


def _wait_for_readable(channels: Iterable[ControlChannel]) -> list[ControlChannel]:
    """Wait for at most one poll interval, and return the channels that have a message or have lost their peer."""
    with selectors.DefaultSelector() as selector:
        for channel in channels:
            selector.register(channel, selectors.EVENT_READ)
        return [cast(ControlChannel, key.fileobj) for key, _ in selector.select(_POLL_INTERVAL_SECONDS)]


def _add_prefix(error: SerializedError, prefix: str) -> SpeedRunError:
    return SerializedError(f"{prefix}: {error.message}", error.notes).to_error(SpeedRunError)
