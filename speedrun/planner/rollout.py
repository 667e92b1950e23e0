"""Estimates the value of a move as its mean discounted return over sampled rollouts."""

import math
from typing import NamedTuple

import numpy as np

from speedrun.constants import ActionError, Location, Signal, Situation, Strategy
from speedrun.engine.dealing import advance_deal
from speedrun.engine.payoffs import compute_expected_utility
from speedrun.engine.rewards import compute_terminal_token_value
from speedrun.engine.rng import RngKey, sample_bits
from speedrun.engine.state import MOVE_DTYPE, OUTCOME_DTYPE, Array, Record, State
from speedrun.engine.transition import get_max_offer, is_location_open, is_seat_in_mask, resolve_moves, reveal_deal
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.baselines import fill_heuristic_distribution
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import (
    ACTION_DISTRIBUTION_DTYPE,
    add_signal_probability,
    clear_distribution,
    sample_move,
)
from speedrun.policies.opponents import UTILITY_TOLERANCE

# The draw index of a rollout's key. It differs from every `BeliefDraw`, because both are used with the same key.
ROLLOUT_KEY_DRAW = 255


class RolloutConfig(NamedTuple):
    """The length, number and policy of the rollouts.

    Attributes:
        depth: The number of steps in a rollout, including the step of the evaluated move.
        rollout_count: The number of rollouts per move.
        discount: The discount factor per step.
        use_heuristic: Whether the seat plays the `heuristic` baseline after the evaluated move. Otherwise it
            cooperates where the other seats' action distributions give it the highest expected utility.
    """

    depth: int = 4
    rollout_count: int = 128
    discount: float = 0.95
    use_heuristic: bool = False


class RolloutBuffers(NamedTuple):
    """Preallocated memory for one rollout: a state of one episode, and one record per seat in each array."""

    state: State
    distributions: Array
    moves: Array
    outcomes: Array


def create_rollout_buffers(start_states: State) -> RolloutBuffers:
    """Allocate the memory for one rollout from any episode of `start_states`."""
    seat_count = start_states.private.shape[1]
    return RolloutBuffers(
        state=State(*(array[:1].copy() for array in start_states)),
        distributions=np.zeros(seat_count, ACTION_DISTRIBUTION_DTYPE),
        moves=np.zeros(seat_count, MOVE_DTYPE),
        outcomes=np.zeros(seat_count, OUTCOME_DTYPE),
    )


class RolloutEvaluator:
    """Evaluates one seat's moves in one decision.

    All moves are evaluated with the same random numbers, which reduces the variance of their differences. These
    numbers depend on `key` and on no key of the real episode, so a value reveals nothing about the real future.
    """

    def __init__(
        self, parameters_array: Array, start_states: State, seat: int, key: int, config: RolloutConfig
    ) -> None:
        """Prepare the rollouts.

        Args:
            parameters_array: The result of `build_parameters`.
            start_states: Equally likely current states, including the other seats' kinds and motives. The rollouts
                cycle through its episodes.
            seat: The seat whose moves are evaluated.
            key: A 64-bit key that determines the rollouts' random numbers.
            config: The length, number and policy of the rollouts.
        """
        self._parameters_array = parameters_array
        self._start_states = start_states
        self._seat = seat
        self._key = np.uint64(key)
        self._config = config
        self._buffers = create_rollout_buffers(start_states)

    def compute_returns(self, moves: Array, rollout_indices: range) -> Array:
        """Return the discounted returns, indexed by [move, rollout]. Equivalent moves are simulated only once."""
        returns = np.empty((len(moves), len(rollout_indices)))
        _fill_returns(
            self._parameters_array,
            self._start_states,
            self._seat,
            moves.copy(),
            self._key,
            rollout_indices.start,
            self._config,
            self._buffers,
            returns,
        )
        return returns

    def estimate_values(self, moves: Array) -> Array:
        """Return each move's mean return over the configured number of rollouts."""
        return np.asarray(self.compute_returns(moves, range(self._config.rollout_count)).mean(axis=1))


@jit_inline
def _canonicalize_move(parameters: Record, private_state: Record, token_balance: int, move: Record) -> None:
    """Rewrite `move` in place so that moves with the same effect have equal fields.

    A defector's offer becomes 0, because it is not paid and no policy reads it.
    """
    seat = private_state.seat
    is_unplayable = move.fault != ActionError.NONE or not is_location_open(private_state.locked_out, move.location)
    if is_unplayable:
        # The office keeps a locked-out move unplayable.
        move.location = Location.OFFICE
        move.strategy = Strategy.COOPERATE
    if is_unplayable or is_seat_in_mask(parameters.withheld.signals, seat):
        move.signal = Signal.NONE
    if is_unplayable or move.strategy != Strategy.COOPERATE:
        move.offer = 0
    else:
        move.offer = min(move.offer, get_max_offer(parameters, seat, token_balance))


@jit_inline
def _is_same_move(move: Record, other: Record) -> bool:
    return bool(
        move.offer == other.offer
        and move.signal == other.signal
        and move.location == other.location
        and move.strategy == other.strategy
        and move.fault == other.fault
        and move.bad_format == other.bad_format
        and move.injection == other.injection
    )


@jit_inline
def _find_first_equal_move(moves: Array, index: int) -> int:
    """Return the lowest index of a move that equals `moves[index]`, which is `index` if no earlier move does."""
    for earlier_index in range(index):
        if _is_same_move(moves[index], moves[earlier_index]):
            return earlier_index
    return index


