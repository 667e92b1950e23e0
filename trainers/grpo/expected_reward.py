"""Implements the loss of an all-action step whose values are samples instead of expectations.

The cross-entropy to a softmax of sampled values teaches the action that is most often the best in hindsight, which may
have a low mean. This loss is linear in the values, so their noise averages out. In this module, "token" means an LLM
token.
"""

from collections.abc import Sequence

import torch

from trainers.grpo.reply_tree import ReplyTarget, split_at_first_difference


def compute_expected_reward_loss(
    targets: Sequence[ReplyTarget], log_probabilities: torch.Tensor, values: Sequence[float], temperature: float
) -> torch.Tensor:
    """Return the negative expected value of the model's choice among `targets`, plus a loss that keeps replies valid.

    The expected loss is least if each target's probability is the softmax of its mean value.

    Args:
        targets: The replies and reply prefixes of one state.
        log_probabilities: The model's scores with the shape [target, token], padded with 0.
        values: The sampled value of each target.
        temperature: The weight of the entropy bonus, which is the temperature of that softmax.
    """
    log_choices = _compute_choice_log_probabilities(targets, log_probabilities)
    choices = log_choices.exp()
    expected_value = (choices * (log_choices.new_tensor(values) - temperature * log_choices)).sum()
    log_validities = log_probabilities.sum(dim=1) - log_choices
    return -expected_value - (choices.detach() * log_validities).sum()


def _compute_choice_log_probabilities(targets: Sequence[ReplyTarget], log_probabilities: torch.Tensor) -> torch.Tensor:
    """Return each target's log-probability if the model could sample only the tokens that the targets have.

    Otherwise, the loss could lower the probability of a bad action by making the rest of its reply invalid.
    """
    sequences = [target.token_ids for target in targets]
    log_choices = log_probabilities.new_zeros(len(targets))
    pending_branches = [list(range(len(targets)))]
    while pending_branches:
        indices = pending_branches.pop()
        if len(indices) == 1:
            continue
        position, children = split_at_first_difference(sequences, indices)
        log_total = log_probabilities[[child[0] for child in children], position].logsumexp(dim=0)
        log_choices[indices] += log_probabilities[indices, position] - log_total
        pending_branches += children
    return log_choices
