"""Tests which run `resume` selects, and that a resumed run equals an uninterrupted one."""

import functools

import pytest

from actors import evaluate, simulate
from replay import assess, verify
from speedrun import Action, SpeedRunError
from tests.support.logs import export_jsonl, read_events, write_events


def history_dependent_agent(observation):
    """Choose by the entire history, so that an incorrectly restored history changes the episode."""
    location = ("office", "social", "gym")[len(repr((observation.history, observation.rewards))) % 3]
    return Action(location, "cooperate", 1)


def append_truncated_run(log_path, play, event_count=5):
    """Append the first events that `play(log=...)` logs, and return the path of the complete log."""
    complete_log_count = len(list(log_path.parent.glob("complete-*.db")))
    complete_path = log_path.with_name(f"complete-{complete_log_count}.db")
    play(log=complete_path)
    write_events(log_path, read_events(complete_path)[:event_count])
    return complete_path


def list_statuses(log_path):
    return [run.status for run in verify(log_path).runs]


def test_run_truncated_after_any_event_resumes_to_the_same_episodes(log_path, tmp_path):
    expected_summary = simulate(history_dependent_agent, scenario={"steps": 4}, episodes=5, batch=2, log=log_path)
    expected_export = export_jsonl(log_path)
    events = read_events(log_path)
    for event_count in range(1, len(events) + 1):
        truncated_path = write_events(tmp_path / f"{event_count}.db", events[:event_count])
        assert simulate(history_dependent_agent, resume=True, batch=3, log=truncated_path) == expected_summary
        assert verify(truncated_path).runs == [expected_summary]
        assert export_jsonl(truncated_path) == expected_export


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "name that agent again"),
        ({"agent": "hermit"}, "seat 0 was played by"),
        ({"agent": lambda _: ""}, "is played by .*history_dependent_agent"),
        ({"agent": history_dependent_agent, "seed": 2}, "seed differs from the logged seed"),
        ({"agent": history_dependent_agent, "scenario": {"steps": 5}}, "scenario differs from the logged scenario"),
        ({"agent": history_dependent_agent, "episodes": 2}, "episodes is 2, but the logged run has 1. Omit --episodes"),
    ],
)
def test_resume_with_different_options_is_rejected(log_path, tmp_path, options, expected_message):
    simulate(history_dependent_agent, episodes=1, seed=1, log=log_path)
    truncated_path = write_events(tmp_path / "truncated.db", read_events(log_path)[:5])
    with pytest.raises(SpeedRunError, match=expected_message):
        simulate(**options, resume=True, log=truncated_path)
    assert verify(truncated_path).events == 5


def test_seed_mismatch_error_reveals_neither_seed(log_path):
    append_truncated_run(log_path, functools.partial(simulate, episodes=1, seed=918273645))
    with pytest.raises(SpeedRunError, match="Omit --seed") as error_info:
        simulate(seed=546372819, resume=True, log=log_path)
    assert "918273645" not in str(error_info.value)
    assert "546372819" not in str(error_info.value)


def test_resume_continues_the_unfinished_run_before_a_complete_one(log_path):
    complete_path = append_truncated_run(
        log_path, functools.partial(simulate, history_dependent_agent, episodes=3, seed=1)
    )
    simulate("hermit", episodes=2, seed=2, log=log_path)
    assert simulate(history_dependent_agent, resume=True, log=log_path) == verify(complete_path).runs[0]
    simulate("hermit", episodes=2, seed=2, log=complete_path)
    assert export_jsonl(log_path) == export_jsonl(complete_path)


def test_run_option_chooses_among_unfinished_runs(log_path):
    for agent in ("hermit", "friendly", "random"):
        append_truncated_run(log_path, functools.partial(simulate, agent, episodes=2))
    simulate(episodes=1, log=log_path)
    with pytest.raises(SpeedRunError, match=r"3 unfinished runs; choose one with --run: 0 \(hermit.* 1 \(friendly"):
        simulate(resume=True, log=log_path)
    simulate(resume=True, run=1, log=log_path)
    assert list_statuses(log_path) == ["no end", "complete", "no end", "complete"]
    simulate("random", resume=True, log=log_path)  # Only one run matches.
    simulate(resume=True, run=verify(log_path).runs[0].run_id, log=log_path)
    assert list_statuses(log_path) == ["complete"] * 4
    with pytest.raises(SpeedRunError, match="no run 4"):
        simulate(resume=True, run=4, log=log_path)
    with pytest.raises(SpeedRunError, match="--run needs --resume"):
        simulate(run=0, log=log_path)


def test_resume_continues_the_unfinished_study_before_later_runs(log_path):
    options = {"pools": ["easy", "hard"], "episodes": 2, "seed": 1, "regret": 0}
    complete_path = append_truncated_run(log_path, functools.partial(evaluate, ["hermit"], **options))
    evaluate(["friendly"], log=log_path, **options)
    simulate(episodes=1, log=log_path)
    assert evaluate(resume=True, regret=0, log=log_path).results == assess(complete_path, regret=0).results
    assert set(list_statuses(log_path)) == {"complete"}
