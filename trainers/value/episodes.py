"""Maintains the simulated episodes on whose states the value function is fitted."""

from collections.abc import Sequence

import numpy as np

from speedrun.config.scenario import Pool
from speedrun.constants import Kind
from speedrun.engine.dealing import DealGenerator, advance_deals
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.state import DEAL_DTYPE, SEAT_PROFILE_DTYPE, Array, State
from speedrun.planner.prior import KIND_PRIOR
from trainers.value.transitions import StateBatch, sample_keys, sample_seat_moves, select_states

_START_STATE_COUNT = 16_384
# A belief also samples kinds that the pools lack, so these fractions of the pools' opponents are replaced.
_PRIOR_KIND_FRACTION = 0.15
_UNKNOWN_KIND_FRACTION = 0.08


class TrainingEpisodes:
    """Several batches of episodes of the train split, whose steps are spread evenly over the horizon.

    Attributes:
        learner: The seat whose values are fitted.
        reward_scale: The standard deviation of the learner's reward per step under the heuristic, or 1 if that is 0.
    """

    def __init__(
        self, parameters_array: Array, pools: Sequence[Pool], learner: int, episode_count: int, rng: np.random.Generator
    ) -> None:
        self._parameters_array = parameters_array
        self.learner = learner
        self._rng = rng
        self._start_states = _build_start_states(parameters_array, pools, learner, rng)
        self._states = self._sample_start_states(episode_count)
        self.reward_scale = float(self._spread_steps().std()) or 1.0

    def read_states(self, rows: slice) -> State:
        """Return the current states of the episodes in `rows`, which share memory with this object."""
        return State(*(array[rows] for array in self._states))

    def write_states(self, rows: slice, next_states: State) -> None:
        """Continue the episodes in `rows` from `next_states`, and replace those that have ended with new episodes."""
        episode_count = len(next_states.deal)
        indices = np.arange(episode_count)
        indices[next_states.deal["step"] > self._parameters_array["steps"]] += episode_count
        start_states = self._sample_start_states(episode_count)
        for array, next_array, start_array in zip(self._states, next_states, start_states, strict=True):
            # Bytes are copied, because NumPy copies records field by field.
            choices = np.concatenate([_view_bytes(next_array), _view_bytes(start_array)])
            _view_bytes(array[rows])[:] = choices[indices]

    def sample_next_deals(self, deals: Array) -> Array:
        """Return a sample of the deal that follows each of `deals`."""
        next_deals = deals.copy()
        advance_deals(self._parameters_array, sample_keys(self._rng, len(deals)), next_deals)
        return next_deals

    def _sample_start_states(self, count: int) -> State:
        return select_states(self._start_states, self._rng.integers(len(self._start_states.deal), size=count))

    def _spread_steps(self) -> Array:
        """Let the heuristic play a different number of steps in each episode, and return its rewards."""
        horizon = int(self._parameters_array["steps"][0])
        episode_count = len(self._states.deal)
        rewards = [np.zeros(1)]
        for step in range(1, horizon):
            batch = StateBatch(self._parameters_array, self.read_states(slice(episode_count * step // horizon, None)))
            outcomes = batch.resolve_step(sample_seat_moves(self._parameters_array, batch.state, self._rng))
            rewards.append(outcomes["reward"][:, self.learner].copy())
            batch.apply_deal(self.sample_next_deals(batch.state.deal))
        self._states = select_states(self._states, self._rng.permutation(episode_count))
        return np.concatenate(rewards)


def _view_bytes(array: Array) -> Array:
    return array.reshape(len(array), -1).view(np.uint8)


def _build_start_states(
    parameters_array: Array, pools: Sequence[Pool], learner: int, rng: np.random.Generator
) -> State:
    """Return states of step 1, equally many for each pool. The learner's seat has the kind of the heuristic."""
    kinds = [None] * int(parameters_array["seats"][0])
    worlds = range(_START_STATE_COUNT // len(pools))
    generators = [
        DealGenerator(parameters_array, pool, kinds, int(sample_keys(rng, 1)[0]), "train", worlds) for pool in pools
    ]
    profiles = np.concatenate([generator.seat_profiles for generator in generators]).view(SEAT_PROFILE_DTYPE)
    opponent_kinds = profiles["kind"]
    uniform_samples = rng.random(opponent_kinds.shape)
    is_from_prior = uniform_samples < _PRIOR_KIND_FRACTION
    opponent_kinds[is_from_prior] = rng.choice(list(KIND_PRIOR), is_from_prior.sum(), p=list(KIND_PRIOR.values()))
    # A custom opponent has a negative kind, and is modeled by the fallback policy.
    opponent_kinds[(opponent_kinds < 0) | (uniform_samples > 1 - _UNKNOWN_KIND_FRACTION)] = Kind.UNKNOWN
    profiles["kind"][:, learner] = Kind.HEURISTIC
    batch = EpisodeBatch(parameters_array, profiles)
    batch.apply_deal(np.concatenate([generator.generate_deals() for generator in generators]).view(DEAL_DTYPE))
    return batch.state
