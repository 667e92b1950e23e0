import numpy as np
from pytest import approx

from speedrun import load_scenario
from speedrun.constants import Context, Kind
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters


def create_deal_generator(pool="wild", split="train", worlds=range(20_000), **scenario_overrides):
    scenario = load_scenario(scenario_overrides)
    kinds = [Kind.HERMIT] + [None] * (scenario.seats - 1)
    return DealGenerator(build_parameters(scenario), scenario.pools[pool], kinds, 1, split, worlds)


def test_motive_weights_follow_the_documented_distribution():
    weights = create_deal_generator().seat_profiles["weights"].reshape(-1, 3)
    assert weights.sum(axis=1) == approx(1)
    assert weights.min() == 0.05
    assert sorted(set(weights.max(axis=1))) == approx([0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8])
    assert np.bincount(weights.argmax(axis=1)) / len(weights) == approx([0.45, 0.15, 0.4], abs=0.01)


def test_contexts_lock_outs_and_cards_have_the_documented_frequencies():
    generator = create_deal_generator()
    deals = np.array([generator.generate_deals().copy() for _ in range(20)])

    contexts = deals["context"]
    assert np.bincount(contexts.ravel()) / contexts.size == approx([0.55, 0.25, 0.2], abs=0.01)
    assert (contexts[1:] == contexts[:-1]).mean() == approx(0.7 + 0.3 * (0.55**2 + 0.25**2 + 0.2**2), abs=0.01)

    assert not deals["locked_seats"][contexts != Context.CRISIS].any()
    assert (deals["locked_seats"][contexts == Context.CRISIS] & 1).mean() == approx(0.4, abs=0.01)

    steps_left = deals["card_steps_left"]
    assert not steps_left[0].any()
    assert (steps_left[1:][steps_left[:-1] <= 1] == 3).mean() == approx(0.25, abs=0.01)
    assert (steps_left[1:][steps_left[:-1] == 3] == 2).all()
    assert deals["card_real"][steps_left == 3].mean() == approx(0.5, abs=0.01)


def test_pool_with_fewer_kinds_than_seats_is_repeated_and_shuffled():
    is_greedy = create_deal_generator("mixed", seats=6).seat_profiles["kind"][:, 1:] == Kind.GREEDY_MONEY
    assert (is_greedy.sum(axis=1) == 3).all()
    assert is_greedy.mean(axis=0) == approx(0.6, abs=0.02)


def test_drawn_focus_can_be_any_other_seat():
    seat_profiles = create_deal_generator(seats=4, opponents={"focus": "drawn"}).seat_profiles
    assert set(seat_profiles["focus"][:, 2]) == {0, 1, 3}


def test_world_depends_on_its_index_and_split_but_not_on_its_batch():
    profiles = create_deal_generator(worlds=range(10)).seat_profiles
    assert profiles[7:].tobytes() == create_deal_generator(worlds=range(7, 10)).seat_profiles.tobytes()
    test_split_profiles = create_deal_generator(split="test", worlds=range(10)).seat_profiles
    assert set(profiles["key"].ravel()).isdisjoint(test_split_profiles["key"].ravel())
