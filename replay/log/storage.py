"""Defines the on-disk format of a log: one SQLite table with a compressed event per row, chained by checksums."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator
from compression import zstd
from pathlib import Path
from typing import NamedTuple

import msgspec

from replay.errors import LogError, NotALogError
from replay.log.events import FORMAT_VERSION, BatchEvent, Event

APPLICATION_ID = int.from_bytes(b"SpRn")
MAX_EVENT_BYTES = 2**30
INITIAL_CHECKSUM = bytes(32)  # Takes the role of the previous checksum for a file's first event.
_BUSY_TIMEOUT_SECONDS = 30

# With AUTOINCREMENT, SQLite stores the highest sequence number ever inserted, which reveals a truncated table.
SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE events (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    run INTEGER NOT NULL,
    kind TEXT NOT NULL,
    first_episode INTEGER,
    body BLOB NOT NULL,
    checksum BLOB NOT NULL
);
CREATE INDEX events_by_episode ON events (run, first_episode);
CREATE TRIGGER no_update BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
CREATE TRIGGER no_delete BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
CREATE TRIGGER in_order BEFORE INSERT ON events WHEN NEW.seq != (SELECT coalesce(max(seq), 0) + 1 FROM events)
BEGIN SELECT RAISE(ABORT, 'the log is append-only'); END;
"""

_DECODER: msgspec.msgpack.Decoder[Event] = msgspec.msgpack.Decoder(Event)


class CompressedEvent(NamedTuple):
    """The columns of an event that do not depend on its position in a file.

    Attributes:
        kind: The event's tag.
        first_episode: The first episode of the event's batch, or None for an event that belongs to no batch.
        body: The event as MessagePack, compressed into one Zstandard frame.
    """

    kind: str
    first_episode: int | None
    body: bytes


class EventRow(NamedTuple):
    """A row of the `events` table. See `CompressedEvent` for `kind`, `first_episode` and `body`.

    Attributes:
        seq: The sequence number in the file, starting at 1.
        run: The index of the event's run among the runs of the file.
        checksum: The SHA-256 digest of the previous row's checksum and this row's other columns.
    """

    seq: int
    run: int
    kind: str
    first_episode: int | None
    body: bytes
    checksum: bytes


def _compute_checksum(
    previous_checksum: bytes, seq: int, run: int, kind: str, first_episode: int | None, body: bytes
) -> bytes:
    digest = hashlib.sha256(previous_checksum + f"{seq} {run} {kind} {first_episode}\n".encode())
    digest.update(body)
    return digest.digest()


def _get_lookup_columns(event: Event) -> tuple[str, int | None]:
    """Return the values of the `kind` and `first_episode` columns."""
    first_episode = event.first_episode if isinstance(event, BatchEvent) else None
    return str(event.__struct_config__.tag), first_episode


def create_compressor() -> zstd.ZstdCompressor:
    """Create a compressor for `compress_event`. Reusing it avoids allocating its tables for each event."""
    return zstd.ZstdCompressor(level=1)


def compress_event(event: Event, compressor: zstd.ZstdCompressor) -> CompressedEvent:
    """Encode and compress `event`.

    Raises:
        LogError: The encoded event is larger than `MAX_EVENT_BYTES`.
    """
    encoded = msgspec.msgpack.encode(event)
    if len(encoded) > MAX_EVENT_BYTES:
        raise LogError(
            f"the replies of one step take {len(encoded):,} bytes, but the limit is 1 GiB. Lower the batch size."
        )
    return CompressedEvent(*_get_lookup_columns(event), compressor.compress(encoded, compressor.FLUSH_FRAME))


def add_checksum(event: CompressedEvent, seq: int, file_run_index: int, previous_checksum: bytes) -> EventRow:
    """Return the row that stores `event` directly after the row with `previous_checksum`."""
    return EventRow(seq, file_run_index, *event, _compute_checksum(previous_checksum, seq, file_run_index, *event))


def _decompress_body(body: bytes) -> bytes:
    """Decompress the single frame in `body`, whose header must declare at most `MAX_EVENT_BYTES`.

    `zstd.decompress` would also expand any later frame, without a size limit.
    """
    declared_size = zstd.get_frame_info(body).decompressed_size
    if declared_size is None or declared_size > MAX_EVENT_BYTES:
        raise ValueError(
            f"the declared size is {declared_size or 'missing'}, but must be at most {MAX_EVENT_BYTES} bytes"
        )
    decompressor = zstd.ZstdDecompressor()
    content = decompressor.decompress(body, max_length=declared_size + 1)
    if not decompressor.eof or decompressor.unused_data:
        raise zstd.ZstdError("the body is not exactly one complete frame")
    return content


