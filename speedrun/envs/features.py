"""Encodes a seat's view as a vector of numbers from -1 to 1, for a learner that does not read text."""

from collections.abc import Mapping, Sequence

import numpy as np

from speedrun.constants import CONTEXTS, LOCATIONS, MOTIVES, SIGNALS, Note
from speedrun.engine.state import MAX_TRUST, Array, Record, State, create_record_dtype
from speedrun.infra.jit import jit_compile_nogil, jit_inline
from speedrun.infra.thread_pool import RangeThreadPool

# A field in such a table has one feature per label. Every other field is one feature.
type Labels = Mapping[str, Sequence[str]]

_PAYOFF_SCALE = 4.0
_LABELS_BY_FIELD = {
    "weight": MOTIVES,
    "payoff": MOTIVES,
    "context": CONTEXTS,
    "signal": SIGNALS,
    "card": LOCATIONS,
    "location": LOCATIONS,
    "visits": LOCATIONS,
}


def create_feature_dtype(field_names: str, labels_by_field: Labels = _LABELS_BY_FIELD) -> np.dtype[np.void]:
    """Return a record type of float32 fields. `field_names` is separated by spaces."""
    fields = {}
    for name in field_names.split():
        shape = (len(labels_by_field[name]),) if name in labels_by_field else ()
        fields[name] = np.float32, shape
    return create_record_dtype(**fields)


def list_dtype_features(dtype: np.dtype[np.void], labels_by_field: Labels = _LABELS_BY_FIELD) -> list[str]:
    """Return the name of each feature in a result of `create_feature_dtype`."""
    feature_names = []
    for name in dtype.names or ():
        if name in labels_by_field:
            feature_names += [f"{name}.{label}" for label in labels_by_field[name]]
        else:
            feature_names.append(name)
    return feature_names


# A feature vector is one observer record followed by one seat record per seat.
_OBSERVER_DTYPE = create_feature_dtype(
    "progress seat weight payoff context locked_out card card_effect card_steps_left real rumour"
)
_SEAT_DTYPE = create_feature_dtype(
    "location defected offer signal paid tokens visits defections total_paid trusts_me trusted"
)
_OBSERVER_FEATURES = list_dtype_features(_OBSERVER_DTYPE)
_SEAT_FEATURES = list_dtype_features(_SEAT_DTYPE)
_OBSERVER_FEATURE_COUNT = len(_OBSERVER_FEATURES)


def list_feature_names(seat_count: int) -> list[str]:
    """Return the name of each feature. `seat+k` is the seat with the index `(observer + k) % seat_count`."""
    return _OBSERVER_FEATURES + [f"seat+{offset}.{name}" for offset in range(seat_count) for name in _SEAT_FEATURES]


class FeatureEncoder:
    """Encodes the views of `observer_seats` in a batch of `batch_size` episodes."""

    def __init__(
        self, parameters_array: Array, observer_seats: tuple[int, ...], batch_size: int, thread_pool: RangeThreadPool
    ) -> None:
        self._parameters_array = parameters_array
        self._observer_seats = np.array(observer_seats)
        self._thread_pool = thread_pool
        feature_count = _OBSERVER_FEATURE_COUNT + int(parameters_array[0].seats) * len(_SEAT_FEATURES)
        self._shape = batch_size, len(observer_seats), feature_count

    def encode(self, state: State) -> Array:
        """Return a new float32 array with the shape [episode, observer, feature]."""
        features = np.empty(self._shape, np.float32)
        self._thread_pool.run_loop(
            _encode_episodes,
            self._parameters_array,
            self._observer_seats,
            state.private,
            state.public,
            state.trust,
            features,
        )
        return features


@jit_inline
def apply_softsign(value: float, scale: float) -> float:
    """Map `value` into (-1, 1), such that `scale` maps to 0.5."""
    return value / (abs(value) + scale)


@jit_inline
def _encode_observer(parameters: Record, private_state: Record, features: Record) -> None:
    features.progress = (private_state.step - 1) / parameters.steps
    features.seat = private_state.seat / (parameters.seats - 1)
    for index in range(3):  # There are three motives and three contexts.
        features.weight[index] = private_state.weights[index]
        features.payoff[index] = apply_softsign(private_state.payoff[index], _PAYOFF_SCALE)
        features.context[index] = private_state.context == index
    features.locked_out = private_state.locked_out
    card_location = parameters.cards.locations[private_state.card]
    for location in range(4):
        features.card[location] = card_location == location
    features.card_effect = apply_softsign(parameters.cards.factors[private_state.card, card_location] - 1, 1.0)
    features.card_steps_left = private_state.card_steps_left / parameters.cards.duration
    features.real = private_state.note == Note.REAL
    features.rumour = private_state.note == Note.RUMOUR


@jit_inline
def _encode_seat(
    public_state: Record, has_played: bool, step_scale: float, offer_scale: float, token_scale: int, features: Record
) -> None:
    for index in range(4):  # There are four locations and four signals.
        features.location[index] = (public_state.location == index) & has_played
        features.signal[index] = (public_state.signal == index) & has_played
        features.visits[index] = public_state.visits[index] * step_scale
    features.defected = public_state.strategy
    features.offer = public_state.offer * offer_scale
    features.paid = public_state.paid * offer_scale
    features.tokens = apply_softsign(public_state.tokens, token_scale)
    features.defections = public_state.defections * step_scale
    features.total_paid = apply_softsign(public_state.total_paid, token_scale)


@jit_compile_nogil
def _encode_episodes(
    first_episode: int,
    stop_episode: int,
    parameters_array: Array,
    observer_seats: Array,
    private_states: Array,
    public_states: Array,
    trust: Array,
    features: Array,
) -> None:
    parameters = parameters_array[0]
    seat_count = private_states.shape[1]
    steps_played = private_states[first_episode, 0].step - 1  # All episodes are at the same step.
    has_played = steps_played > 0
    step_scale = 1 / max(steps_played, 1)
    offer_scale = 1 / max(parameters.tokens.max_offer, 1)
    token_scale = max(parameters.tokens.start, 1)
    for episode in range(first_episode, stop_episode):
        for observer_index in range(len(observer_seats)):
            observer = observer_seats[observer_index]
            row = features[episode, observer_index]
            observer_features = row[:_OBSERVER_FEATURE_COUNT].view(_OBSERVER_DTYPE)[0]
            seat_features = row[_OBSERVER_FEATURE_COUNT:].view(_SEAT_DTYPE)
            _encode_observer(parameters, private_states[episode, observer], observer_features)
            for offset in range(seat_count):
                # This is `(observer + offset) % seat_count` without a division.
                seat = observer + offset if observer + offset < seat_count else observer + offset - seat_count
                public_state = public_states[episode, seat]
                _encode_seat(public_state, has_played, step_scale, offer_scale, token_scale, seat_features[offset])
                seat_features[offset].trusts_me = trust[episode, seat, observer] * (1 / MAX_TRUST)
                seat_features[offset].trusted = trust[episode, observer, seat] * (1 / MAX_TRUST)
