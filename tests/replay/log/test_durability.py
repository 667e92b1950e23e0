"""Tests that a log remains valid after signals, moves and corruption, or is rejected with a `LogError`."""

import contextlib
import shutil
import signal
import sqlite3
import time

import psutil
import pytest

from actors import simulate
from replay import LogError, export, verify
from replay.log.storage import SCHEMA
from tests.support.logs import export_jsonl, read_events, write_events
from tests.support.processes import count_finished_episodes, find_subprocesses, wait_until

BLOCKING_AGENT_SOURCE = """
import time
def act(observation):
    if observation.episode == 4:
        time.sleep(600)
    return {"location": "gym", "strategy": "cooperate"}
"""


def start_blocking_run(process_runner, log_path):
    """Return the process of a run that has logged four episodes and is blocked in the fifth."""
    (process_runner.directory / "blocking.py").write_text(BLOCKING_AGENT_SOURCE)
    process = process_runner.start("run", "--agent", "blocking.py:act", "--batch", 2, "--log", log_path)
    wait_until(lambda: count_finished_episodes(log_path) == 4)
    return process


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("transport", ["inproc", "tcp"])
@pytest.mark.parametrize(
    ("signal_number", "expected_status"),
    [(signal.SIGKILL, "no end"), (signal.SIGINT, "interrupted"), (signal.SIGTERM, "interrupted")],
)
def test_run_stopped_by_signal_leaves_valid_log_and_no_subprocess(
    process_runner, log_path, transport, signal_number, expected_status
):
    process = process_runner.start(
        "run", "--episodes", 10**9, "--batch", 7, "--transport", transport, "--log", log_path
    )
    episode_count = wait_until(lambda: count_finished_episodes(log_path))
    subprocesses = find_subprocesses(process)
    assert bool(subprocesses) == (transport != "inproc")
    process.send_signal(signal_number)
    stderr_lines = process.wait_for_exit().stderr_text.splitlines()
    error_lines = [line for line in stderr_lines if not line.startswith("steps: ")]  # Those lines report progress.
    assert error_lines == ([] if signal_number == signal.SIGKILL else ["speedrun: interrupted"])
    wait_until(lambda: not any(map(is_alive, subprocesses)))

    simulate(episodes=2, log=log_path)
    stopped_run, next_run = verify(log_path).runs
    assert (stopped_run.status, next_run.status) == (expected_status, "complete")
    assert stopped_run.episodes >= episode_count


def test_copy_without_journal_has_all_but_last_second_after_sigkill(process_runner, log_path, tmp_path):
    process = start_blocking_run(process_runner, log_path)
    time.sleep(1)
    process.send_signal(signal.SIGKILL)
    process.wait_for_exit()
    assert verify(shutil.copy(log_path, tmp_path / "copy.db")).episodes == 4


def test_copy_without_journal_has_end_of_run_after_sighup(process_runner, log_path, tmp_path):
    process = process_runner.start("run", "--episodes", 10**9, "--batch", 7, "--log", log_path)
    episode_count = wait_until(lambda: count_finished_episodes(log_path))
    process.send_signal(signal.SIGHUP)
    process.wait_for_exit()
    (run,) = verify(shutil.copy(log_path, tmp_path / "copy.db")).runs
    assert run.status == "interrupted"
    assert run.episodes >= episode_count


def test_copy_without_journal_is_complete_when_reader_outlives_writer(recorded_log_path, tmp_path):
    with contextlib.closing(sqlite3.connect(recorded_log_path)) as reader:
        reader.execute("SELECT count(*) FROM events").fetchall()
        simulate(episodes=2, log=recorded_log_path)
        assert verify(shutil.copy(recorded_log_path, tmp_path / "copy.db")).episodes == 8


def test_next_run_preserves_journal_of_moved_log(process_runner, log_path, tmp_path):
    process = start_blocking_run(process_runner, log_path)
    process.send_signal(signal.SIGKILL)
    process.wait_for_exit()
    moved_path = log_path.rename(tmp_path / "moved.db")
    simulate(episodes=1, log=log_path)
    (journal_path,) = tmp_path.glob("log.db.orphaned-*-wal")
    journal_path.rename(f"{moved_path}-wal")
    assert (verify(moved_path).episodes, verify(log_path).episodes) == (4, 1)


def test_log_without_events_is_rejected_as_incomplete(log_path, tmp_path):
    with contextlib.closing(sqlite3.connect(log_path)) as database:
        database.executescript(SCHEMA)
    expected_error = r"incomplete.*log\.db-wal"
    with pytest.raises(LogError, match=expected_error):
        verify(log_path)
    with pytest.raises(LogError, match=expected_error):
        export(log_path, tmp_path / "rows.jsonl")


def test_renaming_log_stops_run_and_run_resumes_under_new_name(log_path, tmp_path):
    moved_path = tmp_path / "moved.db"
    options = {"episodes": 6, "batch": 1, "seed": 1}

    def act(observation):
        if observation.episode == 3 and observation.step == 1 and not moved_path.exists():
            wait_until(lambda: count_finished_episodes(log_path) == 3)
            log_path.rename(moved_path)
        return {"location": "gym", "strategy": "cooperate"}

    with pytest.raises(LogError, match="moved or deleted"):
        simulate(act, log=log_path, **options)
    assert verify(moved_path).episodes == 3
    assert not list(tmp_path.glob("log.db*"))
    simulate(act, resume=True, log=moved_path)
    simulate(act, log=log_path, **options)
    assert export_jsonl(moved_path) == export_jsonl(log_path)


def test_flipped_bit_in_schema_has_no_effect_or_raises_log_error(recorded_log_path, tmp_path):
    path = write_events(tmp_path / "short.db", read_events(recorded_log_path)[:3])
    content = path.read_bytes()
    expected_result = verify(path)
    error_count = 0
    for offset in range(content.index(b"triggerin_order"), 4096, 7):
        for mask in (0x80, 0x01):
            path.write_bytes(content[:offset] + bytes([content[offset] ^ mask]) + content[offset + 1 :])
            try:
                assert verify(path) == expected_result
            except LogError:
                error_count += 1
    assert error_count > 50
