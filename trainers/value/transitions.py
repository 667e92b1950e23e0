"""Plays candidate moves of the learner in arbitrary states, with the same opponents' moves for all candidates."""

import sys
from typing import NamedTuple

import numpy as np

from speedrun.engine.answers import MOVE_CODEC, stack_seat_moves
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.rewards import compute_terminal_token_value
from speedrun.engine.state import OUTCOME_DTYPE, Array, State
from speedrun.policies.dispatch import sample_scripted_moves
from trainers.value.features import encode_states


class StateBatch(EpisodeBatch):
    """An `EpisodeBatch` over existing states, which may be at different steps. It updates them in place."""

    def __init__(self, parameters_array: Array, states: State) -> None:
        self._parameters_array = parameters_array
        self.horizon = sys.maxsize  # The caller checks the step of each episode.
        self.steps_played = 0
        self.state = states
        self.outcomes = np.empty(states.private.shape, OUTCOME_DTYPE)


class Transitions(NamedTuple):
    """The results of candidate moves. `batch` and `features` have one row per state and candidate, in that order.

    Attributes:
        batch: The states after the step.
        features: The features of the afterstates, which are the states before the next step's random events.
        side_rewards: The reward except that for the step's utility, plus the terminal value of the tokens that the
            learner holds if the episode continues. It is indexed by [state, candidate].
        is_continuing: Whether the episode has another step, indexed by [state, 1].
    """

    batch: StateBatch
    features: Array
    side_rewards: Array
    is_continuing: Array


def select_states(states: State, indices: Array) -> State:
    """Return a copy of the episodes of `states` at `indices`."""
    return State(*(array.take(indices, axis=0) for array in states))


def sample_keys(rng: np.random.Generator, shape: int | tuple[int, ...]) -> Array:
    """Return keys for the engine's random streams."""
    return rng.integers(0, 2**64, shape, np.uint64)


def get_token_reward(parameters_array: Array) -> float:
    """Return the reward for holding one token at the end of an episode."""
    parameters = parameters_array[0]
    return compute_terminal_token_value(parameters, 1, parameters.reward.utility)


def sample_seat_moves(parameters_array: Array, states: State, rng: np.random.Generator) -> Array:
    """Sample every seat's move from the policy of its kind, indexed by [episode, seat]. The seats get new keys."""
    states.private["key"] = sample_keys(rng, states.private.shape)
    batch = StateBatch(parameters_array, states)
    seats = range(states.private.shape[1])
    return stack_seat_moves([sample_scripted_moves(parameters_array, batch.get_view(seat)) for seat in seats])


def play_candidates(
    parameters_array: Array, states: State, learner: int, seat_moves: Array, candidates: Array
) -> Transitions:
    """Play each candidate in a copy of its state.

    Args:
        parameters_array: The result of `build_parameters`.
        states: The states, which are not modified.
        learner: The seat that plays the candidates.
        seat_moves: The result of `sample_seat_moves`, in which the candidates replace the learner's move.
        candidates: The learner's moves, indexed by [state, candidate].
    """
    candidate_count = candidates.shape[1]
    batch = StateBatch(parameters_array, State(*(array.repeat(candidate_count, axis=0) for array in states)))
    moves = seat_moves.repeat(candidate_count, axis=0)
    MOVE_CODEC.as_int64_view(moves)[:, learner] = MOVE_CODEC.as_int64_view(candidates.ravel())
    outcomes = batch.resolve_step(moves)[:, learner].reshape(candidates.shape)

    parameters = parameters_array[0]
    is_continuing = states.deal["step"][:, None] < parameters.steps
    side_rewards = outcomes["reward"] - parameters.reward.utility * outcomes["utility"]
    side_rewards += is_continuing * get_token_reward(parameters_array) * outcomes["tokens"]

    batch.apply_deal(_build_uneventful_deals(states.deal).repeat(candidate_count))
    features = encode_states(parameters_array, batch.state, learner).features
    return Transitions(batch, features, side_rewards, is_continuing)


def _build_uneventful_deals(deals: Array) -> Array:
    """Return the deals that follow `deals` if the context persists, no card starts and no seat is locked out."""
    next_deals = deals.copy()
    next_deals["step"] += 1
    next_deals["card_steps_left"] -= 1
    next_deals["locked_seats"] = 0
    for name in ("card", "card_real", "card_steps_left"):
        next_deals[name] *= deals["card_steps_left"] > 1
    return next_deals
