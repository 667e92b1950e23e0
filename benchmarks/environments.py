"""Compares the PettingZoo, Gymnasium and OpenEnv environments with their peers.

All of them play random actions, and the times include resets.
"""

import asyncio
import contextlib
import functools
import multiprocessing
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence

import gymnasium
import numpy as np
from measurement import SPEEDRUN_COMMAND, Rate, compare_rates, measure_peer
from numpy.typing import NDArray
from peers.openenv_server import EchoAction, EchoEnvironment, EchoObservation, measure_best_rate

import speedrun
from actors.server.app import create_openenv_application, create_server
from actors.server.config import ServerConfig
from actors.transport.listener import create_tcp_listener
from speedrun import Action

HORIZON = 20
VECTOR_BATCH_SIZES = (256, 1024, 4096, 8192)
rng = np.random.default_rng()


def sample_actions(*shape: int) -> NDArray[np.int64]:
    """Return uniformly random actions, with the four fields along a last axis after `shape`."""
    return rng.integers((4, 2, 11, 4), size=(*shape, 4))


def sample_text_actions() -> list[dict[str, str]]:
    """Return uniformly random actions as text replies for the OpenEnv server."""
    return [{"text": Action.from_fields(*fields).to_text()} for fields in sample_actions(100_000).tolist()]


def measure_parallel_env(step_count: int = 40_000) -> Rate:
    """Return the joint steps per second of the PettingZoo environment."""
    env = speedrun.parallel_env()
    joint_actions = [dict(zip(env.possible_agents, actions, strict=True)) for actions in sample_actions(step_count, 3)]
    env.reset()
    start_time = time.perf_counter()
    for joint_action in joint_actions:
        env.step(joint_action)
        if not env.agents:
            env.reset()
    return Rate(step_count / (time.perf_counter() - start_time))


def measure_vector_env(batch_size: int, step_count: int = 2_000_000) -> Rate:
    """Return the steps per second of the Gymnasium vector environment, summed over its `batch_size` episodes."""
    env = gymnasium.make_vec("speedrun:SpeedRun-v0", batch_size)
    actions_by_step = sample_actions(HORIZON + 1, batch_size)
    env.reset()
    batch_count = step_count // batch_size // HORIZON
    start_time = time.perf_counter()
    for _ in range(batch_count):
        for actions in actions_by_step:  # The last call only resets, and is not counted as a step.
            env.step(actions)
    return Rate(batch_count * HORIZON * batch_size / (time.perf_counter() - start_time))


def measure_server(url: str, actions: Sequence[Mapping[str, object]]) -> Rate:
    """Return the steps per second of an OpenEnv server, at its best number of connections."""
    return Rate(asyncio.run(measure_best_rate(url, actions, HORIZON)))


def serve_echo_environment(listener: socket.socket) -> None:
    """Serve the trivial environment with SpeedRun's server settings."""
    create_server(create_openenv_application(EchoEnvironment, EchoAction, EchoObservation, ServerConfig())).run(
        [listener]
    )


@contextlib.contextmanager
def start_servers() -> Iterator[tuple[str, str]]:
    """Start a server for the trivial environment and `speedrun serve`, and yield their URLs."""
    serve_command = [*SPEEDRUN_COMMAND, "serve", "--port", "0"]
    with (
        create_tcp_listener("http", "127.0.0.1", 0) as listener,
        subprocess.Popen(serve_command, stdout=subprocess.PIPE, text=True) as speedrun_server,
    ):
        assert speedrun_server.stdout is not None
        echo_server = multiprocessing.get_context("spawn").Process(target=serve_echo_environment, args=(listener,))
        echo_server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}", speedrun_server.stdout.readline().strip()
        finally:
            echo_server.terminate()
            speedrun_server.terminate()


def main() -> None:
    """Print one comparison for each environment API."""
    # These two calls compile the rules.
    measure_parallel_env(1)
    measure_vector_env(1, HORIZON)

    compare_rates(
        {"PettingZoo rps_v2": lambda: measure_peer("pettingzoo_rps"), "parallel_env": measure_parallel_env},
        target_ratio=2,
    )
    vector_envs = {
        f"{size:,} vector environments": functools.partial(measure_vector_env, size) for size in VECTOR_BATCH_SIZES
    }
    compare_rates({"JaxMARL coin_game": lambda: measure_peer("jaxmarl_coin_game"), **vector_envs}, target_ratio=2)
    with start_servers() as (echo_url, speedrun_url):
        compare_rates(
            {
                "SpeedRun's server with a trivial environment": lambda: measure_server(echo_url, [{"value": 1}]),
                "speedrun serve": lambda: measure_server(speedrun_url, sample_text_actions()),
            },
            target_ratio=0.7,
        )


if __name__ == "__main__":
    main()
