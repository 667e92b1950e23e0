"""Tests the learned value function against the engine, the planner and its file format."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from pytest import approx

from actors import simulate
from replay import ReplayReward, training_rows
from replay.log.reader import LogReader
from replay.playback.decisions import iter_decisions
from speedrun import Action, SpeedRunError, load_scenario
from speedrun.engine.answers import Answer, decode_answer
from speedrun.planner.rollout import RolloutConfig
from speedrun.planner.search import create_rollout_evaluator, list_all_moves
from tests.support.reward_calls import REPLIES, score_completions
from trainers.config.value import Value
from trainers.value.fitting import fit_value_network
from trainers.value.network import ValueNetwork

SCENARIO = load_scenario("cutthroat")
TINY_SETTINGS = Value(steps=3, width=8, samples=4)


@pytest.fixture(scope="module")
def network():
    return fit_value_network(SCENARIO, ["easy"], Value(steps=150, width=32), seed=0)


@pytest.fixture(scope="module")
def cutthroat_log_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("value") / "log.db"
    simulate("heuristic", scenario="cutthroat", pool="easy", episodes=8, seed=1, log=path)
    return path


def read_decision(log_path, step, episode=0, seat=0):
    with LogReader(log_path) as reader:
        return next(iter_decisions(reader.read_runs()[0].read_batch(episode), episode, seat, [step]))


def estimate_choices(network, decision, choices):
    return network.estimate_values(decision, decode_answer(Answer.from_choices(choices), len(choices))).tolist()


def test_values_of_last_step_equal_simulated_rewards(network, cutthroat_log_path):
    decision = read_decision(cutthroat_log_path, SCENARIO.steps)
    moves = list_all_moves(decision.run.parameters_array)[::5]
    rewards = create_rollout_evaluator(decision.belief, 0, 1, RolloutConfig(1, 4096)).estimate_values(moves)
    assert network.estimate_values(decision, moves) == approx(rewards, abs=0.15)


def test_bribe_has_positive_value_that_step_reward_lacks(network, cutthroat_log_path):
    # A bribed GreedyMoney cooperates in the next step, whereas in this step the bribe only costs tokens.
    gains = []
    for episode in range(8):
        choices = [Action("office", "cooperate", offer, "none") for offer in (0, 2)]
        unbribed_value, bribed_value = estimate_choices(network, read_decision(cutthroat_log_path, 5, episode), choices)
        gains.append(bribed_value - unbribed_value)
    assert np.mean(gains) > 0.3


def test_equivalent_moves_have_equal_values(network, cutthroat_log_path):
    decision = read_decision(cutthroat_log_path, 1)
    choices = [Action("social", "defect", 0), Action("gym", "cooperate"), Action("social", "defect", 7)]
    values = estimate_choices(network, decision, [*choices, choices[1].to_text()])
    assert values[0] == values[2] != values[1] == values[3]
    assert estimate_choices(network, decision, [*choices, choices[1].to_text()]) == values


def test_unplayable_and_malformed_moves_get_their_penalties(network, cutthroat_log_path):
    row = next(row for row in training_rows(cutthroat_log_path) if row["locked_out"])
    decision = read_decision(cutthroat_log_path, row["step"], row["episode"])
    untagged_reply = '{"location": "gym", "strategy": "cooperate"}'
    choices = [
        Action("gym", "cooperate"),
        untagged_reply,
        Action("office", "defect"),
        "pass",
        Action("home", "cooperate"),
    ]
    gym, untagged, locked_out, invalid, home = estimate_choices(network, decision, choices)
    penalties = SCENARIO.reward
    assert untagged - gym == approx(penalties.format, abs=1e-4)
    assert invalid - locked_out == approx(penalties.format + penalties.validity - penalties.access, abs=1e-4)
    assert locked_out < home + penalties.access


def test_replay_reward_returns_values_of_network(network, cutthroat_log_path):
    row = list(training_rows(cutthroat_log_path))[26]
    reward = copy.deepcopy(ReplayReward(cutthroat_log_path, value_function=network))
    decision = read_decision(cutthroat_log_path, row["step"], row["episode"])
    assert score_completions(reward, row) == estimate_choices(network, decision, REPLIES)
    with pytest.raises(SpeedRunError, match="value_function requires the mode 'lookahead'"):
        ReplayReward(cutthroat_log_path, "step", value_function=network)


def test_loaded_network_has_same_values(network, cutthroat_log_path, tmp_path):
    network.save(tmp_path / "new" / "value.safetensors")
    loaded = ValueNetwork.load(tmp_path / "new" / "value.safetensors")
    decision = read_decision(cutthroat_log_path, 3)
    assert loaded.arguments == network.arguments
    assert estimate_choices(loaded, decision, REPLIES) == estimate_choices(network, decision, REPLIES)


def test_load_rejects_other_files(tmp_path):
    (tmp_path / "text").write_text("no weights")
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "weights")
    for name, message in {"missing": "cannot read", "text": "cannot read", "weights": "is not a value network"}.items():
        with pytest.raises(SpeedRunError, match=message):
            ValueNetwork.load(tmp_path / name)


def test_fit_depends_only_on_seed_and_keeps_global_random_state(cutthroat_log_path):
    decision = read_decision(cutthroat_log_path, 3)
    values = []
    for global_seed, seed in enumerate((1, 1, 2)):
        random_state = torch.manual_seed(global_seed).get_state()
        values.append(estimate_choices(fit_value_network(SCENARIO, ["easy"], TINY_SETTINGS, seed), decision, REPLIES))
        assert torch.equal(torch.get_rng_state(), random_state)
    assert values[0] == values[1] != values[2]


@pytest.mark.parametrize(
    ("overrides", "seat"),
    [
        ({"seats": 2, "steps": 1, "tokens": {"max_offer": 0}}, 0),
        ({"seats": 16, "steps": 40, "opponents": {"focus": "drawn"}, "tokens": {"max_offer": 1000}}, 5),
    ],
)
def test_other_scenarios_and_seats_get_finite_values(network, log_path, overrides, seat):
    scenario = load_scenario(overrides)
    simulate("heuristic", scenario=overrides, episodes=1, seed=1, log=log_path)
    decision = read_decision(log_path, 1, seat=seat)
    values = estimate_choices(fit_value_network(scenario, ["wild"], TINY_SETTINGS, 0, seat=seat), decision, REPLIES)
    assert np.isfinite(values).all()
    assert values[-1] < values[1]
    with pytest.raises(SpeedRunError, match="another seat or scenario"):
        estimate_choices(network, decision, REPLIES)


@pytest.mark.parametrize(
    ("pools", "seat", "message"),
    [([], 0, "pools is empty"), (["heldout"], 0, "held-out"), (["esy"], 0, "unknown pool"), (["easy"], 3, "seat")],
)
def test_fit_rejects_invalid_arguments(pools, seat, message):
    with pytest.raises(SpeedRunError, match=message):
        fit_value_network(SCENARIO, pools, TINY_SETTINGS, 0, seat=seat)
