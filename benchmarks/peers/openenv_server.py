"""Prints the number of steps per second of OpenEnv's server with a trivial environment, at its best concurrency."""

import asyncio
import itertools
import math
import multiprocessing
import socket
import time
from collections.abc import Iterator, Mapping, Sequence

import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_app

CONNECTION_COUNTS = (1, 4, 16, 32, 64)
STEP_COUNT = 12_800


class EchoAction(Action):  # type: ignore[misc]
    """An action with one integer."""

    value: int = 0


class EchoObservation(Observation):  # type: ignore[misc]
    """An observation that repeats the action's integer."""

    value: int = 0


class EchoEnvironment(Environment):  # type: ignore[misc]
    """An environment that does no work. It overrides the async methods, so the server bypasses its thread pool."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, *_args: object, **_kwargs: object) -> EchoObservation:
        """Return the default observation."""
        return EchoObservation()

    def step(self, action: EchoAction, *_args: object, **_kwargs: object) -> EchoObservation:
        """Return the action's value."""
        return EchoObservation(value=action.value, reward=1.0)

    async def reset_async(self, *_args: object, **_kwargs: object) -> EchoObservation:
        """Call `reset` on the event loop."""
        return self.reset()

    async def step_async(self, action: EchoAction, *_args: object, **_kwargs: object) -> EchoObservation:
        """Call `step` on the event loop."""
        return self.step(action)

    @property
    def state(self) -> State:
        """An empty state."""
        return State()


def run_server(listener: socket.socket) -> None:
    """Serve `EchoEnvironment` on `listener` until the process is terminated."""
    app = create_app(EchoEnvironment, EchoAction, EchoObservation, max_concurrent_envs=sum(CONNECTION_COUNTS))
    uvicorn.Server(uvicorn.Config(app, log_level="critical", ws_per_message_deflate=False)).run([listener])


async def measure_rate(
    url: str, connection_count: int, actions: Iterator[Mapping[str, object]], horizon: float
) -> float:
    """Return the total steps per second of concurrent clients, each of which resets after every `horizon` steps."""
    clients = [GenericEnvClient(base_url=url, connect_timeout_s=60) for _ in range(connection_count)]
    for client in clients:
        await client.connect()
        await client.reset()

    async def play_steps(client: GenericEnvClient) -> None:
        for step in range(1, STEP_COUNT // connection_count + 1):
            await client.step(next(actions))
            if step % horizon == 0:
                await client.reset()

    start_time = time.perf_counter()
    await asyncio.gather(*map(play_steps, clients))
    seconds = time.perf_counter() - start_time
    for client in clients:
        await client.close()
    return STEP_COUNT / seconds


async def measure_best_rate(url: str, actions: Sequence[Mapping[str, object]], horizon: float = math.inf) -> float:
    """Return the highest result of `measure_rate` over `CONNECTION_COUNTS`, cycling through `actions`."""
    action_cycle = itertools.cycle(actions)
    return max([await measure_rate(url, count, action_cycle, horizon) for count in CONNECTION_COUNTS])


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = multiprocessing.get_context("spawn").Process(target=run_server, args=(listener,), daemon=True)
        server.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        print(asyncio.run(measure_best_rate(url, [{"value": 1}])))
        server.terminate()
