"""Estimates the value of a turn or a move in a scenario with talk.

A candidate is a plan: the seat's turn in the current round, if the step has a round left, and its move. After the
current step the seat speaks as Honest, and cooperates where the sampled policies of the other seats make that best.
"""

import math
from typing import NamedTuple

import numpy as np

from speedrun.constants import NO_ACT, ActionError, Kind, Signal, Strategy
from speedrun.engine.dealing import advance_deal
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.rng import RngKey, sample_bits
from speedrun.engine.state import Array, Record, State
from speedrun.engine.talk_delivery import clear_step_talk, deliver_round
from speedrun.engine.talk_state import TALK_REWARD_DTYPE, VERDICT_DTYPE, TalkState, clear_turn
from speedrun.engine.talk_verdicts import resolve_talk_step
from speedrun.engine.transition import is_location_open, is_seat_in_mask, reveal_deal
from speedrun.infra.jit import jit_compile_nogil, jit_inline
from speedrun.planner.rollout import (
    ROLLOUT_KEY_DRAW,
    RolloutBuffers,
    create_rollout_buffers,
    estimate_token_reward,
    load_start_state,
)
from speedrun.planner.talk_belief import TalkBelief
from speedrun.policies.distribution import sample_move, set_strategy
from speedrun.policies.listening import compute_strategy_utilities, estimate_card_probability, predict_company
from speedrun.policies.opponents import UTILITY_TOLERANCE
from speedrun.policies.talk_dispatch import fill_talk_distribution, write_turn

# As the location of a plan's move, this stands for the best location for the move's strategy after the last round.
BEST_LOCATION = -1


class TalkRolloutConfig(NamedTuple):
    """The length and the assumptions of the rollouts.

    Attributes:
        depth: The number of steps in a rollout. A lie costs reputation for several steps, so this is long.
        discount: The discount factor per step.
        assume_promises_kept: Whether the other seats keep every promise to the seat, whatever their kinds.
    """

    depth: int = 14
    discount: float = 1.0
    assume_promises_kept: bool = False


class Plans(NamedTuple):
    """The candidates of one decision.

    Attributes:
        turns: The messages of each plan, indexed by [plan, slot]. They are ignored if the step has no round left.
        moves: The move of each plan, whose location may be `BEST_LOCATION`.
    """

    turns: Array
    moves: Array


class TalkDecision(NamedTuple):
    """The situation in which a seat decides.

    Attributes:
        start_states: Equally likely current states. The rollouts cycle through its episodes.
        talk: The current talk, as a batch of one episode.
        seat: The seat that decides.
        round_index: The number of rounds that have ended in the current step.
    """

    start_states: State
    talk: TalkState
    seat: int
    round_index: int


def create_decision(
    belief: TalkBelief, row: int, state_count: int, key: int, card_probability: float | None = None
) -> TalkDecision:
    """Return the decision in the latest view of `belief`. The other parameters are those of its `sample_states`."""
    assert belief.view.talk is not None
    start_states = belief.sample_states(row, state_count, key, card_probability)
    seat = int(belief.view.private["seat"][row])
    return TalkDecision(start_states, belief.get_talk_state(row), seat, belief.view.talk.round_index)


class _TalkBuffers(NamedTuple):
    """Preallocated memory for the talk of one rollout."""

    talk: TalkState
    verdicts: Array
    talk_rewards: Array


class PlanEvaluator:
    """Evaluates one seat's plans with common random numbers, which `key` determines."""

    def __init__(
        self, parameters_array: Array, decision: TalkDecision, plans: Plans, key: int, config: TalkRolloutConfig
    ) -> None:
        talk = TalkState(*(array.copy() for array in decision.talk))
        verdicts = np.zeros(talk.messages.shape[1:], VERDICT_DTYPE)
        talk_buffers = _TalkBuffers(talk, verdicts, np.zeros(verdicts.shape[1], TALK_REWARD_DTYPE))
        buffers = create_rollout_buffers(decision.start_states)
        self._arguments = (parameters_array, decision, plans, np.uint64(key), config, buffers, talk_buffers)

    def compute_returns(self, plan_indices: Array, rollout_indices: range) -> Array:
        """Return the discounted returns of the plans at `plan_indices`, indexed by [plan, rollout]."""
        returns = np.empty((len(plan_indices), len(rollout_indices)))
        _fill_returns(*self._arguments, plan_indices, rollout_indices.start, returns)
        return returns


@jit_inline
def _load_talk(source: TalkState, destination: TalkState) -> None:
    _, round_count, seat_count, slot_count = source.messages.shape
    for speaker in range(seat_count):
        for listener in range(seat_count):
            destination.relations[0, listener, speaker] = source.relations[0, listener, speaker]
        for round_index in range(round_count):
            for slot in range(slot_count):
                destination.messages[0, round_index, speaker, slot] = source.messages[0, round_index, speaker, slot]


