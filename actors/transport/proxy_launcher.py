"""Starts and controls the TCP proxy process (`tcp_proxy`), through which every connection to another machine passes.

Each control frame is sent as a separate message, because libzmq 4.3 can abort if a connection closes while it is
sending a multipart message.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

import zmq

from actors.transport import tcp_proxy
from actors.transport.invites import Invite
from actors.transport.sockets import ClockEndpoint, Context
from actors.transport.tcp_proxy import (
    BULK_ACKNOWLEDGEMENT_COUNT,
    CLOCK_IS_READING,
    FRAME_OVERHEAD_BYTES,
    MAX_HEARTBEAT_BYTES,
    SLOT_INDEX_BITS,
    ControlFrame,
)

_ZERO_COPY_RECV = 10  # This is a context option of libzmq 4.3 for which pyzmq has no constant.
_MAX_TEMPORARY_ROOT_BYTES = 80  # The complete path of a Unix socket has at most 103 bytes on macOS.
_ACKNOWLEDGEMENT_INTERVAL_BYTES = 512 * 2**10


def disable_shared_buffers(context: Context) -> None:
    """Disable zero-copy receiving, with which a frame of a few bytes can pin an entire receive buffer.

    Call this before creating a socket that connects through the proxy.
    """
    with contextlib.suppress(zmq.ZMQError):
        context.set(_ZERO_COPY_RECV, 0)


def encode_slot_grant(slot_index: int) -> list[bytes]:
    """Return the control frames that grant a slot's backlog limit to a connection and close the slot's previous one."""
    binary_digits = f"{slot_index:0{SLOT_INDEX_BITS}b}"
    bit_frames = [ControlFrame.SLOT_BIT_1 if digit == "1" else ControlFrame.SLOT_BIT_0 for digit in binary_digits]
    return [bytes(frame_length) for frame_length in (*bit_frames, ControlFrame.GRANT_SLOT)]


class AcknowledgementBuffer:
    """Counts the messages that were read from one proxied socket, and acknowledges them to the proxy in groups."""

    def __init__(self) -> None:
        self._message_count = 0
        self._total_bytes = 0

    def add_message(self, message_bytes: int) -> None:
        """Count one received message. The proxy expects no acknowledgement of one that is as short as a heartbeat."""
        if message_bytes > MAX_HEARTBEAT_BYTES:
            self._message_count += 1
            self._total_bytes += message_bytes + FRAME_OVERHEAD_BYTES

    def flush_if_due(self, send: Callable[[bytes], object]) -> None:
        """Pass the control frames for the counted messages to `send`, once those messages total 512 KiB.

        If `send` raises an exception, the remaining acknowledgements stay due.
        """
        if self._total_bytes < _ACKNOWLEDGEMENT_INTERVAL_BYTES:
            return
        while self._message_count >= BULK_ACKNOWLEDGEMENT_COUNT:
            send(bytes(ControlFrame.ACKNOWLEDGE_BULK))
            self._message_count -= BULK_ACKNOWLEDGEMENT_COUNT
        while self._message_count:
            send(bytes(ControlFrame.ACKNOWLEDGE))
            self._message_count -= 1
        self._total_bytes = 0


@contextlib.contextmanager
def create_socket_path() -> Iterator[str]:
    """Yield an unused path for a Unix socket, in a temporary directory that only the current user can access."""
    is_root_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMPORARY_ROOT_BYTES
    with tempfile.TemporaryDirectory(dir=None if is_root_short else "/tmp") as directory:
        yield f"{directory}/socket"


class HostProxyHandle:
    """The clock's control channel to its proxy process."""

    def __init__(self, proxy_stdin: IO[bytes]) -> None:
        self._descriptor = proxy_stdin.fileno()

    def allow_more_connections(self) -> None:
        """Renew the proxy's connection quota. Call this about once per second while reading the clock's socket."""
        with contextlib.suppress(BrokenPipeError):
            os.write(self._descriptor, CLOCK_IS_READING)


@contextlib.contextmanager
def start_host_proxy(listener: socket.socket, clock_path: str, is_encrypted: bool) -> Iterator[HostProxyHandle]:
    """Run a proxy that forwards the connections of remote agents to the clock.

    Exit this context after the ZeroMQ context has closed, so that the clock's last messages are delivered.

    Args:
        listener: The listening TCP socket. It is transferred to the proxy, and closed in this process.
        clock_path: The path of the Unix socket to which the clock is bound.
        is_encrypted: Whether the connections use CURVE.
    """
    with _run_proxy_process(listener, is_encrypted, "host", clock_path) as proxy_stdin:
        yield HostProxyHandle(proxy_stdin)


@contextlib.contextmanager
def start_agent_proxy(invite: Invite) -> Iterator[ClockEndpoint]:
    """Run a proxy that forwards connections to the invite's host, and yield its local endpoint."""
    host = invite.address.host.strip("[]")
    is_encrypted = invite.server_key is not None
    with create_socket_path() as socket_path, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_path)
        listener.listen()
        with _run_proxy_process(listener, is_encrypted, "agent", host, str(invite.address.port)):
            yield ClockEndpoint(f"ipc://{socket_path}", invite.server_key)


@contextlib.contextmanager
def _run_proxy_process(listener: socket.socket, is_encrypted: bool, role: str, *target: str) -> Iterator[IO[bytes]]:
    """Yield the proxy's standard input. The proxy exits when that is closed, so it never outlives this process."""
    descriptor = listener.fileno()
    mechanism = "curve" if is_encrypted else "plain"
    command = [sys.executable, "-I", "-S", tcp_proxy.__file__, str(descriptor), mechanism, role, *target]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[descriptor], start_new_session=True
    ) as process:
        listener.close()
        assert process.stdin is not None
        try:
            yield process.stdin
        finally:
            # Closing the pipe is not enough, because a process that an agent has forked may keep it open.
            process.communicate(b"\n")
