"""`SpeedRunClient` accepts every action form, and returns the observation that a local agent receives."""

import copy
import pickle

import numpy as np
import pytest

from actors import simulate
from actors.server.client import SpeedRunAction, SpeedRunClient
from speedrun import Action, SpeedRunError


def convert_to_lists(value):
    """Replace Pydantic models and tuples with lists, recursively."""
    if hasattr(value, "model_dump"):
        value = list(value.model_dump().values())
    return [convert_to_lists(item) for item in value] if isinstance(value, list | tuple) else value


def test_client_observation_equals_local_agent_observation(server_url, log_path):
    action = Action("office", "defect", 3)
    expected_observations = []

    def record_observation(observation):
        expected_observations.append(observation)
        return action

    simulate(record_observation, episodes=1, seed=2, log=log_path)
    action_forms = [action, SpeedRunAction(location="office", strategy="defect", offer=3), action.to_text()]
    with SpeedRunClient(server_url).sync() as client:
        result = client.reset(seed=2, episode_id="my-episode")
        for step_index, expected in enumerate(expected_observations):
            assert result.observation.messages() == expected.messages()
            view = result.observation.view
            for name, value in ((name, getattr(view, name)) for name in view.model_fields_set):
                assert convert_to_lists(value) == convert_to_lists(getattr(expected, name)), name
            result = client.step(action_forms[step_index % len(action_forms)])
        assert result.done
        assert client.state().model_dump() == {"episode_id": "my-episode", "step_count": 20}


def test_client_accepts_numpy_scalars(server_url):
    fields = {"location": np.str_("social"), "strategy": "cooperate", "offer": np.int64(3)}
    with SpeedRunClient(server_url).sync() as client:
        expected_reset = client.reset(seed=5, episode=2)
        expected_step = client.step(Action("social", "cooperate", 3))
        for action in (Action(**fields), SpeedRunAction(**fields), fields | {"offer": np.float32(3)}):
            assert client.reset(seed=np.int64(5), episode=np.uint8(2)) == expected_reset
            assert client.step(action) == expected_step
        assert client.step("\ud800").observation.unplayable
        with pytest.raises(SpeedRunError, match="'seed' must be a number or a string, not object"):
            client.reset(seed=object())


def test_client_can_be_copied_unless_connected(server_url):
    client = SpeedRunClient(server_url)
    with client.sync() as connection:
        expected_result = connection.reset(seed=1)
        with pytest.raises(SpeedRunError, match="a connected client cannot be copied"):
            copy.copy(client)
    with pickle.loads(pickle.dumps(client)).sync() as connection:
        assert connection.reset(seed=1) == expected_result
