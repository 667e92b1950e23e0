"""Runs plain ZeroMQ sockets under anyio, which takes half the time of `zmq.asyncio`.

A ZeroMQ socket's file descriptor is edge-triggered. Each socket therefore has one owning task, which checks for pending
events before it waits. Waiting consumes no message, so it can be cancelled without losing one.
"""

import secrets
from typing import NamedTuple

import anyio
import anyio.lowlevel
import zmq

from actors.protocol.messages import ROUTING_ID_BYTES

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

HEARTBEAT_TIMEOUT_SECONDS = 10.0
_HEARTBEAT_INTERVAL_MS = 1000
_CHECKPOINTS_BEFORE_WAIT = 4

# These are plain integers, because arithmetic on pyzmq's flag enums takes longer than the socket calls themselves.
NO_WAIT = int(zmq.DONTWAIT)
MORE_NO_WAIT = int(zmq.SNDMORE | zmq.DONTWAIT)
_READABLE = int(zmq.POLLIN)


class ClockEndpoint(NamedTuple):
    """The information that an actor needs to connect to the clock.

    Attributes:
        address: A ZeroMQ address, such as `tcp://127.0.0.1:7420`.
        server_key: The clock's public CURVE key in Z85, or None if the connection is not encrypted.
    """

    address: str
    server_key: bytes | None = None

    @property
    def is_inproc(self) -> bool:
        """Whether only the clock's own process can connect."""
        return self.address.startswith("inproc:")


def has_message(socket: Socket) -> bool:
    """Return whether `socket` can receive a message without blocking."""
    return bool(socket.get(zmq.EVENTS) & _READABLE)  # type: ignore[operator]


async def wait_for_message(socket: Socket, descriptor: int) -> None:
    """Wait until `socket` has a message, without receiving it.

    Args:
        socket: A socket that the calling task owns.
        descriptor: The cached result of `socket.fileno()`.
    """
    # A peer on the same event loop replies within one or two iterations, and an iteration takes far less time than
    # registering the descriptor with the selector.
    for _ in range(_CHECKPOINTS_BEFORE_WAIT):
        await anyio.lowlevel.checkpoint()
        if has_message(socket):
            return
    while not has_message(socket):
        await anyio.wait_readable(descriptor)


def enable_heartbeats(socket: Socket) -> None:
    """Enable heartbeats and the handshake timeout.

    ZeroMQ's I/O thread sends the heartbeats, so they continue while an agent blocks the event loop.
    """
    timeout_ms = int(HEARTBEAT_TIMEOUT_SECONDS * 1000)
    socket.heartbeat_ivl = _HEARTBEAT_INTERVAL_MS
    socket.heartbeat_timeout = timeout_ms
    socket.handshake_ivl = timeout_ms


def create_client_socket(context: Context, endpoint: ClockEndpoint) -> Socket:
    """Create a `DEALER` socket for `endpoint`, without connecting it.

    The clock identifies a peer by its routing id, so the random id is as secret as the actor's token.
    """
    socket = context.socket(zmq.DEALER)
    socket.linger = 0
    socket.ipv6 = "[" in endpoint.address
    socket.routing_id = b"\x01" + secrets.token_bytes(ROUTING_ID_BYTES)  # ZeroMQ reserves a first byte of zero.
    if endpoint.server_key:
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = endpoint.server_key
    return socket
