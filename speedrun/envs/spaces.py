"""The action and observation spaces of the Gymnasium and PettingZoo environments."""

import numpy as np
from gymnasium import spaces

from speedrun.config.scenario import Scenario
from speedrun.envs.env_config import list_action_limits
from speedrun.envs.features import list_feature_names
from speedrun.envs.talk_encoding import list_talk_feature_names


def build_action_space(scenario: Scenario) -> spaces.MultiDiscrete:
    """Return the space of one seat's (location, strategy, offer, signal), followed by the fields of any messages."""
    return spaces.MultiDiscrete(list_action_limits(scenario))


def list_observation_names(scenario: Scenario) -> list[str]:
    """Return the name of each feature in one seat's observation."""
    return list_feature_names(scenario.seats) + list_talk_feature_names(scenario)


def build_observation_space(scenario: Scenario, observer_count: int = 1) -> spaces.Box:
    """Return the space of the concatenated feature vectors of `observer_count` seats."""
    return spaces.Box(-1, 1, (observer_count * len(list_observation_names(scenario)),), np.float32)
