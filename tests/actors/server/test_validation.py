"""A malformed WebSocket frame or HTTP body produces an error that names the cause."""

import json

import httpx2
import pytest

from tests.support.openenv_server import GYM_ACTION, connect_websocket, exchange_frame

MALFORMED_FRAMES = [
    ("[]", "must be a JSON object, not an array"),
    ("null", "must be a JSON object, not null"),
    ("7", "must be a JSON object, not a number"),
    ("", "Invalid JSON"),
    (b'{"type": "state"}', "not a binary frame"),
    ("[" * 500_000, "nested at most 32"),
    ('{"type": "state", "x": ' + "[" * 300 + "]" * 300 + "}", "nested at most 32"),
    ('{"type": "reset", "data": {"seed": ' + "9" * 5000 + "}}", "too many digits"),
    ('{"type": "reset", "data": {"seed": NaN}}', "'seed' must be a finite number, not NaN"),
    ('{"type": "reset", "data": {"pool": "\\ud800"}}', "'pool' must be valid Unicode"),
    ('{"type": "step", "data": {"\\ud800": 1}}', "lone surrogate"),
    ('{"type": "\\ud800"}', "'type' must be valid Unicode"),
    (json.dumps({"type": "step", "data": {"offer": [0] * 20_000}}), "at most 10,000 values"),
]
INVALID_MESSAGES = [
    ({}, "'type' must be one of reset, step, state, close, mcp, but it is missing"),
    ({"type": ["step"]}, "not ['step']"),
    ({"type": "step"}, "needs an object in 'data'"),
    ({"type": "step", "data": "\ud800"}, "'data' must be a JSON object, not a string"),
    ({"type": "reset", "data": None}, "'data' must be a JSON object, not null"),
    ({"type": "reset", "seed": 1}, "unknown key 'seed' in a reset message"),
    ({"type": "reset", "data": {"self": 1}}, "unknown reset option 'self'"),
    ({"type": "step", "data": {"type": []}}, "must not have the key 'type'"),
    ({"type": "step", "data": GYM_ACTION | {"metadata": "\ud800"}}, "'metadata' must be an object"),
]


def test_malformed_frame_returns_error_with_cause_and_episode_continues(server_url):
    with connect_websocket(server_url) as websocket:
        exchange_frame(websocket, {"type": "reset"})
        for frame, expected_message in MALFORMED_FRAMES + INVALID_MESSAGES:
            response = exchange_frame(websocket, frame)
            assert response["type"] == "error"
            assert expected_message in response["data"]["message"]
        for action in [{"text": "\ud800"}, GYM_ACTION | {"signal": "\ud800"}, GYM_ACTION | {"offer": float("nan")}]:
            assert exchange_frame(websocket, {"type": "step", "data": action})["data"]["observation"]["unplayable"]
        assert exchange_frame(websocket, {"type": "state"})["data"]["step_count"] == 3


def test_malformed_mcp_frame_returns_json_rpc_error_with_cause(server_url):
    with connect_websocket(server_url, "/mcp") as websocket:
        for frame, expected_message in MALFORMED_FRAMES:
            assert expected_message in exchange_frame(websocket, frame)["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "expected_message"),
    [
        ("reset", b'{"seed": NaN}', "'seed' must be a finite number, not NaN"),
        ("reset", b'{"seed": -1e999}', "'seed' must be a finite number, not -Infinity"),
        ("reset", b'{"episode_id": "\\ud800"}', "'episode_id' must be valid Unicode"),
        ("reset", b'{"self": 1}', "unknown reset option 'self'"),
        ("reset", b'{"pool": "\xff"}', "must be UTF-8, but byte 10"),
        ("step", b'{"action": {}, "timeout_s": NaN}', "'timeout_s' must be a finite number"),
        ("step", b'{"action": {"type": []}}', "must not have the key 'type'"),
        ("speedrun/task", b'{"split": "train", "index": Infinity}', "'index' must be a finite number"),
        ("mcp", b'{"jsonrpc": "2.0", "method": "x", "id": "\\ud800"}', "'id' must be valid Unicode"),
    ],
)
def test_malformed_http_body_returns_client_error_with_cause(server_url, path, body, expected_message):
    response = httpx2.post(f"{server_url}/{path}", content=body, headers={"content-type": "application/json"})
    assert response.is_client_error
    assert expected_message in response.text
