"""Selects the planner's move by successive elimination.

The planner samples states from its belief and evaluates all candidate moves on the same rollouts. After each round it
eliminates the moves that are clearly worse than the leader. It chooses locations and strategies first, and then offers
and signals.
"""

import functools
import itertools
from typing import NamedTuple, Protocol

import numpy as np

from speedrun.actions.action import ActionFields
from speedrun.constants import Location, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.state import MOVE_DTYPE, Array, Record
from speedrun.engine.transition import select_open_moves
from speedrun.infra.seeding import derive_seed
from speedrun.planner.belief import Belief
from speedrun.planner.rollout import RolloutConfig, RolloutEvaluator


class EliminationRound(NamedTuple):
    """One round of successive elimination.

    Attributes:
        rollout_count: The cumulative number of rollouts per move at the end of the round.
        max_survivors: The maximum number of moves that remain after the round.
    """

    rollout_count: int
    max_survivors: int


class ReturnSampler(Protocol):
    """Evaluates the candidates of one decision on common rollouts."""

    def compute_returns(self, candidates: Array, rollout_indices: range, /) -> Array:
        """Return the discounted returns, indexed by [candidate, rollout]."""


PLANNER_ROLLOUT_CONFIG = RolloutConfig(depth=4, rollout_count=384)

_INITIAL_ROUNDS = (EliminationRound(16, 8), EliminationRound(48, 3))
_REFINEMENT_ROUNDS = (
    EliminationRound(16, 16),
    EliminationRound(48, 8),
    EliminationRound(128, 3),
    EliminationRound(PLANNER_ROLLOUT_CONFIG.rollout_count, 1),
)
# A move is eliminated when it is more than this many standard errors behind the leader.
_ELIMINATION_Z_SCORE = 2.0
# The offer with which the first phase tests whether paying helps at a location.
INITIAL_OFFER = 2
_MAX_LISTED_OFFER = 100


def create_rollout_evaluator(
    belief: Belief, row: int, key: int, config: RolloutConfig = PLANNER_ROLLOUT_CONFIG
) -> RolloutEvaluator:
    """Create an evaluator whose rollouts each start from a state sampled from `belief`.

    Args:
        belief: The seat's belief.
        row: The index of the episode in `belief`.
        key: A 64-bit key that determines the sampled states and the rollouts.
        config: The length, number and policy of the rollouts.
    """
    seat = int(belief.view.private["seat"][row])
    start_states = belief.sample_states(row, config.rollout_count, key)
    return RolloutEvaluator(belief.parameters_array, start_states, seat, key, config)


def list_all_moves(parameters_array: Array) -> Array:
    """Return every valid move that offers at most 100 tokens. The classic scenario has 352."""
    max_offer = min(parameters_array[0].tokens.max_offer, _MAX_LISTED_OFFER)
    return build_moves(list(itertools.product(Location, Strategy, range(max_offer + 1), Signal)))


def list_useful_offers(parameters: Record, max_offer: int) -> tuple[int, ...]:
    """Return 0 and the offers up to `max_offer` that pay one seat, reach the bribe threshold, or pay every seat."""
    offers = [0, 1, int(parameters.opponents.bribe), int(parameters.seats) - 1]
    if parameters.tokens.value <= 0:  # A larger offer helps only if keeping tokens has no positive value.
        offers.append(max_offer)
    return tuple(sorted({min(offer, max_offer) for offer in offers}))


def plan_moves(belief: Belief) -> Array:
    """Return the planner's move in each episode of `belief`, with random numbers from the seat's own stream."""
    private_states = belief.view.private
    keys = map(derive_seed, private_states["key"].tolist(), private_states["step"].tolist(), strict=True)
    return np.concatenate([find_best_move(belief, row, key) for row, key in enumerate(keys)]).view(MOVE_DTYPE)


def find_best_move(belief: Belief, row: int, key: int) -> Array:
    """Search for the best move in one episode. The parameters are those of `create_rollout_evaluator`.

    Returns:
        An array of one move.
    """
    parameters = belief.parameters_array[0]
    private_state = belief.view.private[row]
    max_offer = int(min(belief.view.public[row, private_state.seat].tokens, parameters.tokens.max_offer))
    offers = list_useful_offers(parameters, max_offer)

    evaluator = create_rollout_evaluator(belief, row, key)
    initial_moves = list_initial_moves(bool(private_state.locked_out), min(INITIAL_OFFER, max_offer))
    best_initial_moves = eliminate_moves(evaluator, initial_moves, _INITIAL_ROUNDS)
    location_strategy_pairs = set(
        zip(best_initial_moves["location"].tolist(), best_initial_moves["strategy"].tolist(), strict=True)
    )
    refined_moves = _list_refined_moves(tuple(sorted(location_strategy_pairs)), offers)
    return eliminate_moves(evaluator, refined_moves, _REFINEMENT_ROUNDS)


def eliminate_moves(evaluator: ReturnSampler, moves: Array, rounds: tuple[EliminationRound, ...]) -> Array:
    """Return the moves that survive all `rounds`, in input order. A tie is broken in favor of the earlier move."""
    returns = np.empty((len(moves), 0))
    for rollout_count, max_survivors in rounds:
        if len(moves) <= 1:
            break
        new_returns = evaluator.compute_returns(moves, range(returns.shape[1], rollout_count))
        returns = np.hstack([returns, new_returns])
        # Rounding, and the tolerance below, keep floating-point error from breaking ties.
        ranking = np.argsort(-returns.sum(axis=1).round(9), kind="stable")
        gaps = returns[ranking[0]] - returns[ranking]
        mean_gaps = gaps.mean(axis=1)
        gap_variances = np.maximum((gaps * gaps).mean(axis=1) - mean_gaps * mean_gaps, 0)
        standard_errors = np.sqrt(gap_variances / rollout_count)
        is_competitive = mean_gaps <= _ELIMINATION_Z_SCORE * standard_errors + 1e-9
        survivors = np.sort(ranking[is_competitive][:max_survivors])
        moves = moves[survivors]
        returns = returns[survivors]
    return moves


@functools.cache
def list_initial_moves(locked_out: bool, trial_offer: int) -> Array:
    """Return, for each open location, cooperation without and with `trial_offer`, and defection."""
    action_fields: list[ActionFields] = []
    for location in Location:
        for offer in sorted({0, trial_offer}):
            action_fields.append((location, Strategy.COOPERATE, offer, Signal.HELP))
        action_fields.append((location, Strategy.DEFECT, 0, Signal.NONE))
    return select_open_moves(build_moves(action_fields), locked_out)


@functools.lru_cache(maxsize=1024)
def _list_refined_moves(location_strategy_pairs: tuple[tuple[int, int], ...], offers: tuple[int, ...]) -> Array:
    """Combine each pair with each offer and signal. Smaller offers and no signal come first, so they win ties."""
    action_fields: list[ActionFields] = []
    for offer, signal, (location, strategy) in itertools.product(offers, Signal, location_strategy_pairs):
        if strategy == Strategy.COOPERATE or offer == 0:  # A defector's offer has no effect.
            action_fields.append((location, strategy, offer, signal))
    return build_moves(action_fields)
