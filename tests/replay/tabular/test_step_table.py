import pytest
from pytest import approx

from actors import simulate
from replay import LogError, read_episode
from speedrun import Action
from speedrun.constants import REWARD_COMPONENTS
from tests.support.logs import read_rows

EXPECTED_COLUMNS = (
    "run episode step seat agent pool weights context card card_real locked_out reply location strategy offer signal "
    "unplayable payoff utility paid tokens trust r_format r_validity r_access r_utility r_antihack r_risk "
    "r_signal_consistency reward"
)


def test_rows_match_observations_before_and_after_each_step(log_path):
    observations = {}

    def act(observation):
        observations[observation.episode, observation.step] = observation
        return Action("office", "cooperate", 1).to_text() if observation.step % 2 else Action("social", "defect")

    summary = simulate("hermit", seats={1: act}, pool="hard", episodes=9, batch=4, seed=1, log=log_path)
    rows = read_rows(log_path, seat=1)
    assert " ".join(rows[0]) == EXPECTED_COLUMNS
    assert [(row["episode"], row["step"]) for row in rows] == sorted(observations)
    assert sum(row["reward"] for row in rows) / 9 == approx(summary.seats[1].mean_reward)
    assert {row["agent"] for row in read_rows(log_path, seat=2)} == {"Coordinator", "TitForTat"}
    for row in rows:
        before = observations[row["episode"], row["step"]]
        assert (row["context"], row["card"], row["locked_out"]) == (before.context, before.card, before.locked_out)
        assert row["weights"] == list(before.weights)
        assert before.note is None
        assert (row["reply"] is not None) == bool(row["step"] % 2)
        assert (row["unplayable"] is not None) == (before.locked_out and row["reply"] is not None)
        assert row["reward"] == sum(row[name] for name in REWARD_COMPONENTS)
        if after := observations.get((row["episode"], row["step"] + 1)):
            played_action = tuple(row[name] for name in ("location", "strategy", "offer", "signal", "paid"))
            assert after.last[1] == after.history[-1][1] == played_action
            assert len(after.history) == row["step"]
            assert (row["tokens"], row["trust"]) == (after.tokens[1], list(after.trust[1]))
            assert (row["payoff"], row["reward"]) == (list(after.payoffs[-1]), after.rewards[-1])


def test_read_episode_uses_episode_numbers_of_export(recorded_log_path):
    simulate(episodes=2, log=recorded_log_path)
    expected_rows = read_rows(recorded_log_path, episode=7)
    assert read_episode(recorded_log_path, 7)["rows"] == expected_rows
    assert read_episode(recorded_log_path, 1, run=1)["rows"] == expected_rows
    with pytest.raises(LogError, match="has 8 finished episodes"):
        read_episode(recorded_log_path, 8)


def test_show_command_escapes_control_characters_in_replies(log_path, run_command):
    simulate(lambda _: "\x1b[2J\nstep 99: [red]x", episodes=1, log=log_path)
    assert "said: \\x1b[2J\\nstep 99: [red]x" in run_command("show", log_path)
