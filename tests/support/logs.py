"""Reads, writes and corrupts logs for tests."""

import contextlib
import json
import sqlite3

from replay import export
from replay.log.reader import LogReader
from replay.log.writer import LogWriter


def export_jsonl(log_path):
    """Export the log to a JSONL file in the same directory, and return the file's content."""
    output_path = log_path.with_suffix(".jsonl")
    export(log_path, output_path)
    return output_path.read_bytes()


def read_rows(log_path, **column_values):
    """Return the exported rows that have all of `column_values`."""
    rows = map(json.loads, export_jsonl(log_path).splitlines())
    return [row for row in rows if column_values.items() <= row.items()]


def read_events(log_path):
    with LogReader(log_path) as reader:
        return [record.event for record in reader.list_files()[0].iter_records()]


def write_events(log_path, events):
    """Append arbitrary `events` with valid checksums, and return `log_path`."""
    with LogWriter(log_path) as writer:
        writer.append(map(writer.compress, events))
    return log_path


def execute_unguarded_sql(log_path, sql):
    """Drop the triggers that reject updates and deletions, and execute `sql`."""
    with contextlib.closing(sqlite3.connect(log_path)) as database:
        database.executescript(f"DROP TRIGGER no_update; DROP TRIGGER no_delete; {sql}")
