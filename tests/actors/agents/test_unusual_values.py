"""Tests NumPy scalars and lone surrogates in the values that users and agents pass to SpeedRun."""

import numpy as np
import pytest

from actors import evaluate, fork, simulate
from replay import action_values, episode_regrets
from speedrun import Completion, ScenarioError
from tests.support.logs import read_events


def test_numpy_scalars_are_accepted_as_options(log_path, tmp_path):
    class NumpyAgent:
        log_details = {"epsilon": np.float32(0.1)}  # noqa: RUF012
        episodes_at_once = np.int64(2)

        def act(self, observation):
            return {"location": "gym", "strategy": "cooperate", "offer": np.int64(0)}

    options = {
        "episodes": np.int64(2),
        "seed": np.uint32(1),
        "batch": np.int8(2),
        "deadline": np.float32(60),
        "max_missed": np.int64(2),
        "model": {"temperature": np.float32(0.7)},
        "scenario": {"steps": np.int64(2)},
    }
    assert simulate(NumpyAgent, seats={np.int64(1): "hermit"}, transport="ipc", log=log_path, **options).episodes == 2
    assert read_events(log_path)[0].seats[0].details["epsilon"] == 0.1
    assert fork(log_path, np.int64(1), np.int64(1), "best", seat=np.int64(0), out=tmp_path / "forks.db").step == 1
    assert evaluate(["hermit"], pools="easy", regret=np.int64(1), log=tmp_path / "eval.db", **options).complete


def test_numpy_integers_select_the_same_decision_as_python_integers(recorded_log_path):
    regrets = episode_regrets(recorded_log_path, np.int64(1), step=np.int64(2))
    assert regrets == episode_regrets(recorded_log_path, 1, step=2)
    values = action_values(recorded_log_path, np.int64(1), np.int64(2), run=np.int64(0))
    assert values == action_values(recorded_log_path, 1, 2)


def test_completion_with_numpy_counts_and_lone_surrogates_is_logged(log_path):
    completion = Completion("\ud800", np.int64(3), np.int32(2), "\ud800")
    summary = simulate(lambda _: completion, scenario={"steps": 2}, episodes=1, log=log_path)
    assert (summary.seats[0].prompt_tokens, summary.seats[0].completion_tokens) == (6, 4)


def test_lone_surrogate_in_a_scenario_raises_an_error_that_names_it(log_path):
    with pytest.raises(ScenarioError, match=r"pools: '\\ud800' is not valid Unicode"):
        simulate(scenario={"pools": {"\ud800": {"opponents": ["hermit"]}}}, log=log_path)
