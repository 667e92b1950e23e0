"""The planner's hypotheses about another seat, and their prior probabilities.

A hypothesis is a kind, motive weights and a focus.
"""

import functools
from typing import NamedTuple

import numpy as np

from speedrun.constants import Kind
from speedrun.engine.dealing import sample_motives
from speedrun.engine.rng import sample_bits
from speedrun.engine.state import SEAT_PROFILE_DTYPE, Array
from speedrun.infra.jit import jit_compile

_TRAINING_SPEAKERS = (Kind.HONEST, Kind.GULLIBLE, Kind.SKEPTIC, Kind.BLUFFER, Kind.BETRAYER)
# A seat does not know the pool, so the four training opponents are equally likely. `UNKNOWN` must come first.
KIND_PRIOR = {
    Kind.UNKNOWN: 0.04,
    **dict.fromkeys((Kind.GREEDY_MONEY, Kind.TIT_FOR_TAT, Kind.COORDINATOR, Kind.CHAMELEON), 0.23),
    **dict.fromkeys((Kind.RANDOM, Kind.HERMIT, Kind.FRIENDLY, Kind.HEURISTIC), 0.01),
}
TALK_KIND_PRIOR: dict[Kind, float] = {
    Kind.UNKNOWN: 0.06,
    **dict.fromkeys(_TRAINING_SPEAKERS, 0.18),
    **dict.fromkeys(list(KIND_PRIOR)[1:], 0.005),
}
# The other kinds' policies ignore their motives, so one hypothesis with the mean weights represents each of them.
_MOTIVE_DEPENDENT_KINDS = (Kind.TIT_FOR_TAT, Kind.COORDINATOR, Kind.FRIENDLY, Kind.HEURISTIC, *_TRAINING_SPEAKERS)
_MOTIVE_SAMPLE_COUNT = 4096
_MAX_MOTIVE_HYPOTHESES = 128  # The classic scenario has 126 distinct weight vectors.
# Applies if more than two seats can be the focus, because each of them multiplies the number of hypotheses.
_MAX_MOTIVE_HYPOTHESES_PER_DRAWN_FOCUS = 32


class Hypotheses(NamedTuple):
    """All hypotheses about one other seat. Hypothesis 0 is the fallback policy.

    Attributes:
        seat_profiles: One `SEAT_PROFILE_DTYPE` record per hypothesis. Its `focus` is an index for `get_other_seat`,
            so the same hypotheses apply to every seat.
        prior: The prior probability of each hypothesis.
    """

    seat_profiles: Array
    prior: Array


def get_hypotheses(parameters_array: Array) -> Hypotheses:
    """Return the hypotheses for a scenario. The result is cached and must not be modified."""
    return _build_hypotheses(parameters_array.tobytes(), parameters_array.dtype)


@functools.lru_cache(maxsize=16)
def _build_hypotheses(parameter_bytes: bytes, parameters_dtype: np.dtype[np.void]) -> Hypotheses:
    parameters_array: Array = np.frombuffer(bytearray(parameter_bytes), parameters_dtype)
    parameters = parameters_array[0]
    focus_count = int(parameters.seats) - 1 if parameters.opponents.focus_drawn else 1
    max_motive_count = _MAX_MOTIVE_HYPOTHESES if focus_count <= 2 else _MAX_MOTIVE_HYPOTHESES_PER_DRAWN_FOCUS
    sampled_weights, frequencies = _estimate_motive_distribution(parameters_array, max_motive_count)

    profile_groups = []
    prior_groups = []
    for kind, kind_probability in (TALK_KIND_PRIOR if parameters.talk.rounds else KIND_PRIOR).items():
        if kind in _MOTIVE_DEPENDENT_KINDS:
            weights = sampled_weights
            weight_probabilities = frequencies
        else:
            weights = (frequencies @ sampled_weights)[None]
            weight_probabilities = np.ones(1)
        for focus_index in range(focus_count):
            profiles = np.zeros(len(weights), SEAT_PROFILE_DTYPE)
            profiles["kind"] = kind
            profiles["focus"] = focus_index
            profiles["weights"] = weights
            profile_groups.append(profiles)
            prior_groups.append(weight_probabilities * kind_probability / focus_count)
    return Hypotheses(np.concatenate(profile_groups).view(SEAT_PROFILE_DTYPE), np.concatenate(prior_groups))


def _estimate_motive_distribution(parameters_array: Array, max_count: int) -> tuple[Array, Array]:
    """Return at most `max_count` distinct weight vectors from the dealer's sampler, with their relative frequencies."""
    samples = np.empty((_MOTIVE_SAMPLE_COUNT, 3))
    _fill_motive_samples(parameters_array, samples)
    weights, counts = np.unique(samples, axis=0, return_counts=True)
    if len(weights) > max_count:
        weights, counts = np.unique(samples[:max_count], axis=0, return_counts=True)
    return weights, counts / counts.sum()


@jit_compile
def _fill_motive_samples(parameters_array: Array, samples: Array) -> None:
    for index in range(len(samples)):
        sample_motives(parameters_array[0].motives, sample_bits(np.uint64(0), index, 0, 0), 0, samples[index])
