"""Each session loads its own copy of a custom opponent, without blocking other sessions."""

import json

import pytest

from tests.support.openenv_server import (
    GYM_ACTION,
    RESPONSE_TIMEOUT_SECONDS,
    connect_websocket,
    exchange_frame,
    start_server,
)
from tests.support.processes import wait_until

# The opponent offers its number of calls so far. If the file `track` exists, freeing the module appends to `freed`.
# While the file `pause` exists, importing the module blocks and creates `paused`.
COUNTING_OPPONENT_SOURCE = """
import pathlib
import time

import counter


class Weights:
    def __del__(self):
        with open("freed", "a") as file:
            file.write("x")


weights = Weights() if pathlib.Path("track").exists() else None
while pathlib.Path("pause").exists():
    pathlib.Path("paused").touch()
    time.sleep(0.01)


def act(observation):
    counter.call_count += 1
    return {"location": "gym", "strategy": "cooperate", "offer": counter.call_count}
"""


@pytest.fixture
def counting_server_url(process_runner, tmp_path):
    """Return the URL of a server whose pools `file` and `module` contain the counting opponent."""
    (tmp_path / "counter.py").write_text("call_count = 0")
    (tmp_path / "counting.py").write_text(COUNTING_OPPONENT_SOURCE)
    pools = 'file = { opponents = ["counting.py:act"] }\nmodule = { opponents = ["counting:act"] }'
    (tmp_path / "scenario.toml").write_text(f"seats = 2\n[pools]\n{pools}")
    return start_server(process_runner, "--scenario", "scenario.toml").url


def play_step_and_get_opponent_offer(websocket):
    response = exchange_frame(websocket, {"type": "step", "data": GYM_ACTION})
    return response["data"]["observation"]["view"]["last"][1]["offer"]


def test_each_session_has_its_own_opponent_modules_until_it_closes(counting_server_url, tmp_path):
    (tmp_path / "counter.py").write_text("raise RuntimeError('edited after the server started')")
    (tmp_path / "track").touch()
    with (
        connect_websocket(counting_server_url) as first_websocket,
        connect_websocket(counting_server_url) as second_websocket,
    ):
        for pool in ("file", "module"):
            for websocket in (first_websocket, second_websocket):
                exchange_frame(websocket, {"type": "reset", "data": {"pool": pool}})
            step_order = (first_websocket, first_websocket, second_websocket, first_websocket)
            assert [play_step_and_get_opponent_offer(websocket) for websocket in step_order] == [1, 2, 1, 3]
    freed_path = tmp_path / "freed"
    wait_until(lambda: freed_path.exists() and freed_path.read_text() == "x" * 4, 20)


def test_session_that_loads_an_opponent_does_not_block_other_sessions(counting_server_url, tmp_path):
    with (
        connect_websocket(counting_server_url) as loading_websocket,
        connect_websocket(counting_server_url) as playing_websocket,
    ):
        (tmp_path / "pause").touch()
        loading_websocket.send(json.dumps({"type": "reset", "data": {"pool": "file"}}))
        wait_until((tmp_path / "paused").exists, 20)
        exchange_frame(playing_websocket, {"type": "reset"})
        response = exchange_frame(playing_websocket, {"type": "step", "data": {"text": " " * 5000}})
        assert response["type"] == "observation"
        (tmp_path / "pause").unlink()
        assert json.loads(loading_websocket.recv(RESPONSE_TIMEOUT_SECONDS))["type"] == "observation"
