"""Calls blocking code from async code, and async code from blocking code."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable
from typing import override

import anyio.from_thread
import anyio.to_thread

_SIGNAL_CHECK_INTERVAL_SECONDS = 0.25


async def run_in_thread[*Arguments, Result](function: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Call `function` in a worker thread. On cancellation, return without waiting for that thread."""
    return await anyio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)


class _EventLoop(asyncio.SelectorEventLoop):
    """An event loop that keeps running when a task raises `SystemExit` or `KeyboardInterrupt`.

    An agent's own tasks may raise these. A standard loop would stop, and the exception would not reach the code that
    awaits the task. This loop never runs in the main thread, so it never receives a real Ctrl-C.
    """

    @override
    def run_forever(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                return super().run_forever()


def run_blocking[Result](function: Callable[[], Awaitable[Result]]) -> Result:
    """Run the async `function` on a new event loop in another thread, and return its result.

    This also works if the calling thread has a running loop. Ctrl-C cancels the function and waits for its cleanup.
    """
    with anyio.from_thread.start_blocking_portal(backend_options={"loop_factory": _EventLoop}) as portal:
        future = portal.start_task_soon(function)
        # A signal that the kernel delivers to another thread does not interrupt this wait, so it needs a timeout.
        while not future.done():
            concurrent.futures.wait([future], _SIGNAL_CHECK_INTERVAL_SECONDS)
        return future.result()
