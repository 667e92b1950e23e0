"""A peer that sends more than its connection may buffer is disconnected, and no other peer is affected."""

import contextlib
import socket
import tempfile
import threading
import time

import msgspec
import pytest
import zmq

from actors import AgentError, JoinError, join, simulate
from actors.protocol.messages import PackedView, Ping, Request, Stop, Welcome
from actors.protocol.view_codec import VIEW_LAYOUT
from actors.transport.invites import Address, HostKeys, Invite
from actors.transport.tcp_proxy import MAX_CONNECTIONS
from speedrun import Action, load_scenario
from tests.support.logs import export_jsonl, read_rows
from tests.support.wire_client import TIMEOUT_SECONDS, WireClient, host_run, start_in_thread

GAME = {"seed": 8, "episodes": 2, "scenario": {"steps": 3}}
MEBIBYTE = 2**20
TIMEOUT_MS = 20_000
HERMIT_REPLY = Action("gym", "cooperate").to_text()


@contextlib.contextmanager
def assert_disconnected(zmq_socket, timeout_ms=TIMEOUT_MS):
    with zmq_socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        yield
        assert monitor.poll(timeout_ms), "the connection stayed open"
        zmq_socket.disable_monitor()


def join_and_finish_run(run_future, invite):
    assert join(invite, "hermit", wait=20).episodes == GAME["episodes"]
    run_future.result(timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("is_plain", "has_seat", "frame_bytes", "frame_count"),
    [
        (False, True, MEBIBYTE, 70),
        (False, False, 0, 300),
        (True, False, 100_000, 2),
    ],
)
def test_oversized_multipart_message_closes_only_its_connection(
    log_path, expected_export, is_plain, has_seat, frame_bytes, frame_count
):
    with host_run(log_path, hosting={"plain": is_plain}, **GAME) as (run_future, invite):
        with WireClient(invite) as client, assert_disconnected(client.socket):
            if has_seat:
                client.send_hello()
                client.receive("request")
            client.socket.send_multipart([bytes(frame_bytes)] * frame_count)
        join_and_finish_run(run_future, invite)
    assert export_jsonl(log_path) == expected_export


def test_replies_that_total_more_than_the_backlog_limit_are_accepted(log_path):
    with host_run(log_path, **GAME) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        for _ in range(3):
            client.send_reply(client.receive("request"), padding=bytes(25 * MEBIBYTE))
        assert run_future.result(timeout=TIMEOUT_SECONDS).seats[0].timeouts == 0


def test_each_seat_has_its_own_backlog(log_path):
    with (
        host_run(log_path, [0, 1, 2], episodes=1, scenario={"steps": 1}) as (run_future, *invites),
        contextlib.ExitStack() as resources,
    ):
        clients = [resources.enter_context(WireClient(invite)) for invite in invites]
        for client in clients:
            client.send_hello()
        for client in clients:
            client.send_reply(
                client.receive("request"), answer={"texts": [{"text": HERMIT_REPLY}]}, padding=bytes(MEBIBYTE)
            )
        run_future.result(timeout=TIMEOUT_SECONDS)
    assert [row["reply"] for row in read_rows(log_path)] == [HERMIT_REPLY] * 3


def test_new_connection_of_a_seat_closes_the_previous_one(log_path, expected_export):
    with host_run(log_path, **GAME) as (run_future, invite), WireClient(invite, reconnect_ivl=-1) as old_client:
        old_client.send_hello()
        old_client.receive("request")
        with WireClient(invite, routing_id=old_client.socket.routing_id) as new_client:
            with assert_disconnected(old_client.socket, timeout_ms=5000):  # Heartbeats would close it after 10 s.
                new_client.send_hello()
                while new_client.receive("welcome", "refused")["type"] == "refused":
                    time.sleep(0.1)
                    new_client.send_hello()
            new_client.play_until_stop()
        run_future.result(timeout=TIMEOUT_SECONDS)
    assert export_jsonl(log_path) == expected_export


@pytest.mark.slow
def test_idle_connections_do_not_prevent_agent_from_joining(log_path, expected_export):
    with (
        host_run(log_path, hosting={"plain": True}, **GAME) as (run_future, invite),
        contextlib.ExitStack() as resources,
    ):
        context = resources.enter_context(zmq.Context())
        for _ in range(MAX_CONNECTIONS):
            idle_socket = resources.enter_context(context.socket(zmq.DEALER))
            idle_socket.linger = 0
            idle_socket.reconnect_ivl = -1
            idle_socket.rcvtimeo = TIMEOUT_MS
            idle_socket.connect(f"tcp://{Invite.parse(invite).address}")
            idle_socket.send(msgspec.msgpack.encode({"type": "hello", "protocol": 3}))
            idle_socket.recv()
        join_and_finish_run(run_future, invite)
    assert export_jsonl(log_path) == expected_export


