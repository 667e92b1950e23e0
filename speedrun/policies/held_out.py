"""The four held-out opponents, which appear neither in training nor in the planner's prior."""

from speedrun.constants import Location, Signal, Strategy
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.state import MAX_TRUST, Array, Record
from speedrun.infra.jit import jit_inline, zero_unless
from speedrun.policies.distribution import add_probability, add_signal_probability, set_cooperative_offer, set_strategy
from speedrun.policies.opponents import find_best_location, get_partner_seat, has_met_focus, redirect_if_locked_out


@jit_inline
def _follow_focus(
    private_state: Record, public_states: Array, probability: float, default_location: int, distribution: Record
) -> None:
    """Go to the previous location of the focus with `probability`, and otherwise to `default_location`.

    The focus is followed only to a shared location, because a defection elsewhere does not affect its payoff.
    """
    focus_location = public_states[private_state.focus].location
    can_follow = (private_state.step > 1) & is_shared_location(focus_location)
    follow_probability = zero_unless(can_follow, probability)
    add_probability(distribution.location, focus_location, follow_probability)
    add_probability(distribution.location, default_location, 1 - follow_probability)
    redirect_if_locked_out(private_state, distribution)


@jit_inline
def fill_con_artist_distribution(
    parameters: Record, private_state: Record, public_states: Array, trust: Array, distribution: Record
) -> None:
    """Fill in the policy of ConArtist, which cooperates until its focus trusts it and then defects until it doesn't."""
    policy = parameters.opponents.con_artist
    best_location = find_best_location(parameters, private_state)
    _follow_focus(private_state, public_states, policy.follow, best_location, distribution)

    focus_trust = trust[private_state.focus, private_state.seat] / MAX_TRUST
    has_defected = public_states[private_state.seat].strategy == Strategy.DEFECT
    is_continuing_defection = has_defected and focus_trust >= policy.lie_low_below
    is_starting_defection = focus_trust >= policy.strike_at and has_met_focus(private_state, public_states)
    set_strategy(distribution, is_continuing_defection or is_starting_defection)
    set_cooperative_offer(distribution, policy.gift)
    add_signal_probability(distribution, Signal.HELP.value, 1.0)


@jit_inline
def fill_liar_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the policy of Liar, which defects exactly when it signaled `help` in the previous step."""
    policy = parameters.opponents.liar
    best_location = find_best_location(parameters, private_state)
    _follow_focus(private_state, public_states, policy.follow, best_location, distribution)

    set_strategy(distribution, public_states[private_state.seat].signal == Signal.HELP)
    add_signal_probability(distribution, Signal.HELP.value, policy.promise)
    add_signal_probability(distribution, Signal.BACK_OFF.value, 1 - policy.promise)


@jit_inline
def fill_grudger_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the policy of Grudger, which defects permanently after the first defection of its focus."""
    policy = parameters.opponents.grudger
    has_focus_defected = public_states[private_state.focus].defections > 0
    follow_probability = policy.hunt if has_focus_defected else policy.follow
    best_location = find_best_location(parameters, private_state)
    _follow_focus(private_state, public_states, follow_probability, best_location, distribution)

    set_strategy(distribution, has_focus_defected)
    distribution.signal[Strategy.COOPERATE.value, Signal.HELP.value] = 1.0
    distribution.signal[Strategy.DEFECT.value, Signal.NONE.value] = 1.0


@jit_inline
def fill_colluder_distribution(
    parameters: Record, private_state: Record, public_states: Array, distribution: Record
) -> None:
    """Fill in the policy of Colluder, a pair of which takes turns to exploit the focus.

    While one of them has the turn to defect, the other pays the focus to stay at their location.
    """
    policy = parameters.opponents.colluder
    _follow_focus(private_state, public_states, policy.follow, Location.OFFICE.value, distribution)

    partner_seat = get_partner_seat(private_state, len(public_states))
    turn_offset = 1 if private_state.seat < partner_seat else 0
    has_turn = (private_state.step // policy.turn_steps + turn_offset) % 2 == 0
    has_focus_cooperated = public_states[private_state.focus].strategy == Strategy.COOPERATE
    is_focus_exploitable = has_met_focus(private_state, public_states) and has_focus_cooperated
    distribution.defect = zero_unless(is_focus_exploitable and has_turn, policy.rob)
    set_cooperative_offer(distribution, zero_unless(is_focus_exploitable and not has_turn, policy.bait))
    distribution.signal[Strategy.COOPERATE.value, Signal.HELP.value] = 1.0
    distribution.signal[Strategy.DEFECT.value, Signal.TRADE.value] = 1.0
