"""Tests that the clock's event loop keeps running while it parses a large answer."""

import threading

import pytest

from actors import simulate
from replay import verify
from speedrun import Action
from speedrun.engine import answers
from tests.support.logs import read_events, read_rows
from tests.support.processes import wait_until
from tests.support.wire_client import TIMEOUT_SECONDS, WireClient, host_run

SHORT_REPLY = Action("gym", "cooperate").to_text()
LARGE_REPLY = "x" * 70_000 + SHORT_REPLY


class ParserSpy:
    """Wraps the real parser. Records its calls, and blocks each until `release_event` is set."""

    def __init__(self, read_reply):
        self._read_reply = read_reply
        self.release_event = threading.Event()
        self.threads = []

    def __call__(self, text):
        self.threads.append(threading.current_thread())
        assert self.release_event.wait(10)
        return self._read_reply(text)


@pytest.fixture
def parser_spy(monkeypatch):
    spy = ParserSpy(answers.read_reply)
    monkeypatch.setattr(answers, "read_reply", spy)
    return spy


def send_large_answer(client):
    request = client.receive("request")
    client.send_reply(request, answer={"texts": [{"text": LARGE_REPLY}] * request["view"]["episodes"]})


def assert_host_responds(invite):
    with WireClient(invite) as other_client:
        other_client.send_hello(token="")
        assert "opens no seat" in other_client.receive("refused")["reason"]


def test_host_serves_connections_while_parsing_large_answer(log_path, parser_spy):
    with host_run(log_path, episodes=2, scenario={"steps": 1}) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        send_large_answer(client)
        wait_until(lambda: parser_spy.threads)
        assert_host_responds(invite)
        parser_spy.release_event.set()
        run_future.result(TIMEOUT_SECONDS)
    assert [row["reply"] for row in read_rows(log_path, seat=0)] == [LARGE_REPLY] * 2


def test_resumed_host_serves_connections_while_replaying_large_answer(log_path, parser_spy):
    parser_spy.release_event.set()
    with host_run(log_path, episodes=1, scenario={"steps": 2}) as (_, invite), WireClient(invite) as client:
        client.send_hello()
        send_large_answer(client)
        client.receive("request")
    with host_run(log_path, resume=True) as (_, invite), WireClient(invite) as client:
        parser_spy.release_event.clear()
        parser_spy.threads.clear()
        client.send_hello()
        wait_until(lambda: parser_spy.threads)
        assert_host_responds(invite)
        parser_spy.release_event.set()
        assert client.play_until_stop()["status"] == "complete"
    assert verify(log_path).episodes == 1


def test_cancellation_does_not_wait_for_the_remaining_replies(log_path, parser_spy):
    with host_run(log_path, episodes=20) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        send_large_answer(client)
        wait_until(lambda: parser_spy.threads)
        run_future.cancel()
        threading.Timer(0.2, parser_spy.release_event.set).start()
        assert client.receive("stop")["status"] == "interrupted"
    assert len(parser_spy.threads) < 20
    assert read_events(log_path)[-1].status == "interrupted"


def test_ordinary_replies_are_parsed_on_the_event_loop(log_path, parser_spy):
    loop_threads = set()

    async def act(observation):
        loop_threads.add(threading.current_thread())
        return SHORT_REPLY

    parser_spy.release_event.set()
    simulate(act, episodes=128, scenario={"steps": 2}, log=log_path)
    assert set(parser_spy.threads) == loop_threads


def test_large_answer_with_actions_and_texts_replays_identically(log_path):
    def act(observation):
        return [LARGE_REPLY, Action("home", "defect"), "no action", LARGE_REPLY][observation.episode % 4]

    summary = simulate(act, episodes=7, scenario={"steps": 1}, log=log_path)
    assert verify(log_path).episodes == 7
    assert summary.seats[0].invalid == 2


def test_large_messages_beyond_the_limit_per_tick_are_not_decoded(log_path):
    with host_run(log_path, episodes=1, scenario={"steps": 2}) as (run_future, invite), WireClient(invite) as client:
        client.send_hello()
        request = client.receive("request")
        for _ in range(4):
            client.socket.send(bytes(2**21))
        client.send_reply(request, answer={"texts": [{"text": "x" * 2**21}]})
        client.send_reply(request)
        client.send_reply(client.receive("request"), answer={"texts": [{"text": "x" * 2**21}]})
        run_future.result(TIMEOUT_SECONDS)
    assert [row["unplayable"] is None for row in read_rows(log_path, seat=0)] == [True, False]
