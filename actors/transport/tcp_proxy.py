"""A standalone process that relays ZeroMQ connections between TCP and one local socket, and bounds their memory use.

libzmq buffers every frame of a multipart message, and its limits apply only per frame or per complete message. Under
CURVE, the proxy can read a frame's length but not its MORE flag. It therefore counts the bytes that it has relayed
until the owner of the local socket acknowledges them, and closes a connection whose backlog stays at the limit. The
owner's control frames travel in the connection itself, are recognized only by their length, and are not relayed. CURVE
permits the resulting gaps in the nonces.

With heartbeats enabled, libzmq 4.3 aborts if a connection is reset while its queue is full (zeromq/libzmq#4364), which
any flooding peer can cause. The proxy therefore only half-closes the local side, and libzmq closes it.

The proxy is a process because, as a thread of the owner, it would wait for the GIL at every chunk. It is run as a
script and must import only the standard library, which keeps its start-up fast. `proxy_launcher` starts it.
"""

import collections
import contextlib
import enum
import io
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

type _SendFunction = Callable[[bytes], object]

MAX_CONNECTIONS = 200
MAX_BACKLOG_BYTES = 65 * 2**20
MAX_UNAUTHENTICATED_BACKLOG_BYTES = 128 * 2**10
# This is added to each frame's size in a backlog. It covers libzmq's bookkeeping, and bounds the number of frames.
FRAME_OVERHEAD_BYTES = 512
# libzmq consumes heartbeats internally, so a payload of up to this size is never acknowledged. It is released from the
# backlog together with the next message.
MAX_HEARTBEAT_BYTES = 7
BULK_ACKNOWLEDGEMENT_COUNT = 256
SLOT_INDEX_BITS = 8
# The clock writes this to the proxy's standard input about once per second while it reads its socket. Any other byte
# terminates the proxy.
CLOCK_IS_READING = b"."


class ControlFrame(enum.IntEnum):
    """A command from the local socket's owner. The value is the payload length; no message or heartbeat is as short.

    Attributes:
        ACKNOWLEDGE: Releases the oldest message of the backlog.
        ACKNOWLEDGE_BULK: Releases the oldest `BULK_ACKNOWLEDGEMENT_COUNT` messages.
        SLOT_BIT_0: Appends a 0 bit to the slot index.
        SLOT_BIT_1: Appends a 1 bit to the slot index.
        GRANT_SLOT: Grants this connection the slot whose index is the last `SLOT_INDEX_BITS` bits.
    """

    ACKNOWLEDGE = 0
    ACKNOWLEDGE_BULK = 1
    SLOT_BIT_0 = 2
    SLOT_BIT_1 = 3
    GRANT_SLOT = 4


_GREETING_BYTES = 64
_SIGNATURE_END_INDEX = 9
_MAJOR_VERSION_INDEX = 10
_LONG_FRAME_FLAG = 0x02
_CURVE_OVERHEAD_BYTES = 33
_MAX_HANDSHAKE_FRAME_BYTES = 8 * 2**10
_BUFFER_BYTES = 16 * 2**10
_CHUNK_BYTES = 256 * 2**10
_BACKLOG_TIMEOUT_SECONDS = 1
_SEND_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 4  # Twice this value must be less than libzmq's handshake timeout.
_CONNECT_RETRY_SECONDS = 0.25
_POLL_INTERVAL_SECONDS = 0.01
_LINGER_SECONDS = 2


