"""The clock's `ROUTER` socket: it authenticates actors, accepts their replies and enforces their deadlines.

A peer is identified only by its connection's routing id, so no message can act for another seat. Every message other
than a `Hello`, a `ProviderWait` or the reply to the open tick is dropped.

The texts of `Refused` and `Notice` messages are sent over the wire, where other clients may match them.
"""

import hmac
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import cast

import anyio
import anyio.lowlevel
import msgspec
import zmq

from actors.errors import unwrap_exception_group
from actors.infra.diagnostics import diagnostics
from actors.protocol.messages import (
    MAX_HELLO_BYTES,
    ROUTING_ID_BYTES,
    DealReply,
    DealRequest,
    Hello,
    History,
    MessageFromClock,
    MessageToClock,
    Notice,
    PackedView,
    Ping,
    ProviderWait,
    Refused,
    Reply,
    Request,
    Stop,
    VersionHello,
)
from actors.protocol.versions import adapt_welcome, describe_version_mismatch
from actors.transport.peer_slot import PeerSlot
from actors.transport.proxy_launcher import HostProxyHandle, encode_slot_grant
from actors.transport.sockets import MORE_NO_WAIT, NO_WAIT, Socket, has_message, wait_for_message
from actors.transport.tcp_proxy import MAX_HEARTBEAT_BYTES, ControlFrame
from speedrun.engine.answers import Answer
from speedrun.errors import AgentError

_DECODER: msgspec.msgpack.Decoder[MessageToClock] = msgspec.msgpack.Decoder(MessageToClock)
# `Hello.details` takes many times its encoded size in memory, so a message over MAX_HELLO_BYTES is decoded with this.
_REPLY_DECODER: msgspec.msgpack.Decoder[MessageToClock] = msgspec.msgpack.Decoder(Reply | DealReply)
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_PING_INTERVAL_SECONDS = 1.0
_MIN_HELLO_INTERVAL_SECONDS = 0.25
_MAX_NOTICES_PER_TICK = 3
_MAX_LOGGED_REJECTIONS_PER_SECOND = 10
_MAX_REASON_LENGTH = 200
_MAX_DRAINED_MESSAGES_PER_SLOT = 8
# Decoding blocks the event loop. An honest agent sends one reply per tick, and possibly a late one.
_LARGE_MESSAGE_BYTES = 2**20
_MAX_LARGE_MESSAGES_PER_TICK = 4


