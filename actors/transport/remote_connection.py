"""A remote agent's connection to a host, which may start after the agent, crash and restart.

ZeroMQ reconnects automatically. A socket monitor reports each completed handshake, and `Hello` is sent after each one.
"""

import contextlib
import math
import time
from typing import Self, override

import anyio
import msgspec
import zmq
from zmq.utils.monitor import recv_monitor_message

from actors.errors import JoinError
from actors.infra.diagnostics import diagnostics
from actors.protocol.messages import (
    MAX_MESSAGE_BYTES,
    Hello,
    History,
    MessageFromClock,
    MessageToClock,
    Ping,
    Refused,
    Request,
    Results,
    Welcome,
)
from actors.transport.connection import ClockConnection
from actors.transport.invites import Invite
from actors.transport.proxy_launcher import AcknowledgementBuffer, disable_shared_buffers, start_agent_proxy
from actors.transport.sockets import (
    HEARTBEAT_TIMEOUT_SECONDS,
    NO_WAIT,
    Context,
    enable_heartbeats,
    has_message,
    wait_for_message,
)

_POLL_INTERVAL_SECONDS = 0.1
_HELLO_RETRY_INTERVAL_SECONDS = 0.5
# This is long enough for the host to detect that the seat's previous connection is dead.
_HELLO_RETRY_TIMEOUT_SECONDS = HEARTBEAT_TIMEOUT_SECONDS + 4
_MAX_RECONNECT_INTERVAL_MS = 1000
_MAX_FAILED_HANDSHAKES = 2
_GREETING_TIMEOUT_SECONDS = 2
_ZMTP_SIGNATURE_START = b"\xff"
# The send queue must hold the acknowledgements of a complete batch history, and those of a long pause.
_MAX_QUEUED_MESSAGES = 4096
# Decoded lists take many times their encoded size, so only a view, which is binary, may be larger than this.
_MAX_STRUCTURED_BYTES = 2 * 2**20
_VIEW_DECODER: msgspec.msgpack.Decoder[MessageFromClock] = msgspec.msgpack.Decoder(Request | History | Results)
_KEY_REJECTED_EVENTS = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
_MONITORED_EVENTS = (
    _KEY_REJECTED_EVENTS | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
)


