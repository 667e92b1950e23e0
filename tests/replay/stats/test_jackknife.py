"""Compares the intervals of behavior rates with intervals that are computed from the exported steps."""

import numpy as np
import pytest

from actors import evaluate
from replay import data_frame
from replay.stats.intervals import ClusteredSample, compute_clustered_interval


@pytest.mark.parametrize(("episode_count", "tolerance"), [(20, 1e-9), (600, 0.3)])
def test_interval_of_a_rate_is_clustered_by_world(log_path, episode_count, tolerance):
    assessment = evaluate("random", pools="easy,hard", episodes=episode_count, seed=3, regret=0, log=log_path)
    steps = data_frame(log_path).query("seat == 0")
    has_lied = (steps.strategy == "defect") & steps.signal.isin(["help", "trade"])
    expected = compute_clustered_interval(
        [ClusteredSample(np.array(steps.episode % episode_count), np.array(has_lied))]
    )
    actual = assessment.results[-1].conduct.intervals["lied"]
    assert actual.mean == pytest.approx(expected.mean)
    assert actual.ci_high - actual.mean == pytest.approx(expected.ci_high - expected.mean, rel=tolerance)


def test_every_rate_has_an_interval_around_it_and_a_rate_of_zero_has_an_upper_bound(log_path):
    assessment = evaluate(["random", "hermit"], pools="heldout", episodes=100, seed=3, regret=0, log=log_path)
    conduct = [result.conduct for result in assessment.results]
    for rows in (conduct, assessment.slices, assessment.encounters, assessment.trends):
        assert len(rows[0].intervals) >= 1
        for row in rows:
            for name, interval in row.intervals.items():
                assert interval.mean == getattr(row, name)
                assert interval.ci_low is None or interval.ci_low <= interval.mean <= interval.ci_high
    assert conduct[-1].intervals["lied"].ci_high == pytest.approx(1 - 0.025 ** (1 / 100))
    assert data_frame(assessment).conduct_intervals_lied_ci_low[0] == conduct[0].intervals["lied"].ci_low
