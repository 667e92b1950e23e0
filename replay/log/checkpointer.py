"""Copies commits from the write-ahead journal into the log file, so that the file is complete without the journal."""

import sqlite3
import threading

_DELAY_SECONDS = 0.25
# The time that a checkpoint waits for readers of an older snapshot. Appending is blocked during that time.
_READER_TIMEOUT_MS = 100
_FINAL_READER_TIMEOUT_MS = 5000


class Checkpointer:
    """Runs a checkpoint in a timer thread shortly after each commit. Callers hold `lock`, which guards `database`."""

    def __init__(self, database: sqlite3.Connection, lock: threading.RLock) -> None:
        self._database = database
        self._lock = lock
        self._timer: threading.Timer | None = None
        self._error: sqlite3.Error | None = None
        self._is_closed = False

    def schedule(self) -> None:
        """Schedule a checkpoint, unless one is pending."""
        if self._timer is None:
            self._timer = threading.Timer(_DELAY_SECONDS, self._run_scheduled_checkpoint)
            self._timer.daemon = True
            self._timer.start()

    def raise_if_failed(self) -> None:
        """Raise the error of the last scheduled checkpoint, if it failed. Each error is raised once."""
        error = self._error
        self._error = None
        if error:
            raise error

    def close(self) -> bool:
        """Run the final checkpoint, and return whether the log file contains every commit."""
        if self._timer:
            self._timer.cancel()
        self._is_closed = True
        return self._run_checkpoint(_FINAL_READER_TIMEOUT_MS)

    def _run_scheduled_checkpoint(self) -> None:
        with self._lock:
            self._timer = None
            try:
                if not self._is_closed and not self._run_checkpoint(_READER_TIMEOUT_MS):
                    self.schedule()
            except sqlite3.Error as error:
                self._error = error

    def _run_checkpoint(self, timeout_ms: int) -> bool:
        """Run a checkpoint, and return whether it completed without a reader blocking it for `timeout_ms`."""
        (previous_timeout_ms,) = self._database.execute("PRAGMA busy_timeout").fetchone()
        self._database.execute(f"PRAGMA busy_timeout = {timeout_ms}")
        try:
            is_blocked, _, _ = self._database.execute("PRAGMA wal_checkpoint(FULL)").fetchone()
        finally:
            self._database.execute(f"PRAGMA busy_timeout = {previous_timeout_ms}")
        return not is_blocked
