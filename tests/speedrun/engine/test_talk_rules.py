import itertools

import numpy as np
import pytest

from speedrun import load_scenario
from speedrun.constants import SPEAKER_KINDS, Kind, Note
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters
from speedrun.engine.talk_state import create_messages
from speedrun.planner.talk_belief import TalkBelief
from speedrun.talk_simulator import TalkSimulator
from tests.support.talk import create_scenario


def create_simulator(kinds, episode_count=200, external_seat_mask=0, **overrides):
    scenario = load_scenario(create_scenario(**{"steps": 20} | overrides))
    parameters_array = build_parameters(scenario)
    worlds = DealGenerator(parameters_array, scenario.pools["wild"], kinds, 1, "train", range(episode_count))
    return TalkSimulator(parameters_array, worlds, external_seat_mask), parameters_array


def test_exactly_one_seat_has_the_note_and_it_changes_with_the_step():
    simulator, _ = create_simulator([Kind.HERMIT] * 3, cards={"chance": 1})
    holders = []
    for _ in range(4):
        simulator.start_step()
        (holder_mask,) = np.unique(simulator.state.private["note"] != Note.NONE, axis=0)
        holders += np.flatnonzero(holder_mask).tolist()
        simulator.play_round()
        simulator.play_moves()
    assert holders == [2, 0, 1, 2]


def test_listener_catches_a_false_claim_only_if_its_payoff_shows_the_card():
    simulator, _ = create_simulator([Kind.UNKNOWN] * 3, external_seat_mask=0b111, cards={"chance": 1})
    simulator.start_step()
    deals = simulator.state.deal
    simulator.turns[:] = create_messages(1)
    simulator.turns["is_sent"][:, 2, 0] = 1
    simulator.turns["claim_card"][:, 2, 0] = 1 - deals["card_real"]
    simulator.play_round()
    simulator.moves["location"] = (2, 1, 1)  # Only seat 0 goes to the gym, and no card affects home.
    simulator.play_moves()
    is_gym_card = deals["card"] == 5
    assert is_gym_card.any()
    assert (simulator.verdicts["false_claims"][:, 0, 2, 0] == 1).all()
    assert (simulator.talk.relations["lie_count"][:, 0, 2] == is_gym_card).all()
    assert not simulator.talk.relations["lie_count"][:, 1, 2].any()


@pytest.mark.parametrize(("seat_count", "max_messages"), list(itertools.product((2, 3, 7), (1, 2))))
def test_every_speaker_plays_legal_moves_and_messages(seat_count, max_messages):
    for kind in SPEAKER_KINDS:
        overrides = {"talk": {"rounds": 2, "max_messages": max_messages}, "cards": {"informed_seats": [0, 1]}}
        simulator, _ = create_simulator([None, *[kind] * (seat_count - 1)], 20, seats=seat_count, **overrides)
        for _ in range(simulator.horizon):
            simulator.start_step()
            for _ in range(2):
                simulator.play_round()
                assert not (simulator.turns["recipient"] == np.arange(seat_count)[:, None]).any()
            assert not simulator.play_moves()["fault"].any()


def test_belief_identifies_the_speakers_and_is_calibrated_about_the_card():
    simulator, parameters_array = create_simulator([Kind.HONEST, None, None], 60)
    belief = TalkBelief(parameters_array)
    card_probabilities, card_labels = [], []
    for _ in range(simulator.horizon):
        simulator.start_step()
        belief.update_belief(simulator.get_view(0))
        simulator.play_round()
        belief.update_belief(simulator.get_view(0))
        card_probabilities += map(belief.compute_card_probability, range(60))
        card_labels += simulator.state.deal["card_real"].tolist()
        simulator.play_moves()
    kinds = simulator.state.private["kind"]
    assert np.mean([belief.compute_kind_probabilities(row)[1, kinds[row, 1]] for row in range(60)]) > 0.6
    errors = np.array(card_probabilities) - card_labels
    variances = np.array(card_probabilities) * (1 - np.array(card_probabilities))
    assert np.mean(errors**2) == pytest.approx(variances.mean(), abs=0.015)
    assert np.mean(errors**2) < 0.1