class _Backlog:
    """The frames that were relayed to the local socket and have not been acknowledged. It is thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._changed = threading.Condition()
        self._total_bytes = 0
        # Each message's cost includes the heartbeats that preceded it.
        self._message_costs: collections.deque[int] = collections.deque()
        self._unassigned_bytes = 0

    def reserve(self, frame_bytes: int, is_message: bool) -> None:
        """Block until a frame fits within `max_bytes`, and then add it to the backlog.

        Raises:
            TimeoutError: The frame can never fit, or no capacity was released within the timeout.
        """
        cost = frame_bytes + FRAME_OVERHEAD_BYTES
        with self._changed:
            while self._total_bytes + cost > self.max_bytes:
                if cost > MAX_BACKLOG_BYTES or not self._changed.wait(_BACKLOG_TIMEOUT_SECONDS):
                    raise TimeoutError
            self._total_bytes += cost
            self._unassigned_bytes += cost
            if is_message:
                self._message_costs.append(self._unassigned_bytes)
                self._unassigned_bytes = 0

    def release_oldest(self, message_count: int) -> None:
        """Remove up to `message_count` acknowledged messages."""
        with self._changed:
            for _ in range(min(message_count, len(self._message_costs))):
                self._total_bytes -= self._message_costs.popleft()
            self._changed.notify()

    def release_newest(self) -> None:
        """Undo the reservation of a message that was not relayed completely."""
        with self._changed:
            if self._message_costs:
                self._total_bytes -= self._message_costs.pop()

    def raise_limit(self) -> None:
        """Increase `max_bytes` to the limit of a connection that has a slot."""
        with self._changed:
            self.max_bytes = MAX_BACKLOG_BYTES
            self._changed.notify()


class _SlotTable:
    """The connections that were granted each slot, oldest first. Only the oldest may have a large backlog."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._connections_by_slot: dict[int, list[_Connection]] = collections.defaultdict(list)

    def assign_connection(self, slot_index: int, connection: _Connection) -> None:
        """Add `connection` to the slot, and close the slot's earlier connections.

        `connection` gets the slot's limit once libzmq has freed them.
        """
        with self._lock:
            slot_connections = self._connections_by_slot[slot_index]
            if connection not in slot_connections:
                for previous_connection in slot_connections:
                    previous_connection.disconnect_peer()
                slot_connections.append(connection)
                slot_connections[0].backlog.raise_limit()

    def remove(self, connection: _Connection) -> None:
        """Remove a closed connection, and pass its backlog limit to the next connection of its slot."""
        with self._lock:
            for slot_connections in self._connections_by_slot.values():
                if connection in slot_connections:
                    slot_connections.remove(connection)
                    if slot_connections:
                        slot_connections[0].backlog.raise_limit()


def _is_valid_greeting_prefix(prefix: bytes) -> bool:
    """Return whether the non-empty `prefix` can be the start of a greeting of ZMTP 3 or later."""
    if prefix[0] != 0xFF:
        return False
    if len(prefix) > _SIGNATURE_END_INDEX and not prefix[_SIGNATURE_END_INDEX] & 1:
        return False
    return len(prefix) <= _MAJOR_VERSION_INDEX or prefix[_MAJOR_VERSION_INDEX] >= 3


class _FrameReader:
    """Reads ZMTP 3 from a socket. Every method raises EOFError at the end of the stream."""

    def __init__(self, source: socket.socket) -> None:
        self._reader = io.BufferedReader(io.FileIO(source.fileno(), closefd=False), _BUFFER_BYTES)

    def _read_exactly(self, size: int) -> bytes:
        data = self._reader.read(size)
        if len(data) < size:
            raise EOFError
        return data

    def _read_available(self, max_size: int) -> bytes:
        data = self._reader.read1(min(max_size, _CHUNK_BYTES))
        if not data:
            raise EOFError
        return data

    def relay_greeting(self, send: _SendFunction) -> None:
        """Relay the greeting incrementally, because each side waits for the start of the other side's greeting.

        A greeting that is not ZMTP 3 or later raises EOFError, because older versions use a different framing.
        """
        greeting = b""
        while len(greeting) < _GREETING_BYTES:
            data = self._read_available(_GREETING_BYTES - len(greeting))
            greeting += data
            if not _is_valid_greeting_prefix(greeting):
                raise EOFError
            send(data)

    def read_header(self) -> tuple[bytes, int]:
        """Return the next frame's header and the size of its body."""
        header = self._read_exactly(2)
        if header[0] & _LONG_FRAME_FLAG:
            header += self._read_exactly(7)
        return header, int.from_bytes(header[1:])

    def relay_frame(self, header: bytes, size: int, send: _SendFunction) -> None:
        """Pass `header` and the next `size` bytes to `send`, in chunks of bounded size."""
        chunk = self._read_available(size) if size else b""
        send(header + chunk)
        remaining_bytes = size - len(chunk)
        while remaining_bytes:
            chunk = self._read_available(remaining_bytes)
            send(chunk)
            remaining_bytes -= len(chunk)

    def skip_body(self, size: int) -> None:
        """Discard the next `size` bytes."""
        self._read_exactly(size)


