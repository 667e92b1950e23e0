"""The entry point of an actor's subprocess, which `run_actor_in_subprocess` starts."""

import functools
from collections.abc import Iterator

import anyio
import msgspec
import zmq

from actors.errors import unwrap_exception_group
from actors.infra.async_bridge import run_blocking
from actors.infra.child_process import run_child_main, wait_for_parent_disconnect
from actors.runtime.launcher import WorkerConfig, run_actor_in_task


def _run_worker(requests: Iterator[bytes]) -> None:
    request = next(requests, None)
    if request is None:  # The parent disconnected before it sent the configuration.
        return
    config = msgspec.json.decode(request, type=WorkerConfig)
    with unwrap_exception_group():
        run_blocking(functools.partial(_run_actor, config))


async def _run_actor(config: WorkerConfig) -> None:
    """Run the actor, and cancel it if the parent disconnects, so that the agent's cleanup code still runs."""
    async with anyio.create_task_group() as task_group:

        async def cancel_on_disconnect() -> None:
            await wait_for_parent_disconnect()
            task_group.cancel_scope.cancel()

        task_group.start_soon(cancel_on_disconnect)
        with zmq.Context() as context:
            await run_actor_in_task(context, config.endpoint, config.actor)
        task_group.cancel_scope.cancel()


if __name__ == "__main__":
    run_child_main(_run_worker, exit_immediately=False)
