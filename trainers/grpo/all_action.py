"""Implements the all-action update, whose group is every distinct action of a state instead of a sample of replies.

Replay values each action, and the loss is the cross-entropy to a softmax of those values. The update also reaches the
actions that the model would never sample. If models act in the rollouts, the values are noisy, and the loss is that of
`trainers.grpo.expected_reward` instead. In this module, "token" means an LLM token.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from actors.backends.chat_template import ChatFormat
from replay.training.dataset import TrainingRow
from trainers.config.recipe import Grpo
from trainers.grpo.expected_reward import compute_expected_reward_loss
from trainers.grpo.reply_tree import ReplyTarget, ReplyTree, find_greedy_target
from trainers.grpo.rewards import ActionValuator

# Maps prompts and their completions to log-probabilities with the shape [completion, token], padded with 0.
type ScoreFunction = Callable[[Sequence[list[int]], Sequence[list[int]]], torch.Tensor]


class ActionGroup(NamedTuple):
    """One state with the target distribution over its actions.

    Attributes:
        row: The state.
        prompt_ids: The tokens of its prompt.
        replies: The text of each action, which is a talk turn if the seat talks in `row`.
        values: The value of each action.
        targets: The replies and reply prefixes to score.
        temperature: The temperature of the softmax over values.
        sampled_target_values: The value of each target if the values are noisy, and otherwise None.
    """

    row: TrainingRow
    prompt_ids: list[int]
    replies: list[str]
    values: NDArray[np.float64]
    targets: list[ReplyTarget]
    temperature: float
    sampled_target_values: list[float] | None


class GroupPrediction(NamedTuple):
    """What the model predicted for a group before it was trained on that group.

    Attributes:
        greedy_index: The index of the best action that begins with the target that greedy decoding reaches.
        probability: The total probability of the group's targets.
    """

    greedy_index: int
    probability: float


class ActionGroupBuilder:
    """Values and encodes the groups of all-action steps."""

    def __init__(self, settings: Grpo, chat_format: ChatFormat, valuator: ActionValuator) -> None:
        self._settings = settings
        self._chat_format = chat_format
        self._valuator = valuator
        self._reply_tree = ReplyTree(chat_format.encode_replies(valuator.replies))

    def build_groups(self, rows: Sequence[TrainingRow], step: int) -> list[ActionGroup]:
        """Return the group of each of `rows` for the optimizer step `step`, counted from 0."""
        temperature = compute_value_temperature(self._settings, step)
        prompts = self._chat_format.encode([row["prompt"] for row in rows])
        prior_values = temperature * self._valuator.log_priors
        groups = []
        for row, prompt_ids, (values, correction) in zip(
            rows, prompts, self._valuator.estimate_values(rows), strict=True
        ):
            # The correction must not shape the tree, because the best of several noisy values is biased upward. It may
            # favor any class of replies, so each of those needs its own target.
            class_indices = None if correction is None else self._valuator.class_indices
            targets = self._reply_tree.build_targets(
                values + prior_values, temperature, self._settings.min_branch_probability, class_indices
            )
            target_values = None
            if correction is not None:
                values = values + correction
                target_values = (values + prior_values)[[target.reply_index for target in targets]].tolist()
            groups.append(
                ActionGroup(row, prompt_ids, self._valuator.replies, values, targets, temperature, target_values)
            )
        return groups


def compute_value_temperature(settings: Grpo, step: int) -> float:
    """Return the softmax temperature of `step`, counted from 0, which changes geometrically over all stages."""
    progress = step / max(settings.total_steps - 1, 1)
    return float(settings.value_temperature ** (1 - progress) * settings.final_value_temperature**progress)


def compute_all_action_loss(
    groups: Sequence[ActionGroup], score_completions: ScoreFunction
) -> tuple[torch.Tensor, list[GroupPrediction]]:
    """Return the sum of the groups' losses, and the model's prediction for each group."""
    targets = [target for group in groups for target in group.targets]
    prompts = [group.prompt_ids for group in groups for _ in group.targets]
    log_probabilities = score_completions(prompts, [target.token_ids for target in targets]).float()
    target_counts = [len(group.targets) for group in groups]
    group_losses = map(_compute_group_loss, groups, log_probabilities.split(target_counts), strict=True)
    loss = torch.stack(list(group_losses)).sum()

    predictions = []
    group_scores = log_probabilities.detach().cpu().split(target_counts)
    for group, scores in zip(groups, group_scores, strict=True):
        greedy_target = group.targets[find_greedy_target(group.targets, scores.tolist())]
        predictions.append(GroupPrediction(greedy_target.reply_index, scores.sum(dim=1).exp().sum().item()))
    return loss, predictions


def _compute_group_loss(group: ActionGroup, log_probabilities: torch.Tensor) -> torch.Tensor:
    if group.sampled_target_values is not None:
        return compute_expected_reward_loss(
            group.targets, log_probabilities, group.sampled_target_values, group.temperature
        )
    target_probabilities = torch.tensor([target.probability for target in group.targets])
    return -(target_probabilities.to(log_probabilities.device, non_blocking=True) * log_probabilities.sum(dim=1)).sum()
