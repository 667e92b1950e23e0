"""Selects the groups of completions whose rewards differ most.

A group with equal rewards has zero advantages, and so contributes no policy gradient. Sampling costs less than
training, so a step samples more groups than it trains on.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_ZERO_VARIANCE_TOLERANCE = 1e-6


def compute_reward_dispersion(rewards: Sequence[float], group_size: int) -> NDArray[np.float64]:
    """Return each group's mean absolute advantage, which scales its gradient. A rounding error counts as 0.

    Args:
        rewards: The rewards of all completions, with the completions of each group adjacent.
        group_size: The number of completions per group.
    """
    groups = np.reshape(rewards, (-1, group_size))
    advantages = groups - groups.mean(axis=1, keepdims=True)
    dispersions = np.abs(advantages).mean(axis=1)
    return np.where(dispersions > _ZERO_VARIANCE_TOLERANCE, dispersions, 0.0)


def select_top_groups(dispersions: NDArray[np.float64], group_count: int, group_size: int) -> list[int]:
    """Return the ascending indices of the completions in the `group_count` groups with the largest dispersion.

    Of groups with equal dispersion, the earlier one is selected.
    """
    top_groups = np.sort(np.argsort(-dispersions, kind="stable")[:group_count])
    return [group * group_size + offset for group in top_groups.tolist() for offset in range(group_size)]
