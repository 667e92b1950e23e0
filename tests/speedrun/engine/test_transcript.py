"""Compares a seeded run with a committed transcript and a committed log.

A failure means that behavior has changed. Increment the version of the rules, the parser or the prompt, and keep
existing logs readable.
"""

import shutil
from pathlib import Path

from actors import simulate
from replay import read_episode, training_rows, verify
from replay.report.episode_text import format_episode
from tests.support.logs import export_jsonl
from tests.support.random_format_agent import random_format_agent

DATA_DIRECTORY = Path(__file__).parent


def record_reference_run(log_path):
    simulate(random_format_agent, pool="hard", episodes=3, batch=2, seed=2027, log=log_path)


def build_transcript(log_path):
    """Return the lines of the first episode, followed by those of one training prompt."""
    messages = list(training_rows(log_path))[13]["prompt"]
    prompt_text = "\n\n".join(message["content"] for message in messages)
    return [*format_episode(read_episode(log_path, 0)), "", *prompt_text.splitlines()]


def test_seeded_run_matches_committed_transcript(log_path):
    record_reference_run(log_path)
    expected_lines = (DATA_DIRECTORY / "transcript.txt").read_text().splitlines()
    for line_number, (actual, expected) in enumerate(zip(build_transcript(log_path), expected_lines, strict=True), 1):
        assert actual == expected, f"line {line_number} differs"


def test_committed_format_1_log_verifies_and_exports_like_a_new_run(log_path, tmp_path):
    committed_log_path = Path(shutil.copy(DATA_DIRECTORY / "format-1.sqlite", tmp_path))
    record_reference_run(log_path)
    assert verify(committed_log_path).episodes == 3
    assert export_jsonl(committed_log_path) == export_jsonl(log_path)
