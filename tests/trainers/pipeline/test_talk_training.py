"""Tests one training run with talk, which has SFT, both kinds of GRPO step, a league and the evaluation."""

import json
from pathlib import Path

import pyarrow.parquet
import pytest

from actors import simulate
from speedrun import SpeedRunError
from tests.support.training_runs import SMALL_RUN_OVERRIDES, is_same_adapter, read_metric_values
from trainers import train

OVERRIDES = (
    *SMALL_RUN_OVERRIDES,
    "scenario.steps=2",
    "max_tokens=140",
    "grpo.stages=[{pool='easy', steps=4}]",
    "grpo.sampled_fraction=0.25",
    "grpo.prompts=4",
    "grpo.generations=2",
    "grpo.reward=value",
    "league={generations=1, tables=2, episodes=1, steps=1, rating_episodes=0}",
    "grpo.played_futures=1",
    "grpo.played_depth=1",
    "eval.episodes=1",
)


@pytest.fixture(scope="module")
def training(action_model_path, tmp_path_factory):
    return train("negotiation", tmp_path_factory.mktemp("talk"), overrides=[*OVERRIDES, f"model={action_model_path}"])


def test_data_set_has_turns_and_moves(training):
    rows = pyarrow.parquet.read_table(Path(training.folder, "data")).to_pylist()
    assert {row["talk_round"] for row in rows} == {0, 1}
    for row in rows:
        assert row["completion"][0]["content"].startswith(("<message>", "pass") if row["talk_round"] else "<action>")


def test_grpo_trains_turns_and_moves_by_their_own_replies(training):
    run_path = Path(training.folder)
    groups = [json.loads(line) for line in (run_path / "completions.jsonl").read_text().splitlines()]
    best_replies = [(group["talk_round"], group["completions"][-1]["text"]) for group in groups[:12]]
    assert {talk_round for talk_round, _ in best_replies} == {0, 1}
    for talk_round, reply in best_replies:
        assert reply.startswith(("<message>", "pass") if talk_round else "<action>")
    assert {completion["kind"] for group in groups[12:] for completion in group["completions"]} == {"sampled"}
    assert all(read_metric_values(run_path, "grpo", "grad_norm")[:3])
    assert not is_same_adapter(run_path / "adapter", run_path / "league/generation-1/adapter")


def test_evaluation_measures_talk_and_withholds_messages(training):
    assert {result.agent for result in training.evaluation.results} == {"league", "league without messages"}
    assert all(result.talk for result in training.evaluation.results)


def test_token_limit_that_truncates_a_turn_is_rejected(action_model_path, tmp_path):
    with pytest.raises(SpeedRunError, match=r"max_tokens is 16, but a talk turn has up to \d+ LLM tokens"):
        train("negotiation", tmp_path, overrides=[f"model={action_model_path}", "max_tokens=16"])


def test_log_with_talk_needs_a_recipe_with_talk(action_model_path, log_path, tmp_path):
    simulate("Honest", scenario="negotiation", episodes=1, log=log_path)
    with pytest.raises(SpeedRunError, match="has talk, but the recipe's scenario has none"):
        train("cpu", tmp_path / "run", overrides={"model": action_model_path, "log": log_path}, phases=["data"])
