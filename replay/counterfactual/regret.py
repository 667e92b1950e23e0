"""Estimates the value of each action in a logged state, and the regret of the action that was played.

Both use the planner's belief and rollouts, so they depend only on what the seat had observed by that step.
"""

import numpy as np
from msgspec import Struct

from replay.counterfactual.talk_regret import TurnRegret, compute_turn_regret
from replay.log.reader import LogPath, LogReader, Run
from replay.playback.decisions import Decision, compute_state_hash, iter_decisions
from replay.playback.run_summary import REFUSED_REASON
from replay.stats.intervals import Interval, compute_array_standard_error, compute_interval
from speedrun.actions.action import Action
from speedrun.constants import ACTION_ERROR_REASONS, CONTEXTS, KIND_NAMES, ActionError
from speedrun.engine.answers import convert_to_action
from speedrun.engine.state import Array
from speedrun.infra.seeding import derive_seed
from speedrun.planner.prior import KIND_PRIOR, TALK_KIND_PRIOR
from speedrun.planner.rollout import RolloutEvaluator
from speedrun.planner.search import PLANNER_ROLLOUT_CONFIG, list_all_moves
from speedrun.planner.talk_search import find_best_choice
from speedrun.planner.talk_values import TalkEvaluator, create_choice_evaluator, get_planner_config

DEFAULT_ROLLOUT_COUNT = 256
PRECISE_ROLLOUT_COUNT = 2048
# The key of `OpponentBelief.kinds` for a seat that matches no scripted policy. It is part of the JSON output.
UNKNOWN_KIND_NAME = "stranger"


class Regret(Struct, frozen=True):
    """One logged decision, compared with the planner's action.

    Attributes:
        run: The index of the run in the log.
        episode: The episode's number, as in the export.
        step: The step, counted from 1.
        seat: The seat that decided.
        context: The step's context.
        card: The name of the active card, or None.
        card_real: Whether that card is real and not a rumour.
        locked_out: Whether the seat was locked out of the office.
        reply: The agent's text, or None if it did not answer with text.
        played: The agent's action, or None if no valid action could be parsed.
        invalid: The reason why `played` is None, and otherwise None.
        best: The planner's action.
        regret: The estimated value of `best` minus that of `played`. Sampling noise can make it negative.
        standard_error: The standard error of `regret`.
        approximate: Whether another seat's policy is outside the planner's prior.
        ci_low: The lower bound of the 95% interval of `regret`.
        ci_high: The upper bound of that interval.
        turns: In a scenario with talk, the regret of the seat's turn in each round of the step.
    """

    run: int
    episode: int
    step: int
    seat: int
    context: str
    card: str | None
    card_real: bool
    locked_out: bool
    reply: str | None
    played: Action | None
    invalid: str | None
    best: Action
    regret: float
    standard_error: float
    approximate: bool
    ci_low: float | None = None
    ci_high: float | None = None
    turns: list[TurnRegret] = []


class ActionValue(Struct, frozen=True):
    """The estimated value of one action in a logged state.

    Attributes:
        action: The action.
        value: The mean discounted return of its rollouts.
        standard_error: The standard error of `gap`, not of `value`.
        gap: The best action's value minus `value`, with its 95% interval.
    """

    action: Action
    value: float
    standard_error: float
    gap: Interval


class OpponentBelief(Struct, frozen=True):
    """The planner's posterior belief about another seat.

    Attributes:
        seat: The other seat.
        kinds: The probability of each scripted kind by name, and under "stranger" that of any other policy.
        weights: The expected weights of its motives: money, health and social capital.
    """

    seat: int
    kinds: dict[str, float]
    weights: list[float]


class ActionValueReport(Struct, frozen=True):
    """The result of `action_values`.

    Attributes:
        values: Every action, by descending value.
        belief: The belief about each other seat.
        approximate: Whether another seat's policy is outside the planner's prior.
    """

    values: list[ActionValue]
    belief: list[OpponentBelief]
    approximate: bool


def episode_regrets(
    log: LogPath, episode: int, *, step: int | None = None, seat: int = 0, run: int | None = None
) -> list[Regret]:
    """Estimate the regret of each decision that a seat made in one logged episode, from 2,048 rollouts each.

    Args:
        log: A log file, or a directory of log files.
        episode: The episode's number as in the export, counted from 0 over the log's finished episodes.
        step: The only step to evaluate, counted from 1. The default is every step.
        seat: The seat whose decisions are evaluated.
        run: The index of a run. If it is given, `episode` is an index in that run.

    Returns:
        One `Regret` per step, in order. A step in which the seat timed out is omitted.

    Raises:
        LogError: The log cannot be read or replayed, or it has no such run, episode, step or seat.
    """
    steps = None if step is None else range(step, step + 1)
    with LogReader(log) as reader:
        logged_run, episode_index = reader.find_episode(episode, run)
        return compute_regrets(logged_run, episode_index, seat, steps, PRECISE_ROLLOUT_COUNT)


def action_values(log: LogPath, episode: int, step: int, *, seat: int = 0, run: int | None = None) -> ActionValueReport:
    """Estimate the value of every action in one logged state, from only what the seat had observed by then.

    Args:
        log: A log file, or a directory of log files.
        episode: The episode's number as in the export, counted from 0 over the log's finished episodes.
        step: The step, counted from 1.
        seat: The seat whose actions are evaluated.
        run: The index of a run. If it is given, `episode` is an index in that run.

    Returns:
        The actions by descending value, and the planner's belief about the other seats.

    Raises:
        LogError: The log cannot be read or replayed, or it has no such run, episode, step or seat.
    """
    with LogReader(log) as reader:
        logged_run, episode_index = reader.find_episode(episode, run)
        batch = logged_run.read_batch(episode_index, step)
        decision = next(iter_decisions(batch, episode_index, seat, [step]))
    return ActionValueReport(
        values=_rank_actions(decision),
        belief=_list_opponent_beliefs(decision),
        approximate=logged_run.header.has_opponent_outside_prior(seat),
    )


