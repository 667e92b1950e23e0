"""Tests the log that an environment writes through a `Recorder`."""

import os
import signal
import sys

import pytest

from actors import simulate
from replay import LogError, Recorder, verify
from replay.log.events import EpisodesStarted, RunEnded, StepPlayed
from speedrun import SpeedRunError
from speedrun.errors import AgentError
from tests.support.environments import ENV_KINDS, create_env, play_step, read_run_endings
from tests.support.logs import read_events
from tests.support.processes import ROOT

ABANDONED_BY_RESET = RunEnded("interrupted", abandoned_by="reset")
ABANDONED_BY_CLOSE = RunEnded("interrupted", abandoned_by="close")
COMPLETE = RunEnded("complete")
UNCLOSED_ENV_PROGRAM = """
import sys
import gymnasium
from replay import Recorder

env = gymnasium.make("speedrun:SpeedRun-v0", recorder=Recorder("log.db"))
env.reset(seed=1)
for _ in range(3):
    env.step([2, 0, 0, 0])
print("played", flush=True)
sys.stdin.read()
"""


def create_opponent_scenario(directory, source):
    """Write `source` to a file, and return a scenario whose default pool is its function `act`."""
    (directory / "opponent.py").write_text(source)
    return {"steps": 3, "pools": {"wild": {"opponents": [f"{directory}/opponent.py:act"]}}}


@pytest.mark.parametrize("kind", ENV_KINDS)
def test_each_event_is_in_the_log_when_its_call_returns(kind, log_path):
    env = create_env(kind, recorder=Recorder(log_path))
    env.reset(seed=1)
    assert isinstance(read_events(log_path)[-1], EpisodesStarted)
    for step in (1, 2):
        play_step(env, step)
        assert read_events(log_path)[-1].step == step
    env.close()


def test_unclosed_environment_keeps_its_steps_after_sigkill_and_ends_its_run_at_exit(process_runner, log_path):
    def start_program():
        process = process_runner.start(
            "-c", UNCLOSED_ENV_PROGRAM, program=[sys.executable], env={"PYTHONPATH": str(ROOT)}
        )
        assert process.stdout.readline() == "played\n", process.wait_for_exit().stderr_text
        return process

    killed_process = start_program()
    killed_process.send_signal(signal.SIGKILL)
    killed_process.wait()
    assert start_program().assert_success().stderr_text == ""
    assert [event.step for event in read_events(log_path) if isinstance(event, StepPlayed)] == [1, 2, 3] * 2
    assert [run.status for run in verify(log_path).runs] == ["no end", "interrupted"]
    assert read_run_endings(log_path) == [ABANDONED_BY_CLOSE]


@pytest.mark.parametrize(
    ("step_counts", "expected_endings"),
    [
        ([2, 2], [COMPLETE]),
        ([0], [ABANDONED_BY_CLOSE]),
        ([2, 1], [ABANDONED_BY_CLOSE]),
        ([2, 0], [RunEnded("complete", abandoned_by="close")]),
        ([2, 0, 2], [ABANDONED_BY_RESET, COMPLETE]),
        ([2, 1, 0], [ABANDONED_BY_RESET, ABANDONED_BY_CLOSE]),
    ],
)
def test_run_ending_names_the_call_that_abandoned_an_episode(log_path, step_counts, expected_endings):
    with create_env("single", recorder=Recorder(log_path), scenario={"steps": 2}) as env:
        for step_count in step_counts:
            env.reset()
            for step in range(step_count):
                play_step(env, step)
    assert read_run_endings(log_path) == expected_endings
    verification = verify(log_path)
    assert verification.episodes == step_counts.count(2)
    assert verification.episodes + verification.unfinished_episodes == len(step_counts)


