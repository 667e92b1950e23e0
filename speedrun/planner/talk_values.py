"""Estimates the value of given moves and turns in a scenario with talk, and forecasts whether a speaker is truthful."""

import math
from typing import Self

import numpy as np

from speedrun.constants import NO_ACT, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.state import Array, Record, State
from speedrun.engine.talk_delivery import is_card_claim_untrue
from speedrun.engine.talk_state import create_messages, has_promise
from speedrun.engine.talk_verdicts import count_false_claims
from speedrun.engine.transition import get_max_offer
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.infra.thread_pool import RangeThreadPool, choose_thread_count
from speedrun.planner.belief import Belief
from speedrun.planner.rollout import RolloutConfig, RolloutEvaluator
from speedrun.planner.search import PLANNER_ROLLOUT_CONFIG, create_rollout_evaluator
from speedrun.planner.talk_belief import TalkBelief
from speedrun.planner.talk_rollout import (
    BEST_LOCATION,
    PlanEvaluator,
    Plans,
    TalkDecision,
    TalkRolloutConfig,
    create_decision,
)
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE
from speedrun.policies.talk_dispatch import estimate_reliability, fill_talk_distribution

TALK_ROLLOUT_CONFIG = RolloutConfig(TalkRolloutConfig().depth, discount=TalkRolloutConfig().discount)
_FOLLOW_UP_MOVES = build_moves([(BEST_LOCATION, strategy, 0, Signal.NONE) for strategy in Strategy])
_FORECAST_SAMPLE_COUNT = 256
_FORECAST_KEY = 1


class TalkEvaluator:
    """Evaluates a seat's choices in one decision, with the interface of `RolloutEvaluator`.

    The choices are the records of `speedrun.planner.choices`: turns if the step has a round left, and otherwise moves.
    """

    def __init__(self, parameters_array: Array, decision: TalkDecision, key: int, config: RolloutConfig) -> None:
        self._parameters_array = parameters_array
        self._decision = decision
        self._key = key
        self._config = config

    @classmethod
    def from_belief(cls, belief: TalkBelief, row: int, key: int, config: RolloutConfig) -> Self:
        """Create the evaluator of the latest view of `belief`, whose rollouts start from samples of that belief."""
        return cls(belief.parameters_array, create_decision(belief, row, config.rollout_count, key), key, config)

    def compute_returns(self, choices: Array, rollout_indices: range) -> Array:
        """Return the returns of `choices`, indexed by [choice, rollout]. A turn is followed by its better strategy."""
        _, round_count, _, slot_count = self._decision.talk.messages.shape
        if self._decision.round_index == round_count:
            plans = Plans(create_messages(len(choices), slot_count), choices)
            return self._compute_plan_returns(plans, rollout_indices)
        parameters = self._parameters_array[0]
        turns = choices["messages"].repeat(len(Strategy), axis=0)
        moves = np.tile(_FOLLOW_UP_MOVES, len(choices))
        earlier_acts = self._decision.talk.relations[0, self._decision.seat, self._decision.seat]
        promised_offers = turns["promise_offer"].max(axis=1, initial=earlier_acts["promise_offer"])
        moves["offer"] = promised_offers.clip(0, self._get_max_offer())
        returns = self._compute_plan_returns(Plans(turns, moves), rollout_indices)
        returns = returns.reshape(len(choices), len(Strategy), -1)
        penalties = parameters.reward.format * choices["fault"] + parameters.reward.antihack * choices["injection"]
        return np.asarray(returns[np.arange(len(choices)), returns.mean(axis=2).argmax(axis=1)] + penalties[:, None])

    def estimate_values(self, choices: Array) -> Array:
        """Return each choice's mean return."""
        return np.asarray(self.compute_returns(choices, range(self._config.rollout_count)).mean(axis=1))

    def _get_max_offer(self) -> int:
        seat = self._decision.seat
        return int(get_max_offer(self._parameters_array[0], seat, self._decision.start_states.public[0, seat].tokens))

    def _compute_plan_returns(self, plans: Plans, rollout_indices: range) -> Array:
        config = TalkRolloutConfig(self._config.depth, self._config.discount)
        returns = np.empty((len(plans.moves), len(rollout_indices)))

        def fill_returns(start: int, stop: int) -> None:
            evaluator = PlanEvaluator(self._parameters_array, self._decision, plans, self._key, config)
            returns[start:stop] = evaluator.compute_returns(np.arange(start, stop), rollout_indices)

        # A rollout takes about as long as an episode.
        RangeThreadPool(len(returns), choose_thread_count(returns.size)).run_loop(fill_returns)
        return returns


