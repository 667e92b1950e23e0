"""Tests the baselines' distributions against docs/reference/opponents.md, and their mean rewards."""

import pytest
from pytest import approx

from actors import simulate
from tests.support.episode_harness import HOME, EpisodeHarness, play_baseline, play_steps

POOLS = ("easy", "mixed", "hard", "deceptive", "wild")
# The mean episode reward in each of `POOLS`, from a separate implementation with 500,000 episodes per value.
REFERENCE_MEANS = {
    "random": (3.36, 1.75, 2.68, 3.63, 2.93),
    "hermit": (14.94, 14.94, 14.94, 14.94, 14.94),
    "friendly": (4.68, 12.63, 25.07, 22.41, 17.79),
    "heuristic": (13.18, 16.90, 23.88, 20.36, 18.59),
}
REFERENCE_STANDARD_ERROR = 0.01


@pytest.mark.parametrize("agent", REFERENCE_MEANS)
@pytest.mark.parametrize("pool", POOLS)
def test_baseline_mean_reward_matches_the_reference(agent, pool):
    rewards = play_baseline(agent, pool, 20_000, seed=11)
    standard_error = (rewards.var(ddof=1) / len(rewards) + REFERENCE_STANDARD_ERROR**2) ** 0.5
    assert rewards.mean() == approx(REFERENCE_MEANS[agent][POOLS.index(pool)], abs=3.5 * standard_error)


@pytest.mark.parametrize("agent", REFERENCE_MEANS)
def test_actors_report_the_same_mean_and_standard_error_as_the_simulator(agent, log_path):
    rewards = play_baseline(agent, "wild", 1500, seed=11)
    seat_summary = simulate(agent, pool="wild", episodes=1500, seed=11, log=log_path).seats[0]
    assert seat_summary.mean_reward == approx(rewards.mean())
    assert seat_summary.standard_error == approx(rewards.std(ddof=1) / len(rewards) ** 0.5)


@pytest.mark.parametrize(("seat", "expected_location_probabilities"), [(0, (1, 0, 0, 0)), (1, (0, 0, 1, 0))])
def test_friendly_ignores_a_rumour_only_in_the_informed_seat(seat, expected_location_probabilities):
    distribution = EpisodeHarness().compute_distribution("friendly", seat, card="Layoff Rumors", is_real=False)
    assert tuple(distribution.location) == expected_location_probabilities


def test_heuristic_defects_where_it_expects_a_defector():
    distribution = play_steps([HOME, "office defect", "office cooperate"]).compute_distribution("heuristic", seat=0)
    assert tuple(distribution.location) == (1, 0, 0, 0)
    assert distribution.defect == 1
