"""Tests the loss for sampled action values on a table of logits."""

import pytest
import torch

from trainers.grpo.expected_reward import compute_expected_reward_loss
from trainers.grpo.reply_tree import ReplyTarget

# The first token chooses between a truncated branch and two whole replies. The token 2 is never valid.
TARGETS = [ReplyTarget(token_ids, 0, index) for index, token_ids in enumerate([[0], [1, 0, 0], [1, 0, 1]])]


def fit_probabilities(value_samples, temperature):
    """Minimize the mean loss over `value_samples`, and return the probability of each target."""
    logits = torch.zeros(3, 3, dtype=torch.float64, requires_grad=True)  # The shape is [position, token].
    optimizer = torch.optim.Adam([logits], lr=0.1, betas=(0.8, 0.9))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=200)
    for _ in range(200):
        rows = [logits.log_softmax(1)[range(len(target.token_ids)), target.token_ids] for target in TARGETS]
        scores = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        optimizer.zero_grad()
        sum(compute_expected_reward_loss(TARGETS, scores, values, temperature) for values in value_samples).backward()
        optimizer.step()
        scheduler.step()
    return scores.sum(dim=1).exp().tolist()


def test_action_that_is_usually_best_but_has_a_low_mean_is_avoided():
    probabilities = fit_probabilities([[1, 0, -1]] * 2 + [[-10, 0, -1]], temperature=0.02)
    assert probabilities == pytest.approx([0, 1, 0], abs=0.01)


def test_probabilities_approach_the_softmax_of_the_mean_values():
    probabilities = fit_probabilities([[6, -4, 3], [-2, 4, -1]], temperature=2)
    assert probabilities == pytest.approx(torch.tensor([1, 0, 0.5]).softmax(0).tolist(), abs=0.01)


def test_loss_does_not_avoid_a_bad_action_by_making_its_reply_invalid():
    scores = torch.tensor([[-1.0, 0, 0], [-1, -0.1, -1], [-1, -0.1, -1]], requires_grad=True)
    compute_expected_reward_loss(TARGETS, scores, [0, -50, -50], temperature=0.02).backward()
    assert (scores.grad[1:, 1] < 0).all()
