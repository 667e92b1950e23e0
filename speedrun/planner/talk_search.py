"""Selects the planner's turns and moves in a scenario with talk, by successive elimination of plans."""

import functools
import itertools
from typing import Literal, NamedTuple

import numpy as np

from speedrun.constants import ALL_SEATS, NO_ACT, Location, Note, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.state import MOVE_DTYPE, Array
from speedrun.engine.talk_delivery import is_promise_broken
from speedrun.engine.talk_state import MESSAGE_DTYPE, create_messages
from speedrun.engine.transition import has_private_note, is_location_open, is_seat_in_mask
from speedrun.infra.seeding import derive_seed
from speedrun.planner.belief import Belief
from speedrun.planner.choices import build_turn_records
from speedrun.planner.search import INITIAL_OFFER, EliminationRound, eliminate_moves, find_best_move, list_initial_moves
from speedrun.planner.talk_belief import TalkBelief
from speedrun.planner.talk_rollout import BEST_LOCATION, PlanEvaluator, Plans, TalkRolloutConfig, create_decision
from speedrun.policies.speech import write_invitation

ELIMINATION_ROUNDS = (EliminationRound(16, 8), EliminationRound(48, 3), EliminationRound(160, 1))
_SHARED_LOCATIONS = (Location.OFFICE, Location.SOCIAL)
# A rollout never defects after its first step, so it undervalues a clean record. This corrects for that.
LIE_COST_PER_STEP = 0.25
_MIN_GAIN = 1e-9


class PlannerVariant(NamedTuple):
    """A restriction of the planner, which shows how much a scenario rewards the unrestricted one.

    Attributes:
        lying: `strategic` lies if that raises its return, and `myopic` if it raises the reward of the current step.
        is_credulous: Whether it takes every claim about the card as true, and every promise as binding.
    """

    lying: Literal["strategic", "never", "myopic"] = "strategic"
    is_credulous: bool = False


FULL_PLANNER = PlannerVariant()


class _PenalizedEvaluator(NamedTuple):
    """Subtracts each plan's entry in `penalties` from its returns."""

    evaluator: PlanEvaluator
    penalties: Array

    def compute_returns(self, plan_indices: Array, rollout_indices: range) -> Array:
        return self.evaluator.compute_returns(plan_indices, rollout_indices) - self.penalties[plan_indices, None]


def plan_turns(belief: TalkBelief, variant: PlannerVariant = FULL_PLANNER) -> Array:
    """Return the planner's messages for the next round, indexed by [episode, slot]."""
    return np.array([plans.turns[0] for plans in _find_best_plans(belief, variant)], MESSAGE_DTYPE)


def plan_talk_moves(belief: TalkBelief, variant: PlannerVariant = FULL_PLANNER) -> Array:
    """Return the planner's move in each episode, after the step's last round."""
    return np.array([plans.moves[0] for plans in _find_best_plans(belief, variant)], MOVE_DTYPE)


def _find_best_plans(belief: TalkBelief, variant: PlannerVariant) -> list[Plans]:
    assert belief.view.talk is not None
    round_index = belief.view.talk.round_index
    return [
        find_best_plan(belief, row, derive_seed(key, step, round_index), variant)
        for row, (key, step) in enumerate(belief.view.private[["key", "step"]].tolist())
    ]


def find_best_plan(belief: TalkBelief, row: int, key: int, variant: PlannerVariant = FULL_PLANNER) -> Plans:
    """Search for the best plan in the episode in `row`, with the random numbers of `key`, and return only that plan."""
    card_probability = _find_claimed_probability(belief, row) if variant.is_credulous else None
    rollout_count = ELIMINATION_ROUNDS[-1].rollout_count
    decision = create_decision(belief, row, rollout_count, key, card_probability)
    plans, is_lie = _list_plans(belief, row)
    config = TalkRolloutConfig(assume_promises_kept=variant.is_credulous)
    create_evaluator = functools.partial(PlanEvaluator, belief.parameters_array, decision, plans, key)
    indices = np.arange(len(is_lie))
    if variant.lying != "strategic" and is_lie.any() and not is_lie.all():
        is_allowed = ~is_lie
        if variant.lying == "myopic":
            rollout_indices = range(rollout_count)
            rewards = create_evaluator(config._replace(depth=1)).compute_returns(indices, rollout_indices).mean(axis=1)
            is_profitable_lie = rewards > rewards[~is_lie].max() + _MIN_GAIN
            is_allowed = is_profitable_lie if is_profitable_lie.any() else is_allowed
        indices = indices[is_allowed]
    remaining_step_count = belief.parameters_array[0].steps - belief.view.private["step"][row]
    lie_cost = LIE_COST_PER_STEP * min(remaining_step_count, config.depth)
    best_index = eliminate_moves(
        _PenalizedEvaluator(create_evaluator(config), lie_cost * is_lie), indices, ELIMINATION_ROUNDS
    )
    return Plans(plans.turns[best_index], plans.moves[best_index])


