"""Compares the agent that maximizes the learned value with the planner, in the same worlds.

Usage: python benchmarks/learned_value.py cutthroat

The value function is fitted with the default settings on the scenario's pools that are not held out. Both players use
the same belief, and so know neither the pool nor the other seats' kinds.
"""

import argparse
import time

import numpy as np
from depth import PlannerPolicy, play_episodes

from replay.stats.intervals import compute_array_standard_error, compute_interval, format_interval
from speedrun import load_scenario
from speedrun.engine.state import Array, View
from speedrun.planner.belief import Belief
from trainers.config.value import Value
from trainers.value.fitting import fit_value_network
from trainers.value.network import ValueNetwork


class GreedyValuePolicy:
    """Plays the useful move with the highest learned value.

    Attributes:
        cpu_seconds: The CPU time of each call of the network so far.
    """

    def __init__(self, network: ValueNetwork) -> None:
        self._network = network
        self._belief: Belief | None = None
        self.cpu_seconds: list[float] = []

    def __call__(self, parameters_array: Array, view: View) -> Array:
        """Return one move per episode."""
        if self._belief is None:
            self._belief = Belief(parameters_array)
        self._belief.update_belief(view)
        moves = self._network.useful_moves
        best_indices = []
        for row in range(len(view.private)):
            start_time = time.process_time()
            best_indices.append(self._network.estimate_belief_values(self._belief, row, moves).argmax())
            self.cpu_seconds.append(time.process_time() - start_time)
        return moves[best_indices]


def print_row(label: str, rewards: Array) -> None:
    """Print the mean rewards and their paired difference. `rewards` is indexed by [value or planner, world]."""
    leads = rewards[0] - rewards[1]
    lead = compute_interval(float(leads.mean()), float(compute_array_standard_error(leads)), len(leads))
    print(f"{label:<12}{rewards[0].mean():9.2f}{rewards[1].mean():9.2f}  {format_interval(lead)}", flush=True)


def main() -> None:
    """Fit the value function, and print both players' mean reward in each pool."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenario")
    parser.add_argument("--episodes", type=int, default=200, help="the number of episodes per pool")
    parser.add_argument("--seed", type=int, default=7, help="the seed of the fit and of the worlds")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args()
    if options.episodes < 2:
        parser.error("--episodes must be at least 2")
    scenario = load_scenario(options.scenario)
    pools = [name for name, pool in scenario.pools.items() if not pool.custom_opponents]
    training_pools = [name for name in pools if not scenario.pools[name].is_held_out]

    fit_value_network(scenario, training_pools, Value(steps=1), options.seed)  # This compiles the code.
    start_time = time.process_time()
    value_policy = GreedyValuePolicy(fit_value_network(scenario, training_pools, Value(), options.seed))
    print(f"fit: {time.process_time() - start_time:.0f} CPU seconds")

    print(f"{'pool':<12}{'value':>9}{'planner':>9}  lead, with its 95% interval")
    rewards_by_pool = {}
    for pool in pools:
        rewards_by_pool[pool] = np.array(
            [
                play_episodes(scenario, pool, policy, options.episodes, options.seed, options.split)
                for policy in (value_policy, PlannerPolicy(has_memory=True))
            ]
        )
        print_row(pool, rewards_by_pool[pool])
    print_row("not held out", np.mean([rewards_by_pool[pool] for pool in training_pools], axis=0))
    print(f"values of one decision: {1000 * np.median(value_policy.cpu_seconds):.1f} CPU ms")


if __name__ == "__main__":
    main()
