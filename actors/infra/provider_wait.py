"""Lets an agent declare that it is waiting for its model provider, which suspends its seat's deadline."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_REPORT_INTERVAL_SECONDS = 0.1


class ProviderWaitReporter:
    """Reports to the clock whether any of one seat's `waiting_for_provider` blocks is open.

    The seat enters this object around each call of its agent, and does not use its connection inside. `report` is
    called only then, under a lock, from any thread. The start of a wait is reported immediately. A thread that lives
    as long as the wait repeats the call, so that the connection can recover, and reports the end. That limits the
    message rate however often blocks open and close.
    """

    def __init__(self, report: Callable[[bool], None]) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._open_block_count = 0
        self._is_agent_running = False
        self._is_wait_reported = False
        self._has_reporting_thread = False

    def __enter__(self) -> None:
        with self._lock:
            self._is_agent_running = True
            self._report_state()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._lock:
            self._is_agent_running = False
            if error_type is None:  # The deadline of an agent that has failed stays suspended until it disconnects.
                self._report_state()

    def open_block(self) -> None:
        """Count a block as open, and report the wait immediately if it has just started."""
        with self._lock:
            self._open_block_count += 1
            if self._is_agent_running and not self._is_wait_reported:
                self._report_state()

    def close_block(self) -> None:
        """Count a block as closed. The end of the wait is reported later."""
        with self._lock:
            self._open_block_count -= 1

    def _report_state(self) -> None:
        """Report whether any block is open, if a wait is ongoing or has just ended. The caller holds the lock."""
        if self._open_block_count or self._is_wait_reported:
            self._is_wait_reported = self._open_block_count > 0
            self._report(self._is_wait_reported)
            if self._is_wait_reported and not self._has_reporting_thread:
                self._has_reporting_thread = True
                threading.Thread(target=self._report_periodically, name="provider wait", daemon=True).start()

    def _report_periodically(self) -> None:
        while True:
            time.sleep(_REPORT_INTERVAL_SECONDS)
            with self._lock:
                if not (self._is_agent_running and self._is_wait_reported):
                    self._has_reporting_thread = False
                    return
                self._report_state()


_current_reporter: ContextVar[ProviderWaitReporter | None] = ContextVar("provider_wait_reporter", default=None)
_process_reporters: set[ProviderWaitReporter] = set()


@contextlib.contextmanager
def install_reporter(reporter: ProviderWaitReporter) -> Iterator[None]:
    """Route the blocks that the current task opens, directly or in its tasks and threads, to `reporter`."""
    token = _current_reporter.set(reporter)
    _process_reporters.add(reporter)
    try:
        yield
    finally:
        _process_reporters.discard(reporter)
        _current_reporter.reset(token)


@contextlib.contextmanager
def waiting_for_provider() -> Iterator[None]:
    """Suspend the deadline of the calling agent's seat while the block is open, for at most the host's `wait`.

    Wrap the delay before a retry, and the retried request. Blocks may nest and overlap, in tasks and in threads. In a
    thread that did not inherit the seat's context, such as a `ThreadPoolExecutor`'s, a block applies to every seat of
    the process. In a process without a seat it does nothing.
    """
    current_reporter = _current_reporter.get()
    reporters = (current_reporter,) if current_reporter else tuple(_process_reporters)
    with contextlib.ExitStack() as blocks:
        for reporter in reporters:
            blocks.callback(reporter.close_block)
            reporter.open_block()
        yield
