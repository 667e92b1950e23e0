"""Tests the held-out opponents' distributions, their pool, and their exclusion from training."""

from collections import Counter

import pytest
from pytest import approx

from actors import simulate
from replay import LogError, ReplayReward, action_values, training_rows
from speedrun import SpeedRunError
from speedrun.constants import Location, Signal, Strategy
from tests.support.episode_harness import HOME, play_steps
from tests.support.logs import read_events, read_rows
from trainers import load_recipe

HELD_OUT_NAMES = {"ConArtist", "Liar", "Grudger", "Colluder"}


def test_con_artist_defects_at_high_trust_until_trust_is_low():
    def compute_distribution(*steps):
        return play_steps(*steps).compute_distribution("ConArtist")

    cooperation = ("social cooperate", "social cooperate")
    exploitation = ("social cooperate", "social defect")

    below_threshold = compute_distribution(*[cooperation] * 5)  # The focus's trust is 0.80.
    assert below_threshold.defect == 0
    assert below_threshold.max_offer[Strategy.COOPERATE] == 1

    trust_building_steps = [cooperation] * 6  # The focus's trust reaches 0.86.
    above_threshold = compute_distribution(*trust_building_steps)
    assert above_threshold.defect == 1
    assert above_threshold.location.tolist() == approx([0.1, 0, 0, 0.9])
    assert above_threshold.signal[Strategy.DEFECT, Signal.HELP] == 1

    assert compute_distribution(*trust_building_steps, ("gym cooperate", "social cooperate")).defect == 0
    for exploitation_count, expected_probability in ((1, 1), (2, 1), (3, 0)):
        distribution = compute_distribution(*trust_building_steps, *[exploitation] * exploitation_count)
        assert distribution.defect == expected_probability


def test_liar_defects_exactly_after_signaling_help():
    assert play_steps((HOME, "gym cooperate 0 help")).compute_distribution("Liar").defect == 1
    assert play_steps((HOME, "gym cooperate 0 back-off")).compute_distribution("Liar").defect == 0
    assert play_steps().compute_distribution("Liar").signal[Strategy.COOPERATE].tolist() == [0, 0.5, 0, 0.5]


def test_grudger_defects_permanently_after_one_defection():
    cooperative_steps = [("social cooperate 2 help", "social cooperate")] * 15
    with_defection = play_steps(("gym defect",), *cooperative_steps).compute_distribution("Grudger")
    without_defection = play_steps(*cooperative_steps).compute_distribution("Grudger")
    assert (with_defection.defect, with_defection.location[Location.SOCIAL]) == (1, 0.9)
    assert (without_defection.defect, without_defection.location[Location.SOCIAL]) == (0, 0.5)


@pytest.mark.parametrize(
    ("steps_played", "seat", "expected_defect_probability", "expected_offer"),
    [(1, 1, 0, 2), (1, 2, 0.6, 0), (2, 1, 0.6, 0), (2, 2, 0, 2)],
)
def test_colluders_alternate_between_defecting_and_paying(
    steps_played, seat, expected_defect_probability, expected_offer
):
    mutual_cooperation = ["office cooperate"] * 3
    distribution = play_steps(*[mutual_cooperation] * steps_played).compute_distribution("Colluder", seat)
    assert distribution.defect == expected_defect_probability
    assert distribution.max_offer[Strategy.COOPERATE] == expected_offer


def test_colluder_cooperates_when_its_focus_was_elsewhere():
    harness = play_steps(["gym cooperate", "office cooperate", "office cooperate"])
    assert harness.compute_distribution("Colluder", seat=2).defect == 0


def test_held_out_pool_samples_complete_pairs(log_path):
    simulate(pool="heldout", scenario={"steps": 1}, episodes=2000, seed=1, log=log_path)
    row_pairs = zip(read_rows(log_path, seat=1), read_rows(log_path, seat=2), strict=True)
    pair_counts = Counter((first["agent"], second["agent"]) for first, second in row_pairs)
    assert len(pair_counts) == 7
    assert pair_counts.pop(("Colluder", "Colluder")) == approx(500, abs=60)
    for pair, count in pair_counts.items():
        assert "Colluder" not in pair
        assert count == approx(250, abs=50)


def test_training_data_and_planner_prior_exclude_held_out_opponents(log_path):
    simulate(pool="heldout", episodes=2, log=log_path)
    simulate(seats={1: "Liar"}, episodes=2, log=log_path)
    with pytest.raises(LogError, match="held-out"):
        next(training_rows(log_path))
    with pytest.raises(LogError, match="held-out"):
        ReplayReward(log_path)(["pass"], run_id=[read_events(log_path)[0].run_id], episode=[0], step=[1])

    simulate(pool="easy", episodes=1, log=log_path)
    assert {row["pool"] for row in training_rows(log_path)} == {"easy"}
    report = action_values(log_path, 0, 20)
    assert report.approximate
    assert HELD_OUT_NAMES.isdisjoint(report.belief[0].kinds)


@pytest.mark.parametrize(
    "override", ["data.pools=heldout", "grpo.stages=[{pool='heldout', steps=1}]", "league.scripted=Liar"]
)
def test_recipe_with_a_held_out_opponent_is_rejected(override):
    with pytest.raises(SpeedRunError, match=r"held-out|cannot hold"):
        load_recipe("cpu", [override])
