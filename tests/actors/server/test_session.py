"""A session reports invalid options and actions without ending its episode."""

import httpx2
import pytest
from openenv.core import GenericEnvClient

from tests.support.openenv_server import GYM_ACTION

INVALID_ACTIONS = [
    ({}, "either"),
    (GYM_ACTION | {"text": "a"}, "either"),
    ({"text": 1}, "string"),
    ({"sginal": 1}, "'signal'"),
]
INVALID_RESET_OPTIONS = [
    ({"seed": "1"}, "must be an integer"),
    ({"pool": "herd"}, "'hard'"),
    ({"sede": 1}, "'seed'"),
    ({"episode_id": 1}, "text"),
]


def test_invalid_input_raises_error_with_cause_and_episode_continues(server_url):
    with GenericEnvClient(server_url).sync() as client:
        with pytest.raises(RuntimeError, match="call reset first"):
            client.step(GYM_ACTION)
        client.reset(seed=1)
        for action, expected_message in INVALID_ACTIONS:
            with pytest.raises(RuntimeError, match=expected_message):
                client.step(action)
        for options, expected_message in INVALID_RESET_OPTIONS:
            with pytest.raises(RuntimeError, match=expected_message):
                client.reset(**options)
        assert client.step({"text": "x" * 300_000}).observation["unplayable"] == "reply over 256 KiB"
        assert [client.step(GYM_ACTION).done for _ in range(19)] == [False] * 18 + [True]
        with pytest.raises(RuntimeError, match="ended with step 20"):
            client.step(GYM_ACTION)


def test_http_step_error_refers_to_websocket_route(server_url):
    response = httpx2.post(f"{server_url}/step", json={"action": GYM_ACTION})
    assert response.status_code == 400
    assert "/ws" in response.text


def test_reset_without_seed_does_not_depend_on_previous_seed(server_url):
    prompts = set()
    with GenericEnvClient(server_url).sync() as client:
        for _ in range(9):
            client.reset(seed=1)
            prompts.add(client.reset().observation["prompt"])
    assert len(prompts) > 1
