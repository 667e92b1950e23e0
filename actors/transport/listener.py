"""Binds the clock's socket to one endpoint for local actors, and to a second endpoint for remote agents."""

import contextlib
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path

import zmq

from actors.config import Hosting, Transport
from actors.protocol.messages import MAX_MESSAGE_BYTES
from actors.transport.invites import SECRET_BYTES, Address, HostKeys, Invite, read_or_create_secret
from actors.transport.proxy_launcher import HostProxyHandle, create_socket_path, start_host_proxy
from actors.transport.sockets import ClockEndpoint, Context, Socket, enable_heartbeats
from replay.log.events import RunStarted
from speedrun.errors import SpeedRunError

_WILDCARD_HOSTS = ("*", "0.0.0.0", "[::]")
_LINGER_MS = 2000
_MAX_RECEIVED_MESSAGES_PER_PEER = 4


@contextlib.contextmanager
def bind_local_socket(
    context: Context, transport: Transport, turn_count: int
) -> Iterator[tuple[Socket, ClockEndpoint]]:
    """Create the clock's `ROUTER` socket and bind it for the actors on this machine.

    Args:
        context: The ZeroMQ context that owns the socket.
        transport: The ZeroMQ transport. `tcp` listens on loopback, and is encrypted with a random key.
        turn_count: The number of turns per episode, which determines the size of the send queue.

    Yields:
        The socket, and the endpoint to which local actors connect.
    """
    with contextlib.ExitStack() as resources:
        router_socket = resources.enter_context(context.socket(zmq.ROUTER))
        router_socket.linger = _LINGER_MS
        router_socket.router_mandatory = True
        router_socket.router_handover = True
        router_socket.maxmsgsize = MAX_MESSAGE_BYTES
        router_socket.sndhwm = 2 * turn_count + 64  # The queue must hold the complete history of a batch.
        router_socket.rcvhwm = _MAX_RECEIVED_MESSAGES_PER_PEER
        if transport == "tcp":
            keys = HostKeys(secrets.token_bytes(SECRET_BYTES))
            _configure_encryption(router_socket, keys)
            router_socket.bind("tcp://127.0.0.1:*")
            endpoint = ClockEndpoint(router_socket.get_string(zmq.LAST_ENDPOINT), keys.public_key)
        else:
            name = resources.enter_context(create_socket_path()) if transport == "ipc" else "speedrun/clock"
            endpoint = ClockEndpoint(f"{transport}://{name}")
            _bind_socket(router_socket, endpoint.address)
        yield router_socket, endpoint


def create_tcp_listener(scheme: str, host: str, port: int) -> socket.socket:
    """Return a listening TCP socket.

    Args:
        scheme: The URL scheme of the address in the error message.
        host: A host name, an IP address with or without brackets, or `*` for all interfaces.
        port: The port, or 0 for any free port.

    Raises:
        SpeedRunError: The address is invalid or cannot be bound.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bind_host = "" if host == "*" else host.strip("[]")
    try:
        return socket.create_server((bind_host, port), family=family, dualstack_ipv6=bind_host == "::")
    except (OSError, UnicodeError, TypeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise SpeedRunError(f"cannot listen at {scheme}://{host}:{port or '*'}: {cause}") from None


class RemoteListener:
    """The TCP endpoint for remote agents, and the keys of their invites.

    Unless `hosting` specifies them, a resumed run reuses its logged secret and port, so that its invites stay valid.

    Attributes:
        keys: The host's CURVE keys and seat tokens.
        logged_secret: The secret to store in the log. It is None if the secret comes from a file, because other runs
            may share that file.
        port: The TCP port. If any free port is acceptable, it is 0 until `open` has been called.
    """

    def __init__(self, hosting: Hosting, resumed_header: RunStarted | None) -> None:
        previous_secret = resumed_header.invite_secret if resumed_header else None
        previous_port = resumed_header.invite_port if resumed_header else None
        self.logged_secret: bytes | None = None
        if hosting.secret_file is not None:
            secret = read_or_create_secret(Path(hosting.secret_file).expanduser())
        else:
            secret = previous_secret or secrets.token_bytes(SECRET_BYTES)
            self.logged_secret = secret
        self.keys = HostKeys(secret, is_encrypted=not hosting.plain)
        self._bind_host, bind_port = Address.parse(hosting.bind)
        self.port = bind_port or previous_port or 0
        self._advertised_address = Address.parse(hosting.advertise) if hosting.advertise else None

    def open(self, router_socket: Socket, resources: contextlib.ExitStack) -> HostProxyHandle:
        """Listen on the TCP port, and start the proxy process that forwards its connections to `router_socket`.

        Args:
            router_socket: The clock's socket.
            resources: Takes ownership of the proxy. It must outlive the socket's ZeroMQ context, so that the last
                messages are delivered.

        Raises:
            SpeedRunError: The address cannot be bound.
        """
        tcp_listener = resources.enter_context(create_tcp_listener("tcp", self._bind_host, self.port))
        self.port = tcp_listener.getsockname()[1]
        socket_path = resources.enter_context(create_socket_path())
        _configure_encryption(router_socket, self.keys)
        enable_heartbeats(router_socket)
        _bind_socket(router_socket, f"ipc://{socket_path}")
        is_encrypted = self.keys.secret_key is not None
        return resources.enter_context(start_host_proxy(tcp_listener, socket_path, is_encrypted=is_encrypted))

    def create_invite(self, seat: int) -> Invite:
        """Return the invite to `seat`. A wildcard host is replaced with this machine's host name."""
        host, port = self._advertised_address or (self._bind_host, 0)
        if host in _WILDCARD_HOSTS:
            host = socket.gethostname().lower()
        return self.keys.create_invite(Address(host, port or self.port), seat)


def _configure_encryption(router_socket: Socket, keys: HostKeys) -> None:
    """Enable or disable CURVE. ZeroMQ applies the options only to subsequent binds."""
    if keys.secret_key:
        router_socket.curve_secretkey = keys.secret_key
    router_socket.curve_server = keys.secret_key is not None


def _bind_socket(router_socket: Socket, address: str) -> None:
    try:
        router_socket.bind(address)
    except zmq.ZMQError as error:
        raise SpeedRunError(f"cannot listen at {address}: {zmq.strerror(error.errno or 0)}") from None
