"""No message from one connection changes the result of a run or invalidates its log."""

import contextlib
import socket
import threading

import msgspec
import pytest
import zmq

from actors import AbsenceError, JoinError, join, simulate
from actors.transport.invites import HostKeys
from replay import verify
from replay.log.events import EpisodesStarted, RunEnded, RunStarted, StepPlayed
from tests.support.logs import export_jsonl, read_events, read_rows
from tests.support.processes import wait_until
from tests.support.wire_client import OFFICE, TIMEOUT_SECONDS, WireClient, host_run, start_in_thread

RUN_OPTIONS = {"seed": 8, "episodes": 3, "scenario": {"steps": 5}}


@pytest.fixture(scope="module")
def two_hermits_export(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("expected") / "expected.db"
    simulate("hermit", seats={1: "hermit"}, log=log_path, **RUN_OPTIONS)
    return export_jsonl(log_path)


@pytest.fixture
def clients(log_path, two_hermits_export):
    """Yield the clients of remote seats 0 and 1. Afterwards, assert that the log equals that of two local hermits."""
    with (
        host_run(log_path, [0, 1], **RUN_OPTIONS) as (run_future, *invites),
        WireClient(invites[0]) as first_client,
        WireClient(invites[1]) as second_client,
    ):
        yield first_client, second_client
        run_future.result(timeout=TIMEOUT_SECONDS)
    assert verify(log_path).episodes == 3
    assert export_jsonl(log_path) == two_hermits_export


def start_run(clients):
    """Claim each client's seat, and return each client's first request."""
    for client in clients:
        client.send_hello()
    return [client.receive("request") for client in clients]


def finish_run(clients, open_requests):
    """Reply to each client's open request and to all later ones, and assert that the run completes."""
    stop_futures = []
    for client, request in zip(clients, open_requests, strict=True):
        client.send_reply(request)
        stop_futures.append(start_in_thread(client.play_until_stop))
    statuses = [future.result(timeout=TIMEOUT_SECONDS)["status"] for future in stop_futures]
    assert statuses == ["complete"] * len(clients)


def read_verified_event_types(log_path):
    verify(log_path)
    return [type(event) for event in read_events(log_path)]


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"token": "0" * 32}, "opens no seat"),
        ({"token": "é"}, "opens no seat"),
        ({"protocol": 3}, "protocol 2 and this agent 3"),
        ({"protocol": 3, "token": {"new": "shape"}}, "protocol 2 and this agent 3"),
        ({"batch": 0}, "batch"),
    ],
)
def test_invalid_hello_is_rejected_with_reason(clients, overrides, expected_reason):
    clients[0].send_hello(**overrides)
    assert expected_reason in clients[0].receive("refused", "welcome")["reason"]
    finish_run(clients, start_run(clients))


def test_predictable_routing_id_is_rejected(clients):
    with WireClient(str(clients[0].invite), routing_id=False) as client:
        client.send_hello()
        assert "routing id" in client.receive("refused", "welcome")["reason"]
    finish_run(clients, start_run(clients))


def test_join_with_wrong_token_or_key_raises_error_with_cause(clients):
    invite = clients[0].invite
    with pytest.raises(JoinError, match="opens no seat"):
        join(str(invite._replace(token="0" * 32)), "hermit")
    for server_key in (HostKeys(b"another run").public_key, None):
        with pytest.raises(JoinError, match="does not accept this invite's key"):
            join(str(invite._replace(server_key=server_key)), "hermit")
    finish_run(clients, start_run(clients))


def test_token_determines_seat_regardless_of_seat_number_in_invite_and_hello(clients):
    with WireClient(str(clients[0].invite._replace(seat=1))) as client:
        client.send_hello(seat=1)
        assert client.receive("welcome")["seat"] == 0
        clients[1].send_hello()
        finish_run([client, clients[1]], [client.receive("request"), clients[1].receive("request")])


def test_connection_cannot_claim_second_seat(clients):
    clients[0].send_hello()
    clients[0].receive("welcome")
    clients[0].send_hello(token=clients[1].invite.token)
    assert "one seat" in clients[0].receive("refused")["reason"]
    clients[1].send_hello()
    finish_run(clients, [client.receive("request") for client in clients])


def test_claim_on_occupied_seat_is_rejected(clients):
    open_requests = start_run(clients)
    with pytest.raises(JoinError, match="seat 0 is taken"):
        join(str(clients[0].invite), "hermit", wait=1)
    finish_run(clients, open_requests)


def test_duplicate_early_late_and_unauthenticated_replies_are_dropped(clients):
    first_client, second_client = clients
    first_request, second_request = start_run(clients)
    first_client.send_reply(first_request, OFFICE, tick=first_request["tick"] + 1)
    first_client.send_reply(first_request)
    first_client.send_reply(first_request, OFFICE)
    first_client.send_reply(first_request, OFFICE, seat=1)
    with WireClient(str(second_client.invite)) as unauthenticated_client:
        unauthenticated_client.send_reply(second_request, OFFICE)
        unauthenticated_client.send_hello(token="")
        unauthenticated_client.receive("refused")
    for _ in range(3):
        assert "is not open" in first_client.receive("notice")["text"]

    second_client.send_reply(second_request)
    next_request = first_client.receive("request")
    first_client.send_reply(first_request, OFFICE)
    first_client.send(type="dealt", tick=next_request["tick"], deals=bytes(18), cast=None)
    first_client.send(type="dealt", tick=next_request["tick"] + 1, deals=bytes(18), cast=None)
    finish_run(clients, [next_request, second_client.receive("request")])


