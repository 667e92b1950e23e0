"""An actor's connection to a clock on the same machine. `remote_connection` extends it for unreliable networks."""

import contextlib
from typing import Self

import msgspec
import zmq

from actors.protocol.messages import (
    MAX_HELLO_BYTES,
    MAX_MESSAGE_BYTES,
    Hello,
    MessageFromClock,
    MessageToClock,
    ProviderWait,
)
from actors.transport.sockets import (
    NO_WAIT,
    ClockEndpoint,
    Context,
    create_client_socket,
    has_message,
    wait_for_message,
)
from speedrun.errors import AgentError

_DECODER: msgspec.msgpack.Decoder[MessageFromClock] = msgspec.msgpack.Decoder(MessageFromClock)


class ClockConnection:
    """A context manager that connects to the clock and sends `hello` on entry, and closes the socket on exit.

    Attributes:
        is_remote: Whether the clock is an untrusted peer, whose messages the actor must validate.

    Raises:
        AgentError: The encoded `hello` exceeds `MAX_HELLO_BYTES`.
    """

    is_remote = False

    def __init__(self, context: Context, endpoint: ClockEndpoint, hello: Hello) -> None:
        hello_bytes = len(msgspec.msgpack.encode(hello))
        if hello_bytes > MAX_HELLO_BYTES:
            raise AgentError(
                f"agent {hello.agent} has a name and log_details of {hello_bytes:,} bytes, but the limit is "
                f"{MAX_HELLO_BYTES:,}. Shorten log_details"
            )
        self._endpoint = endpoint
        self._hello = hello
        self._socket = create_client_socket(context, endpoint)
        self._descriptor = self._socket.fileno()
        self._is_provider_wait_sent = False

    def __enter__(self) -> Self:
        self._socket.connect(self._endpoint.address)
        self._send(self._hello)
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def send(self, message: MessageToClock) -> None:
        """Queue `message` for the clock without blocking.

        Raises:
            AgentError: The encoded message exceeds `MAX_MESSAGE_BYTES`.
        """
        self._send(message)

    def report_provider_wait(self, is_waiting: bool) -> None:
        """Send `is_waiting` unless the clock already has that value. The caller may be in any thread."""
        if is_waiting != self._is_provider_wait_sent:
            with contextlib.suppress(zmq.Again):  # The send queue is full; the next call tries again.
                self._send(ProviderWait(is_waiting))
                self._is_provider_wait_sent = is_waiting

    def poll(self) -> MessageFromClock | None:
        """Return the next message if one has arrived, or None."""
        return self._decode(self._socket.recv(NO_WAIT)) if has_message(self._socket) else None

    async def receive(self) -> MessageFromClock:
        """Wait for the next message and return it. Cancellation loses no message."""
        await wait_for_message(self._socket, self._descriptor)
        return _DECODER.decode(self._socket.recv(NO_WAIT))

    def _send(self, message: MessageToClock) -> None:
        """Encode and queue `message`. Every outgoing message passes through this method, including `Hello`."""
        data = msgspec.msgpack.encode(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise AgentError(
                f"agent {self._hello.agent} produced a reply of {len(data):,} bytes in one step, but the limit is "
                f"{MAX_MESSAGE_BYTES // 2**20} MiB. Reduce the batch size"
            )
        self._socket.send(data, NO_WAIT)

    def _decode(self, data: bytes) -> MessageFromClock:
        return _DECODER.decode(data)
