"""Tests how the `openai:` agent handles transient failures, permanent failures and slow responses."""

import email.utils
import gzip
import signal
import time

import anyio
import pytest

from actors import ModelError, simulate, simulate_async
from actors.agents.loader import load_model
from actors.backends.openai_api import client
from replay import verify
from speedrun.infra.dynamic_import import IMPORT_LOCK
from tests.support.logs import read_events, read_rows
from tests.support.openai_mocks import (  # noqa: F401
    API_KEY,
    GYM_REPLY,
    SHORT_RUN_OPTIONS,
    STUB_OBSERVATION,
    build_choice_response,
    build_completion,
    build_error,
    request_completion,
    serve_on_loopback,
    skip_retry_delays,
)
from tests.support.processes import wait_until
from tests.support.wire_client import find_free_port


def test_transient_failures_are_retried_with_backoff_and_retry_after(server, log_path, retry_delays, caplog):
    server.queued_responses = [
        (500, {}, {}),
        (None, {}, {}),
        (429, {"Retry-After": "125"}, {}),
        (503, {"Retry-After": email.utils.formatdate(time.time() + 60, usegmt=True)}, {}),
        (429, {"retry-after-ms": "20500", "Retry-After": "21"}, {}),
        (429, {}, [{"error": {"message": "check your plan and billing details", "details": [{"retryDelay": "47s"}]}}]),
        build_completion(),
        (402, {"Retry-After": "500"}, {}),
    ]
    simulate(server.agent_name, log=log_path, **SHORT_RUN_OPTIONS)
    assert retry_delays[0] <= 1 <= retry_delays[1] <= 2
    assert 30 < retry_delays[3] <= 60
    assert [retry_delays[2], *retry_delays[4:]] == [125, 20.5, 47, 500]
    assert [row["reply"] for row in read_rows(log_path, seat=0)] == [GYM_REPLY, GYM_REPLY]
    assert "retrying" in caplog.text
    assert "HTTP 500" in caplog.text


FAILURES_INSIDE_HTTP_200 = {
    "error beside null content": (200, {}, build_completion(None)[2] | {"error": {"code": 502, "message": "upstream"}}),
    "error in the choice": build_choice_response(
        message={"content": "<act"}, finish_reason="stop", error={"code": 429}
    ),
    "error as text": (200, {}, {"error": "overloaded"}),
    "no choices": (200, {}, {"id": "x"}),
    "empty choices": (200, {}, {"choices": []}),
    "no message": build_choice_response(finish_reason="stop"),
    "null content": build_completion(None),
    "nothing generated": build_choice_response(message={"content": ""}, finish_reason="stop"),
    "provider's finish reason": build_completion("<act", "insufficient_system_resource"),
    "abort": build_completion("", "abort"),
    "unknown finish reason": build_completion(GYM_REPLY, "unknown_reason"),
    "missing finish reason": build_completion("<act", None),
    "upstream error": build_choice_response(
        message={"content": "<"}, finish_reason="stop", native_finish_reason="network_error"
    ),
    "truncated body": (200, {}, b'   {"choices": [{"mess'),
}


@pytest.mark.parametrize("response", FAILURES_INSIDE_HTTP_200.values(), ids=FAILURES_INSIDE_HTTP_200)
def test_failure_inside_http_200_is_retried(server, retry_delays, response):
    assert request_completion(server, response).text == GYM_REPLY
    assert len(server.requests) == 2


def test_persistent_failure_stops_the_run_after_the_retry_window_and_run_can_resume(
    server, log_path, tmp_path, retry_delays
):
    expected = simulate(server.agent_name, log=tmp_path / "expected.db", **SHORT_RUN_OPTIONS).mean_reward
    server.queued_responses = [build_completion()]
    server.respond = lambda request: FAILURES_INSIDE_HTTP_200["error beside null content"]
    with pytest.raises(ModelError, match=r"failed after \d+ attempts.*inside HTTP 200.*502"):
        simulate(server.agent_name, log=log_path, **SHORT_RUN_OPTIONS)
    assert 300 <= sum(retry_delays) <= 360
    assert verify(log_path).runs[0].status == "failed"
    server.respond = lambda request: build_completion()
    assert simulate(server.agent_name, log=log_path, resume=True).mean_reward == expected


