"""Tests the numeric observation vectors."""

import gymnasium
import pytest

from speedrun import parallel_env
from tests.support.action_scripts import ACTION_FIELDS
from tests.support.environments import ENV_ID


def test_first_features_do_not_depend_on_the_pool():
    features_by_agent, _ = parallel_env().reset(seed=3)
    features_with_pool, _ = gymnasium.make(ENV_ID, pool="easy").reset(seed=3)
    assert (features_by_agent["seat_0"] == features_with_pool).all()


def test_features_equal_the_fields_of_the_observation_at_every_step():
    env = parallel_env()
    env.reset(seed=3)
    for step in range(1, 21):
        features_by_agent, *_ = env.step({f"seat_{seat}": ACTION_FIELDS[0, step, seat] for seat in range(3)})
        features_by_name = dict(zip(env.feature_names, features_by_agent["seat_1"].tolist(), strict=True))
        observation = env.observation("seat_1")
        expected = {
            "progress": step / 20,
            "weight.health": observation.weights.health,
            f"context.{observation.context}": 1,
            "locked_out": int(observation.locked_out),
            "real": 0,
            "rumour": 0,
            f"seat+1.location.{observation.last[2].location}": 1,
            f"seat+2.signal.{observation.last[0].signal}": 1,
            "seat+2.offer": observation.last[0].offer / 10,
            "seat+0.tokens": observation.tokens[1] / (observation.tokens[1] + 10),
            "seat+1.defections": observation.records[2].defections / step,
            "seat+1.trusts_me": observation.trust[2][1],
            "seat+2.trusted": observation.trust[1][0],
        }
        assert {name: features_by_name[name] for name in expected} == pytest.approx(expected)
