"""Implements the GRPO reward, which replays the log to a training row's state and plays each completion there."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, Self, get_args

import numpy as np

from replay.errors import LogError
from replay.log.reader import Batch, LogPath, LogReader, Run
from replay.playback.decisions import Decision, iter_decisions
from replay.training.agent_rollout import AgentRollouts, AgentsByName, resolve_rollout_agents, run_agent_rollouts
from replay.training.completions import Messages, read_completions
from replay.training.logged_state import LoggedState, StateReference, group_by_state, replay_to_state
from replay.training.reward_terms import RewardTerm, compute_term_rewards, load_terms
from speedrun.agents.interface import Agent
from speedrun.constants import REWARD_COMPONENTS
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array
from speedrun.engine.talk_batch import TalkEpisodeBatch
from speedrun.engine.turns import decode_forecasts
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import format_suggestion, validate_integer
from speedrun.planner.choices import decode_choices
from speedrun.planner.rollout import RolloutConfig, RolloutEvaluator
from speedrun.planner.talk_rollout import TalkDecision
from speedrun.planner.talk_values import TALK_ROLLOUT_CONFIG, TalkEvaluator

RewardMode = Literal["lookahead", "step"]


class ValueFunction(Protocol):
    """Values a seat's moves, for example with a learned model of the return."""

    def estimate_values(self, decision: Decision, moves: Array) -> Array:
        """Return the expected return of each of `moves` in the state of `decision`, including its penalties.

        If `decision` is a talk turn, `moves` holds turns.
        """


class _StepResults(NamedTuple):
    """The results of candidate moves against the other seats' logged moves.

    Attributes:
        outcomes: The seat's outcome for each move.
        rewards: The step's reward for each move, without any reward for forecasts.
        forecast_rewards: What the forecast that accompanies each move earns.
    """

    outcomes: Array
    rewards: Array
    forecast_rewards: Array | float = 0.0


