import sys

import pytest

from actors import simulate
from tests.support.logs import read_rows
from tests.support.module_loading import import_script
from tests.support.processes import EXAMPLE_AGENTS_PATH

EXAMPLES_DIRECTORY = EXAMPLE_AGENTS_PATH.parent


@pytest.mark.parametrize("name", ["wary", "chatty", "Grim"])
def test_example_agent_plays_valid_actions_and_beats_random_play(log_path, name):
    seat = simulate(f"{EXAMPLE_AGENTS_PATH}:{name}", episodes=50, seed=1, log=log_path).seats[0]
    assert seat.mean_reward > 10
    assert not seat.invalid


def test_example_scenario_sets_horizon_seats_and_cards(log_path):
    assert (
        simulate(scenario=EXAMPLES_DIRECTORY / "boomtown.toml", pool="sharks", episodes=20, seed=1, log=log_path).steps
        == 600
    )
    assert read_rows(log_path, seat=3, card="Gold Rush")


def test_example_opponent_plays_in_its_pool(log_path):
    simulate("friendly", scenario=EXAMPLES_DIRECTORY / "leeches.toml", pool="leeches", episodes=5, seed=1, log=log_path)
    assert read_rows(log_path, agent="opponents.py:leech", strategy="defect")


def test_analysis_example_prints_tables_of_all_steps(recorded_log_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(recorded_log_path)])
    assert len(import_script(EXAMPLES_DIRECTORY / "analyse_log.py").steps) == 360
    assert {"heuristic", "GreedyMoney", "CRISIS", "gym"} <= set(capsys.readouterr().out.split())
