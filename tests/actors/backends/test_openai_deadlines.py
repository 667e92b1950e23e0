"""Tests that the time an `openai:` agent waits for its provider does not count toward its deadline."""

import time

import pytest

from actors import join, simulate
from actors.backends.openai_api import client
from tests.support.logs import read_rows
from tests.support.openai_mocks import SHORT_RUN_OPTIONS, build_completion, serve_on_loopback  # noqa: F401
from tests.support.wire_client import host_run

DEADLINE_SECONDS = 1
WAIT_SECONDS = 1.3


@pytest.mark.parametrize("cause", ["rate limit", "stalled request"])
def test_joined_agent_does_not_time_out_while_it_waits_for_its_provider(server, log_path, tmp_path, monkeypatch, cause):
    def respond_late_once(request):
        server.respond = lambda request: build_completion()
        if cause == "rate limit":
            return 429, {"Retry-After": WAIT_SECONDS}, {}
        time.sleep(WAIT_SECONDS)
        return build_completion()

    expected_log_path = tmp_path / "expected.db"
    simulate(server.agent_name, log=expected_log_path, **SHORT_RUN_OPTIONS)
    server.respond = respond_late_once
    if cause == "stalled request":
        monkeypatch.setattr(client, "SLOW_RESPONSE_SECONDS", 0.1)
    with host_run(log_path, deadline=DEADLINE_SECONDS, **SHORT_RUN_OPTIONS) as (run_future, invite):
        join(invite, server.agent_name)
        assert run_future.result(timeout=60).seats[0].timeouts == 0
    assert read_rows(log_path) == read_rows(expected_log_path)
