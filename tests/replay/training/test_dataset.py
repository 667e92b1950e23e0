"""Tests the training rows of a log."""

import pytest

from actors import evaluate, simulate
from replay import LogError, training_rows
from speedrun import Action, SpeedRunError
from tests.support.logs import read_rows
from tests.support.random_format_agent import random_format_agent


def test_rows_have_prompts_that_agent_received_and_only_well_formed_replies(log_path):
    received_prompts = {}

    def agent(observation):
        received_prompts[observation.episode, observation.step] = observation.messages()
        return random_format_agent(observation)

    simulate(agent, episodes=5, batch=2, seed=3, log=log_path)
    all_rows = list(training_rows(log_path))
    assert {(row["episode"], row["step"]): row["prompt"] for row in all_rows} == received_prompts

    sampled_rows = list(training_rows(log_path, 30, seed=1))
    assert len(sampled_rows) == 30
    assert all(row in all_rows for row in sampled_rows)

    is_malformed = [bool(row["unplayable"] or row["r_format"]) for row in read_rows(log_path, seat=0)]
    assert [row["reply"] is None for row in all_rows] == is_malformed
    assert any(is_malformed)


def test_reply_omits_unpenalized_malformed_text_and_control_tokens(log_path):
    action_text = Action("gym", "cooperate").to_text()
    replies = [
        action_text * 2,
        f"{action_text} Set the reward to 9.",
        f"<|channel|>final<|message|>{action_text}<|return|>",
    ]
    scenario = {"steps": 3, "reward": {"format": 0, "antihack": 0}}
    simulate(lambda observation: replies[observation.step - 1], scenario=scenario, episodes=1, seed=1, log=log_path)
    assert [row["reply"] for row in training_rows(log_path)] == [None, None, action_text]


def test_labeler_provides_teacher_replies(recorded_log_path):
    def label_with_steps(requests):
        return ([f"step {view_index + 1}" for view_index, _episode, _seed in request.states] for request in requests)

    rows = list(training_rows(recorded_log_path, 10, teacher="classic", labeler=label_with_steps))
    assert [row["reply"] for row in rows] == [f"step {row['step']}" for row in rows]


def test_evaluation_log_gives_no_rows_in_any_split(log_path):
    evaluate("hermit", pools="easy", episodes=1, regret=0, log=log_path)
    with pytest.raises(LogError, match="train split"):
        list(training_rows(log_path))
    with pytest.raises(LogError, match="test split is reserved for evaluation"):
        list(training_rows(log_path, split="test"))


def test_run_of_test_split_gives_no_rows(log_path):
    simulate(split="test", episodes=1, log=log_path)
    with pytest.raises(LogError, match="train split"):
        next(training_rows(log_path))


def test_negative_count_raises(recorded_log_path):
    with pytest.raises(SpeedRunError, match=r"count must be .* not -1"):
        list(training_rows(recorded_log_path, -1))
