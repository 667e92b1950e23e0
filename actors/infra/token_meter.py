"""Counts the LLM tokens of every response that a provider bills, including those that no log receives."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar


class TokenMeter:
    """The number of prompt and completion tokens that were recorded while this meter was installed."""

    def __init__(self) -> None:
        self.token_count = 0


_current_meter: ContextVar[TokenMeter | None] = ContextVar("token_meter", default=None)


@contextlib.contextmanager
def install_meter(meter: TokenMeter) -> Iterator[None]:
    """Route the usage of the current task, and of the tasks and threads that it starts, to `meter` alone."""
    with _current_meter.set(meter):
        yield


def record_billed_tokens(token_count: int) -> None:
    """Add `token_count` to the installed meter, if there is one."""
    if meter := _current_meter.get():
        meter.token_count += token_count
