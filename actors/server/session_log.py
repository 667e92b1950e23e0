"""Writes the episodes of all of a server's sessions to one log, with group commit.

Each episode is a separate run, and the events of concurrent runs are interleaved.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self, override

from actors.server.middleware import IS_HTTP_REQUEST
from replay.errors import LogError
from replay.log.env_recorder import EventLogSink
from replay.log.events import Event, RunEnded, SeatAssignment
from replay.log.storage import CompressedEvent
from replay.log.writer import LogWriter, RunHandle
from speedrun.constants import Kind

_CLIENT_ASSIGNMENT = SeatAssignment("openenv client", Kind.UNKNOWN, remote=True)


@dataclass
class _Transaction:
    """The events that the next commit writes. `sync` is whether any caller requires them to be flushed to disk."""

    event_groups: list[tuple[RunHandle, list[CompressedEvent]]] = field(default_factory=list)
    sync: bool = False
    committed: Future[None] = field(default_factory=Future)


class GroupCommitLog:
    """A thread-safe log whose concurrent appends share one transaction. After a failed write, it writes nothing more.

    Args:
        writer: The open log file.
        on_failure: Called from the writer thread after a failed write, to stop the server.
        is_stopping: Returns whether the server is shutting down.

    Attributes:
        failure: The error of the failed write, or None.
    """

    def __init__(self, writer: LogWriter, on_failure: Callable[[], object], is_stopping: Callable[[], bool]) -> None:
        self._writer = writer
        self._on_failure = on_failure
        self.is_stopping = is_stopping
        self._executor = ThreadPoolExecutor(1)
        self._lock = threading.RLock()
        self._next_transaction: _Transaction | None = None
        self._open_runs: set[RunHandle] = set()
        self._is_closed = False
        self.failure: LogError | None = None

    def append(self, run: RunHandle, events: list[Event], sync: bool) -> Future[None]:
        """Add events to the next transaction.

        Args:
            run: The run to which the events belong.
            events: One or more events.
            sync: Whether the commit must flush the log to disk.

        Returns:
            A future that completes when the transaction is committed, or fails with `LogError`.

        Raises:
            LogError: The log has been closed.
        """
        compressed_events = [self._writer.compress(event) for event in events]
        with self._lock:
            if self._is_closed:
                raise LogError("the server is stopping")
            if isinstance(events[-1], RunEnded):
                self._open_runs.discard(run)
            else:
                self._open_runs.add(run)
            transaction = self._next_transaction
            if transaction is None:
                transaction = _Transaction()
                transaction.committed.set_running_or_notify_cancel()  # No waiter can cancel it for the others.
                self._next_transaction = transaction
                self._executor.submit(self._commit, transaction)
            transaction.event_groups.append((run, compressed_events))
            transaction.sync |= sync
            return transaction.committed

    def close(self) -> None:
        """End the runs that are in progress, without marking them as abandoned, and wait for the last commit."""
        with self._lock:
            for run in list(self._open_runs):
                self.append(run, [RunEnded("interrupted", "server shutdown")], sync=True)
            self._is_closed = True
        self._executor.shutdown()

    def _commit(self, transaction: _Transaction) -> None:
        with self._lock:
            self._next_transaction = None
        try:
            if not self.failure:
                self._writer.append_interleaved(transaction.event_groups, sync=transaction.sync)
        except Exception as error:
            self.failure = error if isinstance(error, LogError) else LogError(f"{self._writer.path}: {error!r}")
            self._on_failure()
        if self.failure:
            transaction.committed.set_exception(LogError("the server cannot write its log, and is stopping"))
        else:
            transaction.committed.set_result(None)


class SessionEpisodeSink(EventLogSink):
    """Appends one session's episodes to a `GroupCommitLog`, without waiting for their commits."""

    has_one_batch_per_run = True

    def __init__(self, log: GroupCommitLog) -> None:
        super().__init__(self._append_events, _CLIENT_ASSIGNMENT)
        self._log = log
        self._run_handle = RunHandle()
        self._pending_commit: Future[None] | None = None

    def pop_pending_commit(self) -> Future[None] | None:
        """Return the commit of the latest events, or None if no events were appended since the previous call."""
        commit = self._pending_commit
        self._pending_commit = None
        return commit

    def open(self) -> Self:
        """Return this sink, which acts as its own `EpisodeSinkFactory`."""
        return self

    @override
    def close(self) -> None:
        if self._log.is_stopping():
            return  # `GroupCommitLog.close` ends the run.
        if IS_HTTP_REQUEST.get():
            # No client can play this episode, so a health check that calls POST /reset must not count as abandoning it.
            self._end_run([RunEnded("interrupted", "HTTP request without a session")])
        else:
            super().close()

    def _append_events(self, events: list[Event], sync: bool) -> None:
        self._pending_commit = self._log.append(self._run_handle, events, sync)
