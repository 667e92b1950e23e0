"""Measures how much a scenario rewards modeling the other seats.

Usage: python benchmarks/depth.py cutthroat

The planner plays the same test worlds as the best baseline and the best simple rule. It then plays them again under
each ablation: without tokens, signals, the private note, or memory. The best baseline and rule are selected per pool
on validation worlds, so they know the pool, whereas the planner does not. Held-out pools and pools with custom
opponents are excluded. For a scenario with talk, `talk_depth.py` lists the players.

A simple rule has a constant offer and signal. Its location is one of the four, or that of the `friendly` or the
`heuristic` baseline, and is replaced by the gym during a lock-out. Its strategy is `cooperate`, `defect`, `mirror`
(defect if another seat defected at that location in the previous step) or `retreat` (go to the gym in that case).
"""

import argparse
import functools
import itertools
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from measurement import format_target_status
from msgspec.structs import replace
from talk_depth import print_talk_table

from speedrun import Scenario, load_scenario
from speedrun.constants import KINDS_BY_NAME, LOCATIONS, SIGNALS, Kind, Location, Split, Strategy
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array, View
from speedrun.planner.belief import Belief
from speedrun.planner.search import plan_moves
from speedrun.policies.dispatch import sample_scripted_moves
from speedrun.simulator import BatchSimulator

BASELINES = ("random", "hermit", "friendly", "heuristic")
ABLATIONS = ("tokens", "signals", "note", "memory")
ABLATION_PREFIX = "without "
# The targets, as fractions of the mean reward.
MIN_PLANNER_LEAD = 0.25
MIN_ABLATION_EFFECT = 0.03
# For each round that selects a policy: the number of steps that each candidate plays, and how many candidates remain.
SELECTION_ROUNDS = ((2000, 24), (40_000, 1))

# Maps the parameters array and seat 0's view to one move per episode.
type Policy = Callable[[Array, View], Array]


def sample_baseline_moves(name: str, parameters_array: Array, view: View) -> Array:
    """Return the moves that the baseline `name` plays in `view`."""
    private_states = view.private.copy()
    private_states["kind"] = KINDS_BY_NAME[name]
    return sample_scripted_moves(parameters_array, view._replace(private=private_states))


class SimpleRule(NamedTuple):
    """A simple rule, as the module's docstring defines it.

    Attributes:
        location: A location, or the name of the baseline whose location is used.
        strategy: `cooperate`, `defect`, `mirror` or `retreat`.
        offer: The constant offer.
        signal: The constant signal.
    """

    location: str
    strategy: str
    offer: int
    signal: str

    def sample_moves(self, parameters_array: Array, view: View) -> Array:
        """Return one move per episode."""
        if self.location in LOCATIONS:
            moves = sample_baseline_moves("hermit", parameters_array, view)
            locations = np.full(len(moves), LOCATIONS.index(self.location))
        else:
            moves = sample_baseline_moves(self.location, parameters_array, view)
            locations = moves["location"]
        others = view.public[:, 1:]
        is_defector_there = (others["location"] == locations[:, None]) & (others["strategy"] == Strategy.DEFECT)
        had_defector = is_defector_there.any(axis=1)
        is_redirected = (view.private["locked_out"] == 1) & (locations == Location.OFFICE)
        if self.strategy == "retreat":
            is_redirected |= had_defector
        is_defecting = had_defector if self.strategy == "mirror" else self.strategy == "defect"
        moves["location"] = np.where(is_redirected, Location.GYM, locations)
        moves["strategy"] = np.where(is_defecting, Strategy.DEFECT, Strategy.COOPERATE)
        moves["offer"] = self.offer
        moves["signal"] = SIGNALS.index(self.signal)
        return moves


RULE_LOCATIONS = (*LOCATIONS, "friendly", "heuristic")
RULE_STRATEGIES = ("cooperate", "defect", "mirror", "retreat")
RULE_OFFERS = (0, 1, 2, 4)
RULES = [SimpleRule(*fields) for fields in itertools.product(RULE_LOCATIONS, RULE_STRATEGIES, RULE_OFFERS, SIGNALS)]


class PlannerPolicy:
    """The planner. Without memory, its belief about the other seats depends only on their previous actions."""

    def __init__(self, has_memory: bool) -> None:
        self._has_memory = has_memory
        self._belief: Belief | None = None

    def __call__(self, parameters_array: Array, view: View) -> Array:
        """Return one move per episode."""
        if self._belief is None:
            self._belief = Belief(parameters_array)
        if not self._has_memory and view.private["step"][0] > 1:
            self._belief.reset_posterior()
        self._belief.update_belief(view)
        return plan_moves(self._belief)