async def test_retry_window_restarts_while_other_requests_succeed(server, monkeypatch):
    async def complete_another_request(seconds):
        await agent.act_batch([STUB_OBSERVATION])

    agent = load_model(server.agent_name, {"prompt": lambda observation: "Play."})
    server.queued_responses = [(429, {"Retry-After": "200"}, {}), build_completion()] * 5
    monkeypatch.setattr(client, "sleep", complete_another_request)
    assert (await agent.act_batch([STUB_OBSERVATION]))[0].text == GYM_REPLY
    assert len(server.requests) == 11


OVERSIZED_BODY = gzip.compress(b" " * 17 * 2**20, 1)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (build_error(401, f"bad key {API_KEY}"), r"HTTP 401.*bad key \[key\].*came from OPENAI_API_KEY"),
        (build_error(404, "no such model"), "HTTP 404.*no such model"),
        (build_error(429, "", type="insufficient_quota", code="credit_balance_exhausted"), "insufficient_quota"),
        (build_error(429, "", quotaId="GenerateRequestsPerDayPerProjectPerModel-FreeTier"), "PerDay"),
        (build_error(402, "Insufficient credits"), "HTTP 402"),
        (build_error(200, "Insufficient credits \ud83d", code=402), "inside HTTP 200.*Insufficient credits"),
        (build_error(400, "'temperature' is not supported"), "HTTP 400"),
        ((429, {"Retry-After": "86400"}, {}), "requests a retry after 86400 s"),
        ((307, {"Location": "/elsewhere"}, {}), "HTTP 307"),
        ((200, {"Content-Encoding": "gzip"}, OVERSIZED_BODY), "over 16 MiB"),
        ((500, {"Content-Encoding": "gzip"}, OVERSIZED_BODY), "over 16 MiB"),
    ],
)
def test_permanent_failure_stops_the_run_without_a_retry_or_a_score(
    server, log_path, retry_delays, response, expected_message
):
    server.respond = lambda request: response
    with pytest.raises(ModelError, match=expected_message):
        simulate(server.agent_name, log=log_path, **SHORT_RUN_OPTIONS)
    assert len(server.requests) == 1
    assert API_KEY not in repr(read_events(log_path))
    assert (verify(log_path).runs[0].status, verify(log_path).events) == ("failed", 3)


def test_wrong_url_fails_within_the_first_contact_window(log_path, retry_delays):
    with pytest.raises(ModelError, match="ConnectError"):
        simulate(f"openai:model@http://127.0.0.1:{find_free_port()}/v1", log=log_path, **SHORT_RUN_OPTIONS)
    assert 30 <= sum(retry_delays) < 65


def test_slow_response_is_reported_while_it_is_awaited(server, log_path, monkeypatch, caplog):
    def respond(request):
        wait_until(lambda: "waiting for a response" in caplog.text, 10)
        return build_completion()

    agent = load_model(server.agent_name, {})
    server.respond = respond
    monkeypatch.setattr(client, "SLOW_RESPONSE_SECONDS", 0.01)
    simulate(agent, log=log_path, **SHORT_RUN_OPTIONS)
    assert [(record.levelname, server.agent_name in record.message) for record in caplog.records] == [("WARNING", True)]


async def test_canceling_a_run_stops_its_probe(server, log_path):
    server.respond_to_probe = lambda request: (429, {"Retry-After": "200"}, {})
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: simulate_async(server.agent_name, log=log_path, **SHORT_RUN_OPTIONS))
        await anyio.to_thread.run_sync(wait_until, lambda: server.probes)
        tasks.cancel_scope.cancel()
    assert IMPORT_LOCK.acquire(timeout=30)  # The loading thread holds it.
    IMPORT_LOCK.release()


def test_command_shows_retries_and_can_be_interrupted_while_probing(server, log_path, process_runner):
    server.respond_to_probe = lambda request: (429, {"Retry-After": "200"}, {})
    process = process_runner.start("run", "--agent", server.agent_name, "--log", log_path)
    assert "retrying" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.read_error_line() == "speedrun: interrupted"