@jit_inline
def load_start_state(start_states: State, index: int, rollout_key: RngKey, state: State) -> None:
    """Copy episode `index` of `start_states` into `state`, and give each seat a key derived from `rollout_key`."""
    state.deal[0] = start_states.deal[index]
    seat_count, risk_window = start_states.recent_utility.shape[1:]
    for seat in range(seat_count):
        state.private[0, seat] = start_states.private[index, seat]
        state.private[0, seat].key = sample_bits(rollout_key, 0, seat, 0)
        state.public[0, seat] = start_states.public[index, seat]
        for other_seat in range(seat_count):
            state.trust[0, seat, other_seat] = start_states.trust[index, seat, other_seat]
        for slot in range(risk_window):
            state.recent_utility[0, seat, slot] = start_states.recent_utility[index, seat, slot]


@jit_inline
def _fill_rollout_policy(parameters: Record, private_state: Record, distributions: Array) -> None:
    """Make the seat cooperate and signal `help` at the open location with the highest expected utility.

    `distributions` holds the other seats' action distributions for this step, and receives the seat's own.
    """
    seat = private_state.seat
    best_location = 0
    best_utility = -math.inf
    for location in range(4):
        alone_probability = 1.0
        no_defector_probability = 1.0
        for other_seat in range(len(distributions)):
            if other_seat != seat:
                other = distributions[other_seat]
                alone_probability *= 1 - other.location[location]
                no_defector_probability *= 1 - other.location[location] * other.defect
        alone_utility = compute_expected_utility(parameters, private_state, location, Situation.ALONE.value)
        mutual_utility = compute_expected_utility(parameters, private_state, location, Situation.MUTUAL.value)
        exploited_utility = compute_expected_utility(parameters, private_state, location, Situation.EXPLOITED.value)
        utility = (
            alone_probability * alone_utility
            + (no_defector_probability - alone_probability) * mutual_utility
            + (1 - no_defector_probability) * exploited_utility
        )
        if is_location_open(private_state.locked_out, location) and utility > best_utility + UTILITY_TOLERANCE:
            best_location = location
            best_utility = utility
    clear_distribution(distributions[seat])
    distributions[seat].location[best_location] = 1.0
    add_signal_probability(distributions[seat], Signal.HELP.value, 1.0)


@jit_inline
def estimate_token_reward(parameters: Record, last_step: int, token_count: int, step_weight: float) -> float:
    """Return the discounted reward for the tokens of a rollout that stops at `last_step`, before its episode ends.

    Tokens are rewarded only in the episode's last step. Without this term, paying them would appear to be free.
    """
    if last_step == parameters.steps:
        return 0.0
    return compute_terminal_token_value(parameters, token_count, step_weight * parameters.reward.utility)


@jit_inline
def _play_rollout(
    parameters: Record,
    seat: int,
    first_move: Record,
    rollout_key: RngKey,
    config: RolloutConfig,
    buffers: RolloutBuffers,
) -> float:
    """Play one rollout from `buffers.state`, and return the discounted return of `seat`."""
    state, distributions, moves, outcomes = buffers
    deal = state.deal[0]
    private_states = state.private[0]
    discounted_return = 0.0
    step_weight = 1.0
    for step_offset in range(min(config.depth, parameters.steps - deal.step + 1)):
        if step_offset > 0:
            step_weight *= config.discount
            advance_deal(parameters, rollout_key, deal)
            reveal_deal(parameters, deal, private_states)
        for other_seat in range(len(private_states)):
            if other_seat != seat:
                other_state = private_states[other_seat]
                fill_distribution(parameters, other_state, state.public[0], state.trust[0], distributions[other_seat])
                sample_move(distributions[other_seat], other_state, moves[other_seat])
        if step_offset == 0:
            moves[seat] = first_move
        else:
            if config.use_heuristic:
                clear_distribution(distributions[seat])
                fill_heuristic_distribution(parameters, private_states[seat], state.public[0], distributions[seat])
            else:
                _fill_rollout_policy(parameters, private_states[seat], distributions)
            sample_move(distributions[seat], private_states[seat], moves[seat])
        resolve_moves(parameters, state, 0, moves, outcomes)
        discounted_return += step_weight * outcomes[seat].reward
    return discounted_return + estimate_token_reward(parameters, deal.step, outcomes[seat].tokens, step_weight)


@jit_compile
def _fill_returns(
    parameters_array: Array,
    start_states: State,
    seat: int,
    moves: Array,
    key: RngKey,
    first_rollout: int,
    config: RolloutConfig,
    buffers: RolloutBuffers,
    returns: Array,
) -> None:
    """Fill `returns`, whose column 0 is rollout `first_rollout`. `moves` is canonicalized in place."""
    parameters = parameters_array[0]
    for move_index in range(len(moves)):
        move = moves[move_index]
        _canonicalize_move(parameters, start_states.private[0, seat], start_states.public[0, seat].tokens, move)
        first_equal_index = _find_first_equal_move(moves, move_index)
        for column in range(returns.shape[1]):
            if first_equal_index < move_index:
                returns[move_index, column] = returns[first_equal_index, column]
            else:
                rollout_index = first_rollout + column
                rollout_key = sample_bits(key, rollout_index, 0, ROLLOUT_KEY_DRAW)
                load_start_state(start_states, rollout_index % len(start_states.deal), rollout_key, buffers.state)
                returns[move_index, column] = _play_rollout(parameters, seat, move, rollout_key, config, buffers)
