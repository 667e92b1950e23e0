"""Compares a seat's logged talk turns and forecasts with the planner's."""

import numpy as np
from msgspec import Struct

from replay.playback.decisions import Decision, compute_state_hash
from replay.stats.intervals import compute_array_standard_error
from speedrun.actions.message import Message
from speedrun.engine.state import Array
from speedrun.infra.seeding import derive_seed
from speedrun.planner.choices import convert_to_messages
from speedrun.planner.talk_belief import TalkBelief
from speedrun.planner.talk_search import find_best_choice
from speedrun.planner.talk_values import create_choice_evaluator, forecast_truthfulness, get_planner_config


class TurnRegret(Struct, frozen=True):
    """One logged talk turn, compared with the planner's. Each is followed by its better strategy.

    Attributes:
        round: The talk round, from 1.
        played: The acts of the seat's messages, without their text.
        best: The acts of the planner's messages.
        regret: The estimated value of `best` minus that of `played`. Sampling noise can make it negative.
        standard_error: The standard error of `regret`.
    """

    round: int
    played: list[Message]
    best: list[Message]
    regret: float
    standard_error: float


def compute_turn_regret(decision: Decision, rollout_count: int) -> TurnRegret:
    """Return the regret of the talk turn in `decision`, from rollouts that did not select the best one."""
    belief = decision.belief
    key = derive_seed(compute_state_hash(belief.view, 0), decision.episode, decision.talk_round - 1)
    turns = find_best_choice(belief, 0, key).repeat(2)
    turns[1] = decision.move[0]
    config = get_planner_config(belief, rollout_count)
    evaluator = create_choice_evaluator(belief, 0, derive_seed(key, rollout_count), config)
    best_returns, played_returns = evaluator.compute_returns(turns, range(rollout_count))
    gaps = best_returns - played_returns
    return TurnRegret(
        round=decision.talk_round,
        played=convert_to_messages(turns[1]),
        best=convert_to_messages(turns[0]),
        regret=float(gaps.mean()),
        standard_error=float(compute_array_standard_error(gaps)),
    )


def compare_forecasts(decision: Decision) -> Array:
    """Return a row per speaker with a claim or a promise: the planner's forecast, the seat's, and the label."""
    assert isinstance(decision.belief, TalkBelief)
    assert decision.scored_forecasts is not None
    planner_forecasts = np.array(forecast_truthfulness(decision.belief, 0), float)
    rows = np.column_stack([planner_forecasts, decision.scored_forecasts])
    return np.asarray(rows[~np.isnan(planner_forecasts + rows[:, 2])])
