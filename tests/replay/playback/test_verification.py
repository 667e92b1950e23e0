"""Tests that `verify` detects each difference between a log and its replay.

In `recorded_log_path`, event 1 starts the run, events 2 to 23 and 24 to 45 are its batches, and event 46 ends it.
"""

import pytest
from msgspec.structs import replace

from replay import LogError, verify
from tests.support.logs import read_events, read_rows, write_events


def flip_last_bit(event, field):
    data = getattr(event, field)
    return replace(event, **{field: data[:-1] + bytes([data[-1] ^ 1])})


@pytest.mark.parametrize(
    ("seq", "modify_event", "expected_error"),
    [
        (1, lambda event: replace(event, seed="6"), "event 2 .*motives"),
        (1, lambda event: replace(event, rules_version=99), "rules version 99"),
        (7, lambda event: flip_last_bit(event, "deals"), "event 7 .*deal of episode 2"),
        (7, lambda event: flip_last_bit(event, "outcomes"), "event 7 .*outcome of episode 2"),
        (7, lambda event: replace(event, answers=[None] * 3), "event 7 .*outcome"),
        (7, lambda event: replace(event, answers=[None]), "event 7 .*one answer per seat"),
        (23, lambda event: flip_last_bit(event, "total_rewards"), "event 23 .*total rewards"),
    ],
)
def test_verify_rejects_modified_event_with_valid_checksum(
    recorded_log_path, tmp_path, seq, modify_event, expected_error
):
    events = read_events(recorded_log_path)
    events[seq - 1] = modify_event(events[seq - 1])
    with pytest.raises(LogError, match=expected_error):
        verify(write_events(tmp_path / "modified.db", events))


@pytest.mark.parametrize(
    ("first_seq", "last_seq", "expected_error"),
    [(7, 7, "event 7 .*out of order"), (2, 23, "event 2 .*out of order"), (24, 45, "only 3 of 6")],
)
def test_verify_rejects_omitted_events_with_valid_checksums(
    recorded_log_path, tmp_path, first_seq, last_seq, expected_error
):
    events = read_events(recorded_log_path)
    del events[first_seq - 1 : last_seq]
    with pytest.raises(LogError, match=expected_error):
        verify(write_events(tmp_path / "modified.db", events))


def test_unfinished_episodes_are_reported_and_not_exported(recorded_log_path, tmp_path):
    truncated_path = write_events(tmp_path / "truncated.db", read_events(recorded_log_path)[:44])
    result = verify(truncated_path)
    assert (result.episodes, result.unfinished_episodes, result.runs_without_end) == (3, 3, 1)
    assert read_rows(truncated_path) == read_rows(recorded_log_path)[:180]
