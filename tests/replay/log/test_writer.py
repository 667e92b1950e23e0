import contextlib
import shutil
import sqlite3

import pytest

from actors import simulate
from replay import LogError, verify
from replay.log.writer import LogWriter, RunHandle
from tests.support.logs import execute_unguarded_sql, export_jsonl, read_events, read_rows
from tests.support.processes import ROOT


def test_second_run_is_appended_and_continues_numbering(recorded_log_path):
    first_export = export_jsonl(recorded_log_path)
    simulate("hermit", episodes=2, log=recorded_log_path)
    assert export_jsonl(recorded_log_path).startswith(first_export)
    assert {(row["run"], row["episode"]) for row in read_rows(recorded_log_path, agent="hermit")} == {(1, 6), (1, 7)}
    assert recorded_log_path.stat().st_mode & 0o077 == 0


def test_existing_file_that_is_not_log_is_not_modified(log_path):
    log_path.write_text("unrelated content")
    with pytest.raises(LogError, match="not a SpeedRun log"):
        simulate(log=log_path)
    assert log_path.read_text() == "unrelated content"


def test_file_created_before_first_event_is_not_replaced(recorded_log_path, tmp_path):
    path = tmp_path / "new.db"
    with LogWriter(path) as writer:
        path.write_text("unrelated content")
        with pytest.raises(LogError, match="not a SpeedRun log"):
            writer.append(map(writer.compress, read_events(recorded_log_path)))
    assert path.read_text() == "unrelated content"


def test_second_writer_is_rejected(recorded_log_path):
    with LogWriter(recorded_log_path), pytest.raises(LogError, match="another run is writing"):
        simulate(log=recorded_log_path)


def test_log_with_damaged_last_event_is_rejected(recorded_log_path):
    execute_unguarded_sql(recorded_log_path, "UPDATE events SET checksum = 'text' WHERE seq = 46")
    with pytest.raises(LogError, match="damaged"):
        simulate(log=recorded_log_path)


def test_interleaved_runs_read_like_consecutive_runs(recorded_log_path, tmp_path):
    simulate("hermit", episodes=6, batch=3, seed=6, log=recorded_log_path)
    events = read_events(recorded_log_path)
    first_run, second_run = RunHandle(), RunHandle()
    interleaved_path = tmp_path / "interleaved.db"
    with LogWriter(interleaved_path) as writer:
        for first_event, second_event in zip(events[:46], events[46:], strict=True):
            groups = [(first_run, [writer.compress(first_event)]), (second_run, [writer.compress(second_event)])]
            writer.append_interleaved(groups, sync=False)
    assert verify(interleaved_path) == verify(recorded_log_path)
    assert export_jsonl(interleaved_path) == export_jsonl(recorded_log_path)


def read_format_version(log_path):
    with contextlib.closing(sqlite3.connect(log_path)) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def test_format_1_log_becomes_current_format_only_when_run_is_appended(log_path):
    shutil.copy(ROOT / "tests/speedrun/engine/format-1.sqlite", log_path)
    original_export = export_jsonl(log_path)
    assert read_format_version(log_path) == 1
    simulate(episodes=1, log=log_path)
    assert read_format_version(log_path) == 3
    assert export_jsonl(log_path).startswith(original_export)
