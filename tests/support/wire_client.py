"""A host in a thread, a client written from docs/reference/protocol.md, and a TCP proxy that injects faults."""

import concurrent.futures
import contextlib
import queue
import secrets
import select
import socket
import struct
import threading

import anyio.from_thread
import msgspec
import zmq

from actors import Hosting, simulate_async
from actors.transport.invites import Invite

TIMEOUT_SECONDS = 60
OFFICE, HOME, GYM, SOCIAL = range(4)


@contextlib.contextmanager
def host_run(log_path, remote_seats=(0,), hosting=None, **options):
    """Host a run in a thread, and yield its future followed by the invite of each remote seat.

    `hosting` is a dict of `Hosting` fields, and `options` are passed to `simulate_async`. Exiting cancels the run.
    """
    invites = queue.Queue()
    options["hosting"] = Hosting(on_invite=invites.put, **hosting or {})
    options["seats"] = options.get("seats", {}) | dict.fromkeys(remote_seats, "remote")
    with anyio.from_thread.start_blocking_portal() as portal:
        run_future = portal.start_task_soon(lambda: simulate_async(log=log_path, **options))
        yield run_future, *(invites.get(timeout=TIMEOUT_SECONDS) for _ in remote_seats)
        run_future.cancel()


def start_in_thread(function, *arguments, **options):
    """Call `function` in a daemon thread, and return a future of its result."""
    future = concurrent.futures.Future()

    def call_function():
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return future


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class WireClient:
    """A protocol client that sends and receives plain dicts, and uses none of SpeedRun's message or socket code.

    `routing_id` is True for a random id, False for ZeroMQ's default, or the id itself. `frames` records the bytes of
    every received message except pings.
    """

    def __init__(self, invite, routing_id=True, reconnect_ivl=100):
        self.invite = Invite.parse(invite)
        self.frames = []
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.rcvtimeo = TIMEOUT_SECONDS * 1000
        if routing_id:
            self.socket.routing_id = secrets.token_hex(16).encode() if routing_id is True else routing_id
        self.socket.reconnect_ivl = reconnect_ivl
        if self.invite.server_key:
            self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
            self.socket.curve_serverkey = self.invite.server_key
        self.socket.connect(f"tcp://{self.invite.address}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy()

    def send(self, **message):
        self.socket.send(msgspec.msgpack.encode(message))

    def send_hello(self, **overrides):
        self.send(**{"type": "hello", "protocol": 1, "token": self.invite.token, "agent": "hermit"} | overrides)

    def receive(self, *message_types):
        """Return the next message of one of `message_types`, and skip all others."""
        while True:
            frame = self.socket.recv()
            message = msgspec.msgpack.decode(frame)
            if message["type"] != "ping":
                self.frames.append(frame)
            if message["type"] in message_types:
                return message

    def send_reply(self, request, location=GYM, **overrides):
        """Reply to `request` by cooperating at `location` in every episode, with no offer and no signal."""
        episode_count = request["view"]["episodes"]
        columns = [location] * episode_count + [0] * (3 * episode_count)
        actions = struct.pack(f"<{len(columns)}i", *columns)
        self.send(**{"type": "reply", "tick": request["tick"], "answer": {"actions": actions}} | overrides)

    def play_until_stop(self):
        """Reply to every request as the `hermit` agent does, and return the `stop` message."""
        while (message := self.receive("request", "stop"))["type"] == "request":
            self.send_reply(message)
        return message


class TcpProxy:
    """Forwards connections from `port` to `target_port` on loopback, and records the bytes in `traffic`.

    While `is_partitioned` is true, it discards all data without closing any connection, like a network partition.
    """

    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.target_port = None
        self.is_partitioned = False
        self.traffic = b""
        self.connection_count = 0
        self._is_closed = False
        self._destinations_by_source = {}
        self._thread = threading.Thread(target=self._run_event_loop)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closed = True
        self._thread.join()
        for connection in (self._listener, *self._destinations_by_source):
            connection.close()

    def reset_connections(self):
        for connection in list(self._destinations_by_source):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _run_event_loop(self):
        while not self._is_closed:
            readable_sockets, _, _ = select.select([self._listener, *self._destinations_by_source], [], [], 0.05)
            for source in readable_sockets:
                if source is self._listener:
                    self._accept_connection()
                elif source in self._destinations_by_source:
                    self._relay_data(source)

    def _accept_connection(self):
        downstream, _ = self._listener.accept()
        self.connection_count += 1
        try:
            upstream = socket.create_connection(("127.0.0.1", self.target_port))
        except OSError:
            downstream.close()
            return
        self._destinations_by_source |= {downstream: upstream, upstream: downstream}

    def _relay_data(self, source):
        destination = self._destinations_by_source[source]
        with contextlib.suppress(OSError):
            if data := source.recv(65536):
                self.traffic += data
                if not self.is_partitioned:
                    destination.sendall(data)
                return
        for connection in (source, destination):
            del self._destinations_by_source[connection]
            connection.close()
