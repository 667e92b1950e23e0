"""Defines this package's exceptions, and how an exception determines the logged status of a run."""

import contextlib
from collections.abc import Iterator

from replay.log.event_builder import build_run_failed
from replay.log.events import RunEnded, RunStatus
from speedrun.errors import SpeedRunError


class ModelError(SpeedRunError):
    """A language model or its server failed. This ends the run, and is never scored as a move."""


class AbsenceError(SpeedRunError):
    """A seat never connected, disconnected permanently or missed too many deadlines.

    The message is sent to remote agents, so it contains no secret. `replay.log.abandonment` parses its logged `repr`.
    """


class JoinError(SpeedRunError):
    """An invite is invalid, its host is unreachable, or the hosted run ended early."""


class ClusterError(SpeedRunError):
    """A Ray cluster is unreachable, the run's agents cannot be sent to it, or a task failed after all retries."""


class PlayerQuitError(SpeedRunError):
    """The human player quit the game."""


class TokenBudgetExceededError(SpeedRunError):
    """Playing further would use more LLM tokens than the token budget allows."""


def classify_run_error(error: BaseException) -> RunStatus:
    """Return "interrupted" if `error` is a cancellation or another requested stop, and "failed" otherwise."""
    if not isinstance(error, Exception) or isinstance(error, PlayerQuitError | TokenBudgetExceededError):
        return "interrupted"
    return "failed"


def build_run_ended(error: BaseException) -> RunEnded:
    """Build the last event of a run that `error` has stopped."""
    status = classify_run_error(error)
    return build_run_failed(error) if status == "failed" else RunEnded(status)


@contextlib.contextmanager
def unwrap_exception_group() -> Iterator[None]:
    """Replace an exception group with its first exception.

    One task's failure cancels the others in its task group, so the first exception is the cause.
    """
    try:
        yield
        return
    except BaseExceptionGroup as group:
        error: BaseException = group
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    raise error
