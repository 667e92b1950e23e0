"""The errors that a user can act on. The command line prints each as one line."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator


class SpeedRunError(Exception):
    """The base class of the errors for invalid input and failed runs. The message names the cause."""


class ScenarioError(SpeedRunError):
    """A scenario cannot be read, or contains an invalid value."""


class AgentError(SpeedRunError):
    """An agent cannot be loaded, or raised an exception. In the second case, `__notes__` holds the traceback."""


@contextlib.contextmanager
def wrap_agent_errors(agent_name: str) -> Iterator[None]:
    """Convert any exception from a user's code, even `SystemExit` or `CancelledError`, into an `AgentError`.

    A `SpeedRunError` propagates unchanged, and so does a `KeyboardInterrupt` that Ctrl-C may have caused.
    """
    try:
        yield
    except SpeedRunError:
        raise
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and _can_receive_ctrl_c():
            raise
        agent_error = AgentError(f"agent {agent_name} raised {type(error).__name__}: {error}")
        agent_error.add_note("".join(traceback.format_exception(error)).rstrip())
        raise agent_error from error


def _can_receive_ctrl_c() -> bool:
    """Return whether Ctrl-C can raise `KeyboardInterrupt` in the caller.

    Only the main thread receives SIGINT, and a running event loop converts it into a cancellation.
    """
    asyncio = sys.modules.get("asyncio")
    return threading.current_thread() is threading.main_thread() and not (asyncio and asyncio._get_running_loop())
