"""Tests how a training run fits, stores and uses its value function."""

import random

import pytest

from actors import simulate
from actors.backends.config import PromptRenderer
from replay import LogError
from replay.log.reader import LogReader
from replay.playback.decisions import sample_decisions
from speedrun import load_scenario
from trainers import load_recipe
from trainers.grpo.candidates import score_candidates
from trainers.run_directory import RunDirectory
from trainers.value.storage import load_value_function


def load_function(directory, *overrides):
    recipe = load_recipe("cpu", ["grpo.reward=value", "value.steps=2", "value.width=8", *overrides])
    return load_value_function(recipe, RunDirectory(directory))


def test_function_is_fitted_again_only_for_other_settings(tmp_path, capsys):
    assert load_function(tmp_path, "grpo.reward=lookahead") is None
    overrides = ['data.pools=["hard"]', 'grpo.stages=[{pool="easy", steps=1}]']
    network = load_function(tmp_path, *overrides)
    assert network.arguments.pools == ("easy", "hard")
    assert load_function(tmp_path, *overrides).to_bytes() == network.to_bytes()
    assert load_function(tmp_path, 'data.pools=["hard"]', "grpo.stages=[]").to_bytes() == network.to_bytes()
    assert capsys.readouterr().err.count("fitting") == 1
    assert load_function(tmp_path, 'data.pools=["mixed"]', "grpo.stages=[]").arguments.pools == ("mixed",)
    assert load_function(tmp_path, *overrides, "value.steps=3").arguments.settings.steps == 3


def test_function_for_log_has_its_scenario_and_ranks_its_states(tmp_path, log_path):
    simulate("random", scenario={"steps": 1}, pool="mixed", episodes=16, seed=1, log=log_path)
    network = load_function(tmp_path, f"log={log_path}")
    assert (network.arguments.scenario, network.arguments.pools) == (load_scenario({"steps": 1}), ("mixed",))

    # In the last step, both the network and the planner estimate the expected reward of the step.
    with LogReader(log_path) as log:
        learned, planned = (
            score_candidates(
                sample_decisions(log.read_runs(), 0, 16, random.Random(0)), PromptRenderer("brief"), function
            )
            for function in (network, None)
        )
    assert [item.regret for item in learned] == pytest.approx([item.regret for item in planned], abs=0.3)
    assert [item.value_spread for item in learned] == pytest.approx([item.value_spread for item in planned], abs=0.3)

    simulate("random", scenario={"steps": 2}, episodes=1, log=log_path)
    with pytest.raises(LogError, match="needs a log of one scenario"):
        load_function(tmp_path, f"log={log_path}")