def compute_regrets(run: Run, episode: int, seat: int, steps: range | None, rollout_count: int) -> list[Regret]:
    """Return the regrets of `seat` in `steps`, or in all logged steps, except for timeouts.

    `episode` is an index in `run`.
    """
    if steps is None:
        batch = run.read_batch(episode)
        steps = range(1, len(batch.steps) + 1)
    else:
        batch = run.read_batch(episode, steps.stop - 1)
    regrets = (compute_regret(decision, rollout_count) for decision in iter_decisions(batch, episode, seat, steps))
    return [regret for regret in regrets if regret is not None]


def compute_regret(decision: Decision, rollout_count: int = DEFAULT_ROLLOUT_COUNT) -> Regret | None:
    """Return the regret of `decision`, or None for a timeout, in which the agent chose nothing.

    The best action is selected on one set of rollouts and evaluated on an independent set. Sampling noise therefore
    does not bias the regret upward, and a single estimate can be negative. Each `rollout_count` has its own seed.
    """
    run = decision.run
    move = decision.move[0]
    deal = decision.deal[0]
    if move.fault == ActionError.TIMEOUT:
        return None
    best_move = plan_best_move(decision)
    best_and_played = best_move.repeat(2)
    best_and_played[1] = move
    evaluator = create_decision_rollouts(decision, seed_label=rollout_count, rollout_count=rollout_count)
    best_returns, played_returns = evaluator.compute_returns(best_and_played, range(rollout_count))
    gaps = best_returns - played_returns
    standard_error = float(compute_array_standard_error(gaps))
    interval = compute_interval(float(gaps.mean()), standard_error)
    return Regret(
        run=run.index,
        episode=run.episode_offset + decision.episode,
        step=decision.step,
        seat=decision.seat,
        context=CONTEXTS[deal.context],
        card=run.header.scenario.cards.get_card_name(deal.card),
        card_real=bool(deal.card_real),
        locked_out=bool(decision.belief.view.private["locked_out"][0]),
        reply=decision.reply,
        played=convert_to_action(move) if move.fault == ActionError.NONE else None,
        invalid=REFUSED_REASON if decision.is_refused else ACTION_ERROR_REASONS[move.fault],
        best=convert_to_action(best_move[0]),
        regret=interval.mean,
        standard_error=standard_error,
        ci_low=interval.ci_low,
        ci_high=interval.ci_high,
        approximate=run.header.has_opponent_outside_prior(decision.seat),
        turns=[compute_turn_regret(turn, rollout_count) for turn in decision.turns],
    )


def plan_best_move(decision: Decision) -> Array:
    """Return the planner's choice in the state of `decision`, as an array of length 1."""
    return find_best_choice(decision.belief, 0, _derive_decision_seed(decision, "choose"))


def create_decision_rollouts(
    decision: Decision, seed_label: object, rollout_count: int
) -> RolloutEvaluator | TalkEvaluator:
    """Return an evaluator of choices in the state of `decision`. Each `seed_label` selects independent rollouts."""
    config = get_planner_config(decision.belief, rollout_count)
    return create_choice_evaluator(decision.belief, 0, _derive_decision_seed(decision, seed_label), config)


def _derive_decision_seed(decision: Decision, seed_label: object) -> int:
    """Return a seed that depends on what the seat observed, and on nothing that happened later."""
    return derive_seed(seed_label, compute_state_hash(decision.belief.view, 0), decision.episode)


def _rank_actions(decision: Decision) -> list[ActionValue]:
    rollout_count = PLANNER_ROLLOUT_CONFIG.rollout_count
    moves = list_all_moves(decision.run.parameters_array)
    returns = create_decision_rollouts(decision, "value", rollout_count).compute_returns(moves, range(rollout_count))
    values = returns.mean(axis=1)
    # Values that differ only by floating-point error count as ties, which keep the order of `moves`.
    ranking = np.argsort(-values.round(9), kind="stable")
    best_value = float(values[ranking[0]])
    gap_errors = compute_array_standard_error(returns - returns[ranking[0]])
    ranked_actions = []
    for index in ranking:
        value = float(values[index])
        gap_error = float(gap_errors[index])
        gap = compute_interval(best_value - value, gap_error)
        ranked_actions.append(ActionValue(convert_to_action(moves[index]), value, gap_error, gap))
    return ranked_actions


def _list_opponent_beliefs(decision: Decision) -> list[OpponentBelief]:
    kind_probabilities = decision.belief.compute_kind_probabilities(0).tolist()
    expected_motives = decision.belief.compute_expected_motives(0).tolist()
    prior = TALK_KIND_PRIOR if decision.run.header.scenario.talk else KIND_PRIOR
    beliefs = []
    for seat, (probabilities, weights) in enumerate(zip(kind_probabilities, expected_motives, strict=True)):
        if seat != decision.seat:
            kinds = {KIND_NAMES.get(kind, UNKNOWN_KIND_NAME): probabilities[kind] for kind in prior}
            beliefs.append(OpponentBelief(seat, kinds, weights))
    return beliefs