class _Connection:
    """One proxied connection between the TCP socket `peer` and a Unix socket of the local ZeroMQ endpoint."""

    def __init__(self, peer: socket.socket, is_encrypted: bool, backlog: _Backlog, slots: _SlotTable) -> None:
        self._peer = peer
        self.backlog = backlog
        self._slots = slots
        self._overhead_bytes = _CURVE_OVERHEAD_BYTES if is_encrypted else 0
        self._handshake_frame_count = 2 if is_encrypted else 1
        self._peer_lock = threading.Lock()  # Another thread must not shut down a descriptor that is being reused.
        self.has_slot = False
        self.is_disconnected = False

    def disconnect_peer(self) -> None:
        """Shut down the TCP socket. Any thread may call this."""
        with self._peer_lock, contextlib.suppress(OSError):
            self.is_disconnected = True
            self._peer.shutdown(socket.SHUT_RDWR)

    def relay(self, local: socket.socket) -> None:
        """Relay frames in both directions until libzmq has closed `local`."""
        self._peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_TIMEOUT_SECONDS, 0))
        inbound_thread = threading.Thread(target=self._relay_inbound, args=[local], daemon=True)
        inbound_thread.start()
        with contextlib.suppress(OSError, EOFError):
            self._relay_outbound(_FrameReader(local))
        self.disconnect_peer()
        inbound_thread.join()

    def close(self) -> None:
        """Release the slot and close the TCP socket."""
        self._slots.remove(self)
        with self._peer_lock:
            self._peer.close()

    def _relay_inbound(self, local: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._relay_inbound_frames(_FrameReader(self._peer), local.sendall)
        self.disconnect_peer()
        with contextlib.suppress(OSError):
            local.shutdown(socket.SHUT_WR)

    def _relay_inbound_frames(self, reader: _FrameReader, send: _SendFunction) -> None:
        reader.relay_greeting(send)
        for _ in range(self._handshake_frame_count):
            header, size = reader.read_header()
            if size > _MAX_HANDSHAKE_FRAME_BYTES:
                return
            reader.relay_frame(header, size, send)
        while True:
            header, size = reader.read_header()
            is_message = size - self._overhead_bytes > MAX_HEARTBEAT_BYTES
            self.backlog.reserve(size, is_message)
            try:
                reader.relay_frame(header, size, send)
            except OSError, EOFError:
                if is_message:  # libzmq discards an incomplete frame, so it will not be acknowledged.
                    self.backlog.release_newest()
                raise

    def _relay_outbound(self, reader: _FrameReader) -> None:
        reader.relay_greeting(self._send_to_peer)
        slot_index = 0
        while True:
            header, size = reader.read_header()
            payload_bytes = size - self._overhead_bytes
            if not 0 <= payload_bytes <= ControlFrame.GRANT_SLOT:
                reader.relay_frame(header, size, self._send_to_peer)
                continue
            reader.skip_body(size)
            match payload_bytes:
                case ControlFrame.ACKNOWLEDGE:
                    self.backlog.release_oldest(1)
                case ControlFrame.ACKNOWLEDGE_BULK:
                    self.backlog.release_oldest(BULK_ACKNOWLEDGEMENT_COUNT)
                case ControlFrame.SLOT_BIT_0 | ControlFrame.SLOT_BIT_1:
                    bit = 1 if payload_bytes == ControlFrame.SLOT_BIT_1 else 0
                    slot_index = (2 * slot_index + bit) % 2**SLOT_INDEX_BITS
                case ControlFrame.GRANT_SLOT:
                    self.has_slot = True
                    self._slots.assign_connection(slot_index, self)

    def _send_to_peer(self, data: bytes) -> None:
        """Send `data`, or discard it if the peer has disconnected, so that libzmq's queue drains."""
        try:
            self._peer.sendall(data)
        except BlockingIOError:  # The send timeout has expired.
            self.disconnect_peer()
        except OSError:  # The inbound thread closes the connection, after relaying the peer's remaining data.
            pass


class _HostProxy:
    """Relays every TCP connection to the clock's socket at `clock_path`."""

    def __init__(self, clock_path: str, is_encrypted: bool) -> None:
        self._clock_path = clock_path
        self._is_encrypted = is_encrypted
        self._slots = _SlotTable()
        self._connections: list[_Connection] = []
        self._is_accepting = True
        self.is_clock_reading = threading.Event()

    def accept_connections(self, listener: socket.socket) -> None:
        """Accept up to `MAX_CONNECTIONS` connections for each signal that the clock is reading. This never returns.

        The quota is necessary because libzmq keeps a closed connection's messages until they are read.
        """
        while True:
            for _ in range(MAX_CONNECTIONS):
                try:
                    self._start_connection(listener.accept()[0])
                except OSError:  # No file descriptor is available, or the peer has already disconnected.
                    time.sleep(_POLL_INTERVAL_SECONDS)
            self.is_clock_reading.clear()
            self.is_clock_reading.wait()

    def _start_connection(self, peer: socket.socket) -> None:
        if not self._is_accepting:
            peer.close()
            return
        self._evict_connections_if_full()
        connection = _Connection(peer, self._is_encrypted, _Backlog(MAX_UNAUTHENTICATED_BACKLOG_BYTES), self._slots)
        self._connections.append(connection)
        try:
            threading.Thread(target=self._serve_connection, args=[connection], daemon=True).start()
        except RuntimeError:  # No thread is available.
            self._connections.remove(connection)
            connection.close()

    def _evict_connections_if_full(self) -> None:
        """Close the oldest connections without a slot, so that idle connections cannot exclude an agent."""
        while len(self._connections) >= MAX_CONNECTIONS:
            for connection in self._connections.copy():
                if not connection.has_slot and not connection.is_disconnected:
                    connection.disconnect_peer()
                    break
            time.sleep(_POLL_INTERVAL_SECONDS)

    def _serve_connection(self, connection: _Connection) -> None:
        try:
            with (
                contextlib.suppress(OSError, RuntimeError),
                contextlib.closing(connection),
                socket.socket(socket.AF_UNIX) as local,
            ):
                local.connect(self._clock_path)
                connection.relay(local)
        finally:
            self._connections.remove(connection)

    def drain(self) -> None:
        """Stop accepting connections, and wait up to `_LINGER_SECONDS` for the clock's last messages to be sent."""
        self._is_accepting = False
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._connections and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)