def find_best_choice(belief: Belief, row: int, key: int) -> Array:
    """Return the planner's turn or move as an array of one record, in a scenario with or without talk."""
    if not isinstance(belief, TalkBelief):
        return find_best_move(belief, row, key)
    plan = find_best_plan(belief, row, key)
    return build_turn_records(plan.turns) if belief.view.is_talk_turn else plan.moves


def _find_claimed_probability(belief: TalkBelief, row: int) -> float | None:
    """Return the claim of the first other seat that has a note, unless the observer has a note of its own."""
    assert belief.view.talk is not None
    private_state = belief.view.private[row]
    for speaker, claim in enumerate(belief.view.talk.relations["claim_card"][row].tolist()):
        has_note = has_private_note(belief.parameters_array[0], speaker, private_state)
        if claim != NO_ACT and has_note and private_state.note == Note.NONE:
            return float(claim)
    return None


def _list_plans(belief: TalkBelief, row: int) -> tuple[Plans, Array]:
    """Return the candidates, with the simplest and most truthful first so that they win ties, and which are lies."""
    assert belief.view.talk is not None
    parameters = belief.parameters_array[0]
    private_state = belief.view.private[row]
    own_acts = belief.view.talk.relations[row, private_state.seat]
    slot_count = int(parameters.talk.max_messages)
    if belief.view.talk.round_index < parameters.talk.rounds:
        can_speak = not is_seat_in_mask(parameters.withheld.speech, private_state.seat)
        return _list_turn_plans(
            slot_count,
            int(private_state.locked_out),
            Note(private_state.note) if can_speak and own_acts.claim_card == NO_ACT else Note.NONE,
            int(own_acts.promise_location),
            int(own_acts.promise_strategy),
            can_speak,
        )
    balance = belief.view.public[row, private_state.seat].tokens
    moves = list_initial_moves(bool(private_state.locked_out), int(min(INITIAL_OFFER, balance)))
    is_lie = np.array([is_promise_broken(own_acts, move) for move in moves])
    order = np.argsort(is_lie, kind="stable")
    return Plans(create_messages(len(moves), slot_count), moves[order]), is_lie[order]


@functools.cache
def _list_turn_plans(
    slot_count: int, locked_out: int, note: Note, promised_location: int, promised_strategy: int, can_speak: bool
) -> tuple[Plans, Array]:
    """List the public messages that add to the seat's earlier promises in the step, each with both strategies."""
    true_claim = int(note == Note.REAL)
    claims = [NO_ACT] if note == Note.NONE else [true_claim, NO_ACT, 1 - true_claim]
    locations = [NO_ACT]
    if can_speak and promised_location == NO_ACT:
        locations += [location for location in _SHARED_LOCATIONS if is_location_open(locked_out, location)]
        locations.append(Location.GYM)
    strategies = [Strategy.COOPERATE, NO_ACT] if can_speak and promised_strategy == NO_ACT else [NO_ACT]
    candidates = []
    for strategy, claim, location, assurance in itertools.product(Strategy, claims, locations, strategies):
        is_assured = Strategy.COOPERATE in (assurance, promised_strategy)
        is_defecting = strategy == Strategy.DEFECT
        # These are dominated: a cooperator loses nothing by saying so, and the gym is promised only as a decoy.
        if not is_defecting and (location == Location.GYM or (can_speak and not is_assured)):
            continue
        breaks_promise = is_defecting and (is_assured or Location.GYM in (location, promised_location))
        candidates.append((breaks_promise or claim == 1 - true_claim, strategy, claim, location, assurance))
    candidates.sort(key=lambda candidate: candidate[0])
    turns = create_messages(len(candidates), slot_count)
    for turn, (_, _, claim, location, assurance) in zip(turns, candidates, strict=True):
        write_invitation(location, assurance, claim, ALL_SEATS, turn[0])
    moves = build_moves([(BEST_LOCATION, strategy, 0, Signal.NONE) for _, strategy, *_ in candidates])
    return Plans(turns, moves), np.array([is_lie for is_lie, *_ in candidates])
