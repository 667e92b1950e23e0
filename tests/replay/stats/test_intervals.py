"""Tests the standard errors and the confidence intervals."""

import statistics

import numpy as np
import pytest
from pytest import approx

from replay.stats.intervals import (
    ClusteredSample,
    Interval,
    compute_array_standard_error,
    compute_clustered_interval,
    compute_standard_error,
    compute_t_quantile,
    format_interval,
)


def compute_coverage(intervals, true_mean):
    return statistics.fmean(interval.ci_low < true_mean < interval.ci_high for interval in intervals)


def test_intervals_of_means_and_paired_differences_cover_true_value_in_95_percent_of_samples():
    # As with episode rewards, the values are skewed, and two agents' values in one world are strongly correlated.
    rng = np.random.default_rng(1)
    shape = (1000, 40)  # [sample, world]
    world_effects = rng.gamma(9, 2, shape)  # mean 18
    first_rewards = world_effects + rng.gamma(4, 1.5, shape)  # mean 24
    second_rewards = world_effects + rng.normal(-3, 1, shape)  # mean 15
    world_ids = np.arange(shape[1])

    means = [compute_clustered_interval([ClusteredSample(world_ids, rewards)]) for rewards in first_rewards]
    differences = [
        compute_clustered_interval([ClusteredSample(world_ids, first), ClusteredSample(world_ids, second, -1)])
        for first, second in zip(first_rewards, second_rewards, strict=True)
    ]
    assert 0.93 < compute_coverage(means, 24) < 0.97
    assert 0.93 < compute_coverage(differences, 24 - 15) < 0.97


def test_repeating_each_world_does_not_narrow_interval():
    values = np.array([1.0, 2, 3, 6])
    single = compute_clustered_interval([ClusteredSample(np.arange(4), values)])
    repeated = compute_clustered_interval([ClusteredSample(np.arange(4).repeat(9), values.repeat(9))])
    assert single.ci_high - 3 == approx(3.182 * statistics.stdev(values) / 2, rel=2e-3)
    assert repeated.ci_high == approx(single.ci_high)


def test_interval_of_single_world_has_no_bounds():
    assert compute_clustered_interval([ClusteredSample(np.zeros(9), np.arange(9.0))]).ci_low is None


def test_t_quantile_matches_tabulated_values():
    assert [compute_t_quantile(9), compute_t_quantile(99)] == approx([2.2622, 1.9842], abs=1e-3)


def test_standard_errors_from_arrays_and_from_running_sums_match_definition():
    rows = [[1.0, 2, 3, 6], [0.0, 0, 4, 4]]
    expected = [statistics.stdev(row) / 2 for row in rows]
    assert compute_array_standard_error(np.array(rows)).tolist() == approx(expected)
    assert float(compute_array_standard_error(np.array(rows[0]))) == approx(expected[0])
    assert compute_standard_error(12, 50, 4) == approx(expected[0])
    assert compute_standard_error(1, 1, 1) is None


@pytest.mark.parametrize(
    ("interval", "number_format", "expected"),
    [
        (Interval(1, 0.5, 1.5), "+.2f", "+1.00 ± 0.50 (95% interval)"),
        (Interval(-0.001, -0.5, 0.499), ".2f", "0.00 ± 0.50 (95% interval)"),
        (Interval(1, None, None), ".2f", "1.00"),
    ],
)
def test_formatted_interval_has_unsigned_margin_and_no_negative_zero(interval, number_format, expected):
    assert format_interval(interval, number_format, with_label=True) == expected
