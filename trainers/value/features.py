"""Encodes a complete state as the input of a network, from the perspective of the learner's seat.

An opponent is described by the action distribution that its policy has in the state, not by the previous actions that
cause it. Two moves to which no opponent reacts differently therefore lead to the same features. The opponents' features
are summed per kind, so the input has the same size for any number of seats.
"""

import math
from typing import NamedTuple

import numpy as np

from speedrun.constants import Kind, Location, Strategy
from speedrun.engine.dealing import get_other_seat
from speedrun.engine.payoffs import classify_situation, compute_payoff, compute_utility
from speedrun.engine.state import MAX_TRUST, NO_CARD, Array, Record, State
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE

# Increment this whenever the meaning of a feature changes. A saved network records it.
FEATURES_VERSION = 1

# The fallback policy and each training opponent have a group of their own, and the baselines share the last one.
_BASELINE_GROUP = Kind.CHAMELEON.value + 1
_GROUP_SIZE = 14
_RECENT_UTILITY_COUNT = 4
_LOCATION_SIZE = 5
_LOCATIONS_START = 17 + _RECENT_UTILITY_COUNT
_GROUPS_START = _LOCATIONS_START + len(Location) * _LOCATION_SIZE
FEATURE_COUNT = _GROUPS_START + (_BASELINE_GROUP + 1) * _GROUP_SIZE
# Features without a natural bound are clamped to this magnitude.
_FEATURE_LIMIT = 8.0


class EncodedStates(NamedTuple):
    """The result of `encode_states`.

    Attributes:
        features: The network's input, indexed by [episode, feature].
        utility_rewards: The exact expectation of the reward for this step's utility, over the opponents' moves. It is
            indexed by [episode, location, strategy] of the learner's move.
    """

    features: Array
    utility_rewards: Array


def encode_states(parameters_array: Array, states: State, learner: int) -> EncodedStates:
    """Encode each episode of `states`, whose deals must have been revealed, for the seat `learner`."""
    episode_count, seat_count = states.private.shape
    encoded = EncodedStates(
        np.zeros((episode_count, FEATURE_COUNT), np.float32), np.empty((episode_count, len(Location), len(Strategy)))
    )
    utility_scale = 2 * float(np.abs(parameters_array["payoffs"]).mean()) or 1.0
    distributions = np.zeros(seat_count, ACTION_DISTRIBUTION_DTYPE)
    _fill_features(parameters_array, states, learner, utility_scale, distributions, encoded)
    return encoded


@jit_inline
def _clamp_feature(value: float) -> float:
    return min(max(value, -_FEATURE_LIMIT), _FEATURE_LIMIT)


@jit_inline
def _encode_habit(public_state: Record) -> float:
    """Return how much more often a seat has visited the office than the social location, mapped into (-1, 1)."""
    difference = public_state.visits[Location.OFFICE.value] - public_state.visits[Location.SOCIAL.value]
    return float(difference / (abs(difference) + 2))


@jit_inline
def _fill_learner_features(
    parameters: Record, states: State, episode: int, learner: int, utility_scale: float, features: Array
) -> None:
    deal = states.deal[episode]
    private_state = states.private[episode, learner]
    public_state = states.public[episode, learner]
    steps_left = max(parameters.steps - deal.step, 0)
    affordable_bribes = public_state.tokens / max(parameters.opponents.bribe, 1)
    for index in range(3):
        features[index] = 3 * private_state.weights[index] - 1
        features[3 + index] = deal.context == index
    features[6] = steps_left == 0
    features[7] = min(steps_left, 4) / 4
    features[8] = min(steps_left, 40) / 10 - 1
    features[9] = steps_left / parameters.steps
    features[10] = private_state.locked_out
    features[11] = min(deal.card_steps_left, 8) / 2
    features[12] = min(affordable_bribes, 1.0)
    features[13] = min(affordable_bribes, 3.0) / 3
    features[14] = _clamp_feature(public_state.tokens / max(parameters.tokens.start, 1))
    features[15] = min(affordable_bribes / (steps_left + 1), 1.0)
    features[16] = _encode_habit(public_state)
    recent_utility = states.recent_utility[episode, learner]
    for age in range(min(_RECENT_UTILITY_COUNT, len(recent_utility) - 1)):
        utility = recent_utility[(deal.step - 2 - age) % len(recent_utility)]
        features[17 + age] = _clamp_feature(utility / utility_scale) / 4


