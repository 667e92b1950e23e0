"""The server isolates concurrent sessions, reveals no hidden state, and enforces its limits and timeouts."""

import asyncio
import contextlib
import itertools
import json
import signal
import sys
import threading
import time
from collections import Counter

import httpx2
import pytest
import uvicorn
from msgspec.structs import asdict
from openenv.core import GenericEnvClient
from websockets.exceptions import ConnectionClosed, InvalidStatus

from actors import simulate
from actors.server import app
from actors.server.client import SpeedRunClient
from actors.server.config import ServerConfig
from replay import training_rows, verify
from replay.log.events import RunEnded
from speedrun import Action
from speedrun.constants import REWARD_COMPONENTS
from tests.support.action_scripts import ActionScriptAgent, get_scripted_choice
from tests.support.environments import read_run_endings
from tests.support.logs import read_rows
from tests.support.openenv_server import GYM_ACTION, connect_websocket, start_server
from tests.support.processes import wait_until

CLIENT_COUNT = 256
STEP_COUNT = 20


def encode_action(action):
    if isinstance(action, str):
        return {"text": action}
    return asdict(action) if isinstance(action, Action) else action


async def play_scripted_episode(client, episode):
    """Return the results of the reset and of every step."""
    results = [await client.reset(seed=7, pool="Deceptive", episode=episode)]
    while not results[-1].done:
        action = get_scripted_choice(episode, len(results), 0)
        results.append(await client.step(encode_action(action)))
    return results


def read_replies_by_episode(log_path):
    replies = [row["reply"] for row in read_rows(log_path, seat=0)]
    return list(itertools.batched(replies, STEP_COUNT, strict=True))


@pytest.mark.slow
@pytest.mark.exhaustive
async def test_256_concurrent_clients_get_same_results_as_serial_client_and_actors(process_runner, log_path):
    server_log_path = process_runner.directory / "server.db"
    server = start_server(process_runner, "--log", server_log_path.name)
    simulate(ActionScriptAgent(get_scripted_choice), pool="deceptive", episodes=CLIENT_COUNT, seed=7, log=log_path)
    serial_episodes = range(0, CLIENT_COUNT, 16)
    async with contextlib.AsyncExitStack() as resources:
        clients = [await resources.enter_async_context(GenericEnvClient(server.url)) for _ in range(CLIENT_COUNT)]
        results_by_episode = await asyncio.gather(
            *(play_scripted_episode(client, episode) for episode, client in enumerate(clients))
        )
        # Each episode was on disk before its client received the last step.
        assert verify(server_log_path).episodes == CLIENT_COUNT
        for episode in serial_episodes:
            assert await play_scripted_episode(clients[0], episode) == results_by_episode[episode]
        await clients[1].reset()
        await clients[1].step(GYM_ACTION)
        server.send_signal(signal.SIGTERM)
        await asyncio.to_thread(server.assert_success)

    actual_steps = [
        (result.reward, result.observation["components"], result.observation["unplayable"])
        for results in results_by_episode
        for result in results[1:]
    ]
    expected_steps = [
        (row["reward"], {name: row[name] for name in REWARD_COMPONENTS}, row["unplayable"])
        for row in read_rows(log_path, seat=0)
    ]
    assert actual_steps == expected_steps

    actual_prompts = [result.observation["prompt"] for results in results_by_episode for result in results[:-1]]
    expected_rows = training_rows(log_path, prompt=lambda observation: observation.prompt())
    assert actual_prompts == [row["prompt"] for row in expected_rows]

    verification = verify(server_log_path)
    assert verification.episodes == CLIENT_COUNT + len(serial_episodes)
    assert verification.unfinished_episodes == 1
    assert verification.runs_without_end == 0
    actual_replies = read_replies_by_episode(server_log_path)
    expected_replies = read_replies_by_episode(log_path)
    assert Counter(actual_replies[:CLIENT_COUNT]) == Counter(expected_replies)
    assert actual_replies[CLIENT_COUNT:] == [expected_replies[episode] for episode in serial_episodes]