def verify_and_decode(row: EventRow, previous_checksum: bytes) -> Event:
    """Verify the checksum of `row`, and return its event.

    Raises:
        ValueError: The checksum is wrong, the body cannot be decoded, or the other columns contradict the body.
    """
    if not isinstance(row.body, bytes) or not isinstance(previous_checksum, bytes):
        raise ValueError("the body or the previous checksum is not a BLOB, so the log was edited")
    if _compute_checksum(previous_checksum, *row[:-1]) != row.checksum:
        raise ValueError("the checksum does not match, so the event was edited or moved")
    try:
        event = _DECODER.decode(_decompress_body(row.body))
    except (zstd.ZstdError, msgspec.DecodeError, RecursionError) as error:
        raise ValueError(f"the event cannot be read: {error}") from None
    if _get_lookup_columns(event) != (row.kind, row.first_episode):
        raise ValueError("the kind or first_episode column does not match the body")
    return event


def describe_missing_journal(path: Path) -> str:
    """Return the advice for a log that may have been separated from its write-ahead journal."""
    return f"If it was copied or moved without its journal, put the journal in the same directory as {path.name}-wal"


@contextlib.contextmanager
def wrap_storage_errors(path: Path) -> Iterator[None]:
    """Convert SQLite and operating system errors to a `LogError` that names `path`."""
    try:
        yield
    except sqlite3.Error as error:
        error_code = getattr(error, "sqlite_errorcode", None)
        if error_code == sqlite3.SQLITE_NOTADB:
            raise NotALogError(path) from None
        if error_code == sqlite3.SQLITE_CORRUPT:
            raise LogError(f"{path} is damaged or incomplete ({error}). {describe_missing_journal(path)}") from error
        raise LogError(f"{path}: {error}") from error
    except UnicodeDecodeError as error:  # SQLite's error message quotes the damaged bytes.
        raise LogError(f"{path} is damaged: {error.object.decode(errors='replace')}") from None
    except OSError as error:
        raise LogError(f"{path}: {error.strerror}") from error


def connect_to_log(path: Path, uri_query: str = "mode=rw", cached_statements: int = 128) -> sqlite3.Connection:
    """Open an existing log. A file that is not a log is never modified.

    Args:
        path: The log file.
        uri_query: The query string of the SQLite URI.
        cached_statements: The size of the connection's statement cache.

    Raises:
        NotALogError: The file is not a SpeedRun log.
        LogError: The file cannot be opened, or has an unsupported format version.
    """
    with wrap_storage_errors(path), contextlib.ExitStack() as on_error:
        database = sqlite3.connect(
            f"{path.resolve().as_uri()}?{uri_query}",
            timeout=_BUSY_TIMEOUT_SECONDS,
            uri=True,
            check_same_thread=False,
            cached_statements=cached_statements,
        )
        on_error.callback(database.close)
        database.execute("PRAGMA trusted_schema = OFF")
        if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise NotALogError(path)
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if not 1 <= version <= FORMAT_VERSION:
            raise LogError(
                f"{path} has log format {version}, but this release reads formats 1 to {FORMAT_VERSION}: "
                "upgrade SpeedRun"
            )
        on_error.pop_all()
    return database


def check_not_truncated(database: sqlite3.Connection, path: Path) -> None:
    """Raise `LogError` if the last events of the log at `path` were deleted."""
    last_seq, max_inserted_seq = database.execute(
        "SELECT (SELECT coalesce(max(seq), 0) FROM events), (SELECT coalesce(max(seq), 0) FROM sqlite_sequence)"
    ).fetchone()
    if last_seq < max_inserted_seq:
        raise LogError(f"{path}: event {last_seq + 1} is missing: the log was truncated")


def copy_log(source_path: Path, destination_path: Path) -> Path:
    """Copy every committed event of a log, which may have a writer, and return `destination_path`.

    A newly created copy is readable only by its owner.
    """
    destination_path.touch(0o600)
    with (
        wrap_storage_errors(source_path),
        contextlib.closing(connect_to_log(source_path)) as source,
        contextlib.closing(sqlite3.connect(destination_path)) as destination,
    ):
        source.backup(destination)
    return destination_path
