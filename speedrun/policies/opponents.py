"""The four training opponents, and the conditions that the scripted policies share.

An opponent reacts to the previous action of one seat, its focus. In step 1 every seat's previous action reads as
`cooperate, 0, none`, which satisfies no condition on the strategy, the offer or the signal.
"""

import math

from speedrun.constants import Location, Signal, Situation, Strategy
from speedrun.engine.payoffs import compute_expected_utility
from speedrun.engine.rewards import is_friendly_signal
from speedrun.engine.state import MAX_TRUST, Array, Record
from speedrun.engine.transition import is_location_open
from speedrun.infra.jit import jit_inline, select_branchless, zero_unless
from speedrun.policies.distribution import (
    add_probability,
    add_signal_probability,
    redirect_location,
    set_cooperative_offer,
    set_strategy,
)

# Utilities that differ by no more than this are tied.
UTILITY_TOLERANCE = 1e-9


@jit_inline
def find_best_location(parameters: Record, private_state: Record) -> int:
    """Return the open location where mutual cooperation has the highest expected utility. Ties go to the first."""
    best_location = 0
    best_utility = -math.inf
    for location in range(4):
        utility = compute_expected_utility(parameters, private_state, location, Situation.MUTUAL.value)
        is_better = is_location_open(private_state.locked_out, location) & (utility > best_utility + UTILITY_TOLERANCE)
        best_location = select_branchless(is_better, location, best_location)
        best_utility = select_branchless(is_better, utility, best_utility)
    return best_location


@jit_inline
def has_met_focus(private_state: Record, public_states: Array) -> bool:
    """Return whether the seat and its focus were at the same location in the previous step."""
    is_colocated = public_states[private_state.focus].location == public_states[private_state.seat].location
    return bool((private_state.step > 1) & is_colocated)


@jit_inline
def _is_bribed(parameters: Record, private_state: Record, public_states: Array) -> bool:
    """Return whether the focus cooperated at the seat's location in the previous step, and offered enough tokens."""
    focus = public_states[private_state.focus]
    has_offered_bribe = (focus.strategy == Strategy.COOPERATE) & (focus.offer >= parameters.opponents.bribe)
    return bool(has_met_focus(private_state, public_states) & has_offered_bribe)


@jit_inline
def _is_focus_trusted(private_state: Record, trust: Array, min_trust: float) -> bool:
    return bool(trust[private_state.seat, private_state.focus] / MAX_TRUST >= min_trust)


@jit_inline
def _has_grudge(parameters: Record, private_state: Record, public_states: Array, trust: Array) -> bool:
    is_trusted = _is_focus_trusted(private_state, trust, parameters.opponents.grudge_trust)
    return not (is_trusted | _is_bribed(parameters, private_state, public_states))


@jit_inline
def redirect_if_locked_out(private_state: Record, distribution: Record) -> None:
    """Move the probability of the office to the gym if the seat is locked out."""
    if private_state.locked_out:
        redirect_location(distribution, Location.OFFICE.value, Location.GYM.value)


@jit_inline
def _get_next_seat(seat: int, seat_count: int) -> int:
    return select_branchless(seat + 1 < seat_count, seat + 1, 0)


@jit_inline
def get_partner_seat(private_state: Record, seat_count: int) -> int:
    """Return the next seat in cyclic order that is not the focus, or the focus if there is no third seat."""
    next_seat = _get_next_seat(private_state.seat, seat_count)
    return _get_next_seat(next_seat, seat_count) if next_seat == private_state.focus and seat_count > 2 else next_seat


