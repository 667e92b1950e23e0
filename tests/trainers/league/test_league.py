"""Tests the league and the opponent head on one shared training run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from actors import simulate
from actors.agents.loader import load_model
from actors.backends.model_source import HEAD_FILE
from replay import verify
from replay.log.reader import LogReader
from speedrun import SpeedRunError
from tests.support.training_runs import SMALL_RUN_OVERRIDES, is_same_adapter, read_metric_values
from trainers import train
from trainers.jobs.snapshots import copy_snapshot
from trainers.run_directory import RunDirectory

LEAGUE_OVERRIDES = (
    "league.generations=2",
    "league.tables=3",
    "league.episodes=2",
    "league.steps=2",
    "league.rating_episodes=1",
    "data.pools=easy,hard,wild",
    "grpo.stages=[]",
    "grpo.reward=value",
    "grpo.learning_rate=1e-3",
)
HEAD_OVERRIDES = (
    "head.enabled=true",
    "data.examples=64",
    "sft.batch=8",
    "sft.checkpoint_every=4",
    "eval.base_episodes=0",
)


@pytest.fixture(scope="module")
def training(action_model_path, tmp_path_factory):
    """The result of SFT and two league generations, with an opponent head."""
    overrides = [*SMALL_RUN_OVERRIDES, *LEAGUE_OVERRIDES, *HEAD_OVERRIDES, f"model={action_model_path}"]
    return train("league", tmp_path_factory.mktemp("league") / "run", overrides=overrides)


@pytest.fixture
def run_path(training):
    return Path(training.folder)


def load_head_weight(adapter_directory):
    return load_file(adapter_directory / HEAD_FILE)["weight"]


def test_head_is_trained_in_sft_and_grpo(run_path):
    losses = read_metric_values(run_path, "sft", "head/loss")
    assert losses[0] == pytest.approx(1.609, abs=0.001)  # This is log(5), the loss of a uniform prediction.
    assert losses[-1] < losses[0] - 0.1
    assert not torch.equal(
        load_head_weight(run_path / "sft"), load_head_weight(run_path / "league/generation-1/adapter")
    )


def test_new_head_is_trained_at_the_full_rate_without_sft(action_model_path, tmp_path):
    overrides = [*SMALL_RUN_OVERRIDES, f"model={action_model_path}", "head.enabled=true", "data.examples=0"]
    overrides += ["grpo.stages=[{pool='easy', steps=1}]", "validation.states=0"]
    train("cpu", tmp_path, overrides=overrides, phases=["grpo"])
    weight = load_head_weight(tmp_path / "adapter")
    # Adam's first step changes each weight by the learning rate.
    assert weight.abs().max().item() == pytest.approx(1 / weight.shape[1], rel=0.01)


def test_evaluation_compares_the_head_with_the_planner(training, run_path):
    assert {result.agent for result in training.evaluation.results} == {"sft", "league", "league, no guesses"}
    assert [(row.first_step, row.guesses) for row in training.guesses] == [(1, 4), (2, 4), (3, 4)]
    assert training.guesses[0].planner == 0.25
    assert "Opponent head" in (run_path / "evaluation.md").read_text()


def test_resumed_sft_produces_an_identical_head_and_adapter(run_path, tmp_path):
    resumed_path = tmp_path / "resumed"
    shutil.copytree(run_path, resumed_path, ignore=shutil.ignore_patterns("league", "adapter", "checkpoint-8"))
    shutil.rmtree(resumed_path / "sft")
    train(resumed_path / "recipe.toml", phases=["sft"])
    assert torch.equal(load_head_weight(run_path / "sft"), load_head_weight(resumed_path / "sft"))
    assert is_same_adapter(run_path / "sft", resumed_path / "sft")


def test_prediction_line_does_not_leak_the_true_opponents(run_path, log_path):
    observations = []

    def recording_agent(observation):
        observations.append(observation)
        return ""

    for pool in ("easy", "hard"):
        simulate(recording_agent, scenario={"steps": 1}, pool=pool, episodes=1, seed=1, log=log_path)
    easy_observation, hard_observation = observations
    agent_with_head = load_model(f"hf:{run_path}/sft", {"guess": True})
    agent_without_head = load_model(f"hf:{run_path}/sft", {"guess": False})
    (prompt,) = agent_with_head.build_prompts([easy_observation])
    assert agent_with_head.build_prompts([hard_observation]) == [prompt]
    observation_text, _, prediction_line = prompt[-1]["content"].rpartition("\n")
    assert prediction_line.startswith("Seats 1 2 seem ")
    assert observation_text == agent_without_head.build_prompts(observations)[0][-1]["content"]


def test_each_generation_plays_against_the_population_and_joins_it(training, run_path):
    first_generation, second_generation = training.league.generations
    first_path = run_path / "league/generation-1"
    second_path = run_path / "league/generation-2"
    assert set(second_generation.chances) == {*first_generation.chances, "generation 1"}
    assert len(set(first_generation.chances.values())) == 1
    assert training.adapter == str(second_path / "adapter")
    assert second_generation.steps == 2
    assert read_metric_values(second_path, "grpo", "learning_rate")[0] == pytest.approx(1e-3 * 0.2)
    assert not is_same_adapter(first_path / "adapter", second_path / "adapter")
    assert {rating.agent for rating in training.league.ratings} == {*second_generation.chances, "generation 2"}
    assert read_metric_values(second_path, "grpo", "prompts/approximate") == [0, 0]
    with LogReader(second_path / "logs/play.db") as log:
        assert {seat.agent for seat in log.read_runs()[0].header.seats} == {f"hf:{first_path}/adapter"}
        assert verify(log.path).episodes == 6


def test_generations_reuse_the_value_function_of_the_run(run_path):
    # A generation's own fit would differ, because its log has only one of the run's three pools.
    expected_bytes = (run_path / "value.safetensors").read_bytes()
    assert (run_path / "league/generation-2/value.safetensors").read_bytes() == expected_bytes


def test_snapshot_in_another_directory_resumes_with_the_same_results(training, run_path, tmp_path, run_cli):
    snapshot_path = tmp_path / "snapshot"
    copy_snapshot(RunDirectory(run_path), snapshot_path)
    resumed_training = train(snapshot_path / "recipe.toml")
    assert resumed_training.league == training.league
    assert resumed_training.evaluation == training.evaluation
    assert json.loads((snapshot_path / "summary.json").read_text())["adapter"].startswith(str(snapshot_path))

    output_lines = run_cli("train", snapshot_path / "recipe.toml", "--phase", "data").stdout_text.splitlines()
    assert {"League", "Tournament ratings", "Opponent head"} <= set(output_lines)
    assert output_lines[-1] == f"Use the adapter with --agent hf:{resumed_training.adapter}"


def test_lookahead_reward_requires_every_logged_model_in_players(run_path, action_model_path, tmp_path):
    overrides = [
        *SMALL_RUN_OVERRIDES,
        f"model={action_model_path}",
        f"log={run_path}/league/generation-1/logs/play.db",
        "grpo.stages=[{pool='wild', steps=1}]",
    ]
    with pytest.raises(SpeedRunError, match=r"grpo\.players is empty"):
        train("cpu", tmp_path, overrides=overrides)
    with pytest.raises(SpeedRunError, match="is missing from players"):
        train("cpu", tmp_path, overrides=[*overrides, f"grpo.players={action_model_path}"])
