"""Prevents an agent's `os.chdir` from affecting other agents, or the relative paths that SpeedRun received."""

import asyncio
import contextlib
import contextvars
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator

_POLL_SECONDS = 0.001
_is_in_call = contextvars.ContextVar("is_in_call", default=False)


def preserve_working_directory() -> contextlib.AbstractContextManager[None]:
    """Return a context manager that restores the current working directory on exit."""
    return contextlib.chdir(os.curdir)


class WorkingDirectory:
    """One agent's working directory.

    The process has a single working directory, so the class holds a readers-writer lock: calls to an agent that may
    change the directory are exclusive, and calls to other agents are concurrent.

    Attributes:
        path: The directory to which the agent last changed, or None.
        is_changeable: Whether the agent has changed its directory, or its source calls `chdir`.
    """

    _lock = threading.Lock()
    _holder_count = 0
    _is_exclusive = False

    def __init__(self) -> None:
        self.path: str | None = None
        self.is_changeable = False

    @contextlib.contextmanager
    def track_changes(self) -> Iterator[None]:
        """Run the block in `path`. Then store the resulting directory in `path`, and restore the initial one."""
        initial_path = os.getcwd()
        with contextlib.chdir(self.path or initial_path):
            try:
                yield
            finally:
                self.path = None if os.getcwd() == initial_path else os.getcwd()
                self.is_changeable |= self.path is not None

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        """Acquire the lock, and run the block in the agent's working directory."""
        while not (_is_in_call.get() or self._try_acquire()):
            time.sleep(_POLL_SECONDS)
        with self._run_and_release():
            yield

    @contextlib.asynccontextmanager
    async def enter_async(self) -> AsyncIterator[None]:
        """Do what `enter` does, without blocking the event loop."""
        while not (_is_in_call.get() or self._try_acquire()):
            await asyncio.sleep(_POLL_SECONDS)
        with self._run_and_release():
            yield

    def _try_acquire(self) -> bool:
        with self._lock:
            if WorkingDirectory._holder_count and (self.is_changeable or WorkingDirectory._is_exclusive):
                return False
            WorkingDirectory._holder_count += 1
            WorkingDirectory._is_exclusive = self.is_changeable
            return True

    @contextlib.contextmanager
    def _run_and_release(self) -> Iterator[None]:
        """Run the block as a call of this agent, and then release the lock.

        A nested call, as when an agent steps an environment with custom opponents, does not own the lock.
        """
        is_nested = _is_in_call.get()
        context_token = _is_in_call.set(True)
        try:
            with self.track_changes() if self.is_changeable else contextlib.nullcontext():
                yield
        finally:
            _is_in_call.reset(context_token)
            if not is_nested:
                with self._lock:
                    WorkingDirectory._holder_count -= 1