def _relay_to_host(listener: socket.socket, host: str, port: int, is_encrypted: bool) -> None:
    """Relay an agent's connections one at a time. They share one backlog, as the agent's queue outlives them."""
    backlog = _Backlog(MAX_BACKLOG_BYTES)
    while True:
        with contextlib.suppress(OSError), listener.accept()[0] as local:
            peer = _connect_to_host(host, port)
            with contextlib.closing(_Connection(peer, is_encrypted, backlog, _SlotTable())) as connection:
                connection.relay(local)


def _connect_to_host(host: str, port: int) -> socket.socket:
    """Return a blocking TCP connection to the host, retrying failed attempts.

    Raises:
        TimeoutError: The host accepted no connection within `_CONNECT_TIMEOUT_SECONDS`.
    """
    deadline = time.monotonic() + _CONNECT_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        peer = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        try:
            peer.settimeout(_CONNECT_TIMEOUT_SECONDS)
            peer.connect((host, port))
        except OSError, UnicodeError:
            peer.close()
            time.sleep(_CONNECT_RETRY_SECONDS)
        else:
            peer.settimeout(None)
            return peer
    raise TimeoutError


def main(descriptor: str, mechanism: str, role: str, *target: str) -> None:
    """Run the proxy until standard input is closed or delivers a terminating byte.

    Args:
        descriptor: The inherited file descriptor of the listening socket.
        mechanism: "curve" if the connections are encrypted, otherwise "plain".
        role: "host" to forward TCP connections to the clock, or "agent" to forward local connections to a host.
        *target: For "host", the path of the clock's socket. For "agent", the host's name and port.
    """
    listener = socket.socket(fileno=int(descriptor))
    is_encrypted = mechanism == "curve"
    if role == "host":
        proxy = _HostProxy(target[0], is_encrypted)
        threading.Thread(target=proxy.accept_connections, args=[listener], daemon=True).start()
        while sys.stdin.buffer.read(1) == CLOCK_IS_READING:
            proxy.is_clock_reading.set()
        proxy.drain()
    else:
        arguments = listener, target[0], int(target[1]), is_encrypted
        threading.Thread(target=_relay_to_host, args=arguments, daemon=True).start()
        sys.stdin.buffer.read(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
