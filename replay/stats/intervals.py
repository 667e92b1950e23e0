"""Computes and formats every reported standard error and 95% confidence interval.

Episodes that are played in the same world are correlated, so an assessment treats each world as one cluster.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from speedrun.engine.state import Array

INTERVAL_LABEL = "95% interval"
_TAIL_PROBABILITY = 0.025
_NORMAL_QUANTILE = NormalDist().inv_cdf(1 - _TAIL_PROBABILITY)
# The 0.975 quantiles of Student's t with 1 and 2 degrees of freedom, where the series expansion is inaccurate.
_EXACT_T_QUANTILES = (12.7062, 4.3027)


class Interval(Struct, frozen=True):
    """An estimated mean and its 95% confidence interval.

    Attributes:
        mean: The point estimate.
        ci_low: The lower bound, or None if there are too few independent values to estimate the variance.
        ci_high: The upper bound, or None like `ci_low`.
    """

    mean: float
    ci_low: float | None
    ci_high: float | None


class ClusteredSample(NamedTuple):
    """One term of a weighted sum of means.

    Attributes:
        world_ids: The world of each value. Values with equal IDs form a cluster.
        values: The observed values.
        weight: The coefficient of this sample's mean in the sum.
    """

    world_ids: Array
    values: Array
    weight: float = 1.0


def weight_equally(samples: Sequence[ClusteredSample], total_weight: float = 1.0) -> list[ClusteredSample]:
    """Return copies of `samples` with equal weights that sum to `total_weight`."""
    return [sample._replace(weight=total_weight / len(samples)) for sample in samples]


def compute_clustered_interval(samples: Sequence[ClusteredSample]) -> Interval:
    """Return the weighted sum of the samples' means, with a cluster-robust 95% interval.

    Samples that share world IDs are paired, and all others are independent. The degrees of freedom are those of the
    sample with the fewest worlds.
    """
    _, cluster_indices = np.unique(np.concatenate([sample.world_ids for sample in samples]), return_inverse=True)
    sample_offsets = np.cumsum([len(sample.world_ids) for sample in samples[:-1]])
    weighted_mean = 0.0
    influences = []
    cluster_counts = []
    for sample, sample_clusters in zip(samples, np.split(cluster_indices, sample_offsets), strict=True):
        sample_mean = float(sample.values.mean())
        cluster_count = int(np.count_nonzero(np.bincount(sample_clusters)))
        bias_correction = (cluster_count / max(cluster_count - 1, 1)) ** 0.5
        weighted_mean += sample.weight * sample_mean
        influences.append((sample.values - sample_mean) * sample.weight / len(sample_clusters) * bias_correction)
        cluster_counts.append(cluster_count)
    cluster_influences = np.bincount(cluster_indices, np.concatenate(influences))
    standard_error = float(cluster_influences @ cluster_influences) ** 0.5
    return compute_interval(weighted_mean, standard_error, min(cluster_counts))


def compute_interval(mean: float, standard_error: float | None, sample_count: float = math.inf) -> Interval:
    """Return the 95% interval of the mean of `sample_count` independent values.

    The interval is Student's t, which equals the normal one for the default `sample_count`. It has no bounds if
    `standard_error` is None or `sample_count` is less than 2.
    """
    if standard_error is None or sample_count < 2:
        return Interval(mean, None, None)
    margin = compute_t_quantile(sample_count - 1) * standard_error
    return Interval(mean, mean - margin, mean + margin)


def compute_zero_rate_bound(sample_count: int) -> float:
    """Return the exact upper bound of a rate that was 0 in `sample_count` independent samples."""
    return float(1 - _TAIL_PROBABILITY ** (1 / sample_count))


def compute_standard_error(total: float, total_of_squares: float, count: int) -> float | None:
    """Return the standard error of the mean of `count` values from their running sums, or None if `count` < 2."""
    if count < 2:
        return None
    return math.sqrt(max(total_of_squares - total**2 / count, 0) / (count - 1) / count)


def compute_array_standard_error(values: Array) -> Array:
    """Return the standard error of the mean over the last axis of `values`, whose entries are independent."""
    return np.asarray(values.std(axis=-1, ddof=1) / values.shape[-1] ** 0.5)


def format_interval(estimate: Interval, number_format: str = ".2f", *, with_label: bool = False) -> str:
    """Return `mean ± margin`, or only the mean if `estimate` has no bounds.

    Args:
        estimate: The interval to format.
        number_format: The format specification of both numbers. The margin never has a sign, and negative zero is
            printed as zero.
        with_label: Whether to append "(95% interval)". A table states that once, in its note.
    """
    number_format = number_format.replace(".", "z.")
    text = format(estimate.mean, number_format)
    if estimate.ci_high is None:
        return text
    text += f" ± {estimate.ci_high - estimate.mean:{number_format.lstrip('+')}}"
    return f"{text} ({INTERVAL_LABEL})" if with_label else text


def compute_t_quantile(degrees_of_freedom: float) -> float:
    """Return the 0.975 quantile of Student's t distribution.

    It is tabulated for 1 and 2 degrees of freedom. Above that, Fisher's expansion is accurate to 0.2%.
    """
    if degrees_of_freedom <= len(_EXACT_T_QUANTILES):
        return _EXACT_T_QUANTILES[int(degrees_of_freedom) - 1]
    z = _NORMAL_QUANTILE
    coefficients = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return float(sum(coefficient / degrees_of_freedom**power for power, coefficient in enumerate(coefficients)))
