"""Tests that every reader preserves the moves and rewards of a log written with parser version 1."""

import hashlib
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from actors import fork, simulate
from replay import LogError, ReplayReward, episode_regrets, training_rows, verify
from replay.log.events import OUTCOME_CODEC
from speedrun import read_reply
from speedrun.actions.parser import PARSER_VERSION
from tests.replay.playback.parser_1_log import DRAFT, FINAL, REPLIES, CyclingAgent
from tests.support.logs import export_jsonl, read_events, read_rows, write_events

# The hash of the JSONL export from the release that wrote the log.
EXPORT_SHA256 = "fd10f0fa0d4531830380a083a3b73d7086756148ee506fdb071cfa97b677182a"


@pytest.fixture
def parser_1_log_path(tmp_path):
    return Path(shutil.copy(Path(__file__).with_name("parser-1.sqlite"), tmp_path / "parser-1.db"))


def test_parser_1_log_verifies_and_exports_same_bytes(parser_1_log_path):
    assert read_events(parser_1_log_path)[0].parser_version == 1 < PARSER_VERSION
    assert verify(parser_1_log_path).episodes == 9
    assert hashlib.sha256(export_jsonl(parser_1_log_path)).hexdigest() == EXPORT_SHA256


def test_moves_are_not_restored_for_run_with_current_parser_version(parser_1_log_path, tmp_path):
    header, *events = read_events(parser_1_log_path)
    with pytest.raises(LogError, match="differs from the log"):
        verify(write_events(tmp_path / "modified.db", [replace(header, parser_version=PARSER_VERSION), *events]))


@pytest.mark.parametrize(("field", "value"), [("location", 77), ("fault", 1), ("fault", 99), ("reward", 5.0)])
def test_impossible_logged_outcome_is_rejected(parser_1_log_path, tmp_path, field, value):
    events = read_events(parser_1_log_path)
    outcomes = OUTCOME_CODEC.unpack(events[2].outcomes, (3, 3))
    outcomes[field][0, 0] = value
    events[2] = replace(events[2], outcomes=OUTCOME_CODEC.pack(outcomes, compact=True))
    with pytest.raises(LogError, match="event 3"):
        verify(write_events(tmp_path / "modified.db", events))


def test_regret_is_computed_for_logged_move(parser_1_log_path):
    (regret,) = episode_regrets(parser_1_log_path, 0, step=1)
    assert read_reply(regret.reply).action is None
    assert (regret.played.location, regret.played.strategy, round(regret.regret, 4)) == ("office", "defect", 2.3122)


def test_training_rows_omit_replies_that_current_parser_reads_differently(parser_1_log_path):
    replies = {row["reply"] for row in training_rows(parser_1_log_path)} - {None}
    # In the run without penalties, parser 1's format error for REPLIES[1] has no logged effect, and the move is equal.
    assert replies == {DRAFT, FINAL, REPLIES[1], REPLIES[-1].to_text()}


def test_step_reward_uses_logged_moves_of_other_seats(parser_1_log_path):
    pairs = zip(training_rows(parser_1_log_path), read_rows(parser_1_log_path, seat=0), strict=True)
    rows, logged_rows = zip(*(pair for pair in pairs if pair[1]["reply"] in (DRAFT, FINAL)), strict=True)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    rewards = ReplayReward(parser_1_log_path, "step")([row["reply"] for row in logged_rows], **columns)
    assert rewards == [row["reward"] for row in logged_rows]
    assert len(rewards) == 18


def test_resumed_run_keeps_logged_steps_and_uses_current_parser_for_new_steps(parser_1_log_path):
    simulate(CyclingAgent(), log=parser_1_log_path, resume=True)
    assert verify(parser_1_log_path).episodes == 11
    draft_rows = read_rows(parser_1_log_path, run=3, seat=0, reply=REPLIES[0])
    assert [(row["step"], row["r_validity"]) for row in draft_rows] == [(1, 0), (10, -1)]


def test_fork_keeps_logged_moves(parser_1_log_path, tmp_path):
    last_step = len(REPLIES)
    result = fork(
        parser_1_log_path, 0, last_step, {"location": "home", "strategy": "cooperate"}, out=tmp_path / "forks.db"
    )
    fork_rows, logged_rows = (
        [row | {"agent": ""} for row in trajectory.rows[:-3]] for trajectory in (result.fork, result.original)
    )
    assert fork_rows == logged_rows
    assert verify(tmp_path / "forks.db").episodes == 1
