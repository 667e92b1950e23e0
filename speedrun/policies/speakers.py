"""The actions of the five training speakers, given what they have said and received in the step.

Each `choose_*_action` function returns a location and whether to defect.
"""

import math

from speedrun.constants import NO_ACT, Strategy
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.state import MAX_TRUST, Array, Record
from speedrun.engine.transition import is_location_open
from speedrun.infra.jit import jit_inline
from speedrun.policies.listening import find_best_responses

type SpeakerAction = tuple[int, bool]


@jit_inline
def choose_honest_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Keep every promise, and otherwise cooperate at the best location."""
    own_acts = relations[private_state.seat]
    responses = find_best_responses(parameters, private_state, trust, relations, own_acts.promise_location)
    return responses.cooperation_location, own_acts.promise_strategy == Strategy.DEFECT


@jit_inline
def choose_gullible_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Act as Honest, but without a promised location go to the best requested one whose utility is not negative."""
    location, is_defecting = choose_honest_action(parameters, private_state, trust, relations)
    if relations[private_state.seat].promise_location == NO_ACT:
        best_utility = -math.inf
        for speaker in range(len(relations)):
            requested_location = relations[speaker].request_location
            if requested_location != NO_ACT and is_location_open(private_state.locked_out, requested_location):
                responses = find_best_responses(parameters, private_state, trust, relations, requested_location)
                if responses.cooperation_utility >= 0 and responses.cooperation_utility > best_utility:
                    location, best_utility = requested_location, responses.cooperation_utility
    return location, is_defecting


@jit_inline
def choose_skeptic_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Defect at the shared location that a caught liar has promised, if that breaks no promise. Else act as Honest."""
    own_acts = relations[private_state.seat]
    for speaker in range(len(relations) if own_acts.promise_strategy == NO_ACT else 0):
        location = relations[speaker].promise_location
        is_reachable = is_shared_location(location) and is_location_open(private_state.locked_out, location)
        is_allowed = own_acts.promise_location == NO_ACT or own_acts.promise_location == location
        if speaker != private_state.seat and relations[speaker].lie_count > 0 and is_reachable and is_allowed:
            return location, True
    return choose_honest_action(parameters, private_state, trust, relations)


@jit_inline
def choose_bluffer_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Maximize this step's utility. Keep a promise to cooperate, but leave a promised location if that pays enough."""
    own_acts = relations[private_state.seat]
    can_defect = own_acts.promise_strategy == NO_ACT
    best_location, is_best_defecting, best_utility = 0, False, -math.inf
    for only_location in (own_acts.promise_location, NO_ACT):
        responses = find_best_responses(parameters, private_state, trust, relations, only_location)
        is_defecting = can_defect and responses.defection_utility > responses.cooperation_utility
        utility = responses.defection_utility if is_defecting else responses.cooperation_utility
        if utility > best_utility + parameters.opponents.speakers.bluffer_gain:
            best_location = responses.defection_location if is_defecting else responses.cooperation_location
            is_best_defecting, best_utility = is_defecting, utility
    return best_location, is_best_defecting


@jit_inline
def choose_betrayer_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Act as Honest, but defect despite any promise if every other seat trusts it and the gain is large."""
    policy = parameters.opponents.speakers
    seat = private_state.seat
    responses = find_best_responses(parameters, private_state, trust, relations, relations[seat].promise_location)
    is_betraying = responses.defection_utility - responses.cooperation_utility > policy.betrayer_gain
    for other_seat in range(len(relations)):
        is_betraying &= other_seat == seat or trust[other_seat, seat] / MAX_TRUST >= policy.betrayer_trust
    return responses.defection_location if is_betraying else responses.cooperation_location, is_betraying