def test_change_of_pool_completes_the_run_and_garbage_collection_abandons_the_next(tmp_path):
    env = create_env("single", recorder=Recorder(f"{tmp_path}/logs/"), scenario={"steps": 1})
    env.reset()
    play_step(env, 0)
    env.reset(options={"pool": "easy"})
    del env
    (log_path,) = tmp_path.glob("logs/*.db")
    assert read_run_endings(log_path) == [COMPLETE, ABANDONED_BY_CLOSE]


def test_opponent_error_fails_the_run_without_abandoning_the_episode(tmp_path, log_path):
    source = "def act(observation):\n    assert observation.step == 1, 'bad \\ud800'\n    return 'pass'"
    with create_env("single", recorder=Recorder(log_path), scenario=create_opponent_scenario(tmp_path, source)) as env:
        env.reset(seed=1)
        play_step(env, 1)
        with pytest.raises(AgentError, match="AssertionError"):
            play_step(env, 2)
        with pytest.raises(SpeedRunError, match="ended with an error: call reset"):
            play_step(env, 2)
        env.reset()
    failed, abandoned = read_run_endings(log_path)
    assert (failed.status, failed.abandoned_by, abandoned) == ("failed", None, ABANDONED_BY_CLOSE)
    assert "AssertionError: bad \\ud800" in failed.error
    assert verify(log_path).unfinished_episodes == 2


def test_header_has_the_fingerprint_that_a_run_logs_for_the_same_opponent(tmp_path):
    digests = []
    for reply in ("first", "edited"):
        scenario = create_opponent_scenario(tmp_path, f"act = lambda _: {reply!r}")
        env_log_path, run_log_path = tmp_path / f"{reply}-env.db", tmp_path / f"{reply}-run.db"
        with create_env("single", recorder=Recorder(env_log_path), scenario=scenario) as env:
            env.reset()
        simulate(episodes=1, scenario=scenario, log=run_log_path)
        actual, expected = (
            [seat.details for seat in read_events(path)[0].seats] for path in (env_log_path, run_log_path)
        )
        assert actual == [{}, *expected[1:]]
        digests.append(actual[1]["code:opponent.py"])
    assert digests[0] != digests[1]


def test_failed_write_ends_the_episode_instead_of_leaving_a_gap_in_the_log(tmp_path, log_path):
    with create_env("single", recorder=Recorder(log_path)) as env:
        env.reset(seed=1)
        moved_path = log_path.rename(tmp_path / "moved.db")
        with pytest.raises(LogError, match="moved or deleted"):
            play_step(env, 1)
        moved_path.rename(log_path)
        with pytest.raises(SpeedRunError, match="call reset"):
            play_step(env, 2)
        env.reset()
        play_step(env, 1)
    assert verify(log_path).unfinished_episodes == 2


@pytest.mark.parametrize("relative_path", ["logs/run.db", "logs/"])
def test_recorder_path_is_resolved_before_user_code_changes_directory(tmp_path, monkeypatch, relative_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    scenario = create_opponent_scenario(
        tmp_path, f"import os\nos.chdir({str(tmp_path / 'other')!r})\nact = lambda _: 'pass'"
    )
    with create_env("single", recorder=Recorder(relative_path), scenario=scenario) as env:
        os.chdir(tmp_path / "other")
        env.reset()
    assert os.listdir() == []
    assert verify(tmp_path / "logs").unfinished_episodes == 1


def test_lone_surrogate_is_rejected_in_a_recorder_and_played_in_an_action(log_path):
    with pytest.raises(LogError, match="valid Unicode"):
        Recorder(log_path, agent="\ud800")
    with pytest.raises(LogError, match="valid path"):
        Recorder("\ud800.db")
    with create_env("single", recorder=Recorder(log_path), scenario={"steps": 2}) as env:
        env.reset()
        assert env.step({"location": "\ud800", "strategy": "defect"})[4]["unplayable"]
        assert env.step('\ud800<action>{"location": "gym", "strategy": "defect"}</action>')[4]["unplayable"] is None
    assert verify(log_path).episodes == 1
