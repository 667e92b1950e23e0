import pytest

from speedrun import SpeedRunError, load_scenario
from trainers import load_recipe


def test_scenario_file_and_recipe_can_extend_a_built_in_scenario(tmp_path):
    scenario_path = tmp_path / "custom.toml"
    scenario_path.write_text('Extends = "CutThroat"\nsteps = 7')
    scenario = load_scenario(scenario_path)
    parent = load_scenario("cutthroat")
    assert scenario.steps == 7
    assert scenario.payoffs == parent.payoffs
    assert parent.payoffs != load_scenario().payoffs
    assert load_scenario(load_recipe("cpu", ["scenario=cutthroat", "scenario.steps=7"]).scenario) == scenario


def test_extending_a_misspelled_scenario_suggests_the_built_in_name():
    with pytest.raises(SpeedRunError, match="did you mean 'society'"):
        load_scenario({"extends": "socety"})
