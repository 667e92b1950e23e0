"""The server's log contains every step that a client has received, and the cause of each run's end."""

import contextlib
import signal

import httpx2
import pytest
from openenv.core import GenericEnvClient

from replay import verify
from replay.log.events import RunEnded, StepPlayed
from tests.support.environments import read_run_endings
from tests.support.logs import read_events
from tests.support.openenv_server import GYM_ACTION, connect_websocket, exchange_frame, start_server
from tests.support.processes import wait_until


def test_sigkill_keeps_every_revealed_step_of_concurrent_sessions(process_runner, log_path):
    server = start_server(process_runner, "--log", log_path)
    with contextlib.ExitStack() as resources:
        websockets = [resources.enter_context(connect_websocket(server.url)) for _ in range(3)]
        for websocket in websockets:
            exchange_frame(websocket, {"type": "reset"})
        for websocket in websockets[:2] * 3:
            exchange_frame(websocket, {"type": "step", "data": GYM_ACTION})
        server.kill()
        server.wait()
    assert [event.step for event in read_events(log_path) if isinstance(event, StepPlayed)] == [1, 1, 2, 2, 3, 3]
    verification = verify(log_path)
    assert verification.unfinished_episodes == 3
    assert verification.runs_without_end == 3


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGHUP])
def test_run_end_records_whether_client_abandoned_episode(process_runner, tmp_path, log_path, stop_signal):
    # The opponent also changes the working directory, which must not affect the relative path of the log.
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    (tmp_path / "broken.py").write_text(f"import os\nos.chdir({str(other_directory)!r})\nact = lambda _: 1 / 0")
    (tmp_path / "scenario.toml").write_text('[pools]\nbroken = { opponents = ["broken.py:act"] }')
    server = start_server(process_runner, "--log", log_path.name, "--scenario", "scenario.toml")

    assert httpx2.post(f"{server.url}/reset").is_success
    with GenericEnvClient(server.url).sync() as client:
        client.reset()
        client.reset(pool="broken")
        with pytest.raises(RuntimeError, match="an opponent failed"):
            client.step(GYM_ACTION)
        client.reset()
    wait_until(lambda: len(read_run_endings(log_path)) == 4)
    with connect_websocket(server.url) as websocket:
        exchange_frame(websocket, {"type": "reset"})
        server.send_signal(stop_signal)
        server.assert_success()

    http_end, reset_end, failure_end, close_end, shutdown_end = read_run_endings(log_path)
    assert http_end == RunEnded("interrupted", "HTTP request without a session")
    assert reset_end == RunEnded("interrupted", abandoned_by="reset")
    assert failure_end.status == "failed"
    assert failure_end.abandoned_by is None
    assert "ZeroDivisionError" in failure_end.error
    assert close_end == RunEnded("interrupted", abandoned_by="close")
    assert shutdown_end == RunEnded("interrupted", "server shutdown")
    assert verify(log_path).unfinished_episodes == 5
