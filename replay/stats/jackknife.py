"""Computes the intervals of behavior rates by the delete-a-group jackknife.

Each world belongs to one of a fixed number of groups, and a counter has one value per group in its last axis. Any
function of counters then gets an interval that is clustered by world, in constant memory.
"""

from collections.abc import Collection, Mapping

import numpy as np

from replay.stats.intervals import Interval, compute_interval, compute_zero_rate_bound
from speedrun.engine.state import Array

GROUP_COUNT = 32


def assign_groups(seed: str, worlds: range) -> Array:
    """Return the group of each of the `worlds` of `seed`."""
    return (np.arange(len(worlds)) + (int(seed) + worlds.start) % GROUP_COUNT) % GROUP_COUNT


def build_replicates(counts: Array) -> Array:
    """Replace the last axis of `counts` by the total, followed by the total without each group."""
    totals = counts.sum(axis=-1, keepdims=True)
    return np.concatenate([totals, totals - counts], axis=-1)


def divide_replicates(numerators: Array, denominators: Array) -> Array:
    """Return the quotients, which are NaN where the denominator is 0."""
    return np.asarray(numerators / np.where(denominators > 0, denominators, np.nan))


def get_estimate(replicates: Array) -> float | None:
    """Return the value over all groups, or None if it is undefined."""
    return None if np.isnan(replicates[0]) else float(replicates[0])


def compute_intervals(
    replicates_by_name: Mapping[str, Array], group_sizes: Array, episode_count: int, rate_names: Collection[str]
) -> dict[str, Interval]:
    """Return the interval of each statistic that is defined.

    Args:
        replicates_by_name: The value of each statistic in the order of `build_replicates`.
        group_sizes: A number for each group, which is 0 if the group has no data.
        episode_count: The number of episodes, which bounds a rate of exactly 0 or 1.
        rate_names: The statistics that are fractions, whose bounds stay from 0 to 1.
    """
    intervals = {}
    for name, replicates in replicates_by_name.items():
        if (mean := get_estimate(replicates)) is None:
            continue
        estimates = replicates[1:][group_sizes > 0]
        standard_error = float(estimates.var() * (len(estimates) - 1)) ** 0.5
        interval = compute_interval(mean, None if np.isnan(standard_error) else standard_error, len(estimates))
        if name in rate_names and interval.ci_low is not None and interval.ci_high is not None:
            margin = compute_zero_rate_bound(episode_count) if mean in (0, 1) else 0.0
            interval = Interval(mean, max(interval.ci_low - margin, 0.0), min(interval.ci_high + margin, 1.0))
        intervals[name] = interval
    return intervals