class MessageRouter:
    """Sends and receives all of the clock's messages. Incoming ones are handled only while a method is awaited.

    Args:
        socket: The clock's `ROUTER` socket.
        wait_seconds: The limit on provider waits of local seats, whose slots have no limit until they are assigned.
        proxy: The TCP proxy through which remote agents connect, or None if there are no remote agents.
    """

    def __init__(self, socket: Socket, wait_seconds: float, proxy: HostProxyHandle | None) -> None:
        self._socket = socket
        self._descriptor = socket.fileno()
        self._wait_seconds = wait_seconds
        self._proxy = proxy
        self._proxy_slot_indices: dict[PeerSlot, int] = {}
        self._slots: list[PeerSlot] = []
        self._slots_by_routing_id: dict[bytes, PeerSlot] = {}
        self._has_timers = False
        self._next_ping_at = 0.0
        self._rejection_window_second = 0
        self._rejection_count = 0  # Only those within `_rejection_window_second` are counted.

    def send(self, slot: PeerSlot, message: MessageFromClock) -> None:
        """Send `message` to the actor in `slot`, if there is one, without blocking.

        If the peer has disconnected or its queue is full, the slot is vacant until the next accepted `Hello`.
        """
        if slot.routing_id is not None and not self._try_send(slot.routing_id, message):
            del self._slots_by_routing_id[slot.routing_id]
            slot.routing_id = None
            slot.vacant_since = time.monotonic()
            if slot.is_remote and not isinstance(message, Stop):
                diagnostics.warning(f"{slot.name} disconnected; waiting for it to reconnect", seconds=slot.wait_seconds)

    def send_request(self, slot: PeerSlot, request: Request | DealRequest) -> None:
        """Send `request`, and start its deadline."""
        slot.open_request(request.tick, time.monotonic())
        self.send(slot, request)

    def send_view(self, slot: PeerSlot, view: PackedView, tick: int | None) -> None:
        """Send `view` as the `Request` of `tick`, or as `History` if `tick` is None, and keep it for a reconnection."""
        if (view.step == 1 and not view.round_index) or not slot.is_remote:
            slot.views.clear()
        slot.views.append(view)
        if tick is None:
            self.send(slot, History(view))
        else:
            self.send_request(slot, Request(tick, view))

    async def wait_for_peers(self, run_slots: Sequence[PeerSlot], remote_slots: Iterable[PeerSlot]) -> None:
        """Start a run: send each seat its `Welcome`, and wait until every slot of the run is occupied.

        Args:
            run_slots: The slots of the run's seats and dealer.
            remote_slots: The slots whose connections stay open whether or not they take part in this run.

        Raises:
            AbsenceError: A slot stayed vacant for its `wait_seconds`.
            AgentError: A local agent differs from the one that the log records for its seat.
        """
        self._slots = list(dict.fromkeys([*run_slots, *remote_slots]))
        self._slots_by_routing_id = {slot.routing_id: slot for slot in self._slots if slot.routing_id is not None}
        self._has_timers = any(slot.is_remote or slot.deadline_seconds < math.inf for slot in self._slots)
        for slot in run_slots:
            slot.vacant_since = time.monotonic()
            slot.reply = None
            self._send_welcome(slot)
        while vacant_slots := [slot for slot in run_slots if slot.routing_id is None]:
            await self._handle_next_event(vacant_slots)

    async def collect_answers(self, seat_slots: Sequence[PeerSlot]) -> list[Answer | None]:
        """Wait until no seat has an open request, and return each seat's answer, or None for a missed deadline.

        Raises:
            AbsenceError: A seat has disconnected permanently or missed too many deadlines.
        """
        while pending_slots := [slot for slot in seat_slots if slot.open_tick is not None]:
            await self._handle_next_event(pending_slots)
        return cast("list[Answer | None]", [slot.reply for slot in seat_slots])

    async def collect_deal(self, dealer_slot: PeerSlot) -> DealReply:
        """Wait for the response to the dealer's open request, and return it."""
        while dealer_slot.open_tick is not None:
            await self._handle_next_event([dealer_slot])
        assert isinstance(dealer_slot.reply, DealReply)  # The dealer has no deadline.
        return dealer_slot.reply

    async def serve_during[Result](self, function: Callable[..., Awaitable[Result]], *arguments: object) -> Result:
        """Await `function(*arguments)` in a child task, while this task sends pings and handles incoming messages."""
        results: list[Result] = []

        async def call_and_stop_serving() -> None:
            results.append(await function(*arguments))
            task_group.cancel_scope.cancel()

        with unwrap_exception_group():
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(call_and_stop_serving)
                while True:
                    await self._handle_next_event([])
        return results[0]

    def _send_welcome(self, slot: PeerSlot) -> None:
        """Start the run for the agent in `slot`, or vacate the slot if its protocol cannot play the scenario."""
        if slot.welcome is None or slot.hello is None or slot.routing_id is None:
            return
        if version_mismatch := describe_version_mismatch(slot.hello.protocol, slot.welcome.scenario):
            self._send_rejection(slot.routing_id, Refused(version_mismatch))
            del self._slots_by_routing_id[slot.routing_id]
            slot.routing_id = slot.hello = None
        else:
            self.send(slot, adapt_welcome(slot.welcome, slot.hello.protocol))

    def _try_send(self, routing_id: bytes, message: MessageFromClock) -> bool:
        return self._try_send_frame(routing_id, msgspec.msgpack.encode(message))

    def _try_send_frame(self, routing_id: bytes, data: bytes) -> bool:
        """Return False if the peer has disconnected or its queue is full."""
        try:
            self._socket.send(routing_id, MORE_NO_WAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        self._socket.send(data, NO_WAIT)
        return True

    async def _handle_next_event(self, pending_slots: list[PeerSlot]) -> None:
        """Wait for one message or timer and handle it. Only the deadlines of `pending_slots` are enforced."""
        if self._has_timers:
            next_timer_at = min([self._next_ping_at, *(slot.get_deadline() for slot in pending_slots)])
            timeout_seconds = next_timer_at - time.monotonic()
            if timeout_seconds <= 0:
                await self._handle_timers(pending_slots)
                return
            if not has_message(self._socket):
                with anyio.move_on_after(timeout_seconds) as timeout_scope:
                    await wait_for_message(self._socket, self._descriptor)
                if timeout_scope.cancelled_caught:
                    return
        elif not has_message(self._socket):
            await wait_for_message(self._socket, self._descriptor)
        if not self._receive_message():
            await anyio.lowlevel.checkpoint()  # A message flood must not starve the actors on this event loop.

    async def _handle_timers(self, pending_slots: list[PeerSlot]) -> None:
        """Ping the remote agents, and time out those of `pending_slots` whose deadline has passed."""
        # A reply that arrived while the clock was busy counts as on time. ZeroMQ reads its peers round-robin, so a
        # flood from one peer cannot push another peer's reply beyond this limit.
        for _ in range(_MAX_DRAINED_MESSAGES_PER_SLOT * len(self._slots)):
            if has_message(self._socket):
                self._receive_message()
        await anyio.lowlevel.checkpoint()

        for slot in self._slots:
            if slot.is_remote:
                self.send(slot, Ping())  # This fails, and vacates the slot, once ZeroMQ has dropped the connection.
        if self._proxy:
            self._proxy.allow_more_connections()
        self._next_ping_at = time.monotonic() + _PING_INTERVAL_SECONDS

        for slot in pending_slots:
            is_still_pending = slot.open_tick is not None or (slot.routing_id is None and slot.reply is None)
            if is_still_pending and slot.get_deadline() <= time.monotonic():
                tick = slot.open_tick
                slot.handle_timeout()
                diagnostics.warning(f"{slot.name} missed its deadline", tick=tick)
                self.send(slot, Notice(f"tick {tick} timed out"))

    def _receive_message(self) -> bool:
        """Receive and handle one pending message. Return whether it was an accepted reply."""
        routing_id = self._socket.recv(NO_WAIT)
        frame = self._socket.recv(NO_WAIT, copy=False)
        is_accepted_reply = self._handle_frame(routing_id, frame)
        # A multipart message is never acknowledged, so it permanently consumes its connection's backlog.
        if self._proxy and not frame.more and len(frame) > MAX_HEARTBEAT_BYTES:
            slot = self._slots_by_routing_id.get(routing_id)
            if slot is None or slot.is_remote:
                self._try_send_frame(routing_id, bytes(ControlFrame.ACKNOWLEDGE))
        return is_accepted_reply

    def _handle_frame(self, routing_id: bytes, frame: zmq.Frame) -> bool:
        """Decode and dispatch the first frame of a message. Return whether it was an accepted reply."""
        slot = self._slots_by_routing_id.get(routing_id)
        if frame.more:
            while self._socket.recv(NO_WAIT, copy=False).more:
                pass
            self._report_dropped_message(slot, "a message has one frame")
            return False

        decoder = _DECODER
        if len(frame) > MAX_HELLO_BYTES:
            if not self._admit_oversized_frame(slot, len(frame)):
                return False
            decoder = _REPLY_DECODER
        try:
            message = decoder.decode(frame.buffer)
        except _DECODE_ERRORS as error:
            self._reject_malformed_hello(routing_id, frame.buffer[:MAX_HELLO_BYTES], error)
            self._report_dropped_message(slot, f"unreadable message: {error}")
            return False

        if isinstance(message, Hello):
            self._authenticate_peer(routing_id, message)
            return False
        if slot is None:
            return False
        if isinstance(message, ProviderWait):
            self._handle_provider_wait(slot, message.waiting)
            return False
        return self._handle_reply(slot, message)

    def _admit_oversized_frame(self, slot: PeerSlot | None, frame_bytes: int) -> bool:
        """Return whether to decode a frame over `MAX_HELLO_BYTES`, and count it against the per-tick limit."""
        if slot is None or slot.open_tick is None:
            self._report_dropped_message(slot, "no request is open")
            return False
        if frame_bytes > _LARGE_MESSAGE_BYTES:
            slot.large_message_count += 1
            if slot.large_message_count > _MAX_LARGE_MESSAGES_PER_TICK:
                reason = f"a tick allows {_MAX_LARGE_MESSAGES_PER_TICK} messages of over 1 MiB"
                self._report_dropped_message(slot, reason)
                return False
        return True

    def _handle_provider_wait(self, slot: PeerSlot, is_waiting: bool) -> None:
        if is_waiting == slot.is_waiting_for_provider:
            return
        if is_waiting and slot.provider_wait_changed_at < slot.requested_at:  # Log at most once per tick.
            diagnostics.info(
                f"{slot.name} is waiting for its provider; its deadline is suspended", seconds=slot.wait_seconds
            )
        slot.is_waiting_for_provider = is_waiting
        slot.provider_wait_changed_at = time.monotonic()

    def _handle_reply(self, slot: PeerSlot, reply: Reply | DealReply) -> bool:
        """Complete the slot's open request if `reply` is a valid response to it. Return whether it was."""
        is_dealer = slot.welcome is None
        if reply.tick != slot.open_tick or isinstance(reply, DealReply) != is_dealer:
            self._report_dropped_message(slot, f"tick {reply.tick} is not open")
            return False
        if isinstance(reply, DealReply):
            slot.complete_request(reply)
            return True
        try:
            slot.validate_answer(reply.answer)
        except ValueError as error:
            self._report_dropped_message(slot, f"malformed answer: {error}")
            return False
        slot.complete_request(reply.answer.truncate_texts() if slot.is_remote else reply.answer)
        return True

    def _report_dropped_message(self, slot: PeerSlot | None, reason: str) -> None:
        """Send a `Notice`, unless the sender has no slot or has reached its limit for this tick."""
        if slot is not None and slot.notice_count < _MAX_NOTICES_PER_TICK:
            slot.notice_count += 1
            reason = reason[:_MAX_REASON_LENGTH]
            diagnostics.debug(f"dropped a message from {slot.name}", reason=reason)
            self.send(slot, Notice(f"dropped a message: {reason}"))

    def _authenticate_peer(self, routing_id: bytes, hello: Hello) -> None:
        """Assign the slot that `hello.token` authorizes to the connection, or send it `Refused`."""
        token = hello.token.encode()
        slot = next((slot for slot in self._slots if hmac.compare_digest(slot.token.encode(), token)), None)
        scenario = slot.welcome.scenario if slot and slot.welcome else None
        if version_mismatch := describe_version_mismatch(hello.protocol, scenario):
            self._send_rejection(routing_id, Refused(version_mismatch))
        elif slot is None:
            self._send_rejection(routing_id, Refused("this invite opens no seat of this match"))
        elif rejection := self._check_slot_claim(slot, routing_id, hello):
            self._send_rejection(routing_id, rejection)
        else:
            self._assign_slot(slot, routing_id, hello)

    def _check_slot_claim(self, slot: PeerSlot, routing_id: bytes, hello: Hello) -> Refused | None:
        """Return the rejection of an authenticated claim to `slot`, or None if the claim is valid.

        Raises:
            AgentError: A local agent differs from the one that the log records for its seat.
        """
        if len(routing_id) < ROUTING_ID_BYTES:
            return Refused("a connection needs a routing id of 16 random bytes")
        if self._slots_by_routing_id.get(routing_id, slot) is not slot:
            return Refused("a connection holds one seat")
        if slot.routing_id != routing_id:
            self.send(slot, Ping())  # This vacates the slot if its current connection has closed.
        is_occupied = slot.routing_id not in (None, routing_id)
        if is_occupied or time.monotonic() - slot.assigned_at < _MIN_HELLO_INTERVAL_SECONDS:
            return Refused(f"{slot.name} is taken", retry=True)
        if reason := slot.get_rejection_reason(hello):
            if not slot.is_remote:
                raise AgentError(reason)
            return Refused(reason)
        return None

    def _assign_slot(self, slot: PeerSlot, routing_id: bytes, hello: Hello) -> None:
        """Bind the connection to `slot`, and send it the `Welcome`, the batch's history and the open request."""
        if slot.is_remote:
            diagnostics.info(f"{slot.name} {'reconnected' if slot.hello else 'joined'}", agent=hello.agent)
            proxy_slot_index = self._proxy_slot_indices.setdefault(slot, len(self._proxy_slot_indices))
            for frame in encode_slot_grant(proxy_slot_index):
                if not self._try_send_frame(routing_id, frame):
                    break
        slot.hello = hello
        slot.routing_id = routing_id
        slot.assigned_at = time.monotonic()
        slot.is_waiting_for_provider = False
        slot.wait_seconds = min(slot.wait_seconds, self._wait_seconds)
        self._slots_by_routing_id[routing_id] = slot
        self._send_welcome(slot)
        for view in slot.views:
            if view is slot.views[-1] and slot.open_tick is not None:
                self.send(slot, Request(slot.open_tick, view))
            else:
                self.send(slot, History(view))

    def _reject_malformed_hello(self, routing_id: bytes, data: memoryview, error: Exception) -> None:
        """Send `Refused` if `data`, which failed to decode with `error`, is a `Hello` of any protocol version."""
        try:
            peer_version = msgspec.msgpack.decode(data, type=VersionHello).protocol
        except _DECODE_ERRORS:
            return
        reason = describe_version_mismatch(peer_version, None) or f"bad hello: {error}"
        self._send_rejection(routing_id, Refused(reason))

    def _send_rejection(self, routing_id: bytes, rejection: Refused) -> None:
        """Send `rejection`. The diagnostic is rate-limited, because any peer can trigger it."""
        current_second = int(time.monotonic())
        if current_second != self._rejection_window_second:
            self._rejection_window_second = current_second
            self._rejection_count = 0
        self._rejection_count += 1
        if self._rejection_count <= _MAX_LOGGED_REJECTIONS_PER_SECOND:
            diagnostics.info("rejected a connection", reason=rejection.reason[:_MAX_REASON_LENGTH])
        self._try_send(routing_id, rejection)
