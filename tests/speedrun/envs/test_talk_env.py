"""Tests the Gymnasium and PettingZoo environments in a scenario with talk."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test

from actors import simulate
from replay import Recorder, data_frame, verify
from speedrun import ActionWithForecast, Claim, Message, Promise, Request, SpeedRunError, parallel_env
from tests.support.environments import ENV_ID, ENV_KINDS, create_env, play_step
from tests.support.talk import GYM, FixedAgent, create_scenario

SCENARIO = create_scenario(talk={"rounds": 2}, reward={"false_claim": -1, "broken_promise": -2, "forecast": 1})
TURN_COUNT = 12
MESSAGE = Message("Come along.", promise=Promise("office", "cooperate"), claim=Claim("real"))


def build_action(*messages):
    """Return the integers of a move to the gym, followed by `messages` and by empty slots."""
    return np.array([2, 0, 0, 0, *np.ravel(messages), *[0] * 10 * (2 - len(messages))], int)


def test_environments_pass_the_api_checks():
    check_env(gymnasium.make(ENV_ID, scenario=SCENARIO).unwrapped, skip_render_check=True)
    parallel_api_test(parallel_env(scenario=SCENARIO), num_cycles=2 * TURN_COUNT)


@pytest.mark.parametrize("pool", ["wild", "heldout"])
def test_environment_gives_the_prompts_and_rewards_of_a_run(pool):
    move = ActionWithForecast("gym", "cooperate", forecast={1: 0.9})
    agent = FixedAgent(MESSAGE, move)
    summary = simulate(agent, scenario=SCENARIO, pool=pool, episodes=1, seed=5)
    env = gymnasium.make(ENV_ID, scenario=SCENARIO, pool=pool).unwrapped
    env.reset(seed=5)
    total_reward = 0
    for observation in agent.observations:
        for _ in range(2):
            assert env.step(MESSAGE)[1:3] == (0, False)
        assert env.observation().prompt() == observation.prompt()
        assert env.observation().conversation == observation.conversation
        _, reward, is_done, _, info = env.step(move)
        assert info.pop("unplayable") is None
        assert info["r_broken_promise"] == -4
        assert sum(info.values()) == pytest.approx(reward)
        total_reward += reward
    assert is_done
    assert total_reward == pytest.approx(summary.mean_reward)


def test_numeric_message_reaches_only_its_recipient():
    def observe_round(*messages):
        env = parallel_env(scenario=SCENARIO)
        env.reset(seed=1)
        observations, *_ = env.step({"seat_0": None, "seat_1": build_action(*messages), "seat_2": None})
        return env, observations

    env, observations = observe_round([2, 4, 1, 6, 1, 0, 0, 1, 0, 0])
    _, silent_observations = observe_round()
    (message,) = env.observation("seat_0").inbox
    assert (message.sender, message.to) == (1, 0)
    expected_acts = (Promise("social", "cooperate", 5), Claim("rumour"), Request("office"))
    assert (message.promise, message.claim, message.request) == expected_acts
    differences = observations["seat_0"] - silent_observations["seat_0"]
    assert {name: value for name, value in zip(env.feature_names, differences, strict=True) if value} == {
        "seat+1.promise_location.social": 1,
        "seat+1.promise_strategy.cooperate": 1,
        "seat+1.promise_offer": 0.5,
        "seat+1.claim_card.rumour": 1,
        "seat+1.request_location.office": 1,
    }
    assert observations["seat_2"].tobytes() == silent_observations["seat_2"].tobytes()


def test_features_show_the_turn_and_a_caught_lie():
    env = parallel_env(scenario=SCENARIO)
    observations, _ = env.reset(seed=1)
    rows = [observations["seat_0"]]
    for turn in ({"seat_1": Message(promise=Promise("home"))}, {}, dict.fromkeys(env.agents, GYM)):
        rows.append(env.step(dict.fromkeys(env.agents) | turn)[0]["seat_0"])
    features = dict(zip(env.feature_names, np.transpose(rows).tolist(), strict=True))
    assert features["talking"] == [1, 1, 0, 1]
    assert features["rounds_played"] == [0, 0.5, 1, 0]
    assert features["seat+1.lies"] == [0, 0, 0, 0.5]
    assert features["seat+1.last_lie"] == [0, 0, 0, 1]
    assert features["seat+2.lies"] == [0, 0, 0, 0]


@pytest.mark.parametrize("kind", ENV_KINDS)
def test_recorded_random_play_verifies_and_a_copy_continues_identically(kind, log_path):
    env = create_env(kind, scenario=SCENARIO, recorder=Recorder(log_path), render_mode="ansi")
    env.reset(seed=2)
    results = [play_step(env, turn) for turn in range(4)]
    copies = [copy.copy(env), pickle.loads(pickle.dumps(env))]
    assert "you to" in str(env.render())
    results += [play_step(env, turn) for turn in range(4, TURN_COUNT)]
    for duplicate in copies:
        assert [play_step(duplicate, turn) for turn in range(4, TURN_COUNT)] == results[4:]
    assert max(np.abs(observations).max() for observations, _ in results) <= 1
    env.close()
    assert verify(log_path).episodes == (3 if kind == "vector" else 1)
    steps = data_frame(log_path, "steps").query("seat == 0 and episode == 0")
    assert steps["reward"].tolist() == [rewards[0] for _, rewards in results[2::3]]
    assert all(len(messages) for messages in steps["messages"])


def test_wrong_kind_of_action_is_rejected_and_changes_nothing():
    env = gymnasium.make(ENV_ID, scenario=create_scenario()).unwrapped
    env.reset(seed=1)
    for action, error in [
        (GYM, "this turn is a talk round.*not Action"),
        ({"location": "gym", "strategy": "defect"}, "this turn is a talk round.*not a move"),
        ([2, 0, 0, 0], "must be 24 integers"),
        (build_action([3, *[0] * 9]), "must be at least 0 and below"),
    ]:
        with pytest.raises(SpeedRunError, match=error):
            env.step(action)
    assert env.observation().talk_round == 1
    assert "recipient" in env.step(Message("Hi.", to=7))[4]["unplayable"]
    with pytest.raises(SpeedRunError, match=r"this turn is a move.*not Message"):
        env.step(MESSAGE)
    assert env.step(GYM)[4]["r_format"] < 0


def test_custom_opponent_talks_and_listens(tmp_path):
    (tmp_path / "echo.py").write_text(
        "from speedrun import Action, Message\n"
        "class Echo:\n"
        "    def talk(self, observation):\n"
        "        return [Message(message.text.upper()) for message in observation.inbox if message.sender == 0]\n"
        "    def act(self, observation):\n"
        "        return Action('gym', 'cooperate')\n"
    )
    scenario = SCENARIO | {"pools": {"echo": {"opponents": [f"{tmp_path}/echo.py:Echo", "Honest"]}}}
    env = gymnasium.make(ENV_ID, scenario=scenario, pool="echo").unwrapped
    env.reset(seed=1)
    env.step(Message("hello"))
    env.step(None)
    assert "HELLO" in [message.text for message in env.observation().inbox]
