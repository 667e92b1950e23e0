"""Tests `speedrun play`."""

import pytest

from actors.agents.human import parse_action
from replay import verify
from speedrun import Action
from tests.support.logs import read_rows
from tests.support.wire_client import TIMEOUT_SECONDS, host_run


@pytest.mark.parametrize(
    ("line", "expected_action"),
    [
        ("gym", Action("gym", "cooperate")),
        ("h h", Action("home", "cooperate", 0, "help")),
        ("Defect, OFFICE, back off", Action("office", "defect", 0, "back-off")),
        ("s 2 t", Action("social", "cooperate", 2, "trade")),
    ],
)
def test_parse_move_accepts_abbreviations_in_any_order(line, expected_action):
    assert parse_action(line) == expected_action


def test_game_continues_after_typos_and_quitting_and_ends_with_the_debrief(process_runner, log_path):
    first_process = process_runner.start("play", "--pool", "hard", "--seed", 1, "--log", log_path)
    first_process.wait_for_exit("moon\ngym office\ns 2 h\n\nq\n")
    assert first_process.returncode == 0
    assert "'moon' is not a location" in first_process.stdout_text
    assert "location twice" in first_process.stdout_text
    assert "Coordinator" not in first_process.stdout_text
    assert verify(log_path).runs[0].status == "interrupted"

    resumed_output = process_runner.start("play", "--resume", "--log", log_path).wait_for_exit("gym\n" * 18).stdout_text
    assert "Coordinator" in resumed_output
    assert "TitForTat" in resumed_output
    assert f"Your score: {verify(log_path).runs[0].mean_reward:.2f}" in resumed_output
    assert [row["location"] for row in read_rows(log_path, agent="human")] == ["social"] * 2 + ["gym"] * 18


def test_play_with_an_invite_takes_the_remote_seat(process_runner, log_path):
    with host_run(log_path, [1], pool="easy", episodes=2, scenario={"steps": 2}) as (run_future, invite):
        process = process_runner.start("play", invite).wait_for_exit("gym\n" * 4)
        assert run_future.result(TIMEOUT_SECONDS).seats[1].agent == "human"
    assert process.returncode == 0
    assert process.stdout_text.count("GreedyMoney") == 2
