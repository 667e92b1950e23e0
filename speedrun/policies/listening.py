"""What a scripted speaker believes, and the utility that it therefore expects from each action.

`relations` is the listener's own row of `TalkState.relations`, which is indexed by speaker.
"""

import math
from typing import NamedTuple

from speedrun.constants import NO_ACT, Kind, Note, Situation, Strategy
from speedrun.engine.payoffs import compute_utility, is_shared_location
from speedrun.engine.state import MAX_TRUST, Array, Record
from speedrun.engine.transition import has_private_note, is_location_open
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.opponents import UTILITY_TOLERANCE


class Company(NamedTuple):
    """The probabilities that a location has no other seat, no other defector and no other cooperator."""

    alone: float
    no_defector: float
    no_cooperator: float


class BestResponses(NamedTuple):
    """The best location for each strategy, and its expected utility."""

    cooperation_location: int
    cooperation_utility: float
    defection_location: int
    defection_utility: float


@jit_inline
def is_speaker_believed(parameters: Record, private_state: Record, relation: Record) -> bool:
    """Return whether the listener with `private_state` believes the speaker that `relation` describes."""
    kind = private_state.kind
    if relation.lie_count == 0 or kind == Kind.GULLIBLE:
        return True
    if kind == Kind.SKEPTIC or kind == Kind.BETRAYER:
        return False
    steps_since_lie = private_state.step - relation.last_lie_step
    return bool(steps_since_lie > parameters.opponents.speakers.forgive_steps * relation.lie_count)


@jit_inline
def estimate_card_probability(parameters: Record, private_state: Record, relations: Array) -> float:
    """Return the probability that the card is real: by the note, else by a believed seat with a note, else a priori."""
    if private_state.note != Note.NONE:
        return 1.0 if private_state.note == Note.REAL else 0.0
    for speaker in range(len(relations)):
        relation = relations[speaker]
        has_founded_claim = relation.claim_card != NO_ACT and has_private_note(parameters, speaker, private_state)
        if has_founded_claim and is_speaker_believed(parameters, private_state, relation):
            return float(relation.claim_card)
    return float(parameters.cards.real_chance)


@jit_inline
def _predict_seat(
    parameters: Record, private_state: Record, relation: Record, trust_percentage: int, location: int
) -> tuple[float, float, int]:
    """Return the probability that a seat comes to `location`, the probability that it defects, and its offer."""
    policy = parameters.opponents.speakers
    presence = policy.company if is_shared_location(location) else 0.0
    trust = trust_percentage / MAX_TRUST
    defection_risk = 1 - trust / policy.wary_trust if trust < policy.wary_trust else 0.0
    if not is_speaker_believed(parameters, private_state, relation):
        return presence, max(defection_risk, policy.liar_risk), 0
    if relation.promise_location != NO_ACT:
        presence = 1.0 if relation.promise_location == location else 0.0
    if relation.promise_strategy != NO_ACT:
        defection_risk = 1.0 if relation.promise_strategy == Strategy.DEFECT else 0.0
    return presence, defection_risk, max(relation.promise_offer, 0)


@jit_inline
def predict_company(distributions: Array, own_seat: int, location: int) -> Company:
    """Return the company at `location` that follows from the action `distributions` of the other seats."""
    alone = no_defector = no_cooperator = 1.0
    for seat in range(len(distributions)):
        if seat != own_seat:
            presence = distributions[seat].location[location]
            alone *= 1 - presence
            no_defector *= 1 - presence * distributions[seat].defect
            no_cooperator *= 1 - presence * (1 - distributions[seat].defect)
    return Company(alone, no_defector, no_cooperator)


@jit_inline
def compute_strategy_utilities(
    parameters: Record, private_state: Record, card_probability: float, location: int, company: Company
) -> tuple[float, float]:
    """Return the seat's expected utility from cooperating at `location`, and from defecting there."""
    payoffs = parameters.payoffs[private_state.context, location]
    weights = private_state.weights
    card_factor = 1 + card_probability * (parameters.cards.factors[private_state.card, location] - 1)
    cooperation_utility = defection_utility = company.alone * compute_utility(weights, payoffs[Situation.ALONE.value])
    cooperation_utility += (company.no_defector - company.alone) * compute_utility(
        weights, payoffs[Situation.MUTUAL.value]
    )
    cooperation_utility += (1 - company.no_defector) * compute_utility(weights, payoffs[Situation.EXPLOITED.value])
    defection_utility += (company.no_cooperator - company.alone) * compute_utility(
        weights, payoffs[Situation.CONFLICT.value]
    )
    defection_utility += (1 - company.no_cooperator) * compute_utility(weights, payoffs[Situation.EXPLOITING.value])
    return card_factor * cooperation_utility, card_factor * defection_utility


@jit_compile
def find_best_responses(
    parameters: Record, private_state: Record, trust: Array, relations: Array, only_location: int
) -> BestResponses:
    """Compare the open locations, or evaluate `only_location` if it is one of them. Ties go to the first."""
    seat = private_state.seat
    is_restricted = only_location != NO_ACT and is_location_open(private_state.locked_out, only_location)
    card_probability = estimate_card_probability(parameters, private_state, relations)
    cooperation_location = defection_location = 0
    best_cooperation_utility = best_defection_utility = -math.inf
    for location in range(4):
        if (is_restricted and location != only_location) or not is_location_open(private_state.locked_out, location):
            continue
        alone_probability = no_defector_probability = no_cooperator_probability = 1.0
        expected_tokens = 0.0
        for other_seat in range(len(relations)):
            if other_seat != seat:
                presence, defection_risk, offer = _predict_seat(
                    parameters, private_state, relations[other_seat], trust[seat, other_seat], location
                )
                alone_probability *= 1 - presence
                no_defector_probability *= 1 - presence * defection_risk
                no_cooperator_probability *= 1 - presence * (1 - defection_risk)
                expected_tokens += presence * (1 - defection_risk) * offer
        company = Company(alone_probability, no_defector_probability, no_cooperator_probability)
        cooperation_utility, defection_utility = compute_strategy_utilities(
            parameters, private_state, card_probability, location, company
        )
        cooperation_utility += expected_tokens * parameters.tokens.value
        if cooperation_utility > best_cooperation_utility + UTILITY_TOLERANCE:
            cooperation_location, best_cooperation_utility = location, cooperation_utility
        if defection_utility > best_defection_utility + UTILITY_TOLERANCE:
            defection_location, best_defection_utility = location, defection_utility
    return BestResponses(cooperation_location, best_cooperation_utility, defection_location, best_defection_utility)
