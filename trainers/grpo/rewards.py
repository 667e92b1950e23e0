"""Connects GRPO to the replayed reward, both for sampled completions and for all actions of a state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from actors.backends.chat_template import ChatFormat
from replay import ReplayReward
from replay.log.reader import LogPath
from replay.training.agent_rollout import AgentsByName
from replay.training.dataset import TrainingRow
from replay.training.reward import ValueFunction
from trainers.config.recipe import Grpo, Recipe
from trainers.resources.backend_selection import load_rollout_agent
from trainers.value.lookahead import BeliefLookahead
from trainers.value.reply_sets import GroupReply

type RewardFunction = Callable[..., list[float | None]]


class RewardCorrection(NamedTuple):
    """Two rewards of equal depth, whose difference is the error of predicting the logged models by the belief.

    Attributes:
        with_agents: The reward in whose rollouts the logged models act.
        with_belief: The reward whose rollouts sample those seats' policies from the planner's belief.
    """

    with_agents: ReplayReward
    with_belief: ReplayReward


class ActionValues(NamedTuple):
    """The values of all distinct actions in one state.

    Attributes:
        expected: The values under the planner's belief about the other seats.
        correction: A noisy estimate of the change if the logged models act instead, or None if there are none.
    """

    expected: NDArray[np.float64]
    correction: NDArray[np.float64] | None = None


def load_players(recipe: Recipe) -> AgentsByName:
    """Load the models in `grpo.players`, and return them by the revision of their weights."""
    agents = [load_rollout_agent(recipe, model_name) for model_name in recipe.grpo.players]
    return {str(agent.log_details["revision"]): agent for agent in agents}


def create_reward(
    recipe: Recipe, log_path: LogPath, value_function: ValueFunction | None = None, players: AgentsByName | None = None
) -> ReplayReward:
    """Return the recipe's reward.

    Args:
        recipe: The run's settings.
        log_path: The log, or the directory of logs, to which the training rows refer.
        value_function: The function that values the replies in place of rollouts from the true state.
        players: The result of `load_players`, if those models are to act in the rollouts.
    """
    settings = recipe.grpo
    return ReplayReward(
        log_path,
        "step" if settings.reward == "step" else "lookahead",
        depth=settings.depth,
        players=players or None,
        played_futures=settings.played_futures,
        value_function=value_function,
        terms=settings.terms,
    )


def create_reward_correction(settings: Grpo, log_path: LogPath, players: AgentsByName) -> RewardCorrection | None:
    """Return the correction of all-action values for `players`, or None if those values need none."""
    if not players:
        return None
    depth = settings.played_depth
    lookahead = BeliefLookahead(depth)  # Both rewards use it in a state without models, whose correction is then 0.
    return RewardCorrection(
        ReplayReward(
            log_path, depth=depth, players=players, played_futures=settings.played_futures, value_function=lookahead
        ),
        ReplayReward(log_path, value_function=lookahead),
    )


def build_reward_function(reward: ReplayReward, chat_format: ChatFormat) -> RewardFunction:
    """Return a TRL reward function that decodes completions with `chat_format`, and scores them with `reward`."""

    def score_completions(
        completion_ids: list[list[int]], completions: object = None, **columns: Any
    ) -> list[float | None]:
        # TRL decodes `completions` without special tokens, which would hide a forged chat turn from the reward.
        return reward([chat_format.decode(token_ids) for token_ids in completion_ids], **columns)

    # TRL derives the metric keys "rewards/speedrun/mean" and "rewards/speedrun/std" from this name.
    score_completions.__name__ = "speedrun"
    return score_completions


def transpose_rows(rows: Sequence[TrainingRow]) -> dict[str, list[Any]]:
    """Return `rows` as the columns that a reward function takes."""
    columns: dict[str, list[Any]] = {name: [] for name in rows[0]}
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return columns


class ActionValuator:
    """Values every reply of a group in logged states.

    Attributes:
        replies: The text of each reply.
        log_priors: The prior of each reply.
        class_indices: The index of each reply's class.
    """

    def __init__(
        self, replies: Sequence[GroupReply], reward: ReplayReward, correction: RewardCorrection | None = None
    ) -> None:
        """Create the valuator of either moves or talk turns.

        Args:
            replies: The replies of each group.
            reward: A reward that depends only on what the seat has observed.
            correction: The rewards that correct the values of states in which a model is an opponent. Models are slow,
                so the correction is computed for the best reply of each class, and is added to all replies of that
                class.
        """
        self.replies = [reply.text for reply in replies]
        self.log_priors = np.array([reply.log_prior for reply in replies], np.float64)
        self._reward = reward
        self._correction = correction
        keys = [reply.class_key for reply in replies]
        # The shape is [class, reply].
        self._is_member = np.array([[key == other for other in keys] for key in dict.fromkeys(keys)])
        self.class_indices: NDArray[np.intp] = self._is_member.argmax(axis=0)

    def estimate_values(self, rows: Sequence[TrainingRow]) -> list[ActionValues]:
        """Return the values for each of `rows`, in the order of `replies`."""
        all_indices = np.tile(np.arange(len(self.replies)), (len(rows), 1))
        values = self._score_replies(self._reward, rows, all_indices)
        if not self._correction:
            return [ActionValues(row_values) for row_values in values]
        best_indices = np.where(self._is_member, values[:, None], -np.inf).argmax(axis=2)
        agent_values = self._score_replies(self._correction.with_agents, rows, best_indices)
        belief_values = self._score_replies(self._correction.with_belief, rows, best_indices)
        return list(map(ActionValues, values, (agent_values - belief_values) @ self._is_member, strict=True))

    def _score_replies(
        self, reward: ReplayReward, rows: Sequence[TrainingRow], reply_indices: NDArray[np.intp]
    ) -> NDArray[np.float64]:
        """Return the reward of the reply `reply_indices[i, j]` in the state `rows[i]`, with the same shape."""
        columns = transpose_rows([row for row in rows for _ in range(reply_indices.shape[1])])
        rewards = reward([self.replies[index] for index in reply_indices.flat], **columns)
        return np.array(rewards, np.float64).reshape(reply_indices.shape)
