"""Selects the environment logic for a scenario."""

from typing import Any

from speedrun.envs.core import BatchEnv
from speedrun.envs.env_config import EnvConfig
from speedrun.envs.move_env import MoveBatchEnv
from speedrun.envs.talk_env import TalkBatchEnv


def get_batch_env_class(config: EnvConfig) -> type[BatchEnv[Any]]:
    """Return the class that plays the scenario of `config`."""
    return TalkBatchEnv if config.scenario.talk else MoveBatchEnv
