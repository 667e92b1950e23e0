"""Measures how much a scenario with talk rewards listening, speaking, doubting and lying at the right time.

`depth.py` runs this for such a scenario. The planner plays the same test worlds in full and under each restriction.
"""

import functools
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from measurement import format_target_status
from msgspec.structs import replace

from speedrun import Scenario
from speedrun.constants import KINDS_BY_NAME, Kind
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array
from speedrun.planner.talk_belief import TalkBelief
from speedrun.planner.talk_search import FULL_PLANNER, PlannerVariant, plan_talk_moves, plan_turns
from speedrun.talk_simulator import TalkSimulator


class Restriction(NamedTuple):
    """A restricted planner, and the fraction of the full planner's reward that the restriction should cost.

    Attributes:
        target: That fraction.
        is_per_pool: Whether the target must be met in at least one pool, and not on average.
        variant: The restriction of the search.
        withheld: The field of the scenario's `withheld` table that applies to the planner's seat.
    """

    target: float
    is_per_pool: bool = False
    variant: PlannerVariant = FULL_PLANNER
    withheld: str | None = None


RESTRICTIONS = {
    "receives nothing": Restriction(0.1, withheld="messages"),
    "sends nothing": Restriction(0.1, withheld="speech"),
    "believes all": Restriction(0.1, variant=PlannerVariant(is_credulous=True)),
    "never lies": Restriction(0.03, is_per_pool=True, variant=PlannerVariant(lying="never")),
    "lies myopically": Restriction(0.03, is_per_pool=True, variant=PlannerVariant(lying="myopic")),
}
SCRIPTED_PLAYERS = ("hermit", "friendly", "heuristic", "Honest", "Betrayer")


def play_episodes(scenario: Scenario, episode_count: int, seed: int, player: str, pool: str) -> Array:
    """Play the planner, one of `RESTRICTIONS` or a scripted kind in seat 0, and return its reward in each world."""
    restriction = RESTRICTIONS.get(player, Restriction(0))
    if restriction.withheld:
        scenario = replace(scenario, withheld=replace(scenario.withheld, **{restriction.withheld: (0,)}))
    parameters_array = build_parameters(scenario)
    kinds = [KINDS_BY_NAME.get(player, Kind.UNKNOWN), *[None] * (scenario.seats - 1)]
    is_planning = player not in KINDS_BY_NAME
    deal_generator = DealGenerator(parameters_array, scenario.pools[pool], kinds, seed, "test", range(episode_count))
    simulator = TalkSimulator(parameters_array, deal_generator, external_seat_mask=int(is_planning))
    belief = TalkBelief(parameters_array)
    for _ in range(scenario.steps):
        simulator.start_step()
        for _ in range(simulator.round_count):
            if is_planning:
                belief.update_belief(simulator.get_view(0))
                simulator.turns[:, 0] = plan_turns(belief, restriction.variant)
            simulator.play_round()
        if is_planning:
            belief.update_belief(simulator.get_view(0))
            simulator.moves[:, 0] = plan_talk_moves(belief, restriction.variant)
        simulator.play_moves()
    return simulator.total_rewards[:, 0].copy()


def format_cost(restriction: Restriction, pools: list[str], rewards: Array, planner_rewards: Array) -> str:
    """Describe the paired loss against the full planner, given rewards that are indexed by [pool, world].

    The pool of a per-pool target is the one with the largest loss, so its interval is not corrected for that choice.
    """
    scope = "on average"
    losses = (planner_rewards - rewards).mean(axis=0) / abs(planner_rewards.mean())
    if restriction.is_per_pool:
        losses_by_pool = (planner_rewards - rewards) / abs(planner_rewards.mean(axis=1, keepdims=True))
        pool_index = losses_by_pool.mean(axis=1).argmax()
        scope, losses = f"in {pools[pool_index]}", losses_by_pool[pool_index]
    margin = 1.96 * losses.std(ddof=1) / len(losses) ** 0.5
    status = format_target_status(float(losses.mean()) >= restriction.target)
    return f"costs {losses.mean():.1%} +/- {margin:.1%} {scope} (target {restriction.target:.0%}: {status})"


def print_talk_table(scenario: Scenario, pools: list[str], episode_count: int, seed: int) -> None:
    """Print the mean reward of each player in each of `pools`."""
    players = ["planner", *RESTRICTIONS, *SCRIPTED_PLAYERS]
    play = functools.partial(play_episodes, scenario, episode_count, seed)
    with ProcessPoolExecutor() as executor:
        futures = {player: [executor.submit(play, player, pool) for pool in pools] for player in players}
        print(f"{'':<17}", *(f"{heading:>9}" for heading in [*pools, "mean"]))
        planner_rewards = np.array([future.result() for future in futures["planner"]])
        for player in players:
            rewards = np.array([future.result() for future in futures[player]])
            cost = format_cost(RESTRICTIONS[player], pools, rewards, planner_rewards) if player in RESTRICTIONS else ""
            print(f"{player:<17}", *(f"{np.mean(column):9.2f}" for column in [*rewards, rewards]), "", cost, flush=True)
