"""Reads the events of one SQLite file, and verifies the checksum that links each event to its predecessor."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from replay.errors import LogError
from replay.log.events import Event
from replay.log.storage import (
    INITIAL_CHECKSUM,
    EventRow,
    check_not_truncated,
    connect_to_log,
    describe_missing_journal,
    verify_and_decode,
    wrap_storage_errors,
)

# Short queries keep no read transaction open, so a slow reader never makes the writer's journal grow.
_ROWS_PER_QUERY = 32

type SqlParameter = int | None


class EventRecord[EventType: Event](NamedTuple):
    """An event with its position in a log file.

    Attributes:
        path: The path of the file.
        seq: The event's sequence number in the file, starting at 1.
        file_run_index: The index of the event's run among the runs of the file.
        event: The decoded event.
    """

    path: Path
    seq: int
    file_run_index: int
    event: EventType

    def create_error(self, reason: str) -> LogError:
        """Create an error that names this event's file, sequence number and kind, followed by `reason`."""
        return LogError(f"{self.path}: event {self.seq} ({self.event.__struct_config__.tag}): {reason}")

    def create_order_error(self) -> LogError:
        """Create the error for an event that is not valid after the preceding events of its run."""
        return self.create_error("the event is out of order")


class LogFileReader:
    """A read-only connection to one log file. The constructor and the queries raise `LogError` on a storage error."""

    def __init__(self, path: Path) -> None:
        self.path = path
        real_path = path.resolve()
        # Reading in WAL mode creates auxiliary files, which only a connection with write access removes.
        is_archived = not os.access(real_path.parent, os.W_OK) and not Path(f"{real_path}-wal").exists()
        self._database = connect_to_log(path, "immutable=1" if is_archived else "mode=rw")
        self.query("PRAGMA query_only = ON")

    def query(self, sql: str, *parameters: SqlParameter) -> list[Any]:
        """Execute `sql`, and return all result rows."""
        with wrap_storage_errors(self.path):
            return self._database.execute(sql, parameters).fetchall()

    def iter_records(
        self, condition: str = "TRUE", *parameters: SqlParameter, after_seq: int = 0, limit: float = math.inf
    ) -> Iterator[EventRecord[Any]]:
        """Yield the matching events in order of sequence number.

        Args:
            condition: An SQL condition on the `events` table, which determines the types of the events. It is inserted
                into the query, so it must never come from a user.
            *parameters: The values of the placeholders in `condition`.
            after_seq: The sequence number after which to start.
            limit: The maximum number of events.

        Raises:
            LogError: An event cannot be decoded, has a wrong checksum or has no predecessor.
        """
        sql = (
            "SELECT seq, run, kind, first_episode, body, checksum, "
            "(SELECT checksum FROM events AS earlier WHERE earlier.seq = events.seq - 1) FROM events "
            f"WHERE {condition} AND seq > ? ORDER BY seq LIMIT ?"
        )
        while limit:
            rows = self.query(sql, *parameters, after_seq, int(min(limit, _ROWS_PER_QUERY)))
            if not rows:
                return
            for *fields, previous_checksum in rows:
                yield self._decode_row(EventRow(*fields), previous_checksum)
            after_seq = rows[-1][0]
            limit -= len(rows)

    def _decode_row(self, row: EventRow, previous_checksum: bytes | None) -> EventRecord[Event]:
        if previous_checksum is None and row.seq > 1:
            ((previous_seq,),) = self.query("SELECT coalesce(max(seq), 0) FROM events WHERE seq < ?", row.seq)
            raise LogError(f"{self.path}: event {previous_seq + 1} is missing")
        try:
            event = verify_and_decode(row, previous_checksum or INITIAL_CHECKSUM)
        except ValueError as error:
            raise LogError(f"{self.path}: event {row.seq} ({row.kind}): {error}") from None
        return EventRecord(self.path, row.seq, row.run, event)

    def check_not_truncated(self) -> None:
        """Raise `LogError` if the file has no events, or if its last events were deleted."""
        with wrap_storage_errors(self.path):
            check_not_truncated(self._database, self.path)
        if not self.query("SELECT seq FROM events LIMIT 1"):
            raise LogError(f"{self.path} is incomplete: it contains no events. {describe_missing_journal(self.path)}")

    def count_events(self) -> int:
        """Return the sequence number of the last event, which is the number of events in an undamaged file."""
        event_count: int = self.query("SELECT coalesce(max(seq), 0) FROM events")[0][0]
        return event_count

    def count_runs(self) -> int:
        """Return the number of runs, computed from events whose checksums have been verified."""
        last_seqs = "(SELECT max(seq) FROM events), (SELECT seq FROM events ORDER BY run DESC LIMIT 1)"
        return 1 + max((record.file_run_index for record in self.iter_records(f"seq IN ({last_seqs})")), default=-1)

    def check_index_integrity(self) -> None:
        """Raise `LogError` if SQLite's integrity check fails. The checksums cover the events, but not the index."""
        result = self.query("PRAGMA integrity_check(1)")[0][0]
        if result != "ok":
            raise LogError(f"{self.path} is damaged: {' '.join(result.split())}")

    def close(self) -> None:
        """Close the database connection."""
        self._database.close()
