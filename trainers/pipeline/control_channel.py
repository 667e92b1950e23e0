"""Connects the processes that a distributed launcher has started to the main process, over TCP.

The main process writes its port and a secret to a file in the run directory, so a process that connects has also shown
that it shares that directory. A message is a 4-byte length followed by JSON.
"""

import contextlib
import secrets
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from actors.infra.child_process import SerializedError
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_file_atomically
from trainers.config.launcher_environment import ProcessPlacement
from trainers.run_directory import RunDirectory, TrainingPhase

JOIN_TIMEOUT_SECONDS = 180  # An NFS client may take 60 s to see a new file.
PEER_TIMEOUT_SECONDS = 60
_HANDSHAKE_TIMEOUT_SECONDS = 5
_RETRY_INTERVAL_SECONDS = 0.1
_ENDPOINT_FILE = ".main-process.json"
_LENGTH_BYTES = 4
_MAX_HANDSHAKE_BYTES = 2**12
_MAX_MESSAGE_BYTES = 2**26
# The kernel answers keepalive probes, so they detect a lost node however busy either process is. Some of these options
# exist only on Linux.
_TCP_OPTIONS = {
    "TCP_KEEPIDLE": 10,
    "TCP_KEEPINTVL": 5,
    "TCP_KEEPCNT": (PEER_TIMEOUT_SECONDS - 10) // 5,
    "TCP_USER_TIMEOUT": PEER_TIMEOUT_SECONDS * 1000,
}


class _Endpoint(Struct, frozen=True):
    port: int
    secret: str


class Hello(Struct, frozen=True, tag=True):
    """The first message in each direction, which identifies its sender."""

    secret: str
    rank: int
    host_name: str


class StartWorker(Struct, frozen=True, tag=True):
    """The main process's request to run `phase` in `directory`, in the process group at `master_port`.

    `server_address` is the socket of the run's own vLLM server on the main process's node, or is empty.
    """

    phase: TrainingPhase
    directory: str
    master_port: int
    server_address: str = ""


class WorkerFinished(Struct, frozen=True, tag=True):
    """The reply to `StartWorker` after the worker has succeeded."""


class Failure(Struct, frozen=True, tag=True):
    """The error of a worker or, from the main process, the error that ends the run."""

    error: SerializedError


class RunFinished(Struct, frozen=True, tag=True):
    """The main process's last message, with the run's `Training` summary as JSON."""

    summary: msgspec.Raw


type Message = Hello | StartWorker | WorkerFinished | Failure | RunFinished


class ControlChannel:
    """A connection between the main process and another process.

    Attributes:
        peer_name: The rank and the host of the other end, for error messages.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.peer_name = "an unidentified process"
        self._socket = connection
        connection.settimeout(_HANDSHAKE_TIMEOUT_SECONDS)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def fileno(self) -> int:
        """Return the socket's descriptor, which is readable when `receive` has a result."""
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        """Send `message`. If the connection is lost, the next call of `receive` reports that."""
        body = msgspec.json.encode(message)
        with contextlib.suppress(OSError):
            self._socket.sendall(len(body).to_bytes(_LENGTH_BYTES) + body)

    def receive(self, max_bytes: int = _MAX_MESSAGE_BYTES) -> Message:
        """Block until the next message arrives, and return it.

        Raises:
            SpeedRunError: The connection is lost, or the message is invalid or longer than `max_bytes`.
        """
        try:
            byte_count = int.from_bytes(self._receive_bytes(_LENGTH_BYTES))
            if byte_count > max_bytes:
                raise ValueError(f"its length is {byte_count} bytes, but the limit is {max_bytes}")
            message: Message = msgspec.json.decode(self._receive_bytes(byte_count), type=Message)
        except (OSError, EOFError) as error:
            is_closed = isinstance(error, EOFError | ConnectionResetError)
            cause = "has exited" if is_closed else f"has been unreachable for {PEER_TIMEOUT_SECONDS} s"
            raise SpeedRunError(
                f"{self.peer_name} {cause}; run the same command on every node to resume from the last checkpoint"
            ) from None
        except ValueError as error:
            raise SpeedRunError(
                f"{self.peer_name} sent an invalid message ({error}). Install the same SpeedRun version on every node."
            ) from None
        return message

    def receive_hello(self, secret: str) -> int | None:
        """Return the peer's rank if its first message has `secret`. Otherwise close the channel and return None."""
        with contextlib.suppress(SpeedRunError):
            hello = self.receive(_MAX_HANDSHAKE_BYTES)
            if isinstance(hello, Hello) and secrets.compare_digest(hello.secret.encode(), secret.encode()):
                self.peer_name = f"rank {hello.rank} on {hello.host_name}"
                self._socket.settimeout(None)
                return hello.rank
        self.close()
        return None

    def close(self) -> None:
        """Close the connection."""
        self._socket.close()

    def _receive_bytes(self, byte_count: int) -> bytes:
        content = bytearray()
        while len(content) < byte_count:
            chunk = self._socket.recv(byte_count - len(content))
            if not chunk:
                raise EOFError
            content += chunk
        return bytes(content)


