"""Helpers for the tests of the environment APIs."""

import gymnasium
import numpy as np

from replay.log.events import RunEnded
from speedrun import parallel_env
from tests.support.logs import read_events

ENV_ID = "speedrun:SpeedRun-v0"
ENV_KINDS = ("single", "vector", "parallel")
VECTOR_SIZE = 3


def create_env(kind, **options):
    if kind == "parallel":
        return parallel_env(seats=[0, 1], **options)
    if kind == "vector":
        return gymnasium.make_vec(ENV_ID, VECTOR_SIZE, threads=2, **options)
    return gymnasium.make(ENV_ID, **options)


def play_step(env, action_seed):
    """Play a random action in every controlled seat, and return the observations and rewards as lists."""
    agents = getattr(env, "possible_agents", None)
    limits = (env.action_space(agents[0]) if agents else getattr(env, "single_action_space", env.action_space)).nvec
    actions = np.random.default_rng(action_seed).integers(limits, size=(VECTOR_SIZE, len(limits)))
    if agents:
        observations, rewards, *_ = env.step(dict(zip(agents, actions, strict=False)))
        return [observation.tolist() for observation in observations.values()], list(rewards.values())
    observations, rewards, *_ = env.step(actions if hasattr(env, "num_envs") else actions[0])
    return observations.tolist(), np.ravel(rewards).tolist()


def read_run_endings(log_path):
    return [event for event in read_events(log_path) if isinstance(event, RunEnded)]
