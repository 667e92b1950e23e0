import tomllib

import msgspec
import pytest

from speedrun import ScenarioError, load_scenario
from tests.support.processes import ROOT


def load_scenario_file(tmp_path, content):
    path = tmp_path / "scenario.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_scenario(path)


def test_override_keeps_all_other_defaults(tmp_path):
    scenario = load_scenario_file(
        tmp_path, '[payoffs.office]\nmutual = [6, 0, 1]\n[cards.deck."Flu Outbreak"]\nfactor = 0.5'
    )
    assert (scenario.payoffs.office.mutual, scenario.payoffs.office.alone) == ((6, 0, 1), (2, -1, 0))
    assert (scenario.cards.deck["Flu Outbreak"].factor, len(scenario.cards.deck)) == (0.5, 6)


def test_byte_order_mark_crlf_and_key_case_are_accepted(tmp_path):
    assert load_scenario_file(
        tmp_path, b"\xef\xbb\xbfSeats = 4\r\n[contexts.BOOM]\r\nlock-out = 0.5\r\n"
    ) == load_scenario({"seats": 4, "contexts": {"boom": {"lock_out": 0.5}}})


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("stesp = 3", "'stesp'; did you mean 'steps'"),
        ("[tokens]\nvalu = 1", "tokens.valu"),
        ("seats = 17", "seats"),
        ("steps = 2.5", "steps"),
        ("[cards]\nchance = nan", "cards.chance"),
        ("[cards]\ninformed_seats = [3]", "seat 3"),
        ("[contexts.boom]\nshare = 0.9", "sum to 1"),
        ("[trust]\nstart = 0.505", "multiple of 0.01"),
        ("[payoffs]\ngym = [1, 2]", "payoffs.gym"),
        ('[pools.mine]\nopponents = ["TitForTot"]', "did you mean 'TitForTat'"),
        ('[cards.deck."Flu Outbrake"]\nfactor = 1', "did you mean 'Flu Outbreak'"),
        ('[opponents]\nfocus = "any"', "opponents.focus: .*choose from drawn, lowest"),
        ("steps = 3\nSteps = 4", "set twice"),
        ('extends = "socety"', "extends 'socety', which is not built in; did you mean 'society'"),
        ("steps = ", "Invalid value"),
        pytest.param("steps = " + "[" * 5000, "nested", id="deep"),
        pytest.param("#" * 300_000, "256 KiB", id="long"),
        ("steps = 3".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_scenario_error_names_the_problem(tmp_path, content, expected_message):
    with pytest.raises(ScenarioError, match=expected_message):
        load_scenario_file(tmp_path, content)


def test_example_file_lists_every_default():
    path = ROOT / "examples" / "classic.toml"
    values = tomllib.loads(path.read_text())
    pools = {name: pool | {"held_out": False} for name, pool in values["pools"].items()}
    assert values | {"talk": None, "pools": pools} == msgspec.json.decode(msgspec.json.encode(load_scenario()))
    assert load_scenario(path) == load_scenario()


@pytest.mark.parametrize("name", ["classic", "cutthroat", "negotiation", "society"])
def test_scenario_without_overrides_equals_the_built_in_one_that_it_extends(name):
    assert load_scenario({"Extends": name.upper()}) == load_scenario(name)
