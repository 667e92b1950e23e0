"""Tests that a world has the same prompts and score in a run, in `ChatEpisode`, in Inspect and in verifiers."""

import importlib.util
import json
import os
import sys
import zlib

import pytest

from actors import simulate
from speedrun import Action, SpeedRunError
from speedrun.constants import LOCATIONS, STRATEGIES
from speedrun.suite.episode import ChatEpisode
from speedrun.suite.parts import LATEST_SUITE, SUITE_POOL, select_parts
from tests.support.openai_mocks import serve_on_loopback  # noqa: F401
from tests.support.processes import ROOT
from tests.support.selection import VERIFIERS_SKIP_REASON

VERIFIERS_PROGRAM = ROOT / ".venv-verifiers/bin/vf-run"


def compute_reply(messages):
    """Return a reply that depends on every character of the prompt. One in eight is unplayable."""
    digest = zlib.crc32(json.dumps([[message["role"], message["content"]] for message in messages]).encode())
    if digest % 8 == 0:
        return "I do not know."
    action = Action(LOCATIONS[digest // 8 % 4], STRATEGIES[digest // 32 % 2])
    return f"{action.to_text()}<notes>{digest}</notes>"


def respond(request):
    """Return a response with every field that the other tools require, as a stream of one chunk if requested."""
    message = {"role": "assistant", "content": compute_reply(request["messages"])}
    choice = {"index": 0, "finish_reason": "stop", "delta" if request.get("stream") else "message": message}
    usage = {"prompt_tokens": 400, "completion_tokens": 20, "total_tokens": 420}
    body = {"id": "1", "object": "chat.completion", "created": 0, "model": "model", "choices": [choice], "usage": usage}
    if not request.get("stream"):
        return 200, {"Content-Type": "application/json"}, body
    body["object"] += ".chunk"
    return 200, {"Content-Type": "text/event-stream"}, f"data: {json.dumps(body)}\n\ndata: [DONE]\n\n".encode()


@pytest.fixture
def mock_model(server):
    server.respond = respond
    return server


def simulate_first_world(server, log_path, scenario_name, memory):
    """Return the reward per step of the mock model in world 0 of the suite, as `speedrun bench` plays it."""
    (part,) = select_parts(LATEST_SUITE, [scenario_name])
    options = {"scenario": scenario_name, "pool": SUITE_POOL, "seed": part.seed, "split": "test", "episodes": 1}
    summary = simulate(server.agent_name, log=log_path, model={"memory": memory}, **options)
    return summary.mean_reward / part.load_scenario().steps


@pytest.mark.parametrize(
    ("scenario_name", "memory"),
    [("classic", "none"), ("classic", "history"), ("cutthroat", "scratchpad"), ("negotiation", "conversation")],
)
def test_episode_has_the_prompts_and_the_score_of_a_run(mock_model, log_path, scenario_name, memory):
    expected_score = simulate_first_world(mock_model, log_path, scenario_name, memory)
    episode = ChatEpisode.from_suite(scenario_name, 0, memory=memory)
    for request in mock_model.requests:
        assert episode.build_prompt() == request["messages"]
        episode.play_reply(compute_reply(request["messages"]))
    assert episode.is_done
    assert episode.score == pytest.approx(expected_score, abs=1e-12)
    with pytest.raises(SpeedRunError, match="the episode ended"):
        episode.build_prompt()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scenario_name": "chess"}, "has no scenario 'chess'"),
        ({"world": 16}, "world must be from 0 to 15"),
        ({"memory": "all"}, "memory must be one of"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(SpeedRunError, match=message):
        ChatEpisode.from_suite(**{"scenario_name": "classic", "world": 0} | arguments)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("inspect_ai"), reason="needs the inspect extra")
def test_inspect_gives_the_score_of_a_run(mock_model, log_path, process_runner, tmp_path):
    expected_score = simulate_first_world(mock_model, log_path, "classic", "conversation")
    command = "eval speedrun/speedrun -T memory=conversation --limit 1 --log-format json --log-dir logs --display none"
    environment = {"MOCK_API_KEY": "key", "MOCK_BASE_URL": mock_model.origin, "XDG_DATA_HOME": str(tmp_path)}
    process_runner.start(
        *command.split(),
        "--model",
        "openai-api/mock/model",
        program=[sys.executable, "-m", "inspect_ai"],
        env=environment,
    ).assert_success()
    (log_file,) = (tmp_path / "logs").glob("*.json")
    metrics = json.loads(log_file.read_text())["results"]["scores"][0]["metrics"]
    assert metrics["all"]["value"] == metrics["classic"]["value"] == pytest.approx(expected_score, abs=1e-12)


@pytest.mark.slow
@pytest.mark.skipif(not VERIFIERS_PROGRAM.exists(), reason=VERIFIERS_SKIP_REASON)
def test_verifiers_gives_the_score_of_a_run(mock_model, log_path, process_runner, tmp_path):
    expected_score = simulate_first_world(mock_model, log_path, "classic", "conversation")
    command = "speedrun-verifiers -n 1 -m model --client.api-key-var MOCK_API_KEY --run.dir run --client.base-url"
    environment = {"MOCK_API_KEY": "key", "PATH": f"{ROOT / '.venv-uv/bin'}{os.pathsep}{os.environ['PATH']}"}
    process_runner.start(
        *command.split(), mock_model.origin, program=[VERIFIERS_PROGRAM], env=environment
    ).assert_success()
    (trace,) = json.loads((tmp_path / "outputs/run/traces.jsonl").read_text())["traces"]
    assert trace["rewards"]["reward_per_step"]["score"] == pytest.approx(expected_score, abs=1e-12)
