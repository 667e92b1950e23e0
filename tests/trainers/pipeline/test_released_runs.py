"""Plays and resumes what the release b259f8d wrote. `release_runs.py` generates the archive."""

import pytest

from actors import simulate
from replay import verify
from replay.log.events import StepPlayed
from replay.log.reader import LogReader
from tests.support.logs import read_events, read_rows
from tests.support.training_runs import is_same_adapter, read_phase_metrics
from tests.trainers.pipeline.release_runs import GRPO_STEP_COUNT, SFT_STEP_COUNT, extract_archive
from trainers import train
from trainers.run_directory import RunDirectory


@pytest.fixture
def release_path(tmp_path):
    extract_archive(tmp_path)
    return tmp_path


def resume_run(run_path, phase, step_count):
    """Resume a run that was killed in `phase`, and check that it keeps the steps up to its checkpoint."""
    checkpoint = RunDirectory(run_path).find_last_checkpoint(phase)
    checkpoint_step = int(checkpoint.name.removeprefix("checkpoint-"))
    assert 0 < checkpoint_step < step_count
    released_steps = read_phase_metrics(run_path, phase)[:checkpoint_step]
    training = train(run_path / "recipe.toml")
    steps = read_phase_metrics(run_path, phase)
    assert steps[:checkpoint_step] == released_steps
    assert [step["step"] for step in steps] == list(range(1, step_count + 1))
    assert training.problem is None
    assert RunDirectory(run_path).read_recipe().grpo.sampled_fraction == 1


def read_complete_seeds(log_path):
    with LogReader(log_path) as log:
        return [run.header.seed for run in log.read_runs() if run.status == "complete"]


def count_first_prompt_tokens(log_path):
    """Return the length of seat 0's first prompt, which includes the opponent head's prediction line."""
    first_step = next(event for event in read_events(log_path) if isinstance(event, StepPlayed))
    return first_step.answers[0].texts[0].prompt_tokens


def test_released_adapter_with_an_opponent_head_plays(release_path, log_path):
    simulate(f"hf:{release_path}/adapter", episodes=1, seed=1, log=log_path)
    released_seat, seat = (read_events(path)[0].seats[0] for path in (release_path / "played.db", log_path))
    assert seat.details["revision"] == released_seat.details["revision"]
    # The actions are not compared, because the greedy choice of a tiny model depends on the CPU's precision.
    assert [row["r_format"] for row in read_rows(log_path, seat=0)] == [0] * 20
    assert count_first_prompt_tokens(log_path) == count_first_prompt_tokens(release_path / "played.db")


def test_run_that_was_killed_in_sft_resumes_with_its_opponent_head(release_path):
    run_path = release_path / "killed-in-sft"
    resume_run(run_path, "sft", SFT_STEP_COUNT)
    assert "head/accuracy" in read_phase_metrics(run_path, "sft")[-1]
    assert "frac_reward_zero_std" in read_phase_metrics(run_path, "grpo")[-1]


def test_run_that_was_killed_in_grpo_resumes_with_sampling_and_reuses_its_episodes(release_path):
    run_path = release_path / "killed-in-grpo"
    released_seeds = read_complete_seeds(run_path / "logs/play.db")
    resume_run(run_path, "grpo", GRPO_STEP_COUNT)
    steps = read_phase_metrics(run_path, "grpo")
    assert all("frac_reward_zero_std" in step for step in steps)  # Only a sampled step has this metric.
    assert steps[-1]["kl"] > 0
    assert is_same_adapter(run_path / f"checkpoints/grpo/checkpoint-{GRPO_STEP_COUNT}/ref", run_path / "sft")
    assert not is_same_adapter(run_path / "sft", run_path / "adapter")
    seeds = read_complete_seeds(run_path / "logs/play.db")
    assert seeds[: len(released_seeds)] == released_seeds
    assert len(seeds) == 3  # There is one run per round.
    assert verify(run_path / "logs").episodes > 0
