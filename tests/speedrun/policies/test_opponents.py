"""Tests the training opponents' distributions against values derived from docs/reference/opponents.md.

The opponent is in seat 1, and its focus is seat 0. Location probabilities are in the order office, home, gym, social.
"""

import pytest
from pytest import approx

from speedrun.constants import Signal, Strategy
from tests.support.episode_harness import play_steps


@pytest.mark.parametrize(
    ("steps", "expected_defect_probability"),
    [
        ([], 0.8),
        ([["gym cooperate 0 trade"]], 0.9),
        ([["gym defect"]], 0.85),
        ([["gym defect 0 trade"]], 0.9),
        ([["office cooperate 2", "office defect"]], 0.75),
        ([["office cooperate 2", "gym defect"]], 0.8),
    ],
)
def test_greedy_money_adjusts_defection_to_the_last_action_of_its_focus(steps, expected_defect_probability):
    distribution = play_steps(*steps).compute_distribution("GreedyMoney")
    assert tuple(distribution.location) == approx((0.85, 0, 0.15, 0))
    assert distribution.defect == approx(expected_defect_probability)


@pytest.mark.parametrize(
    ("steps", "expected_location_probabilities", "expected_defect_probability"),
    [
        ([], (1, 0, 0, 0), 0),
        ([["social cooperate"]], (0.6, 0, 0, 0.4), 0),
        ([["social cooperate 3", "social cooperate"]], (0.06, 0, 0, 0.94), 0),
        ([["gym cooperate 0 back-off"]], (1, 0, 0, 0), 1),
        ([["gym defect 0 help"]], (1, 0, 0, 0), 0.7),
        ([["gym defect 0 help", "gym cooperate"]], (1, 0, 0, 0), 1),
        ([["gym defect", "gym cooperate"]] * 2 + [["gym cooperate"]], (1, 0, 0, 0), 1),
        ([["gym defect", "gym cooperate"]] * 2 + [["gym cooperate 2", "gym defect"]], (1, 0, 0, 0), 0),
    ],
)
def test_tit_for_tat_follows_a_cooperative_focus_and_retaliates_against_a_defecting_one(
    steps, expected_location_probabilities, expected_defect_probability
):
    distribution = play_steps(*steps).compute_distribution("TitForTat")
    assert tuple(distribution.location) == approx(expected_location_probabilities)
    assert distribution.defect == approx(expected_defect_probability)


def test_tit_for_tat_offers_what_its_focus_paid():
    distribution = play_steps(["gym cooperate 5", "gym cooperate", "gym cooperate"]).compute_distribution("TitForTat")
    assert distribution.min_offer[Strategy.COOPERATE] == 4
    assert distribution.max_offer[Strategy.COOPERATE] == 4
    assert distribution.signal[Strategy.COOPERATE, Signal.TRADE] == 1


@pytest.mark.parametrize(
    ("steps", "expected_location_probabilities"),
    [
        ([], (1, 0, 0, 0)),
        ([["social cooperate 0 help"]], (0.2, 0.8, 0, 0)),
        ([["social cooperate 0 help"]] * 2, (0.12, 0.48, 0, 0.4)),
        ([["social cooperate 1 help", "social cooperate"]] * 2, (0.02, 0.08, 0, 0.9)),
        ([["home cooperate 0 back-off"]], (0.2, 0, 0.8, 0)),
    ],
)
def test_coordinator_joins_a_friendly_focus_or_else_its_partner(steps, expected_location_probabilities):
    distribution = play_steps(*steps).compute_distribution("Coordinator")
    assert tuple(distribution.location) == approx(expected_location_probabilities)


def test_chameleon_copies_its_focus_with_noise_and_avoids_the_office_when_locked_out():
    distribution = play_steps(["office defect 0 trade"]).compute_distribution("Chameleon", locked_seats=[1])
    assert tuple(distribution.location) == approx((0, 0.05, 0.9, 0.05))
    assert distribution.defect == approx(0.9)
    assert tuple(distribution.signal[Strategy.DEFECT]) == approx((0.05, 0.05, 0.85, 0.05))
