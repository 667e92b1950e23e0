"""Tests `ReplayReward` with the inputs that data-set libraries and trainers produce."""

import copy
import pickle

import numpy as np
import pytest

from replay import ReplayReward, training_rows
from speedrun import Action, SpeedRunError
from tests.support.reward_calls import REPLIES, score_completions

ACTION_TEXT = Action("gym", "cooperate").to_text()


def test_numpy_scalars_give_same_rows_and_rewards_as_python_numbers(recorded_log_path):
    rows = list(training_rows(recorded_log_path, 5, seed=3, seat=1))
    assert list(training_rows(recorded_log_path, np.int32(5), seed=np.int64(3), seat=np.uint8(1))) == rows

    expected = score_completions(ReplayReward(recorded_log_path, depth=2, futures=200, discount=0.5), rows[0])
    numpy_reward = ReplayReward(recorded_log_path, depth=np.uint8(2), futures=np.int16(200), discount=np.float32(0.5))
    numpy_row = rows[0] | {name: np.array([rows[0][name]])[0] for name in ("run_id", "episode", "step", "seat")}
    assert score_completions(numpy_reward, numpy_row) == expected


def test_fractional_depth_raises(recorded_log_path):
    with pytest.raises(SpeedRunError, match=r"depth must be .* not 2\.5"):
        ReplayReward(recorded_log_path, depth=2.5)


@pytest.mark.parametrize("missing_value", [None, float("nan")])
def test_rows_of_another_task_score_none_and_are_excluded_from_metrics(recorded_log_path, missing_value):
    reward = ReplayReward(recorded_log_path, "step")
    row = next(training_rows(recorded_log_path))
    if missing_value is not None:  # pandas stores an integer column with NaN as floats.
        row |= {name: float(row[name]) for name in ("episode", "step", "seat")}
    columns = {name: [missing_value, value, missing_value] for name, value in row.items()}
    metrics = {}
    rewards = reward(["42", ACTION_TEXT, "43"], **columns, log_metric=metrics.__setitem__)
    assert rewards == [None, *score_completions(reward, row, [ACTION_TEXT]), None]
    assert metrics["valid"] == 1
    assert metrics["components/r_validity"] == 0
    assert reward(["42"], **{name: [missing_value] for name in row}) == [None]


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_of_used_reward_gives_same_values(recorded_log_path, make_copy):
    reward = ReplayReward(recorded_log_path, depth=2)
    row = next(training_rows(recorded_log_path))
    expected = score_completions(reward, row)
    copied_reward = make_copy(reward)
    del reward
    assert score_completions(copied_reward, row) == expected
    assert copied_reward.__name__ == "speedrun_lookahead"


def test_action_inside_reasoning_opened_by_text_prompt_scores_as_invalid(recorded_log_path):
    reward = ReplayReward(recorded_log_path, "step")
    row = next(training_rows(recorded_log_path))
    invalid_reply_rewards = score_completions(reward, row, REPLIES[-1:])
    assert score_completions(reward, row | {"prompt": "Your move? <think>\n"}, [ACTION_TEXT]) == invalid_reply_rewards
