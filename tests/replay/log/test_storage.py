"""Tests the triggers, checksums and compression of a log file.

In `recorded_log_path`, event 1 starts the run, events 2 to 23 and 24 to 45 are its batches, and event 46 ends it.
"""

import contextlib
import sqlite3
from compression import zstd

import pytest

from replay import LogError, verify
from replay.log.writer import LogWriter
from tests.support.logs import execute_unguarded_sql, read_events


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE events SET body = x'00'",
        "DELETE FROM events WHERE seq = 46",
        "INSERT OR REPLACE INTO events SELECT * FROM events WHERE seq = 3",
    ],
)
def test_triggers_reject_changes_to_existing_events(recorded_log_path, sql):
    with (
        contextlib.closing(sqlite3.connect(recorded_log_path)) as database,
        pytest.raises(sqlite3.Error, match="append-only"),
    ):
        database.execute(sql)


@pytest.mark.parametrize(
    ("sql", "expected_error"),
    [
        ("UPDATE events SET body = (SELECT body FROM events WHERE seq = 8) WHERE seq = 7", "event 7 .*edited"),
        ("UPDATE events SET body = 'text' WHERE seq = 7", "event 7 .*edited"),
        ("UPDATE events SET first_episode = 3 WHERE seq = 7", "event 7 .*edited"),
        (
            "UPDATE events SET seq = -seq WHERE seq IN (7, 8); UPDATE events SET seq = 15 + seq WHERE seq < 0",
            "event 7 .*moved",
        ),
        ("UPDATE events SET seq = -7 WHERE seq = 7", "event 7 is missing"),
        (
            "INSERT INTO events SELECT 47, run, kind, first_episode, body, checksum FROM events WHERE seq = 3",
            "event 47 .*checksum does not match",
        ),
        ("DELETE FROM events WHERE seq IN (7, 8)", "event 7 is missing"),
        ("DELETE FROM events WHERE seq = 1", "event 1 is missing"),
        ("DELETE FROM events WHERE seq > 40", "event 41 is missing"),
    ],
)
def test_error_names_edited_reordered_or_missing_event(recorded_log_path, sql, expected_error):
    execute_unguarded_sql(recorded_log_path, sql)
    with pytest.raises(LogError, match=expected_error):
        verify(recorded_log_path)


def test_newer_format_version_is_rejected(recorded_log_path):
    execute_unguarded_sql(recorded_log_path, "PRAGMA user_version = 4")
    with pytest.raises(LogError, match="upgrade"):
        verify(recorded_log_path)


def compress_without_declared_size(content):
    compressor = zstd.ZstdCompressor()
    return compressor.compress(content) + compressor.flush()


@pytest.mark.parametrize(
    ("modify_body", "expected_error"),
    [
        (lambda body: body + zstd.compress(bytes(10**7)), "not exactly one complete frame"),
        (lambda body: body[:-1], "not exactly one complete frame"),
        (lambda body: compress_without_declared_size(zstd.decompress(body)), "declared size is missing"),
        (lambda body: b"no frame", "cannot be read"),
    ],
)
def test_body_other_than_one_frame_with_declared_size_is_rejected(
    recorded_log_path, tmp_path, modify_body, expected_error
):
    modified_path = tmp_path / "modified.db"
    with LogWriter(modified_path) as writer:
        events = [writer.compress(event) for event in read_events(recorded_log_path)]
        events[6] = events[6]._replace(body=modify_body(events[6].body))
        writer.append(events)
    with pytest.raises(LogError, match=f"event 7 .*{expected_error}"):
        verify(modified_path)