@jit_inline
def _play_rounds(
    parameters: Record,
    decision: TalkDecision,
    planned_turn: Array,
    is_current_step: bool,
    state: State,
    talk: TalkState,
) -> None:
    """Play the step's remaining rounds. In the current step, the seat sends `planned_turn` and is then silent."""
    first_round = decision.round_index if is_current_step else 0
    if is_seat_in_mask(parameters.withheld.messages, decision.seat):
        first_round = 0  # The seat did not see the other seats' earlier turns, so they are sampled too.
    for round_index in range(first_round, parameters.talk.rounds):
        turns = talk.messages[0, round_index]
        for seat in range(len(turns)):
            if seat != decision.seat or not is_current_step:
                relations = talk.relations[0, seat]
                write_turn(parameters, state.private[0, seat], state.trust[0], relations, round_index, turns[seat])
                if seat == decision.seat and round_index == 0:  # Honest sometimes omits this free assurance.
                    turns[seat, 0].is_sent = 1
                    turns[seat, 0].promise_strategy = Strategy.COOPERATE.value
            elif round_index == decision.round_index:
                for slot in range(len(planned_turn)):
                    turns[seat, slot] = planned_turn[slot]
            elif round_index > decision.round_index:
                clear_turn(turns[seat])
        deliver_round(parameters, turns, talk.relations[0])


@jit_inline
def _find_best_location(
    parameters: Record, private_state: Record, relations: Array, distributions: Array, strategy: int
) -> int:
    """Return the best response to the other seats' action `distributions`, unless the seat has promised a location.

    A defector keeps only the promise of a shared location.
    """
    promised_location = relations[private_state.seat].promise_location
    is_binding = strategy == Strategy.COOPERATE or is_shared_location(promised_location)
    if promised_location != NO_ACT and is_binding:
        return int(promised_location)
    card_probability = estimate_card_probability(parameters, private_state, relations)
    best_location = 0
    best_utility = -math.inf
    for location in range(4):
        company = predict_company(distributions, private_state.seat, location)
        utility = compute_strategy_utilities(parameters, private_state, card_probability, location, company)[strategy]
        if is_location_open(private_state.locked_out, location) and utility > best_utility + UTILITY_TOLERANCE:
            best_location, best_utility = location, utility
    return best_location


@jit_inline
def _apply_promise(relation: Record, distribution: Record) -> None:
    if relation.promise_location != NO_ACT:
        for location in range(4):
            distribution.location[location] = 1.0 if location == relation.promise_location else 0.0
    if relation.promise_strategy != NO_ACT:
        set_strategy(distribution, relation.promise_strategy == Strategy.DEFECT)


@jit_inline
def _play_rollout(
    parameters: Record,
    decision: TalkDecision,
    planned_turn: Array,
    planned_move: Record,
    rollout_key: RngKey,
    config: TalkRolloutConfig,
    buffers: RolloutBuffers,
    talk_buffers: _TalkBuffers,
) -> float:
    """Play one rollout from the state in the buffers, and return the discounted return of the deciding seat."""
    state, distributions, moves, outcomes = buffers
    talk, verdicts, talk_rewards = talk_buffers
    own_seat = decision.seat
    deal = state.deal[0]
    private_states = state.private[0]
    trust = state.trust[0]
    relations = talk.relations[0]
    private_states[own_seat].kind = Kind.HONEST.value
    discounted_return = 0.0
    step_weight = 1.0
    for step_offset in range(min(config.depth, parameters.steps - deal.step + 1)):
        if step_offset > 0:
            step_weight *= config.discount
            advance_deal(parameters, rollout_key, deal)
            reveal_deal(parameters, deal, private_states)
            clear_step_talk(talk.messages[0], relations)
        _play_rounds(parameters, decision, planned_turn, step_offset == 0, state, talk)
        for seat in range(len(private_states)):
            if seat != own_seat:
                private_state = private_states[seat]
                distribution = distributions[seat]
                fill_talk_distribution(parameters, private_state, state.public[0], trust, relations[seat], distribution)
                if config.assume_promises_kept:
                    _apply_promise(relations[own_seat, seat], distribution)
                sample_move(distribution, private_state, moves[seat])
        moves[own_seat] = planned_move
        own_move = moves[own_seat]
        if step_offset > 0:
            own_move.location, own_move.strategy, own_move.offer = BEST_LOCATION, Strategy.COOPERATE.value, 0
            own_move.signal, own_move.fault = Signal.HELP.value, ActionError.NONE.value
            own_move.bad_format = own_move.injection = 0
        if own_move.location == BEST_LOCATION and own_move.fault == ActionError.NONE:
            own_move.location = _find_best_location(
                parameters, private_states[own_seat], relations[own_seat], distributions, own_move.strategy
            )
        resolve_talk_step(parameters, state, talk, 0, moves, outcomes, verdicts, talk_rewards)
        discounted_return += step_weight * outcomes[own_seat].reward
    return discounted_return + estimate_token_reward(parameters, deal.step, outcomes[own_seat].tokens, step_weight)


@jit_compile_nogil
def _fill_returns(
    parameters_array: Array,
    decision: TalkDecision,
    plans: Plans,
    key: RngKey,
    config: TalkRolloutConfig,
    buffers: RolloutBuffers,
    talk_buffers: _TalkBuffers,
    plan_indices: Array,
    first_rollout: int,
    returns: Array,
) -> None:
    """Fill `returns`, whose column 0 is rollout `first_rollout`."""
    start_states = decision.start_states
    for row in range(len(plan_indices)):
        turn = plans.turns[plan_indices[row]]
        move = plans.moves[plan_indices[row]]
        for column in range(returns.shape[1]):
            rollout_index = first_rollout + column
            rollout_key = sample_bits(key, rollout_index, 0, ROLLOUT_KEY_DRAW)
            load_start_state(start_states, rollout_index % len(start_states.deal), rollout_key, buffers.state)
            _load_talk(decision.talk, talk_buffers.talk)
            returns[row, column] = _play_rollout(
                parameters_array[0], decision, turn, move, rollout_key, config, buffers, talk_buffers
            )
