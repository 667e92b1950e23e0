import shutil

import pytest

from actors import simulate
from replay import LogError, verify
from replay.log.reader import LogReader
from speedrun import load_scenario
from speedrun.engine.parameters import build_parameters


def test_directory_is_read_as_one_log_without_other_files(recorded_log_path, tmp_path):
    simulate(episodes=2, log=tmp_path / "more.sqlite")
    (tmp_path / "notes.txt").write_text("not a log")
    assert verify(tmp_path).episodes == 8


def test_directory_with_two_copies_of_run_is_rejected(recorded_log_path, tmp_path):
    shutil.copy(recorded_log_path, tmp_path / "copy.db")
    with pytest.raises(LogError, match="both contain run"):
        verify(tmp_path)


def test_each_run_has_parameters_of_its_scenario_when_scenarios_alternate(log_path):
    scenarios = [load_scenario({"seats": seat_count, "steps": 2}) for seat_count in (3, 3, 4, 3)]
    for scenario in scenarios:
        simulate(scenario=scenario, episodes=1, log=log_path)
    with LogReader(log_path) as reader:
        for run, scenario in zip(reader.read_runs(), scenarios, strict=True):
            assert run.header.scenario == scenario
            assert run.parameters_array == build_parameters(scenario)
