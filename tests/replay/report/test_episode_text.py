"""Tests the text of actions, episodes and forks."""

import pytest

from actors import fork, simulate
from replay.report.episode_text import format_action, format_fork
from speedrun import Action

SHORT_RUN = {"scenario": {"steps": 4}, "seed": 1}


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        (Action("gym", "cooperate"), "gym cooperate"),
        (Action("office", "defect", 2, "help"), "office defect offer 2 help"),
    ],
)
def test_action_text_omits_default_offer_and_signal(action, expected):
    assert format_action(action) == expected


def test_fork_text_starts_at_fork_step_and_marks_changed_moves(log_path, tmp_path):
    def agent(observation):
        return "nothing" if observation.step == 4 else Action("gym", "cooperate")

    simulate(agent, seats={1: "hermit", 2: "hermit"}, episodes=1, **SHORT_RUN, log=log_path)
    result = fork(log_path, 0, 3, Action("home", "cooperate"), out=tmp_path / "forks.db")
    lines = list(format_fork(result))
    assert lines[0].endswith("fork (new action for seat 0 in step 3)")
    assert [line.partition(":")[0] for line in lines if line.startswith("step")] == ["step 3", "step 4"]
    assert lines[2].startswith("   0  gym ")
    assert " * home " in lines[2]
    assert " | gym " in lines[3]
    assert lines[6].count("!") == 2
    assert lines[10].endswith(f"({result.difference:+.2f})  kept its logged moves")
    assert lines[-2:] == ["! marks an unplayable move", f"the fork is logged as run 0 of {result.out}"]


def test_show_and_regret_print_episode_number_that_user_gave(log_path, run_command):
    for _ in range(2):
        simulate("hermit", episodes=3, **SHORT_RUN, log=log_path)
    assert run_command("show", log_path, "--episode", 4).startswith("episode 4 (index 1 in run 1):")
    assert run_command("show", log_path, "--episode", 1, "--run", 1).startswith("episode 1 of run 1:")
    for arguments, expected_episode in ((("--episode", 4), "4"), (("--episode", 1, "--run", 1), "1")):
        _title, _note, _blank, _header, first_row, *_ = run_command(
            "regret", log_path, *arguments, "--step", 3
        ).splitlines()
        assert first_row.split()[-5:-3] == [expected_episode, "3"]
