"""Plays batches of episodes without actors.

One compiled call samples the scripted seats' moves, resolves the step and deals the next one. The environments and the
baseline returns use this path.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from speedrun.config.scenario import Pool
from speedrun.constants import ActionError, Kind, Split
from speedrun.engine.answers import set_move_error
from speedrun.engine.dealing import DealGenerator, advance_deal
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.state import MOVE_DTYPE, Array, State
from speedrun.engine.transition import is_seat_in_mask, resolve_moves, reveal_deal
from speedrun.errors import SpeedRunError
from speedrun.infra.jit import jit_compile, jit_compile_nogil, jit_inline
from speedrun.infra.thread_pool import RangeThreadPool
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE, sample_move
from speedrun.talk_simulator import TalkSimulator

_SCRIPTED_BATCH_SIZE = 1024
# The sizes of the classic scenario, for which a specialized step loop is compiled.
_CLASSIC_SEAT_COUNT = 3
_CLASSIC_RISK_WINDOW = 5


class BatchSimulator(EpisodeBatch):
    """An `EpisodeBatch` that deals its own steps and plays its scripted seats.

    For each step, write the external seats' moves into `moves` and call `play_steps`.

    Attributes:
        moves: The moves of the current step, indexed by [episode, seat].
    """

    def __init__(
        self,
        parameters_array: Array,
        deal_generator: DealGenerator,
        external_seat_mask: int = 0,
        thread_pool: RangeThreadPool | None = None,
    ) -> None:
        """Create the batch and reveal the deal of step 1.

        Args:
            parameters_array: The result of `build_parameters`.
            deal_generator: The episodes' worlds. It must not have generated a deal yet.
            external_seat_mask: One bit for each seat whose moves the caller supplies.
            thread_pool: A pool created for this number of episodes. By default only the calling thread is used.
        """
        super().__init__(parameters_array, deal_generator.seat_profiles)
        self.moves = np.zeros(deal_generator.seat_profiles.shape, MOVE_DTYPE)
        episode_count = len(self.moves)
        self._thread_pool = thread_pool or RangeThreadPool(episode_count)
        self._step_loop = _create_step_loop(_has_classic_sizes(self.state))
        self._step_loop_arguments = (
            parameters_array,
            deal_generator.world_keys,
            external_seat_mask,
            np.empty(episode_count, ACTION_DISTRIBUTION_DTYPE),
            self.moves,
            self.outcomes,
            *self.state,
        )
        self.apply_deal(deal_generator.generate_deals())

    def play_steps(self, step_count: int = 1) -> None:
        """Play `step_count` steps, in each of which the external seats play their entries of `moves`.

        One call for several steps is faster than several calls, because each episode stays in the CPU cache.

        Raises:
            SpeedRunError: Fewer than `step_count` steps remain.
        """
        if self.steps_played + step_count > self.horizon:
            raise SpeedRunError(
                f"cannot play up to step {self.steps_played + step_count}: the episodes end with step {self.horizon}"
            )
        self._thread_pool.run_loop(self._step_loop, step_count, *self._step_loop_arguments)
        self.steps_played += step_count
        if self.steps_played == self.horizon:
            self.finalize_episodes()


def simulate_scripted_returns(
    parameters_array: Array, pool: Pool, kinds: Sequence[Kind | None], seed: int, split: Split, worlds: range
) -> Array:
    """Play complete episodes in which every seat is scripted. The parameters are those of `DealGenerator`.

    Returns:
        The total rewards, indexed by [episode, seat].
    """
    batch_returns = []
    for start in range(0, len(worlds), _SCRIPTED_BATCH_SIZE):
        batch_worlds = worlds[start : start + _SCRIPTED_BATCH_SIZE]
        deal_generator = DealGenerator(parameters_array, pool, kinds, seed, split, batch_worlds)
        simulator = (TalkSimulator if parameters_array[0].talk.rounds else BatchSimulator)(
            parameters_array, deal_generator
        )
        simulator.play_steps(simulator.horizon)
        batch_returns.append(simulator.total_rewards.copy())
    return np.concatenate(batch_returns)


@jit_compile
def copy_actions_to_moves(parameters_array: Array, actions: Array, seats: Array, moves: Array) -> int:
    """Validate integer actions and copy them into `moves`, stopping at the first invalid one.

    Args:
        parameters_array: The result of `build_parameters`.
        actions: Location, strategy, offer and signal, indexed by [episode, index into `seats`, field].
        seats: The seats that the actions belong to.
        moves: The destination, indexed by [episode, seat].

    Returns:
        The index of the first episode with a value out of range, or -1 if all actions are valid.
    """
    for episode in range(len(actions)):
        for index in range(len(seats)):
            move = moves[episode, seats[index]]
            move.location, move.strategy, move.offer, move.signal = actions[episode, index]
            set_move_error(move)
            move.bad_format = 0
            move.injection = 0
            if move.fault != ActionError.NONE or move.offer > parameters_array[0].tokens.max_offer:
                return episode
    return -1


@functools.cache
def _create_step_loop(assume_classic_sizes: bool) -> Callable[..., None]:
    """Return the compiled loop that plays `step_count` steps of the episodes in `range(start, stop)`.

    `assume_classic_sizes` is a compile-time constant. If it is true, the size check lets the compiler treat the array
    sizes as constants and unroll the loops over seats.
    """

    @jit_compile_nogil
    def play_episode_range(
        start: int,
        stop: int,
        step_count: int,
        parameters_array: Array,
        world_keys: Array,
        external_seat_mask: int,
        distribution_buffer: Array,
        moves: Array,
        outcomes: Array,
        *state_arrays: Array,
    ) -> None:
        parameters = parameters_array[0]
        distribution = distribution_buffer[start]  # Each thread has another `start`, and so a record of its own.
        state = State(*state_arrays)
        if assume_classic_sizes and not _has_classic_sizes(state):
            raise ValueError("the specialized step loop requires 3 seats and a risk window of 5")
        for episode in range(start, stop):
            deal = state.deal[episode]
            private_states = state.private[episode]
            for _ in range(step_count):
                for seat in range(len(private_states)):
                    if not is_seat_in_mask(external_seat_mask, seat):
                        fill_distribution(
                            parameters, private_states[seat], state.public[episode], state.trust[episode], distribution
                        )
                        sample_move(distribution, private_states[seat], moves[episode, seat])
                resolve_moves(parameters, state, episode, moves[episode], outcomes[episode])
                advance_deal(parameters, world_keys[episode], deal)
                reveal_deal(parameters, deal, private_states)

    return play_episode_range


@jit_inline
def _has_classic_sizes(state: State) -> bool:
    """Check every axis separately, because the compiler does not know that the seat axes have equal lengths."""
    return bool(
        state.private.shape[1] == _CLASSIC_SEAT_COUNT
        and state.public.shape[1] == _CLASSIC_SEAT_COUNT
        and state.trust.shape[1] == _CLASSIC_SEAT_COUNT
        and state.trust.shape[2] == _CLASSIC_SEAT_COUNT
        and state.recent_utility.shape[2] == _CLASSIC_RISK_WINDOW
    )
