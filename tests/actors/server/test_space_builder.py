"""The directory that `speedrun space` writes passes OpenEnv's validation, and its pushed files run a server."""

import json
import sys
import tomllib

import httpx2
import pytest
from openenv.core import GenericEnvClient

from tests.support.fake_hub import USER, FakeHubServer
from tests.support.openenv_server import GYM_ACTION, start_server
from tests.support.processes import ROOT

OPENENV_COMMAND = (sys.executable, "-m", "openenv.cli")


def get_dockerfile_argument(dockerfile_text, instruction):
    """Return the argument of the last occurrence of `instruction`."""
    lines = [line for line in dockerfile_text.splitlines() if line.startswith(f"{instruction} ")]
    return lines[-1].removeprefix(f"{instruction} ")


@pytest.mark.slow
def test_space_passes_validation_and_serves_from_pushed_files(process_runner, tmp_path, server_url):
    live_validation = process_runner.start("validate", "--url", server_url, program=OPENENV_COMMAND)
    process_runner.start("space", "space", "--scenario", ROOT / "examples/leeches.toml").assert_success()
    assert "not empty" in process_runner.start("space", ".").read_error_line()
    static_validation = process_runner.start("validate", "space", "--level", "static", program=OPENENV_COMMAND)
    with FakeHubServer(tmp_path / "home") as hub:
        process_runner.start("push", "space", program=OPENENV_COMMAND, env=hub.env).assert_success()
    for validation in (live_validation, static_validation):
        assert validation.assert_success().stdout_text.endswith("Verdict: PASS\n")

    pushed_files = hub.repositories["space", f"{USER}/speedrun"].files
    assert not any(str(ROOT).encode() in content for content in pushed_files.values())
    pyproject = tomllib.loads(pushed_files["pyproject.toml"].decode())
    assert "openenv<0.11,>=0.10" in pyproject["project"]["dependencies"]

    app_directory = tmp_path / "app"
    for name, content in pushed_files.items():
        (app_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (app_directory / name).write_bytes(content)
    dockerfile_text = pushed_files["Dockerfile"].decode()
    container_command = json.loads(get_dockerfile_argument(dockerfile_text, "CMD"))
    scenario_path = container_command[-1].replace("/app", str(app_directory))
    variable_name, variable_value = get_dockerfile_argument(dockerfile_text, "ENV").split("=")
    env = {variable_name: variable_value, "PYTHONPATH": str(app_directory), "NUMBA_DISABLE_JIT": "1"}
    space_url = start_server(process_runner, "--scenario", scenario_path, env=env).url
    with GenericEnvClient(space_url).sync() as client:
        client.reset(pool="leeches")
        assert client.step(GYM_ACTION).reward > 0
    assert httpx2.post(f"{space_url}/web/reset").is_success
    assert httpx2.post(f"{space_url}/web/step", json={"action": GYM_ACTION}).json()["reward"] > 0
