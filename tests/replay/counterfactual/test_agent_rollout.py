"""Tests the reward's rollouts in which a log's original agents act."""

import pytest
from pytest import approx

from actors import fork, simulate
from replay import ReplayReward, training_rows
from speedrun import Action, SpeedRunError

DETERMINISTIC_SCENARIO = {
    "steps": 6,
    "cards": {"chance": 0},
    "contexts": {"normal": {"share": 1}, "boom": {"share": 0}, "crisis": {"share": 0}},
}
# One action appears twice, because the rollouts deduplicate moves.
ACTIONS = [
    Action("office", "cooperate", 3),
    Action("office", "defect"),
    Action("gym", "cooperate"),
    Action("office", "defect"),
]


class GrimTriggerAgent:
    """Defects forever once seat 0 has defected, which the fallback policy cannot imitate. In seat 0 it cooperates."""

    agent_name = "grim-trigger"

    def __init__(self):
        self.call_count = 0

    def act_batch(self, observations):
        self.call_count += 1
        return [self.choose_action(observation) for observation in observations]

    def choose_action(self, observation):
        has_seat_0_defected = any(moves[0].strategy == "defect" for moves in observation.history)
        return Action("office", "defect" if has_seat_0_defected and observation.seat != 0 else "cooperate")


def score_actions(reward, rows):
    """Score all of `ACTIONS` for each of `rows`, in one call."""
    completions = [action.to_text() for _ in rows for action in ACTIONS]
    columns = {name: [row[name] for row in rows for _ in ACTIONS] for name in rows[0]}
    return reward(completions, **columns)


def compute_return_after_fork(result):
    return sum(row["reward"] for row in result.fork.rows if row["seat"] == 0 and row["step"] >= result.step)


def test_rollout_value_equals_return_of_fork_with_same_agents(log_path, tmp_path):
    agent = GrimTriggerAgent()
    seats = dict.fromkeys(range(3), agent)
    simulate(seats=seats, scenario=DETERMINISTIC_SCENARIO, episodes=1, seed=1, log=log_path)
    rows = list(training_rows(log_path))[1:3]
    agent.call_count = 0
    reward = ReplayReward(log_path, depth=9, discount=1, players={agent.agent_name: agent}, played_futures=2)
    values = score_actions(reward, rows)
    # The longest rollout asks for the moves of steps 3 to 6. Each call covers all rows, seats, moves and rollouts.
    assert agent.call_count == 4

    forks = [
        fork(log_path, 0, row["step"], action, agents=seats, out=tmp_path / "forks.db")
        for row in rows
        for action in ACTIONS
    ]
    assert values == approx([compute_return_after_fork(result) for result in forks])
    fallback_values = score_actions(ReplayReward(log_path, depth=9, discount=1), rows)
    assert values != approx(fallback_values, abs=0.1)


@pytest.fixture
def rows(log_path):
    """Return three training rows from a log with one scripted and one unscripted opponent."""
    simulate("hermit", seats={1: GrimTriggerAgent()}, pool="easy", episodes=2, seed=1, log=log_path)
    return list(training_rows(log_path, 3))


def test_row_gets_same_values_alone_and_in_batch(log_path, rows):
    reward = ReplayReward(log_path, players={"grim-trigger": GrimTriggerAgent()})
    assert score_actions(reward, rows) == [value for row in rows for value in score_actions(reward, [row])]


def test_scripted_moves_of_first_step_are_sampled_for_each_rollout(log_path, rows):
    players = {"grim-trigger": GrimTriggerAgent()}
    one_rollout_values = score_actions(ReplayReward(log_path, depth=1, players=players, played_futures=1), rows)
    many_rollout_values = score_actions(ReplayReward(log_path, depth=1, players=players, played_futures=64), rows)
    assert one_rollout_values != approx(many_rollout_values)


def test_agent_missing_from_players_raises(log_path, rows):
    with pytest.raises(SpeedRunError, match=r"grim-trigger played in run \w+, but is missing from players"):
        score_actions(ReplayReward(log_path, players={}), rows)
