"""Appends events to a log file. A file has at most one writer at a time."""

import contextlib
import itertools
import logging
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from replay.errors import LogError
from replay.log.checkpointer import Checkpointer
from replay.log.events import FORMAT_VERSION, Event, RunStarted
from replay.log.storage import (
    INITIAL_CHECKSUM,
    SCHEMA,
    CompressedEvent,
    EventRow,
    add_checksum,
    check_not_truncated,
    compress_event,
    connect_to_log,
    create_compressor,
    wrap_storage_errors,
)
from replay.log.writer_lock import get_lock_path
from speedrun.infra.atomic_write import write_file_atomically

_ROWS_PER_STATEMENT = 64
_LOCK_TIMEOUT_SECONDS = 0.2  # A reader holds the lock briefly, to detect whether the log has a writer.
_RUN_STARTED_TAG = RunStarted.__struct_config__.tag


@dataclass(eq=False)
class RunHandle:
    """Identifies the run to which events are appended.

    Attributes:
        index: The run's index in the file. Appending a `RunStarted` event sets it.
    """

    index: int = -1


class LogWriter:
    """A context manager that appends events to a log file.

    The constructor acquires the file's lock immediately, but a new file is created only with its first event.

    Raises:
        LogError: The path is not a log file, or the log is damaged or has another writer.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._database: sqlite3.Connection | None = None
        self._database_lock = threading.RLock()
        self._compressor = create_compressor()
        self._last_seq = 0
        self._last_checksum = INITIAL_CHECKSUM
        self._run_count = 0
        self._current_run = RunHandle()
        with wrap_storage_errors(self.path), contextlib.ExitStack() as resources:
            self._real_path = self.path.resolve()
            if self.path.exists() and not self.path.is_file():
                raise LogError(f"{self.path} is not a file. A run writes to a single log file, so specify a file path.")
            self._real_path.parent.mkdir(parents=True, exist_ok=True)
            resources.enter_context(self._acquire_file_lock())
            resources.push(self._disconnect)
            if self._has_content():
                self._connect()
            self._resources = resources.pop_all()

    def _acquire_file_lock(self) -> contextlib.AbstractContextManager[object]:
        try:
            return filelock.FileLock(get_lock_path(self.path), thread_local=False).acquire(_LOCK_TIMEOUT_SECONDS)
        except filelock.Timeout:
            raise LogError(
                f"another run is writing {self.path}. Use a separate log file for each concurrent run; "
                "a directory of files can be read as one log."
            ) from None

    def _has_content(self) -> bool:
        return self._real_path.exists() and self._real_path.stat().st_size > 0

    def _create_file(self, rows: Sequence[EventRow]) -> None:
        """Create the log with its first `rows` atomically, so that a crash cannot leave a log without events."""
        with write_file_atomically(self._real_path) as temporary_path:
            temporary_path.touch(0o600)  # The log contains the seed, the seats' private state and the invite secret.
            with contextlib.closing(sqlite3.connect(temporary_path)) as database:
                database.executescript(f"PRAGMA fullfsync = ON; BEGIN; {SCHEMA}")
                _insert_rows(database, rows)
                database.executescript("PRAGMA journal_mode = WAL")  # This commits first.
            if self._has_content():
                raise LogError(
                    f"{self.path} was created by another program after this run started, and was not modified"
                )
            self._move_orphaned_journal()

    def _move_orphaned_journal(self) -> None:
        """Rename the journal of a moved or deleted log, which SQLite would otherwise apply to the new log.

        The journal is not deleted, because the moved log may need it.
        """
        journal_path = Path(f"{self._real_path}-wal")
        if journal_path.exists() and journal_path.stat().st_size:
            new_path = journal_path.rename(f"{self._real_path}.orphaned-{secrets.token_hex(4)}-wal")
            logging.getLogger("speedrun").warning(
                "%r belonged to a log that was moved or deleted, and is kept as %r", journal_path.name, new_path.name
            )
        self._remove_auxiliary_files()

    def _remove_auxiliary_files(self) -> None:
        for suffix in ("-wal", "-shm"):
            Path(f"{self._real_path}{suffix}").unlink(missing_ok=True)

    def _connect(self) -> None:
        with contextlib.ExitStack() as on_error:
            # A cached statement retains a copy of the rows that it last inserted, and each row count has its own.
            database = connect_to_log(self._real_path, cached_statements=1)
            on_error.callback(database.close)
            check_not_truncated(database, self.path)
            # On macOS, only fullfsync flushes the drive's cache.
            database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;")
            sql = "SELECT seq, (SELECT max(run) + 1 FROM events), checksum FROM events ORDER BY seq DESC LIMIT 1"
            match database.execute(sql).fetchone():
                case int(seq), int(run_count), bytes(checksum):
                    self._last_seq = seq
                    self._last_checksum = checksum
                    self._run_count = run_count
                case None:
                    pass
                case _:
                    raise LogError(f"{self.path} is damaged: its last event has no run index or no checksum")
            self._format_version = database.execute("PRAGMA user_version").fetchone()[0]
            self._file_stat = self._real_path.stat()
            on_error.pop_all()
        self._database = database
        self._is_sync_enabled = True
        self._checkpointer = Checkpointer(database, self._database_lock)

    def _is_moved(self) -> bool:
        try:
            return not os.path.samestat(self._file_stat, self._real_path.stat())
        except FileNotFoundError:
            return True

    def compress(self, event: Event) -> CompressedEvent:
        """Encode and compress `event` for `append`.

        This is a separate step, so that a thread that appends acquires the GIL a few times per group of events instead
        of for each event.
        """
        return compress_event(event, self._compressor)

    def select_run(self, file_run_index: int) -> None:
        """Make `append` continue the run with this index in the file."""
        self._current_run = RunHandle(file_run_index)

    def append(self, events: Iterable[CompressedEvent], *, sync: bool = True) -> None:
        """Append `events` in one transaction to the run that this method last started or that `select_run` selected.

        See `append_interleaved` for `sync` and the errors.
        """
        self.append_interleaved([(self._current_run, events)], sync=sync)

    def append_interleaved(
        self, groups: Iterable[tuple[RunHandle, Iterable[CompressedEvent]]], *, sync: bool = True
    ) -> None:
        """Append events to several runs in one transaction.

        Args:
            groups: Pairs of a run and its next events.
            sync: Whether the events are on disk when this returns. Otherwise they survive a crash of this process, and
                the next checkpoint flushes them to disk.

        Raises:
            LogError: The write failed, or the file was moved or deleted.
        """
        with self._database_lock, wrap_storage_errors(self.path):
            if self._database is None and self._has_content():
                self._connect()
            # The writer and the handles are updated only after the commit has succeeded.
            seq = self._last_seq
            checksum = self._last_checksum
            run_count = self._run_count
            new_run_indices: dict[RunHandle, int] = {}
            rows = []
            for handle, events in groups:
                for event in events:
                    if event.kind == _RUN_STARTED_TAG:
                        new_run_indices[handle] = run_count
                        run_count += 1
                    seq += 1
                    row = add_checksum(event, seq, new_run_indices.get(handle, handle.index), checksum)
                    checksum = row.checksum
                    rows.append(row)
            if not rows:
                return
            if self._database is None:
                self._create_file(rows)
                self._connect()
            else:
                self._commit(self._database, rows, sync)
            self._last_seq = seq
            self._last_checksum = checksum
            self._run_count = run_count
            for handle, index in new_run_indices.items():
                handle.index = index

    def _commit(self, database: sqlite3.Connection, rows: Sequence[EventRow], sync: bool) -> None:
        if self._is_moved():
            raise LogError(
                f"{self.path} was moved or deleted while it was being written. "
                "A moved log contains all committed events, and can be resumed under its new name."
            )
        self._checkpointer.raise_if_failed()
        if sync != self._is_sync_enabled:
            database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._is_sync_enabled = sync
        with database:
            _insert_rows(database, rows)
            if self._format_version != FORMAT_VERSION:
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        self._format_version = FORMAT_VERSION
        self._checkpointer.schedule()

    def _disconnect(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._database is None:
            return
        # An error that is already propagating names the cause, and the journal keeps what a failed checkpoint misses.
        error_handler = contextlib.suppress(sqlite3.Error, OSError) if error_type else wrap_storage_errors(self.path)
        with self._database_lock, error_handler, contextlib.closing(self._database):
            # SQLite skips its own checkpoint on closing if the file was moved, or if a reader has it open.
            if self._checkpointer.close() and self._is_moved():
                self._remove_auxiliary_files()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._resources.__exit__(error_type, error, None)


def _insert_rows(database: sqlite3.Connection, rows: Sequence[EventRow]) -> None:
    for statement_rows in itertools.batched(rows, _ROWS_PER_STATEMENT, strict=False):
        placeholders = ", ".join(["(?, ?, ?, ?, ?, ?)"] * len(statement_rows))
        values = [value for row in statement_rows for value in row]
        database.execute(f"INSERT INTO events VALUES {placeholders}", values)
