"""The game: its actions, observations, scenarios and agent interface.

Importing this package loads neither NumPy nor Numba.
"""

# With string annotations, `inspect.signature` works on functions whose types are imported only for type checkers.
from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from speedrun.actions.action import Action, Completion
from speedrun.actions.message import ActionWithForecast, Claim, DeliveredMessage, Message, Promise, Request
from speedrun.actions.parser import read_reply
from speedrun.agents.interface import Agent, BatchAgent, FunctionAgent, ObjectAgent
from speedrun.agents.linear_policy import LinearPolicy
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import DEFAULT_SCENARIO, ScenarioSource, load_scenario
from speedrun.constants import Split
from speedrun.errors import ScenarioError, SpeedRunError
from speedrun.infra.validation import require_extra
from speedrun.observations.observation import Observation

if TYPE_CHECKING:
    from speedrun.envs.episode_sink import EpisodeSinkFactory
    from speedrun.envs.pettingzoo_env import SpeedRunParallelEnv
    from speedrun.envs.rendering import RenderMode

__all__ = [
    "Action",
    "ActionWithForecast",
    "Agent",
    "BatchAgent",
    "Claim",
    "Completion",
    "DeliveredMessage",
    "FunctionAgent",
    "LinearPolicy",
    "Message",
    "ObjectAgent",
    "Observation",
    "Promise",
    "Request",
    "Scenario",
    "ScenarioError",
    "SpeedRunError",
    "load_scenario",
    "parallel_env",
    "read_reply",
]


def parallel_env(
    *,
    seats: Iterable[int] | None = None,
    pool: str | None = None,
    scenario: ScenarioSource = DEFAULT_SCENARIO,
    split: Split = "train",
    recorder: EpisodeSinkFactory | None = None,
    render_mode: RenderMode | None = None,
) -> SpeedRunParallelEnv:
    """Create a PettingZoo parallel environment.

    Args:
        seats: The seats that the caller controls, which must include 0. The default is every seat.
        pool: The opponent pool that fills the other seats; "wild" by default. It requires `seats`.
        scenario: A built-in scenario's name, the path of a TOML file, a mapping of overrides or a `Scenario`.
        split: "train", "validation" or "test". One seed generates unrelated episodes in each split.
        recorder: A `replay.Recorder` that logs the episodes, or None.
        render_mode: "ansi", "human", "rgb_array" or None.

    Returns:
        An environment with one agent, named `seat_N`, per controlled seat.

    Raises:
        SpeedRunError: The `rl` extra is not installed, or an argument is invalid.
    """
    require_extra("rl", "parallel_env", "pettingzoo")
    from speedrun.envs.pettingzoo_env import SpeedRunParallelEnv

    return SpeedRunParallelEnv(
        seats=seats, pool=pool, scenario=scenario, split=split, recorder=recorder, render_mode=render_mode
    )


def _register_environment(gymnasium: ModuleType) -> None:
    gymnasium.register(
        "SpeedRun-v0",
        "speedrun.envs.gymnasium_env:SpeedRunEnv",
        vector_entry_point="speedrun.envs.gymnasium_vector_env:SpeedRunVectorEnv",
        # The environment validates its own calls, and `copy.copy` of a wrapper would share the environment inside it.
        order_enforce=False,
        disable_env_checker=True,
    )


# The hook registers the environment in either import order, and does not import Gymnasium itself.
wrapt.register_post_import_hook(_register_environment, "gymnasium")
