"""Replicates a log to the training processes that must not open it.

A log is in SQLite's WAL mode, whose index is shared memory, so only the processes of one machine may have it open. The
main process broadcasts the log's new events, and each other process appends them to a copy on its local disk.
"""

import contextlib
import sqlite3
from pathlib import Path

from replay.log.reader import LogReader
from replay.log.storage import SCHEMA, EventRow, wrap_storage_errors
from trainers.core.collectives import broadcast_value

_EVENTS_PER_BROADCAST = 256


class LogReplicator:
    """One process's side of the replication."""

    def __init__(self, source: LogReader | None, replica_directory: Path | None) -> None:
        """Create the sender, which has a `source`, or a receiver, which has a `replica_directory`."""
        self._source = source
        self._replica_directory = replica_directory
        self._last_seq_by_file_name: dict[str, int] = {}
        self._replica_path_by_file_name: dict[str, Path] = {}

    def synchronize(self) -> None:
        """Copy all committed events to every replica. Every training process must call this method."""
        while rows_by_file_name := broadcast_value(self._read_new_rows(), dict[str, list[EventRow]]):
            if self._replica_directory:
                for file_name, rows in rows_by_file_name.items():
                    self._append_rows(self._replica_directory, file_name, rows)

    def _read_new_rows(self) -> dict[str, list[EventRow]]:
        """Return the next events of the first file that has unsent events, by the file's name."""
        for file in self._source.list_files() if self._source else ():
            sql = f"SELECT {', '.join(EventRow._fields)} FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
            last_seq = self._last_seq_by_file_name.get(file.path.name, 0)
            if rows := list(map(EventRow._make, file.query(sql, last_seq, _EVENTS_PER_BROADCAST))):
                self._last_seq_by_file_name[file.path.name] = rows[-1].seq
                return {file.path.name: rows}
        return {}

    def _append_rows(self, directory: Path, file_name: str, rows: list[EventRow]) -> None:
        # A name that was received from the network is never used as a path.
        paths = self._replica_path_by_file_name
        is_new = file_name not in paths
        path = paths.setdefault(file_name, directory / f"{len(paths):05}.db")
        with wrap_storage_errors(path), contextlib.closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA synchronous = OFF")  # A replica is discarded when its process ends.
            if is_new:
                database.executescript(SCHEMA)
            with database:
                database.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)", rows)
