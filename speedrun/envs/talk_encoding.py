"""Encodes speech acts as numbers: those that a learner sends in its action, and those that it observes."""

import numpy as np

from speedrun.actions.message import CARD_CLAIMS
from speedrun.config.scenario import Scenario
from speedrun.constants import ALL_SEATS, LOCATIONS, MOTIVES, NO_ACT, STRATEGIES
from speedrun.engine.state import Array, Record
from speedrun.engine.talk_batch import TalkEpisodeBatch
from speedrun.engine.talk_state import ACT_FIELDS, create_messages
from speedrun.engine.transition import has_private_note
from speedrun.engine.turns import MESSAGE_CODEC
from speedrun.envs.features import apply_softsign, create_feature_dtype, list_dtype_features
from speedrun.infra.jit import jit_compile, jit_inline

MESSAGE_FIELD_NAMES = ("to", *ACT_FIELDS)
_TRUTH_COUNT_SCALE = 5.0
_LABELS_BY_FIELD = {
    "promise_location": LOCATIONS,
    "promise_strategy": STRATEGIES,
    "claim_card": CARD_CLAIMS,
    "claim_motive": MOTIVES,
    "claim_locked_out": ("false", "true"),
    "request_location": LOCATIONS,
    "request_strategy": STRATEGIES,
}
_TURN_FEATURES = ["talking", "rounds_played"]
_TURN_FEATURE_COUNT = len(_TURN_FEATURES)
_SPEAKER_DTYPE = create_feature_dtype(" ".join(("has_note", *ACT_FIELDS, "truths lies last_lie")), _LABELS_BY_FIELD)
_SPEAKER_FEATURES = list_dtype_features(_SPEAKER_DTYPE, _LABELS_BY_FIELD)


def list_message_limits(scenario: Scenario) -> list[int]:
    """Return the exclusive upper bound of each of `MESSAGE_FIELD_NAMES`, for each message of a turn."""
    if scenario.talk is None:
        return []
    value_counts = [
        len(_LABELS_BY_FIELD[name]) if name in _LABELS_BY_FIELD else scenario.tokens.max_offer + 1
        for name in ACT_FIELDS
    ]
    return [scenario.seats, *(count + 1 for count in value_counts)] * scenario.talk.max_messages


def convert_to_turns(fields: Array, seat: int, seat_count: int) -> Array:
    """Convert the valid message fields of actions, indexed by [episode, field], to messages by [episode, slot].

    `to` is 0 for all seats, and k for the seat `(seat + k) % seat_count`. An act is 0 if it is absent, and otherwise 1
    more than its value.
    """
    fields = fields.reshape(len(fields), -1, len(MESSAGE_FIELD_NAMES))
    turns = create_messages(*fields.shape[:2])
    turns["is_sent"] = fields[..., 1:].any(axis=-1)
    turns["recipient"] = np.where(fields[..., 0], (seat + fields[..., 0]) % seat_count, ALL_SEATS)
    MESSAGE_CODEC.as_int64_view(turns)[..., -len(ACT_FIELDS) :] = fields[..., 1:] + NO_ACT
    return turns


def list_talk_feature_names(scenario: Scenario) -> list[str]:
    """Return the names of the features that a scenario with talk appends to those of `list_feature_names`."""
    if scenario.talk is None:
        return []
    return _TURN_FEATURES + [f"seat+{offset}.{name}" for offset in range(scenario.seats) for name in _SPEAKER_FEATURES]


def encode_talk(parameters_array: Array, episodes: TalkEpisodeBatch, observer_seats: Array) -> Array:
    """Return the features of `list_talk_feature_names` as a new array with the shape [episode, observer, feature]."""
    episode_count, seat_count = episodes.outcomes.shape
    feature_count = _TURN_FEATURE_COUNT + seat_count * len(_SPEAKER_FEATURES)
    features = np.zeros((episode_count, len(observer_seats), feature_count), np.float32)
    _encode_episodes(
        parameters_array, episodes.round_index, observer_seats, episodes.state.deal, episodes.talk.relations, features
    )
    return features


@jit_inline
def _set_one_hot(value: int, features: Array) -> None:
    if value != NO_ACT:
        features[value] = 1


@jit_inline
def _encode_speaker(parameters: Record, relation: Record, step: int, features: Record) -> None:
    _set_one_hot(relation.promise_location, features.promise_location)
    _set_one_hot(relation.promise_strategy, features.promise_strategy)
    _set_one_hot(relation.claim_card, features.claim_card)
    _set_one_hot(relation.claim_motive, features.claim_motive)
    _set_one_hot(relation.claim_locked_out, features.claim_locked_out)
    _set_one_hot(relation.request_location, features.request_location)
    _set_one_hot(relation.request_strategy, features.request_strategy)
    max_offer = max(parameters.tokens.max_offer, 1)
    features.promise_offer = min(max(relation.promise_offer, 0) / max_offer, 1.0)
    features.request_offer = min(max(relation.request_offer, 0) / max_offer, 1.0)
    features.truths = apply_softsign(relation.truth_count, _TRUTH_COUNT_SCALE)
    features.lies = apply_softsign(relation.lie_count, 1.0)
    features.last_lie = 1 / (step - relation.last_lie_step) if relation.lie_count else 0.0


@jit_compile
def _encode_episodes(
    parameters_array: Array, round_index: int, observer_seats: Array, deals: Array, relations: Array, features: Array
) -> None:
    parameters = parameters_array[0]
    episode_count, seat_count, _ = relations.shape
    for episode in range(episode_count):
        deal = deals[episode]
        for observer_index in range(len(observer_seats)):
            observer = observer_seats[observer_index]
            row = features[episode, observer_index]
            row[0] = round_index < parameters.talk.rounds and deal.step <= parameters.steps
            row[1] = round_index / parameters.talk.rounds
            speaker_features = row[_TURN_FEATURE_COUNT:].view(_SPEAKER_DTYPE)
            for offset in range(seat_count):
                speaker = (observer + offset) % seat_count
                speaker_features[offset].has_note = has_private_note(parameters, speaker, deal)
                _encode_speaker(parameters, relations[episode, observer, speaker], deal.step, speaker_features[offset])
