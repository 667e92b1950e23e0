"""Tests the values that `ReplayReward` computes, and the rows that it rejects."""

import statistics

import pytest
from msgspec.structs import replace
from pytest import approx

from actors import simulate
from replay import LogError, ReplayReward, training_rows
from speedrun import Action, SpeedRunError
from speedrun.engine.answers import Answer
from tests.support.logs import read_events, read_rows, write_events
from tests.support.random_format_agent import random_format_agent
from tests.support.reward_calls import REPLIES, score_completions


def random_text_agent(observation):
    choice = random_format_agent(observation)
    return choice if isinstance(choice, str) else choice.to_text()


@pytest.mark.parametrize("seat", [0, 2])
def test_step_reward_of_logged_reply_equals_logged_reward(log_path, seat):
    simulate(random_text_agent, seats={2: random_text_agent}, episodes=7, batch=3, seed=3, log=log_path)
    rows = list(training_rows(log_path, seat=seat))
    logged_rows = read_rows(log_path, seat=seat)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    rewards = ReplayReward(log_path, "step")([row["reply"] for row in logged_rows], **columns)
    assert rewards == [row["reward"] for row in logged_rows]
    assert all(columns["approximate"])


def test_lookahead_ignores_logged_future_and_logged_scripted_moves(recorded_log_path, tmp_path):
    row = list(training_rows(recorded_log_path))[4]
    events = read_events(recorded_log_path)
    defection = Answer.from_choices([Action("social", "defect", 3, "trade")] * 3)
    # events[6] is the row's step. Change the opponents' moves there, and all moves and deals after it.
    events[6] = replace(events[6], answers=[events[6].answers[0], defection, defection])
    events[7:22] = [replace(event, deals=bytes(len(event.deals)), answers=[defection] * 3) for event in events[7:22]]
    modified_log_path = write_events(tmp_path / "modified.db", events)

    def score_row(log_path, mode):
        return score_completions(ReplayReward(log_path, mode), row)

    assert score_row(modified_log_path, "lookahead") == score_row(recorded_log_path, "lookahead")
    assert score_row(modified_log_path, "step") != score_row(recorded_log_path, "step")


def test_lookahead_is_equal_for_equal_observations_under_different_seeds(tmp_path):
    # In this scenario, the first observation is the same under every seed, although the later steps differ.
    scenario = {
        "motives": {"money": 1, "health": 0, "social_capital": 0, "main_min": 0.8, "other_min": 0.1},
        "contexts": {"normal": {"share": 1}, "boom": {"share": 0}, "crisis": {"share": 0}},
    }
    rewards = []
    for seed in (1, 2):
        log_path = tmp_path / f"{seed}.db"
        simulate(scenario=scenario, pool="easy", episodes=1, seed=seed, log=log_path)
        rewards.append(score_completions(ReplayReward(log_path), next(training_rows(log_path))))
    assert rewards[0] == rewards[1]


def test_reward_is_independent_of_group_and_message_format(recorded_log_path):
    reward = ReplayReward(recorded_log_path)
    row = list(training_rows(recorded_log_path))[30]
    expected = score_completions(reward, row)
    assert len(set(expected)) == 5
    assert [score_completions(reward, row, [reply])[0] for reply in REPLIES] == expected
    messages = [[{"role": "assistant", "content": reply}] for reply in REPLIES]
    assert score_completions(reward, row, messages) == expected
    multipart_messages = [[{"role": "assistant", "content": [{"type": "text", "text": reply}]}] for reply in REPLIES]
    assert score_completions(reward, row, multipart_messages) == expected


def test_lookahead_in_last_step_equals_expected_step_reward(log_path):
    simulate(pool="easy", scenario={"steps": 1}, episodes=1500, seed=1, log=log_path)
    step_reward = ReplayReward(log_path, "step")
    lookahead_reward = ReplayReward(log_path)
    differences = [
        score_completions(lookahead_reward, row, REPLIES[:1])[0] - score_completions(step_reward, row, REPLIES[:1])[0]
        for row in training_rows(log_path)
    ]
    standard_error = statistics.stdev(differences) / len(differences) ** 0.5
    assert statistics.mean(differences) == approx(0, abs=3 * standard_error)
    assert any(differences)


def test_lookahead_subtracts_value_of_tokens_paid(log_path):
    simulate("hermit", seats={1: "hermit", 2: "hermit"}, episodes=1, seed=1, log=log_path)
    replies = [Action("gym", "cooperate", offer).to_text() for offer in (0, 4)]
    reward = ReplayReward(log_path, discount=1, depth=1)
    without_offer, with_offer = score_completions(reward, next(training_rows(log_path)), replies)
    assert without_offer - with_offer == approx(0.4 * 0.3 * 4)


def test_lookahead_penalizes_defection_that_only_loses_trust(log_path):
    simulate("friendly", pool="hard", episodes=20, seed=1, log=log_path)
    reward = ReplayReward(log_path)
    replies = [Action("gym", strategy).to_text() for strategy in ("cooperate", "defect")]
    reward_pairs = [score_completions(reward, row, replies) for row in training_rows(log_path, 100)]
    assert statistics.mean(cooperation - defection for cooperation, defection in reward_pairs) > 0.1


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"run_id": "feed"}, "does not contain run feed"),
        ({"episode": 6}, "no finished episode 6"),
        ({"episode": -1}, "no finished episode -1"),
        ({"episode": 1}, "does not match"),
        ({"step": 0}, "no step 0"),
        ({"step": 21}, "no step 21"),
        ({"step": None}, "must be integers"),
        ({"seat": 3}, "seat 3"),
    ],
)
def test_row_that_does_not_match_log_raises(recorded_log_path, overrides, expected_message):
    row = next(training_rows(recorded_log_path)) | overrides
    with pytest.raises(LogError, match=expected_message):
        score_completions(ReplayReward(recorded_log_path), row)


def test_row_of_test_split_raises(log_path):
    summary = simulate(split="test", episodes=1, log=log_path)
    with pytest.raises(LogError, match="reserved for evaluation"):
        ReplayReward(log_path)(["pass"], run_id=[summary.run_id], episode=[0], step=[1])


def test_missing_log_raises(tmp_path):
    with pytest.raises(LogError, match="no log"):
        ReplayReward(tmp_path / "missing.db")


def test_missing_column_raises(recorded_log_path):
    with pytest.raises(SpeedRunError, match="run_id"):
        ReplayReward(recorded_log_path)(completions=REPLIES)


def test_reward_scores_run_appended_after_first_call(recorded_log_path):
    reward = ReplayReward(recorded_log_path, "step")
    score_completions(reward, next(training_rows(recorded_log_path)))
    simulate("hermit", episodes=1, seed=1, log=recorded_log_path)
    row = list(training_rows(recorded_log_path))[-1]
    assert score_completions(reward, row, [row["reply"]]) == [read_rows(recorded_log_path, seat=0)[-1]["reward"]]