class RemoteClockConnection(ClockConnection):
    """A `ClockConnection` that passes through a TCP proxy process and claims its seat again after each reconnection.

    `poll` and `receive` handle `Ping` and `Refused` internally. They raise `JoinError` if the host rejects the agent,
    sends a message that cannot be decoded or stops reading. `receive` also raises it after `wait_seconds` in which the
    agent has no seat and the host sends nothing.
    """

    is_remote = True

    def __init__(self, context: Context, invite: Invite, hello: Hello, wait_seconds: float) -> None:
        disable_shared_buffers(context)
        super().__init__(context, invite.endpoint, hello)
        self._invite = invite
        self._address = invite.address
        self._wait_seconds = wait_seconds
        self._resources = contextlib.ExitStack()
        self._acknowledgements = AcknowledgementBuffer()
        self._is_connected = False
        self._has_seat = False
        self._pending_error: JoinError | None = None  # Another thread may detect it, so the next `poll` raises it.
        self._last_contact_at = time.monotonic()
        self._first_rejection_at = math.inf
        self._next_hello_at = math.inf
        self._failed_handshake_count = 0

        enable_heartbeats(self._socket)
        self._socket.maxmsgsize = MAX_MESSAGE_BYTES
        # A full receive queue would stop the heartbeats while the agent is busy. The proxy bounds the queue instead.
        self._socket.rcvhwm = 0
        self._socket.sndhwm = _MAX_QUEUED_MESSAGES
        self._socket.reconnect_ivl_max = _MAX_RECONNECT_INTERVAL_MS
        self._monitor = self._socket.get_monitor_socket(_MONITORED_EVENTS)

    @override
    def __enter__(self) -> Self:
        try:
            proxy_endpoint = self._resources.enter_context(start_agent_proxy(self._invite))
            self._socket.connect(proxy_endpoint.address)
        except (zmq.ZMQError, OSError) as error:
            self.__exit__()
            raise JoinError(f"cannot connect to {self._address}: {error.strerror or error}") from None
        diagnostics.info("connecting", host=str(self._address))
        return self

    @override
    def __exit__(self, *_: object) -> None:
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()
        self._resources.close()

    @override
    def send(self, message: MessageToClock) -> None:
        """Queue `message`, or drop it if the agent has no seat. The host repeats its open request after a reconnect."""
        self._maintain_connection()
        if self._has_seat:
            self._send(message)

    @override
    def report_provider_wait(self, is_waiting: bool) -> None:
        """Send `is_waiting`, and claim the seat again after a reconnection without waiting for the agent's answer."""
        self._maintain_connection()
        if self._is_connected:
            super().report_provider_wait(is_waiting)

    @override
    def poll(self) -> MessageFromClock | None:
        self._maintain_connection()
        if self._pending_error:
            raise self._pending_error
        while True:
            try:
                message = super().poll()
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise JoinError(f"the host sent a message that cannot be decoded: {error}") from None
            if message is None:
                return None
            if isinstance(message, Refused):
                self._handle_rejection(message)
                continue
            if isinstance(message, Welcome):
                self._has_seat = True
                self._first_rejection_at = math.inf
                diagnostics.info(
                    "seat assigned", seat=message.seat, episodes=message.episodes, deadline=message.deadline
                )
            self._last_contact_at = time.monotonic()
            if not isinstance(message, Ping):
                return message

    @override
    async def receive(self) -> MessageFromClock:
        while (message := self.poll()) is None:
            if self._failed_handshake_count >= _MAX_FAILED_HANDSHAKES:
                await self._diagnose_handshake_failure()
            if not self._has_seat and time.monotonic() - self._last_contact_at > self._wait_seconds:
                raise JoinError(
                    f"no response from a host at {self._address} for {self._wait_seconds:g} s. "
                    "Check that the host is running and reachable, or increase --wait"
                )
            with anyio.move_on_after(_POLL_INTERVAL_SECONDS):
                await wait_for_message(self._socket, self._descriptor)
        return message

    @override
    def _send(self, message: MessageToClock) -> None:
        try:
            super()._send(message)
        except zmq.Again:
            self._pending_error = JoinError(
                f"the send queue is full, because the host at {self._address} does not read this agent's messages"
            )

    @override
    def _decode(self, data: bytes) -> MessageFromClock:
        self._acknowledgements.add_message(len(data))
        return _VIEW_DECODER.decode(data) if len(data) > _MAX_STRUCTURED_BYTES else super()._decode(data)

    def _send_control_frame(self, frame: bytes) -> None:
        self._socket.send(frame, NO_WAIT)

    def _maintain_connection(self) -> None:
        """Handle the pending monitor events, then send the `Hello` and the acknowledgements that are due."""
        while has_message(self._monitor):
            self._handle_monitor_event(recv_monitor_message(self._monitor)["event"])
        if time.monotonic() >= self._next_hello_at:
            self._next_hello_at = math.inf
            self._is_provider_wait_sent = False  # An accepted `Hello` resets the host's value.
            self._send(self._hello)
        if self._is_connected:
            with contextlib.suppress(zmq.Again):
                self._acknowledgements.flush_if_due(self._send_control_frame)

    def _handle_monitor_event(self, event: int) -> None:
        if self._has_seat:  # Each monitored event implies that the previous connection has ended.
            if not has_message(self._socket):  # If the host has finished normally, its `Stop` is in the queue.
                diagnostics.warning("lost the connection to the host; reconnecting", seconds=self._wait_seconds)
            self._has_seat = False
            self._last_contact_at = time.monotonic()
        if event & _KEY_REJECTED_EVENTS:
            self._pending_error = self._create_key_error()
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            self._failed_handshake_count += 1
        self._is_connected = event == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if self._is_connected:
            self._failed_handshake_count = 0
            self._next_hello_at = 0

    def _handle_rejection(self, rejection: Refused) -> None:
        """Schedule another `Hello`, or raise `JoinError` if the rejection is final or the retries have timed out."""
        now = time.monotonic()
        retry_timeout_seconds = min(_HELLO_RETRY_TIMEOUT_SECONDS, self._wait_seconds)
        if not rejection.retry or now - self._first_rejection_at > retry_timeout_seconds:
            raise JoinError(f"the host rejected this agent: {rejection.reason}")
        if self._first_rejection_at == math.inf:
            diagnostics.warning("the host rejected this agent; retrying for a few seconds", reason=rejection.reason)
            self._first_rejection_at = now
        self._last_contact_at = now
        self._next_hello_at = now + _HELLO_RETRY_INTERVAL_SECONDS

    async def _diagnose_handshake_failure(self) -> None:
        """Raise `JoinError` if handshakes fail because the invite has the wrong key.

        A host with a different key closes the connection, and so does a tunnel with no host behind it. Only a host
        sends a ZMTP greeting first.
        """
        self._failed_handshake_count = 0
        greeting = b""
        with anyio.move_on_after(_GREETING_TIMEOUT_SECONDS):
            try:
                async with await anyio.connect_tcp(self._address.host.strip("[]"), self._address.port) as stream:
                    greeting = await stream.receive(1)
            except OSError, anyio.EndOfStream, anyio.BrokenResourceError:
                return
        if greeting == _ZMTP_SIGNATURE_START and await self._is_handshake_still_failing():
            raise self._create_key_error()

    async def _is_handshake_still_failing(self) -> bool:
        """Wait for further handshakes, because the host or the network may have recovered since the last failure."""
        with anyio.move_on_after(HEARTBEAT_TIMEOUT_SECONDS / 2):
            while self._failed_handshake_count < _MAX_FAILED_HANDSHAKES and not has_message(self._socket):
                await anyio.sleep(_POLL_INTERVAL_SECONDS)
                self._maintain_connection()
        return self._failed_handshake_count >= _MAX_FAILED_HANDSHAKES

    def _create_key_error(self) -> JoinError:
        return JoinError(
            f"the host at {self._address} does not accept this invite's key, so the invite is for a different run. "
            "Request a new invite from the host"
        )