class ReplayReward:
    """A reward function for TRL's `GRPOTrainer` that scores completions for the rows of `training_rows`.

    A row always gets the same rewards, and all its completions share the same random draws. An instance can be copied
    and pickled, and it sees episodes that are appended to the log later.

    A talk turn is scored by rollouts from the state after its acts are delivered. In the mode "step", these end with
    the row's step.

    Args:
        log: The log file, or directory of log files, that the rows come from.
        mode: "lookahead" scores the expected discounted reward of `depth` steps plus the value of the remaining game
            tokens. "step" scores only the row's step, against the other seats' logged moves.
        depth: The number of steps in a lookahead rollout, including the row's step. The default is 4, or 14 in a
            scenario with talk, where a lie costs reputation for many steps.
        futures: The number of lookahead rollouts per completion.
        discount: The discount factor per step, from 0 to 1. The default is 0.95, or 1 in a scenario with talk.
        players: The unscripted agents that played in the log, keyed by their name there or by the revision of their
            weights. They act in the rollouts of rows that have an unscripted opponent, in place of the fallback
            policy. Each must be synchronous and stateless.
        played_futures: The number of rollouts per completion when `players` act.
        value_function: Values the completions in place of the lookahead rollouts, except in rows where `players` act.
            `depth`, `futures` and `discount` do not affect it.
        terms: Functions of an observation and a `ScoredReply`, or their names as `file.py:name`. The result of each is
            added to the completion's reward.

    Raises:
        SpeedRunError: `mode` is unknown, a number is outside its range, or the mode "step" has a `value_function`.
        LogError: The log cannot be opened.
    """

    def __init__(
        self,
        log: LogPath,
        mode: RewardMode = "lookahead",
        *,
        depth: int | None = None,
        futures: int = 128,
        discount: float | None = None,
        players: AgentsByName | None = None,
        played_futures: int = 4,
        value_function: ValueFunction | None = None,
        terms: RewardTerm | Sequence[RewardTerm] = (),
    ) -> None:
        if mode not in get_args(RewardMode):
            raise SpeedRunError(f"unknown reward mode {mode!r}; {format_suggestion(mode, get_args(RewardMode))}")
        for name, value in {"futures": futures, "played_futures": played_futures}.items():
            validate_integer(name, value, 1, math.inf)
        if depth is not None:
            validate_integer("depth", depth, 1, math.inf)
        if discount is not None and not 0 <= discount <= 1:
            raise SpeedRunError(f"discount must be from 0 to 1, not {discount!r}")
        if value_function is not None and mode != "lookahead":
            raise SpeedRunError(f"value_function requires the mode 'lookahead', but the mode is {mode!r}")
        # TRL derives its metric keys from this.
        self.__name__ = f"speedrun_{mode if value_function is None else 'value'}"
        self._value_function = value_function
        self._terms = load_terms(terms)
        self._mode = mode
        self._players = players
        self._depth = None if depth is None else int(depth)
        self._discount = None if discount is None else float(discount)
        self._futures = int(futures)
        self._played_futures = int(played_futures)
        self._reader = LogReader(log)
        self._runs_by_id: dict[str, Run] = {}
        self._cached_batch: Batch | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Replace the reader with the log's path, because a database connection cannot be copied."""
        return vars(self) | {"_reader": self._reader.path, "_runs_by_id": {}, "_cached_batch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _reader=LogReader(state["_reader"]))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Return a copy that shares `players` and `value_function`, which are stateless and may hold weights."""
        return copy.copy(self)

    def __call__(self, completions: Sequence[str | Messages], **columns: Any) -> list[float | None]:
        """Score each completion in the logged state that its row refers to.

        Args:
            completions: The model's replies, as strings or as lists of chat messages.
            **columns: The data set's columns, each with one value per completion, and TRL's other arguments.
                `run_id`, `episode` and `step` are required. With talk, so is `talk_round`. `seat` defaults to 0, and
                `state_hash` is checked if it is present. TRL's `log_metric` receives the fraction of valid replies, and
                the moves' mean of each reward component against the other seats' logged moves.

        Returns:
            One reward per completion. It is None where `run_id` is None or NaN, which marks a row of another task in
            a mixed data set.

        Raises:
            SpeedRunError: A required column is missing, or `players` lacks an agent or one of them fails.
            LogError: A row does not match the log, or its run is of the test split or has held-out opponents.
        """
        completion_count = len(completions)
        indices_by_state = group_by_state(columns, completion_count)
        if not indices_by_state:
            return [None] * completion_count
        replies = read_completions(completions, columns)
        rewards = np.zeros(completion_count)
        is_scored = np.zeros(completion_count, bool)
        faults = []
        outcomes = []
        pending_rollouts = []
        # In this order, consecutive states often share the cached batch.
        for reference in sorted(indices_by_state, key=lambda reference: (str(reference.run_id), reference.episode)):
            indices = indices_by_state[reference]
            run = self._find_run(reference.run_id, reference.episode)
            if run.header.scenario.talk and "talk_round" not in columns:
                raise SpeedRunError(f"run {reference.run_id} has talk, so the reward needs the column 'talk_round'")
            batch = self._cached_batch = run.read_batch(
                reference.episode, reference.step, cached_batch=self._cached_batch
            )
            agents = self._select_agents(run, reference.seat)
            state = replay_to_state(batch, reference, [*agents, reference.seat] if self._terms else agents)
            state_replies = [replies[index] for index in indices]
            if self._terms:
                observation = state.histories[reference.seat].build_observation(0)
                state = state._replace(histories={seat: state.histories[seat] for seat in agents})
                rewards[indices] = compute_term_rewards(self._terms, observation, state_replies)
            choices = decode_choices(
                state_replies, run.header.scenario, reference.seat, is_talking=reference.talk_round > 0
            )
            is_scored[indices] = True
            faults.append(choices["fault"])
            if not reference.talk_round:
                results = _resolve_candidate_moves(run, state, reference.seat, choices, state_replies)
                outcomes.append(results.outcomes)
                rewards[indices] += results.forecast_rewards
            if self._mode == "step" and not reference.talk_round:
                rewards[indices] += results.rewards
            elif agents:
                config = self._get_rollout_config(run, self._played_futures)
                rollouts = AgentRollouts(batch, reference, state, agents, state_replies, config)
                pending_rollouts.append((indices, rollouts))
            else:
                rewards[indices] += self._estimate_values(batch, reference, state, choices)
        run_agent_rollouts([rollouts for _, rollouts in pending_rollouts])
        for indices, rollouts in pending_rollouts:
            rewards[indices] += rollouts.compute_values()

        if log_metric := columns.get("log_metric"):
            log_metric("valid", float((np.concatenate(faults) == 0).mean()))
            # Every process of a trainer must log the same keys, even if it has only talk turns.
            for name in REWARD_COMPONENTS:
                values = [move_outcomes[name] for move_outcomes in outcomes]
                log_metric(f"components/{name}", float(np.concatenate(values).mean()) if values else 0.0)
        return [reward if has_score else None for reward, has_score in zip(rewards.tolist(), is_scored, strict=True)]

    def _select_agents(self, run: Run, seat: int) -> dict[int, Agent]:
        """Return the agents that act in the rollouts of `seat`, by their seats."""
        if self._players is None or self._mode == "step" or not run.header.has_unscripted_opponent(seat):
            return {}
        return resolve_rollout_agents(run.header, self._players)

    def _get_rollout_config(self, run: Run, rollout_count: int) -> RolloutConfig:
        defaults = TALK_ROLLOUT_CONFIG if run.header.scenario.talk else RolloutConfig()
        depth = 1 if self._mode == "step" else self._depth or defaults.depth
        return RolloutConfig(depth, rollout_count, defaults.discount if self._discount is None else self._discount)

    def _estimate_values(self, batch: Batch, reference: StateReference, state: LoggedState, choices: Array) -> Array:
        if self._value_function is not None:
            decision = next(iter_decisions(batch, reference.episode, reference.seat, [reference.step]))
            decision = decision.turns[reference.talk_round - 1] if reference.talk_round else decision
            return self._value_function.estimate_values(decision, choices)
        episode = state.episode
        parameters_array = batch.run.parameters_array
        config = self._get_rollout_config(batch.run, self._futures)
        if isinstance(episode, TalkEpisodeBatch):
            talk_decision = TalkDecision(episode.state, episode.talk, reference.seat, episode.round_index)
            return TalkEvaluator(parameters_array, talk_decision, state.seed, config).estimate_values(choices)
        return RolloutEvaluator(parameters_array, episode.state, reference.seat, state.seed, config).estimate_values(
            choices
        )

    def _find_run(self, run_id: str, episode: int) -> Run:
        """Return the run `run_id`, after checking that it has finished `episode` and may be used for training."""
        run = self._runs_by_id.get(run_id)
        if run is None or episode >= run.finished_episode_count:  # The log may have grown since it was last read.
            self._runs_by_id = {run.header.run_id: run for run in self._reader.read_runs()}
            run = self._runs_by_id.get(run_id)
        if run is None:
            raise LogError(f"{self._reader.path} does not contain run {run_id}. Pass the log that the rows come from.")
        if not 0 <= episode < run.finished_episode_count:
            raise LogError(
                f"run {run_id} has no finished episode {episode}; it has {run.finished_episode_count:,}, "
                "numbered from 0"
            )
        if run.header.split == "test":
            raise LogError(f"run {run_id} is of the test split, which is reserved for evaluation")
        if run.header.has_held_out_opponent:
            raise LogError(f"run {run_id} has held-out opponents, which are reserved for evaluation")
        return run


def _resolve_candidate_moves(
    run: Run, state: LoggedState, seat: int, candidate_moves: Array, replies: Sequence[str]
) -> _StepResults:
    """Play each of `candidate_moves`, which were parsed from `replies`, against the other seats' logged moves."""
    move_count = len(candidate_moves)
    moves = state.step.decode_moves().repeat(move_count, axis=0)
    moves[:, seat] = candidate_moves
    episodes = state.episode.repeat_episodes(move_count)
    if not isinstance(episodes, TalkEpisodeBatch):
        outcomes = episodes.resolve_step(moves)[:, seat]
        return _StepResults(outcomes, outcomes["reward"])
    # The game pays for all forecasts in the last step. Here, each is paid with the move that it accompanies.
    episodes.forecast_scores[:] = 0
    answers = [Answer.from_choices(replies) if index == seat else None for index in range(moves.shape[1])]
    outcomes = episodes.resolve_step(moves, decode_forecasts(answers, move_count, slice(None)))[:, seat]
    rewards = outcomes["reward"] - episodes.talk_rewards["r_forecast"][:, seat]
    return _StepResults(outcomes, rewards, run.header.scenario.reward.forecast * episodes.forecast_scores[:, seat])