@jit_inline
def fill_greedy_money_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the policy of GreedyMoney, which usually goes to the office and usually defects."""
    policy = parameters.opponents.greedy_money
    focus = public_states[private_state.focus]

    distribution.location[Location.OFFICE.value] = policy.office
    distribution.location[Location.GYM.value] = 1 - policy.office
    redirect_if_locked_out(private_state, distribution)

    is_bribed = _is_bribed(parameters, private_state, public_states)
    defect_probability = policy.defect
    defect_probability += zero_unless(focus.signal == Signal.TRADE, policy.after_trade)
    defect_probability += zero_unless(focus.strategy == Strategy.DEFECT, policy.after_defect)
    defect_probability += zero_unless(is_bribed, policy.when_bribed)
    distribution.defect = min(max(defect_probability, policy.defect_min), policy.defect_max)

    add_signal_probability(distribution, Signal.TRADE.value, policy.signal_trade)
    add_signal_probability(distribution, Signal.NONE.value, 1 - policy.signal_trade)


@jit_inline
def fill_tit_for_tat_distribution(
    parameters: Record, private_state: Record, public_states: Array, trust: Array, distribution: Record
) -> None:
    """Fill in the policy of TitForTat, which reciprocates the defections and the payments of its focus."""
    policy = parameters.opponents.tit_for_tat
    focus = public_states[private_state.focus]

    # It returns to where the focus paid, else goes where the focus has been more often, else to its best location.
    has_focus_paid = has_met_focus(private_state, public_states) & (focus.paid > 0)
    return_probability = zero_unless(has_focus_paid, policy.return_when_paid)
    add_probability(distribution.location, focus.location, return_probability)
    visit_difference = focus.visits[Location.OFFICE.value] - focus.visits[Location.SOCIAL.value]
    follow_probability = zero_unless(visit_difference != 0, policy.follow_habit)
    frequent_location = select_branchless(visit_difference > 0, Location.OFFICE.value, Location.SOCIAL.value)
    add_probability(distribution.location, frequent_location, (1 - return_probability) * follow_probability)
    remaining_probability = (1 - return_probability) * (1 - follow_probability)
    add_probability(distribution.location, find_best_location(parameters, private_state), remaining_probability)
    redirect_if_locked_out(private_state, distribution)

    has_focus_defected = focus.strategy == Strategy.DEFECT
    has_grudge = _has_grudge(parameters, private_state, public_states, trust)
    is_retaliating = has_focus_defected | (focus.signal == Signal.BACK_OFF) | has_grudge
    is_forgivable = is_friendly_signal(focus.signal) & _is_focus_trusted(private_state, trust, policy.forgive_trust)
    set_strategy(distribution, is_retaliating)
    distribution.defect -= zero_unless(has_focus_defected & is_forgivable, policy.forgive)

    offer = min(focus.paid, public_states[private_state.seat].tokens)
    set_cooperative_offer(distribution, offer)
    cooperative_signal = select_branchless(offer > 0, Signal.TRADE.value, Signal.NONE.value)
    add_probability(distribution.signal[Strategy.COOPERATE.value], cooperative_signal, 1.0)
    distribution.signal[Strategy.DEFECT.value, Signal.BACK_OFF.value] = 1.0


@jit_inline
def fill_coordinator_distribution(
    parameters: Record, private_state: Record, public_states: Array, trust: Array, distribution: Record
) -> None:
    """Fill in the policy of Coordinator, which joins a friendly focus or else its partner."""
    policy = parameters.opponents.coordinator
    focus = public_states[private_state.focus]

    remaining_probability = 1.0
    if private_state.step > 1:
        has_trusted_help = (focus.signal == Signal.HELP) & _is_focus_trusted(private_state, trust, policy.help_trust)
        has_friendly_payment = is_friendly_signal(focus.signal) & (focus.paid > 0)
        join_probability = zero_unless(has_trusted_help, policy.help_pull)
        join_probability += zero_unless(has_friendly_payment, policy.paid_pull)
        add_probability(distribution.location, focus.location, join_probability)
        partner = public_states[get_partner_seat(private_state, len(public_states))]
        add_probability(distribution.location, partner.location, (1 - join_probability) * policy.follow_partner)
        remaining_probability = (1 - join_probability) * (1 - policy.follow_partner)
    add_probability(distribution.location, find_best_location(parameters, private_state), remaining_probability)
    # After `back-off`, the gym replaces the focus's location. Otherwise that location is redirected to itself.
    target_location = select_branchless(focus.signal == Signal.BACK_OFF, Location.GYM.value, focus.location)
    redirect_location(distribution, focus.location, target_location)
    redirect_if_locked_out(private_state, distribution)

    set_strategy(distribution, _has_grudge(parameters, private_state, public_states, trust))
    distribution.signal[Strategy.COOPERATE.value, Signal.HELP.value] = 1.0
    distribution.signal[Strategy.DEFECT.value, Signal.NONE.value] = 1.0


@jit_inline
def fill_chameleon_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the policy of Chameleon, which copies the previous action of its focus with uniform noise."""
    focus = public_states[private_state.focus]
    noise = parameters.opponents.chameleon.noise if private_state.step > 1 else 1.0
    for location in range(4):
        distribution.location[location] = noise / 4
    add_probability(distribution.location, focus.location, 1 - noise)
    redirect_if_locked_out(private_state, distribution)

    distribution.defect = noise / 2 + zero_unless(focus.strategy == Strategy.DEFECT, 1 - noise)

    for signal in range(4):
        add_signal_probability(distribution, signal, noise / 4)
    add_signal_probability(distribution, focus.signal, 1 - noise)