def test_no_route_reveals_seed_pool_or_opponents(server_url):
    with GenericEnvClient(server_url).sync() as client:
        first_observations = [client.reset(seed=918273645, pool=pool).observation for pool in ("easy", "hard", "wild")]
        assert first_observations[0] == first_observations[1] == first_observations[2]
        responses = [*first_observations, client.step(GYM_ACTION).observation, client.state()]
        for path, methods in httpx2.get(f"{server_url}/openapi.json").json()["paths"].items():
            route_url = server_url + path.format(env_name="speedrun")
            responses += [httpx2.request(method, route_url, json={}).text for method in methods]
        for secret in ("918273645", "wild", "Greedy", "TitFor", '"key"'):
            assert secret not in json.dumps(responses)
        assert httpx2.get(f"{server_url}/state").json() == {"episode_id": None, "step_count": 0}


def test_oversized_http_body_is_rejected(server_url):
    assert httpx2.post(f"{server_url}/reset", content=b" " * 2**22).status_code == 413


def test_cross_origin_websocket_is_rejected(server_url):
    with pytest.raises(InvalidStatus, match="403"):
        connect_websocket(server_url, origin="https://elsewhere.example")


@pytest.mark.slow
async def test_client_that_blocks_its_event_loop_keeps_its_session(monkeypatch):
    """Both sides' keepalive durations are divided by `speedup`, so the client blocks for the equivalent of 100 s."""
    speedup = 400
    servers = []
    server_urls = []

    def create_fast_server(config, create_server=uvicorn.Server):
        config.ws_ping_interval /= speedup
        if config.ws_ping_timeout:
            config.ws_ping_timeout /= speedup
        servers.append(create_server(config))
        return servers[0]

    monkeypatch.setattr(uvicorn, "Server", create_fast_server)
    monkeypatch.setattr(app.gc, "freeze", lambda: None)
    thread = threading.Thread(target=app.run_server, args=(ServerConfig(port=0), server_urls.append), daemon=True)
    thread.start()
    client = SpeedRunClient(wait_until(lambda: server_urls)[0])
    client._websocket_ping_interval_s /= speedup
    if client._websocket_ping_timeout_s:
        client._websocket_ping_timeout_s /= speedup
    try:
        async with client:
            await client.reset(seed=1)
            for _ in range(2):
                time.sleep(100 / speedup)
                await client.step(GYM_ACTION)
            assert (await client.state()).step_count == 2
    finally:
        servers[0].should_exit = True
        thread.join()


def test_idle_session_expires_and_frees_capacity(process_runner, log_path):
    server_url = start_server(process_runner, "--idle", 1, "--max-sessions", 1, "--log", log_path).url

    def request_reset(websocket):
        with contextlib.suppress(ConnectionClosed):  # A server at capacity sends its error and closes immediately.
            websocket.send('{"type": "reset"}')
        return json.loads(websocket.recv())

    def request_reset_in_new_session():
        with connect_websocket(server_url) as websocket:
            return request_reset(websocket)

    with connect_websocket(server_url) as websocket:
        active_until = time.monotonic() + 1.5  # An active session outlives the idle timeout.
        wait_until(lambda: request_reset(websocket)["data"]["observation"] and time.monotonic() > active_until)
        assert request_reset_in_new_session()["data"]["code"] == "CAPACITY_REACHED"
        with pytest.raises(ConnectionClosed, match="idle"):
            websocket.recv(30)
    wait_until(lambda: RunEnded("interrupted", abandoned_by="close") in read_run_endings(log_path))
    wait_until(lambda: request_reset_in_new_session()["type"] == "observation")


def test_server_config_imports_no_optional_dependency(process_runner):
    source = "import sys, actors.server.config; print(*sys.modules)"
    process = process_runner.start("-c", source, program=[sys.executable], env={})
    imported_modules = set(process.assert_success().stdout_text.split())
    assert "actors.server.config" in imported_modules
    assert not imported_modules & {"openenv", "fastapi", "starlette", "uvicorn", "pydantic"}