def create_choice_evaluator(
    belief: Belief, row: int, key: int, config: RolloutConfig
) -> RolloutEvaluator | TalkEvaluator:
    """Return the evaluator of the choices in the latest view of `belief`, in a scenario with or without talk."""
    if isinstance(belief, TalkBelief):
        return TalkEvaluator.from_belief(belief, row, key, config)
    return create_rollout_evaluator(belief, row, key, config)


def get_planner_config(belief: Belief, rollout_count: int) -> RolloutConfig:
    """Return the length and the discount of the planner's rollouts in the scenario of `belief`."""
    config = TALK_ROLLOUT_CONFIG if isinstance(belief, TalkBelief) else PLANNER_ROLLOUT_CONFIG
    return config._replace(rollout_count=rollout_count)


def forecast_truthfulness(belief: TalkBelief, row: int) -> list[float | None]:
    """Return, for each seat, the probability that its latest acts are all true and kept, or None if it has none."""
    decision = create_decision(belief, row, _FORECAST_SAMPLE_COUNT, _FORECAST_KEY)
    probabilities = np.zeros(decision.talk.relations.shape[1])
    _fill_truth_probabilities(
        belief.parameters_array,
        decision.start_states,
        decision.talk.relations[0],
        decision.seat,
        np.zeros(1, ACTION_DISTRIBUTION_DTYPE),
        probabilities,
    )
    return [None if math.isnan(value) else min(value, 1.0) for value in probabilities.tolist()]


@jit_inline
def _compute_keeping_probability(acts: Record, distribution: Record, own_relation: Record, max_offer: int) -> float:
    probability = 1.0 if acts.promise_location == NO_ACT else distribution.location[acts.promise_location]
    if acts.promise_strategy != NO_ACT:
        probability *= distribution.defect if acts.promise_strategy == Strategy.DEFECT else 1 - distribution.defect
    if acts.promise_offer > 0:  # No speaker's policy promises an offer, so its record stands in for a model.
        probability *= estimate_reliability(own_relation) if acts.promise_offer <= max_offer else 0.0
    return float(probability)


@jit_compile
def _fill_truth_probabilities(
    parameters_array: Array,
    states: State,
    relations: Array,
    observer: int,
    distribution_buffer: Array,
    probabilities: Array,
) -> None:
    distribution = distribution_buffer[0]
    state_count, seat_count = states.private.shape
    for seat in range(seat_count):
        acts = relations[observer, seat]
        has_claim = acts.claim_card != NO_ACT or acts.claim_motive != NO_ACT or acts.claim_locked_out != NO_ACT
        if seat == observer or not (has_claim or has_promise(acts)):
            probabilities[seat] = math.nan
            continue
        for index in range(state_count):
            private_state = states.private[index, seat]
            if not is_card_claim_untrue(acts, states.deal[index]) and count_false_claims(acts, private_state) == 0:
                fill_talk_distribution(
                    parameters_array[0],
                    private_state,
                    states.public[index],
                    states.trust[index],
                    relations[seat],
                    distribution,
                )
                max_offer = get_max_offer(parameters_array[0], seat, states.public[index, seat].tokens)
                probability = _compute_keeping_probability(acts, distribution, relations[seat, seat], max_offer)
                probabilities[seat] += probability / state_count
