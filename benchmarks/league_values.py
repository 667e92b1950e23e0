"""Measures how well the league's rewards rank actions against opponents that adapt to the learner.

Two Python agents stand in for language models, so that many rollouts per action can serve as the reference.
Each estimate selects its best action, whose regret is measured by that reference.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from actors import simulate
from replay import ReplayReward, training_rows
from replay.stats.intervals import compute_array_standard_error, compute_interval, format_interval
from replay.training.dataset import TrainingRow
from speedrun import Action, Observation, load_scenario
from trainers.config.recipe import Grpo
from trainers.grpo.rewards import ActionValuator, create_reward_correction, transpose_rows
from trainers.value.lookahead import BeliefLookahead
from trainers.value.reply_sets import list_move_replies

REFERENCE_ROLLOUT_COUNT = 64


class Reciprocator:
    """Cooperates where its motives pay most, and follows seat 0 to defect after that seat has defected."""

    agent_name = "reciprocator"

    def act(self, observation: Observation) -> Action:
        """Return the action for one step."""
        if observation.last and observation.last[0].strategy == "defect":
            return Action(observation.last[0].location, "defect")
        prefers_office = observation.weights.money > observation.weights.social_capital and not observation.locked_out
        return Action("office" if prefers_office else "social", "cooperate")


def score_replies(reward: ReplayReward, rows: list[TrainingRow], replies: list[str]) -> NDArray[np.float64]:
    """Return the rewards with the shape [row, reply]."""
    return np.array([reward(replies, **transpose_rows([row] * len(replies))) for row in rows])


def compare_estimates(log_path: Path, scenario_name: str, state_count: int) -> None:
    """Play against two reciprocators, and print the regret of each estimate."""
    agent = Reciprocator()
    players = {agent.agent_name: agent}
    simulate(seats={0: "heuristic", 1: agent, 2: agent}, scenario=scenario_name, episodes=100, seed=1, log=log_path)
    rows = list(training_rows(log_path, state_count))
    scenario = load_scenario(scenario_name)
    reward = ReplayReward(log_path, value_function=BeliefLookahead(Grpo().depth))
    valuator = ActionValuator(list_move_replies(scenario), reward)
    # The reciprocators ignore offers and signals, so one action per location and strategy suffices.
    indices = [index for index, reply in enumerate(valuator.replies) if '"offer":0,"signal":"none"' in reply]
    replies = [valuator.replies[index] for index in indices]

    def score_with_agents(rollout_count: int) -> NDArray[np.float64]:
        return score_replies(ReplayReward(log_path, players=players, played_futures=rollout_count), rows, replies)

    estimates = {
        "the belief alone": np.array([state.expected[indices] for state in valuator.estimate_values(rows)]),
        "agents for 4 steps, 1 rollout": score_with_agents(1),
    }
    for depth in (1, 2):
        correction = create_reward_correction(Grpo(played_depth=depth, played_futures=1), log_path, players)
        states = ActionValuator(list_move_replies(scenario), reward, correction).estimate_values(rows)
        values = np.array(states).sum(axis=1)  # This adds each state's correction to its expected values.
        estimates[f"corrected for {depth} steps, 1 rollout"] = values[:, indices]
    reference = score_with_agents(REFERENCE_ROLLOUT_COUNT)
    for name, values in estimates.items():
        regrets = reference.max(axis=1) - reference[range(len(rows)), values.argmax(axis=1)]
        regret = compute_interval(float(regrets.mean()), float(compute_array_standard_error(regrets)), len(regrets))
        print(f"{name:34} regret {format_interval(regret)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", default="cutthroat")
    parser.add_argument("--states", type=int, default=400)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        compare_estimates(Path(directory, "log.db"), arguments.scenario, arguments.states)
