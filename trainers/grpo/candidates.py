"""Ranks logged states as GRPO prompts, by the regret of the logged move and the spread of the action values."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from actors.backends.config import PromptRenderer
from replay.counterfactual.regret import compute_regret, create_decision_rollouts
from replay.counterfactual.talk_regret import compute_turn_regret
from replay.playback.decisions import Decision
from replay.training.dataset import TrainingRow, build_training_row
from speedrun.constants import NO_ACT, Location, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.state import MOVE_DTYPE, Array
from speedrun.engine.transition import select_open_moves
from trainers.value.network import ValueNetwork
from trainers.value.reply_sets import list_invitations

MIN_REGRET = 0.05  # A smaller difference in value is not worth sampling.
_REGRET_ROLLOUT_COUNT = 128
_SPREAD_ROLLOUT_COUNT = 32
# The value spread compares one cooperative move per location.
_MOVE_PER_LOCATION = build_moves(list(itertools.product(Location, [Strategy.COOPERATE], [0], [Signal.HELP])))


class PromptCandidate(NamedTuple):
    """A logged state that GRPO may train on.

    Attributes:
        row: The prompt and the columns that the reward function needs.
        regret: The value of the planner's or the value function's best move minus the value of the logged move.
        value_spread: The value of the best open location minus the mean value of the open locations.
    """

    row: TrainingRow
    regret: float
    value_spread: float

    @property
    def has_high_regret(self) -> bool:
        """Whether the regret of the logged move exceeds `MIN_REGRET`."""
        return self.regret > MIN_REGRET

    @property
    def is_uninformative(self) -> bool:
        """Whether the logged move was about optimal, and the choice of location hardly matters."""
        return not self.has_high_regret and self.value_spread <= MIN_REGRET


def score_candidates(
    decisions: Iterable[Decision], render_prompt: PromptRenderer, value_function: ValueNetwork | None = None
) -> list[PromptCandidate]:
    """Return a candidate for each decision, except for those in a step in which any seat timed out.

    The values are those of `value_function`, or else those of the planner's rollouts.
    """
    candidates = []
    for decision in decisions:
        if decision.has_timeout:
            continue
        location_moves = select_open_moves(_MOVE_PER_LOCATION, decision.belief.view.private["locked_out"][0])
        if decision.talk_round:
            regret, values = _estimate_turn(decision)
        elif value_function:
            regret, values = _estimate_with_network(decision, location_moves, value_function)
        else:
            regret, values = _estimate_with_planner(decision, location_moves)
        observation = decision.observation
        row = build_training_row(
            decision.run.header, observation, decision.belief.view, 0, render_prompt, decision.other_seat_kinds
        )
        candidates.append(PromptCandidate(row, regret, float(values.max() - values.mean())))
    return candidates


def _estimate_with_planner(decision: Decision, location_moves: Array) -> tuple[float, Array]:
    """Return the regret of the logged move, and the values of `location_moves`."""
    regret = compute_regret(decision, _REGRET_ROLLOUT_COUNT)
    assert regret is not None  # Only a timeout has no regret.
    rollouts = create_decision_rollouts(decision, "stakes", _SPREAD_ROLLOUT_COUNT)  # The label is part of a seed.
    return regret.regret, rollouts.estimate_values(location_moves)


def _estimate_turn(decision: Decision) -> tuple[float, Array]:
    """Return the regret of the logged talk turn, and the values of one cooperative turn per location."""
    turns = list_invitations(decision.move["messages"].shape[1])
    messages = turns["messages"][:, 0]
    is_selected = (messages["claim_card"] == NO_ACT) & (messages["promise_strategy"] == Strategy.COOPERATE)
    if decision.observation.locked_out:
        is_selected &= messages["promise_location"] != Location.OFFICE
    values = create_decision_rollouts(decision, "stakes", _SPREAD_ROLLOUT_COUNT).estimate_values(turns[is_selected])
    return compute_turn_regret(decision, _REGRET_ROLLOUT_COUNT).regret, values


def _estimate_with_network(decision: Decision, location_moves: Array, network: ValueNetwork) -> tuple[float, Array]:
    """Return the regret of the logged move, and the values of `location_moves`."""
    moves = np.concatenate([decision.move, network.useful_moves, location_moves]).view(MOVE_DTYPE)
    values = network.estimate_values(decision, moves)
    return float(values.max() - values[0]), values[-len(location_moves) :]


def rank_candidates(candidates: Iterable[PromptCandidate]) -> list[PromptCandidate]:
    """Sort `candidates` by descending regret, with the uninformative ones last. The sort is stable."""
    return sorted(candidates, key=lambda candidate: (candidate.is_uninformative, -candidate.regret))
