"""Defines `EpisodeBatch`, in which the clock, replay and the training reward advance episodes in lockstep."""

import copy
from typing import Self

import numpy as np

from speedrun.engine.state import (
    DEAL_DTYPE,
    OUTCOME_DTYPE,
    PRIVATE_STATE_DTYPE,
    PUBLIC_STATE_DTYPE,
    Array,
    State,
    View,
)
from speedrun.engine.transition import resolve_moves, reveal_deal
from speedrun.errors import SpeedRunError
from speedrun.infra.jit import jit_compile


class EpisodeBatch:
    """The state of a batch of episodes. For each step, call `apply_deal` and then `resolve_step`.

    Attributes:
        horizon: The number of steps in an episode.
        steps_played: The number of steps that have been resolved.
        state: The current state, which every step updates in place.
        outcomes: The outcomes of the last resolved step, indexed by [episode, seat].
    """

    def __init__(self, parameters_array: Array, seat_profiles: Array) -> None:
        """Create the state before step 1 from `seat_profiles`, which is indexed by [episode, seat]."""
        episode_count, seat_count = seat_profiles.shape
        self._parameters_array = parameters_array
        self.horizon, risk_window = _read_horizon_and_risk_window(parameters_array)
        self.steps_played = 0
        self.state = State(
            deal=np.zeros(episode_count, DEAL_DTYPE),
            private=np.zeros((episode_count, seat_count), PRIVATE_STATE_DTYPE),
            public=np.zeros((episode_count, seat_count), PUBLIC_STATE_DTYPE),
            trust=np.empty((episode_count, seat_count, seat_count), np.int64),
            recent_utility=np.zeros((episode_count, seat_count, risk_window)),
        )
        _initialize_seats(parameters_array, seat_profiles, self.state.private, self.state.public, self.state.trust)
        self.outcomes = np.zeros((episode_count, seat_count), OUTCOME_DTYPE)

    def apply_deal(self, deals: Array) -> None:
        """Start the next step with one deal per episode, and reveal each seat's part of it.

        Raises:
            SpeedRunError: The last step has already been played.
            ValueError: `deals` does not have one record per episode.
        """
        if self.steps_played == self.horizon:
            raise SpeedRunError(f"cannot deal another step: the episodes ended with step {self.horizon}")
        validate_shape("deals", deals, self.state.deal.shape)
        _reveal_deals(self._parameters_array, deals, self.state.deal, self.state.private)

    def get_view(self, seat: int) -> View:
        """Return what `seat` observes. The arrays share memory with the state, so they change with every step."""
        return View(self.state.private[:, seat], self.state.public, self.state.trust)

    def resolve_step(self, moves: Array) -> Array:
        """Play the current step with `moves`, which is indexed by [episode, seat].

        Returns:
            The outcomes, which are valid until the next call because the buffer is reused.

        Raises:
            ValueError: `moves` does not have one record per episode and seat.
        """
        validate_shape("moves", moves, self.outcomes.shape)
        _resolve_episodes(self._parameters_array, self.state, moves, self.outcomes)
        self.steps_played += 1
        return self.outcomes

    def finalize_episodes(self) -> None:
        """After the last step, advance the views to step `horizon + 1`, which has an empty deal."""
        self.state.deal[:] = 0
        self.state.deal["step"] = self.horizon + 1
        _reveal_deals(self._parameters_array, self.state.deal, self.state.deal, self.state.private)

    def repeat_episodes(self, repeat_count: int) -> Self:
        """Return an independent batch with `repeat_count` consecutive copies of each episode, to try other moves in."""
        duplicate = copy.copy(self)
        duplicate.state = State(*(array.repeat(repeat_count, axis=0) for array in self.state))
        duplicate.outcomes = self.outcomes.repeat(repeat_count, axis=0)
        return duplicate

    @property
    def total_rewards(self) -> Array:
        """The cumulative rewards, indexed by [episode, seat]. The array shares memory with the state."""
        return self.state.private["total_reward"]


def validate_shape(name: str, records: Array, expected_shape: tuple[int, ...]) -> None:
    """Reject an array of the wrong shape, because compiled code does not check bounds."""
    if records.shape != expected_shape:
        raise ValueError(f"{name} must have shape {expected_shape}, but has shape {records.shape}")


@jit_compile
def _read_horizon_and_risk_window(parameters_array: Array) -> tuple[int, int]:
    """Return the horizon, and the risk window capped at the horizon. Reading record fields from Python is slow."""
    parameters = parameters_array[0]
    return int(parameters.steps), int(min(parameters.reward.risk_window, parameters.steps))


@jit_compile
def _initialize_seats(
    parameters_array: Array, seat_profiles: Array, private_states: Array, public_states: Array, trust: Array
) -> None:
    parameters = parameters_array[0]
    episode_count, seat_count = seat_profiles.shape
    for episode in range(episode_count):
        for seat in range(seat_count):
            profile = seat_profiles[episode, seat]
            private_state = private_states[episode, seat]
            private_state.seat = seat
            private_state.kind = profile.kind
            private_state.focus = profile.focus
            private_state.key = profile.key
            for motive in range(3):
                private_state.weights[motive] = profile.weights[motive]
            public_states[episode, seat].tokens = parameters.tokens.start
            for other_seat in range(seat_count):
                trust[episode, seat, other_seat] = parameters.trust.start


@jit_compile
def _reveal_deals(parameters_array: Array, new_deals: Array, current_deals: Array, private_states: Array) -> None:
    for episode in range(len(new_deals)):
        current_deals[episode] = new_deals[episode]
        reveal_deal(parameters_array[0], current_deals[episode], private_states[episode])


@jit_compile
def _resolve_episodes(parameters_array: Array, state: State, moves: Array, outcomes: Array) -> None:
    for episode in range(len(moves)):
        resolve_moves(parameters_array[0], state, episode, moves[episode], outcomes[episode])