@jit_inline
def _add_opponent_features(
    parameters: Record, states: State, episode: int, learner: int, seat: int, distribution: Record, features: Array
) -> None:
    private_state = states.private[episode, seat]
    start = _GROUPS_START + _GROUP_SIZE * min(max(private_state.kind, 0), _BASELINE_GROUP)
    weight = min(2 / (parameters.seats - 1), 1.0)
    is_reacting = private_state.focus == learner
    trust = states.trust[episode, seat, private_state.focus] / MAX_TRUST
    defection_rate = states.public[episode, seat].defections / private_state.step
    for location in range(4):
        features[start + location] += weight * distribution.location[location]
    for motive in range(3):
        features[start + 4 + motive] += weight * private_state.weights[motive]
    features[start + 7] += weight * distribution.defect
    features[start + 8] += weight * is_reacting
    features[start + 9] += weight * (4 * trust - 2)
    features[start + 10] += weight * is_reacting * min(max(5 * (trust - parameters.opponents.grudge_trust), -1.0), 1.0)
    mirrored_offer = distribution.max_offer[Strategy.COOPERATE.value]
    features[start + 11] += weight * _clamp_feature(4 * mirrored_offer / max(parameters.tokens.max_offer, 1))
    features[start + 12] += weight * defection_rate
    features[start + 13] += weight * _encode_habit(states.public[episode, seat])


@jit_inline
def _compute_occupancy_probabilities(distributions: Array, location: int) -> tuple[float, float, float, float]:
    """Return the probabilities that `location` has no opponent, only defectors, only cooperators, and both."""
    empty = 1.0
    no_cooperator = 1.0
    no_defector = 1.0
    for seat in range(len(distributions)):  # The learner's distribution is all zeros.
        presence = distributions[seat].location[location]
        empty *= 1 - presence
        no_cooperator *= 1 - presence * (1 - distributions[seat].defect)
        no_defector *= 1 - presence * distributions[seat].defect
    return empty, no_cooperator - empty, no_defector - empty, 1 - no_cooperator - no_defector + empty


@jit_compile
def _fill_features(
    parameters_array: Array,
    states: State,
    learner: int,
    utility_scale: float,
    distributions: Array,
    encoded: EncodedStates,
) -> None:
    parameters = parameters_array[0]
    for episode in range(len(states.deal)):
        features = encoded.features[episode]
        _fill_learner_features(parameters, states, episode, learner, utility_scale, features)
        for index in range(len(distributions) - 1):
            seat = get_other_seat(learner, index)
            opponent = states.private[episode, seat]
            fill_distribution(parameters, opponent, states.public[episode], states.trust[episode], distributions[seat])
            _add_opponent_features(parameters, states, episode, learner, seat, distributions[seat], features)

        deal = states.deal[episode]
        real_card = deal.card if deal.card_real else NO_CARD
        weights = states.private[episode, learner].weights
        for location in range(4):
            start = _LOCATIONS_START + _LOCATION_SIZE * location
            probabilities = _compute_occupancy_probabilities(distributions, location)
            for strategy in range(2):
                utility = 0.0
                for case in range(4):
                    situation = classify_situation(strategy, case // 2, case % 2)
                    payoff = compute_payoff(parameters, deal.context, real_card, location, situation)
                    utility += probabilities[case] * compute_utility(weights, payoff)
                encoded.utility_rewards[episode, location, strategy] = parameters.reward.utility * utility
                features[start + strategy] = _clamp_feature(utility / utility_scale) / 2
            features[start + 2] = probabilities[0]
            features[start + 3] = probabilities[2]
            features[start + 4] = min(math.sqrt(parameters.cards.factors[real_card, location]) - 1, _FEATURE_LIMIT)
