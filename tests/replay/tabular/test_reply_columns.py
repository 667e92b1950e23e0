"""Tests the prompts, the usage and the summary tables of the export."""

import json

import pytest

from actors import evaluate, simulate
from replay import data_frame, export
from replay.log.events import PromptDeltas
from replay.log.reader import LogReader
from speedrun import Completion, SpeedRunError
from speedrun.actions.reply_formats import extract_reasoning
from tests.support.openai_mocks import GYM_REPLY, build_completion, serve_on_loopback  # noqa: F401


def read_export(log_path, **options):
    path = log_path.with_suffix(".jsonl")
    row_count = export(log_path, path, **options)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(rows) == row_count
    return rows


def test_prompts_of_a_users_function_are_exact_in_every_format(server, log_path, run_cli):
    def render(observation):
        content = [{"type": "text", "text": f"é\x1b[31m {observation.episode} {observation.random.random()}"}]
        return [{"role": "system", "content": "Rules"}, {"role": "user", "name": "dealer", "content": content}]

    simulate(server.agent_name, model={"prompt": render}, scenario={"steps": 3}, episodes=3, batch=2, log=log_path)
    rows = read_export(log_path, prompts=True)
    prompts = [row["prompt"] for row in rows if row["seat"] == 0]
    assert sorted(map(json.dumps, prompts)) == sorted(json.dumps(request["messages"]) for request in server.requests)
    assert [prompt[1]["content"][0]["text"].split()[1] for prompt in prompts] == list("000111222")
    assert {row["prompt"] for row in rows if row["seat"]} == {None}
    assert list(map(json.loads, data_frame(log_path, prompts=True).query("seat == 0").prompt)) == prompts
    assert "prompt" not in read_export(log_path)[0]
    shown_text = run_cli("show", log_path, "--prompts").stdout_text
    assert (shown_text.count("| Rules"), shown_text.count("prompt of seat 0"), "\x1b" in shown_text) == (1, 3, False)


def test_log_stores_only_the_new_text_of_a_conversation(server, log_path):
    simulate(server.agent_name, model={"memory": "conversation"}, episodes=1, log=log_path)
    with LogReader(log_path) as log:
        columns: list[PromptDeltas] = [step.event.prompts[0] for step in log.read_runs()[0].read_batch(0).steps]
    stored_length = sum(len(suffix) for column in columns for _, suffix in column.deltas)
    assert stored_length < 1.01 * len(json.dumps(server.requests[-1]["messages"]))


def test_usage_adds_up_over_turns_steps_episodes_and_runs(server, log_path):
    def respond(request):
        status, headers, body = build_completion(
            "pass" if "Now talk" in request["messages"][-1]["content"] else GYM_REPLY, reasoning="Be safe."
        )
        body["usage"] |= {"prompt_tokens_details": {"cached_tokens": 300}}
        return status, headers, body

    server.respond = respond
    table = {"agent": server.agent_name, "max_tokens": 99, "prices": {"input": 10, "cached_input": 1, "output": 50}}
    scenario = {"extends": "negotiation", "steps": 2}
    assessment = evaluate({"paid": table}, scenario=scenario, pools="easy,hard", episodes=3, regret=0, log=log_path)
    reply_cost = (100 * 10 + 300 * 1 + 20 * 50) / 1e6
    step, other_seat_step, *_ = read_export(log_path, usage=True)
    assert [step[name] for name in ("prompt_tokens", "cached_tokens", "completion_tokens")] == [800, 600, 40]
    assert (step["reasoning"], step["finish_reason"], step["latency"] > 0) == ("Be safe.", "stop", True)
    assert (step["cost"], other_seat_step["cost"]) == (pytest.approx(2 * reply_cost), None)

    episodes = data_frame(log_path, "episodes").query("seat == 0")
    assert episodes.cost.tolist() == pytest.approx([4 * reply_cost] * 6)
    assert episodes.world.tolist() == [0, 1, 2] * 2
    runs = [row for row in read_export(log_path, table="runs") if row["seat"] == 0]
    results = {result.pool: result for result in assessment.results}
    for run in runs:
        assert (run["agent"], run["episodes"], json.loads(run["settings"])["max_tokens"]) == ("paid", 3, 99)
        assert [run["cost"], results[run["pool"]].cost] == pytest.approx([12 * reply_cost] * 2)
        assert run["mean_reward"] == pytest.approx(episodes[episodes.pool == run["pool"]].reward.mean())
    assert data_frame(log_path, "runs").query("seat == 0").cost.sum() == pytest.approx(assessment.usage[0].cost)


def test_prompt_of_a_python_agent_may_be_text(log_path):
    simulate(lambda _: Completion(GYM_REPLY, prompt="[not JSON"), scenario={"steps": 1}, episodes=1, log=log_path)
    assert read_export(log_path, prompts=True)[0]["prompt"] == [{"role": "user", "content": "[not JSON"}]
    with pytest.raises(SpeedRunError, match="the table runs has no prompts"):
        read_export(log_path, table="runs", prompts=True)


@pytest.mark.parametrize(
    "reply",
    [
        "<think>why</think>answer",
        "why</think>answer",
        "answer<think>why",
        "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>answer",
    ],
)
def test_reasoning_is_extracted_without_its_markers(reply):
    assert extract_reasoning(reply) == "why"
