"""The four baseline policies against which an agent's reward is compared."""

import math

from speedrun.constants import Location, Signal, Strategy
from speedrun.engine.payoffs import (
    classify_situation,
    compute_expected_utility,
    count_occupancy,
    count_other_seats,
    is_shared_location,
)
from speedrun.engine.state import Array, Record
from speedrun.engine.transition import is_location_open
from speedrun.infra.jit import jit_inline, select_branchless
from speedrun.policies.distribution import add_probability, add_signal_probability, set_strategy
from speedrun.policies.opponents import UTILITY_TOLERANCE, find_best_location


@jit_inline
def fill_random_distribution(parameters: Record, distribution: Record) -> None:
    """Fill in the `random` baseline, which is uniform over all actions, even during a lock-out."""
    distribution.defect = 0.5
    for location in range(4):
        distribution.location[location] = 0.25
    for signal in range(4):
        add_signal_probability(distribution, signal, 0.25)
    for strategy in range(2):
        distribution.max_offer[strategy] = parameters.tokens.max_offer


@jit_inline
def fill_hermit_distribution(distribution: Record) -> None:
    """Fill in the `hermit` baseline, which always plays `gym, cooperate, 0, none`."""
    distribution.location[Location.GYM.value] = 1.0
    add_signal_probability(distribution, Signal.NONE.value, 1.0)


@jit_inline
def fill_friendly_distribution(parameters: Record, private_state: Record, distribution: Record) -> None:
    """Fill in the `friendly` baseline, which cooperates and signals `help` at its best location."""
    add_probability(distribution.location, find_best_location(parameters, private_state), 1.0)
    add_signal_probability(distribution, Signal.HELP.value, 1.0)


@jit_inline
def _find_best_response(parameters: Record, private_state: Record, public_states: Array) -> tuple[int, bool]:
    """Return the best location, and whether to defect there, assuming that the other seats repeat their actions.

    The seat defects only at a shared location where it expects a defector.
    """
    best_location = 0
    best_utility = -math.inf
    is_best_defecting = False
    occupancy = count_occupancy(public_states)
    for location in range(4):
        cooperator_count, defector_count = count_other_seats(occupancy, public_states[private_state.seat], location)
        is_defecting = is_shared_location(location) & (defector_count > 0)
        strategy = select_branchless(is_defecting, Strategy.DEFECT.value, Strategy.COOPERATE.value)
        situation = classify_situation(strategy, cooperator_count, defector_count)
        utility = compute_expected_utility(parameters, private_state, location, situation)
        is_better = is_location_open(private_state.locked_out, location) & (utility > best_utility + UTILITY_TOLERANCE)
        best_location = select_branchless(is_better, location, best_location)
        best_utility = select_branchless(is_better, utility, best_utility)
        is_best_defecting = select_branchless(is_better, is_defecting, is_best_defecting)
    return best_location, is_best_defecting


@jit_inline
def fill_heuristic_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the `heuristic` baseline, which responds to the other seats' previous actions."""
    if private_state.step == 1:
        location = find_best_location(parameters, private_state)
        is_defecting = False
    else:
        location, is_defecting = _find_best_response(parameters, private_state, public_states)
    add_probability(distribution.location, location, 1.0)
    set_strategy(distribution, is_defecting)
    signal = select_branchless(is_shared_location(location) & (not is_defecting), Signal.HELP.value, Signal.NONE.value)
    add_signal_probability(distribution, signal, 1.0)