def test_host_that_is_not_reading_stops_accepting_connections(log_path):
    is_blocking = threading.Event()
    may_continue = threading.Event()

    async def block_event_loop(observation):
        is_blocking.set()
        may_continue.wait(TIMEOUT_SECONDS)
        return HERMIT_REPLY

    with host_run(log_path, seats={1: block_event_loop}, **GAME) as (_, invite), WireClient(invite) as client:
        client.send_hello()
        assert is_blocking.wait(TIMEOUT_SECONDS)
        address = tuple(client.invite.address)
        try:
            for _ in range(MAX_CONNECTIONS - 1):
                with socket.create_connection(address, timeout=20) as connection:
                    assert connection.recv(1) == b"\xff"
            with socket.create_connection(address, timeout=0.3) as connection:
                with pytest.raises(TimeoutError):
                    connection.recv(1)
                may_continue.set()
                connection.settimeout(20)
                assert connection.recv(1) == b"\xff"
        finally:
            may_continue.set()


def test_older_zmtp_version_is_disconnected(log_path, expected_export):
    """Its framing differs, so the TCP proxy could not count its frames."""
    with host_run(log_path, hosting={"plain": True}, **GAME) as (run_future, invite):
        with socket.create_connection(tuple(Invite.parse(invite).address), timeout=5) as connection:
            connection.sendall(b"\xff" + bytes(7) + b"\x01\x7f" + b"\x01\x05" + b"\x00\x00")  # ZMTP 2, as a DEALER
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(1024):
                    pass
        join_and_finish_run(run_future, invite)
    assert export_jsonl(log_path) == expected_export


def test_oversized_hello_is_an_agent_error(log_path):
    def act(observation):
        return HERMIT_REPLY

    act.log_details = {"notes": "x" * 20_000}
    with pytest.raises(AgentError, match="Shorten log_details"):
        simulate(act, log=log_path, **GAME)


def test_long_temporary_directory_does_not_prevent_remote_play(log_path, expected_export, tmp_path, monkeypatch):
    directory = tmp_path / ("x" * 100)
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with host_run(log_path, **GAME) as (run_future, invite):
        join_and_finish_run(run_future, invite)
    assert export_jsonl(log_path) == expected_export


class FakeHost:
    """A plain ROUTER socket that has received the hello of a real `join`, whose result is `join_future`."""

    def __init__(self, router):
        keys = HostKeys(b"fake host")
        self.router = router
        router.linger = 0
        router.rcvtimeo = TIMEOUT_MS
        router.sndhwm = 0
        router.curve_secretkey = keys.secret_key
        router.curve_server = True
        port = router.bind_to_random_port("tcp://127.0.0.1")
        invite = keys.create_invite(Address("127.0.0.1", port), 0)
        self.join_future = start_in_thread(join, str(invite), "hermit", wait=1)
        self.routing_id, _ = router.recv_multipart()

    def send(self, message):
        self.router.send_multipart([self.routing_id, msgspec.msgpack.encode(message)])


@pytest.fixture
def fake_host():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        yield FakeHost(router)


def test_join_disconnects_host_that_sends_oversized_multipart_message(fake_host):
    fake_host.send(Welcome(0, load_scenario(), 1, 1.0, VIEW_LAYOUT))
    with assert_disconnected(fake_host.router):
        fake_host.router.send_multipart([fake_host.routing_id, *[bytes(MEBIBYTE)] * 70])
    with pytest.raises(JoinError, match="no response from a host"):
        fake_host.join_future.result(timeout=TIMEOUT_SECONDS)


def test_join_reads_more_than_the_backlog_limit_in_one_burst(fake_host):
    fake_host.send(Welcome(0, load_scenario(), 1, 1.0, VIEW_LAYOUT))
    for _ in range(3000):
        fake_host.send(Ping())
    for _ in range(70):
        fake_host.send({"type": "ping", "padding": bytes(MEBIBYTE)})
    fake_host.send(Stop("complete"))
    assert fake_host.join_future.result(timeout=TIMEOUT_SECONDS).episodes == 0


def test_join_rejects_batch_larger_than_its_scenario_allows(fake_host):
    fake_host.send(Welcome(0, load_scenario({"steps": 1000}), 1, 1.0, VIEW_LAYOUT))
    fake_host.send(Request(1, PackedView(0, 16_384, 1, b"", b"", b"")))
    with pytest.raises(JoinError, match="its scenario allows 444"):
        fake_host.join_future.result(timeout=TIMEOUT_SECONDS)


def test_join_rejects_large_message_that_is_not_a_view(fake_host):
    fake_host.send(Welcome(0, load_scenario(), 1, 1.0, {"own": [("", "", 0)] * MEBIBYTE}))
    with pytest.raises(JoinError, match="cannot be decoded"):
        fake_host.join_future.result(timeout=TIMEOUT_SECONDS)