def test_malformed_messages_are_dropped(clients):
    client = clients[0]
    open_requests = start_run(clients)
    deeply_nested_frame = msgspec.msgpack.encode({"type": "reply", "x": None})[:-1] + b"\x91" * 100_000
    malformed_frames = [
        b"",
        b"\xc1",
        b"\x01",
        b"\x81\xa4type\xa2\xff\xff",
        deeply_nested_frame,
        b"\xdd\xff\xff\xff\xff",
        bytes(2**20),
    ]
    for frame in malformed_frames:
        client.socket.send(frame)
    client.socket.send_multipart([b"", b"two", b"frames"])
    for answer in ({}, {"actions": b"short"}, {"texts": [{"text": "one of three"}]}, {"texts": [None] * 3}, None):
        client.send_reply(open_requests[0], answer=answer)
    with socket.create_connection(tuple(client.invite.address)) as tcp_connection:
        tcp_connection.sendall(b"GET / HTTP/1.1\r\n\r\n" + b"\xff" * 1000)
    finish_run(clients, open_requests)


def test_oversized_message_closes_only_its_own_connection(clients):
    open_requests = start_run(clients)
    with (
        WireClient(str(clients[0].invite)) as client,
        client.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor,
    ):
        client.socket.send(bytes(65 * 2**20))
        assert monitor.poll(30_000)
    finish_run(clients, open_requests)


def test_message_flood_does_not_change_run_result(clients):
    open_requests = start_run(clients)
    has_flood_started = threading.Event()
    should_stop = threading.Event()

    def send_flood():
        with WireClient(str(clients[0].invite)) as client:
            frames = [b"junk", msgspec.msgpack.encode({"type": "hello", "protocol": 1, "token": "", "agent": "x"})]
            while not should_stop.is_set():
                with contextlib.suppress(zmq.Again):
                    for frame in frames * 500:
                        client.socket.send(frame, zmq.DONTWAIT)
                if client.socket.poll(1):
                    has_flood_started.set()

    flood_future = start_in_thread(send_flood)
    assert has_flood_started.wait(30)
    try:
        finish_run(clients, open_requests)
    finally:
        should_stop.set()
        flood_future.result()


def test_out_of_range_value_and_oversized_text_of_remote_seat_are_invalid_moves(log_path):
    with host_run(log_path, episodes=1, scenario={"steps": 2}) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        client.send_reply(client.receive("request"), location=2**31 - 1)
        client.send_reply(client.receive("request"), answer={"texts": [{"text": "x" * 2**22}]})
        run_future.result(timeout=TIMEOUT_SECONDS)
    first_row, second_row = read_rows(log_path, seat=0)
    assert "location" in first_row["unplayable"]
    assert "256 KiB" in second_row["unplayable"]
    assert len(second_row["reply"]) < 2**19


def test_unresponsive_remote_seat_stops_run_and_receives_reason(log_path):
    with host_run(log_path, deadline=0.1) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        assert "seat 0 is silent" in client.receive("stop")["reason"]
        assert isinstance(run_future.exception(timeout=TIMEOUT_SECONDS), AbsenceError)
    # The third missed deadline ends the run, and is not scored.
    assert read_verified_event_types(log_path) == [RunStarted, EpisodesStarted, StepPlayed, StepPlayed, RunEnded]


def test_unclaimed_seat_stops_run_without_creating_log(log_path):
    with host_run(log_path, hosting={"wait": 0.2}) as (run_future, _):
        assert "seat 0 was not taken" in str(run_future.exception(timeout=TIMEOUT_SECONDS))
    assert not log_path.exists()


def test_permanent_disconnect_stops_run_without_default_move(log_path):
    with host_run(log_path, hosting={"wait": 2}, deadline=1) as (run_future, invite):
        with WireClient(invite) as client:
            client.send_hello()
            client.receive("request")
        assert "did not come back" in str(run_future.exception(timeout=TIMEOUT_SECONDS))
    assert read_verified_event_types(log_path) == [RunStarted, EpisodesStarted, RunEnded]


def test_different_agent_cannot_claim_vacated_seat(log_path):
    with host_run(log_path) as (_, invite):
        with WireClient(invite) as client:
            client.send_hello()
            client.receive("request")
        with pytest.raises(JoinError, match="played by hermit in this run, not random"):
            join(invite, "random")


EVENT_LOOP_BLOCKING_AGENT_SOURCE = """
import pathlib, time

async def act(observation):
    pathlib.Path("blocking").touch()
    while not pathlib.Path("release").exists():
        time.sleep(0.02)
    return {"location": "gym", "strategy": "cooperate"}
"""


@pytest.mark.slow
def test_flooding_peers_that_disconnect_do_not_abort_busy_host(process_runner, tmp_path):
    """libzmq aborts if a connection whose queue is full is reset while heartbeats are enabled."""
    (tmp_path / "blocking_agent.py").write_text(EVENT_LOOP_BLOCKING_AGENT_SOURCE)
    seat_flags = ["--seat", "0=remote", "--seat", "1=blocking_agent.py:act"]
    host = process_runner.start("host", *seat_flags, "--episodes", 2, "--json")
    invite = host.stdout.readline().strip()
    join_future = start_in_thread(join, invite, "hermit", wait=20)
    wait_until((tmp_path / "blocking").exists)
    for _ in range(12):
        with WireClient(invite) as flooding_client:
            for _ in range(200):
                flooding_client.socket.send(bytes(20_000))
            flooding_client.socket.poll(300)
    (tmp_path / "release").touch()
    assert host.read_json_output()["episodes"] == 2
    assert join_future.result(timeout=TIMEOUT_SECONDS).episodes == 2