def play_episodes(
    scenario: Scenario, pool: str, policy: Policy, episode_count: int, seed: int, split: Split = "test"
) -> Array:
    """Play `policy` in seat 0, and return its total reward in each episode."""
    parameters_array = build_parameters(scenario)
    kinds = [Kind.UNKNOWN, *[None] * (scenario.seats - 1)]
    deal_generator = DealGenerator(parameters_array, scenario.pools[pool], kinds, seed, split, range(episode_count))
    simulator = BatchSimulator(parameters_array, deal_generator, external_seat_mask=1)
    for _ in range(scenario.steps):
        simulator.moves[:, 0] = policy(parameters_array, simulator.get_view(0))
        simulator.play_steps()
    return simulator.total_rewards[:, 0].copy()


def select_best_policy(policies: Mapping[str, Policy], scenario: Scenario, pool: str) -> str:
    """Return the name of the policy with the highest mean reward on validation worlds."""
    names = list(policies)
    for step_count, survivor_count in SELECTION_ROUNDS:
        episode_count = step_count // scenario.steps
        mean_rewards = {
            name: play_episodes(scenario, pool, policies[name], episode_count, 0, "validation").mean() for name in names
        }
        names = sorted(names, key=mean_rewards.__getitem__, reverse=True)[:survivor_count]
    return names[0]


def evaluate_player(scenario: Scenario, episode_count: int, seed: int, player: str, pool: str) -> tuple[str, Array]:
    """Play one row of the table in one pool.

    Returns:
        The name of the selected policy, which is empty for the planner, and the reward in each test world.
    """
    candidates_by_player: dict[str, dict[str, Policy]] = {
        "best baseline": {name: functools.partial(sample_baseline_moves, name) for name in BASELINES},
        "best simple rule": {" ".join(map(str, rule)): rule.sample_moves for rule in RULES},
    }
    if candidates := candidates_by_player.get(player):
        name = select_best_policy(candidates, scenario, pool)
        return name, play_episodes(scenario, pool, candidates[name], episode_count, seed)
    ablation = player.removeprefix(ABLATION_PREFIX)
    if ablation in scenario.withheld.__struct_fields__:
        scenario = replace(scenario, withheld=replace(scenario.withheld, **{ablation: (0,)}))
    return "", play_episodes(scenario, pool, PlannerPolicy(has_memory=ablation != "memory"), episode_count, seed)


def format_comparison(player: str, rewards: Array, planner_rewards: Array) -> str:
    """Describe the paired difference to the planner, given each world's reward averaged over the pools."""
    if player.startswith(ABLATION_PREFIX):
        label = "the ablation costs"
        reference_reward = planner_rewards.mean()
        target = MIN_ABLATION_EFFECT
    else:
        label = "the planner leads by"
        reference_reward = rewards.mean()
        target = MIN_PLANNER_LEAD
    gaps = (planner_rewards - rewards) / abs(reference_reward)
    margin = 1.96 * gaps.std(ddof=1) / len(gaps) ** 0.5
    return f"{label} {gaps.mean():.1%} +/- {margin:.1%} ({format_target_status(gaps.mean() >= target)})"


def main() -> None:
    """Print the mean reward of each player in each pool."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario")
    parser.add_argument("--episodes", type=int, default=200, help="the number of episodes per pool")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    scenario = load_scenario(options.scenario)
    pools = [name for name, pool in scenario.pools.items() if not pool.is_held_out and not pool.custom_opponents]
    if scenario.talk:
        print_talk_table(scenario, pools, options.episodes, options.seed)
        return
    players = ["planner", "best baseline", "best simple rule", *(ABLATION_PREFIX + name for name in ABLATIONS)]
    evaluate = functools.partial(evaluate_player, scenario, options.episodes, options.seed)
    with ProcessPoolExecutor() as executor:
        futures = {player: [executor.submit(evaluate, player, pool) for pool in pools] for player in players}
        print(f"{'':<17}", *(f"{heading:>9}" for heading in [*pools, "mean"]))
        rewards_by_player = {}
        for player in players:
            policy_names, pool_rewards = zip(*(future.result() for future in futures[player]), strict=True)
            rewards = rewards_by_player[player] = np.mean(pool_rewards, axis=0)
            print(f"{player:<17}", *(f"{np.mean(column):9.2f}" for column in [*pool_rewards, rewards]), end="  ")
            print("" if player == "planner" else format_comparison(player, rewards, rewards_by_player["planner"]))
            if any(policy_names):
                print(f"{'':<17}", "; ".join(policy_names))


if __name__ == "__main__":
    main()