def find_free_port() -> int:
    """Return a TCP port that is free on every interface of this node."""
    with _create_listener(is_single_node=False) as listener:
        return int(listener.getsockname()[1])


def _create_listener(is_single_node: bool) -> socket.socket:
    """Listen on a free port: on loopback if all processes are on this node, and otherwise on every interface."""
    if is_single_node:
        return socket.create_server(("127.0.0.1", 0))
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


@contextlib.contextmanager
def accept_channels(placement: ProcessPlacement, directory: RunDirectory) -> Iterator[list[ControlChannel]]:
    """Wait in the main process until every other process has connected, and yield their channels.

    Raises:
        SpeedRunError: The directory is not writable, two processes have the same rank, or one does not connect in time.
    """
    missing_ranks = set(range(1, placement.world_size))
    channels = []
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    with contextlib.ExitStack() as open_channels:
        with _create_listener(placement.is_single_node) as listener, _publish_endpoint(listener, directory) as secret:
            listener.settimeout(_RETRY_INTERVAL_SECONDS)
            while missing_ranks:
                if time.monotonic() > deadline:
                    raise SpeedRunError(
                        f"the ranks {sorted(missing_ranks)} did not connect within {JOIN_TIMEOUT_SECONDS} s. Check "
                        f"their output, and that {directory.path} is on a file system that every node shares."
                    )
                try:
                    channel = ControlChannel(listener.accept()[0])
                except TimeoutError, ConnectionError:
                    continue
                if (rank := channel.receive_hello(secret)) is None:
                    continue
                open_channels.callback(channel.close)
                channel.send(Hello(secret, placement.rank, socket.gethostname()))
                if rank not in missing_ranks:
                    raise SpeedRunError(
                        f"{channel.peer_name} connected, but the missing ranks are {sorted(missing_ranks)}. Give each "
                        "node the same number of nodes and its own node rank."
                    )
                missing_ranks.remove(rank)
                channels.append(channel)
        yield channels


@contextlib.contextmanager
def _publish_endpoint(listener: socket.socket, directory: RunDirectory) -> Iterator[str]:
    """Keep the listener's port and a new secret in a file that only this user can read, and yield the secret."""
    endpoint = _Endpoint(listener.getsockname()[1], secrets.token_hex(16))
    path = directory.path / _ENDPOINT_FILE
    try:
        directory.path.mkdir(parents=True, exist_ok=True)
        with write_file_atomically(path) as temporary_path:
            temporary_path.touch(0o600)
            temporary_path.write_bytes(msgspec.json.encode(endpoint))
    except OSError as error:
        raise SpeedRunError(f"cannot use {directory.path} as the run directory: {error.strerror}") from None
    try:
        yield endpoint.secret
    finally:
        path.unlink(missing_ok=True)


def connect_to_main_process(placement: ProcessPlacement, directory: RunDirectory) -> ControlChannel:
    """Return a channel to the main process, retrying while its file is missing or was left by an earlier attempt.

    Raises:
        SpeedRunError: The main process was not reached in time.
    """
    host = "127.0.0.1" if placement.is_single_node else placement.master_addr
    deadline = time.monotonic() + JOIN_TIMEOUT_SECONDS
    while True:
        try:
            return _open_channel(placement.rank, host, directory.path / _ENDPOINT_FILE)
        except (OSError, ValueError) as error:
            if time.monotonic() > deadline:
                raise SpeedRunError(
                    f"rank {placement.rank} did not reach the main process on {host} within {JOIN_TIMEOUT_SECONDS} s "
                    f"({error}). Check its output, and that {directory.path} is on a file system that every node "
                    "shares."
                ) from None
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _open_channel(rank: int, host: str, endpoint_path: Path) -> ControlChannel:
    endpoint = msgspec.json.decode(endpoint_path.read_bytes(), type=_Endpoint)
    channel = ControlChannel(socket.create_connection((host, endpoint.port), _HANDSHAKE_TIMEOUT_SECONDS))
    channel.send(Hello(endpoint.secret, rank, socket.gethostname()))
    if channel.receive_hello(endpoint.secret) is None:
        raise ConnectionError(f"the handshake on port {endpoint.port} failed")
    return channel
