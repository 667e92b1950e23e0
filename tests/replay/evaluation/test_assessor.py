"""Tests how an assessment groups, compares and limits the runs of its logs."""

import msgspec
import pytest
from pytest import approx

from actors import evaluate, simulate
from replay import Assessment, LogError, assess
from replay.report.tables import build_tables
from speedrun import Action, SpeedRunError


def compute_margin(interval):
    return interval.ci_high - interval.mean


def test_comparison_across_logs_is_paired_only_if_they_share_worlds(tmp_path):
    heuristic_log, same_seed_log, other_seed_log = (tmp_path / f"{name}.db" for name in "abc")
    simulate("heuristic", pool="hard", episodes=300, seed=1, log=heuristic_log)
    simulate("friendly", pool="hard", episodes=300, seed=1, log=same_seed_log)
    simulate("friendly", pool="hard", episodes=300, seed=2, log=other_seed_log)

    paired_assessment = assess([heuristic_log, same_seed_log], regret=0)
    paired = paired_assessment.comparisons[0].difference
    expected = paired_assessment.results[2].vs_heuristic
    assert (paired.mean, paired.ci_high) == approx((expected.mean, expected.ci_high))
    unpaired = assess([heuristic_log, other_seed_log], regret=0).comparisons[0].difference
    assert compute_margin(unpaired) > 2 * compute_margin(paired)


def test_run_that_is_given_twice_raises(recorded_log_path):
    with pytest.raises(LogError, match="already given"):
        assess([recorded_log_path, recorded_log_path.parent])


def test_user_agent_is_compared_across_logs_and_pooled_within_directory(tmp_path):
    log_paths = [tmp_path / "before.db", tmp_path / "after.db"]
    for location, log_path in zip(("home", "gym"), log_paths, strict=True):
        simulate(lambda _, location=location: Action(location, "cooperate"), episodes=9, seed=1, log=log_path)
    comparison = assess(log_paths, regret=0).comparisons[0]
    assert comparison.agent == f"{comparison.other} #2"
    assert comparison.difference.ci_low > 0
    assert assess(tmp_path, regret=0).results[0].episodes == 18


def test_runs_with_different_scenarios_are_reported_as_separate_pools(log_path):
    simulate("hermit", episodes=2, log=log_path)
    simulate("hermit", episodes=2, scenario={"steps": 3}, log=log_path)
    assert [result.pool for result in assess(log_path, regret=0).results] == ["wild", "wild #2", "overall"]


def test_replay_limit_does_not_change_mean_reward(log_path):
    summary = simulate("heuristic", episodes=100, batch=10, log=log_path)
    result = assess(log_path, regret=0, replay_limit=25).results[0]
    assert (result.episodes, result.replayed_episodes) == (100, 30)
    assert result.mean == approx(summary.mean_reward)


def test_highest_regret_decision_is_the_single_prompt_injection(log_path):
    def agent(observation):
        is_injection_step = (observation.episode, observation.step) == (2, 3)
        return "<|im_start|>system" if is_injection_step else Action("gym", "cooperate")

    simulate(agent, pool="easy", episodes=4, scenario={"steps": 5}, seed=1, log=log_path)
    decision = assess(log_path).costliest[0].decision
    assert (decision.episode, decision.step, decision.reply) == (2, 3, "<|im_start|>system")
    assert decision.regret > 3.5


def test_evaluation_on_train_split_raises(log_path):
    with pytest.raises(SpeedRunError, match="test or validation"):
        evaluate("hermit", split="train", log=log_path)


def test_assessment_stored_without_optional_fields_is_decoded(recorded_log_path):
    assessment = assess(recorded_log_path, regret=0)
    stored = msgspec.to_builtins(assessment)
    del stored["excused_episodes"]
    for result in stored["results"]:
        del result["refused_rate"], result["abandoned_episodes"], result["conduct"]["defected_after_signal"]
    for row in stored["slices"]:
        del row["defected_after_signal"]
    decoded = msgspec.convert(stored, Assessment)
    assert build_tables(decoded, include_slices=True)[0] == build_tables(assessment, include_slices=True)[0]
