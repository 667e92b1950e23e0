import copy
import pickle

import pytest

from actors import simulate
from speedrun import Action, Completion, load_scenario
from speedrun.observations.brief_prompt import build_brief_messages
from speedrun.observations.full_prompt import describe_rules

CLASSIC_RULES = describe_rules(load_scenario("classic"))
ONLY_NORMAL_CONTEXT = {"normal": {"share": 1}, "boom": {"share": 0}, "crisis": {"share": 0}}
CONSTANT_TRUST = dict.fromkeys(("cooperate", "cooperate_at_home", "defect_here", "defect_elsewhere"), 0)


def collect_observations(log, scenario):
    """Return the observations of seats 0 and 1 in one episode."""
    observations = []

    def agent(observation):
        observations.append(observation)
        return Action("gym", "defect")

    simulate(agent, seats={1: agent}, scenario=scenario, episodes=1, seed=1, log=log)
    return sorted(observations, key=lambda observation: (observation.step, observation.seat))


@pytest.mark.parametrize(
    ("overrides", "removed_text", "expected_text"),
    [
        ({"reward": {"signal_consistency": 0}}, "signalling", "Penalised: office while locked out, swings in utility."),
        ({"reward": {"signal_consistency": 1}}, "trade, swings", "Rewarded: defecting while signalling help or trade."),
        ({"reward": {"access": 0}}, "locked out", "Penalised: defecting"),
        ({"reward": {"risk": 0}}, "swings", "help or trade.\n"),
        ({"reward": {"risk_window": 1}}, "swings", "help or trade.\n"),
        ({"reward": {"access": 0, "risk": 0, "signal_consistency": 0}}, "Penalised", "signals.\nLocations"),
        ({"reward": {"utility": -1}}, "Maximise", "Minimise"),
        ({"steps": 5}, "swings", "repeated"),
        ({"steps": 1}, "repeated", "a game of one step"),
        ({"contexts": {"crisis": {"lock_out": 0}}}, "locked out", "CRISIS"),
        ({"contexts": ONLY_NORMAL_CONTEXT}, "locked out", "all by 1"),
        ({"cards": {"chance": 0}}, "card", "1.5.\n"),
        ({"cards": {"first_step": 21}}, "card", "1.5.\n"),
        ({"cards": {"real_chance": 1}}, "rumour", "Every card is real."),
        ({"cards": {"real_chance": 0}}, "may be real", "Every card is an empty rumour."),
        ({"tokens": {"max_offer": 0}}, "offers", "You cannot offer tokens."),
        ({"tokens": {"start": 0, "recovery": 0}}, "your offer", "react to your moves and signals."),
        ({"tokens": {"recovery": 0}}, "restores", "worth 0.3.\n"),
        ({"trust": CONSTANT_TRUST}, "builds", "Trust never changes."),
        ({"trust": {"defect_elsewhere": 0}}, "defecting loses", "and defecting where a seat is loses it."),
        ({"trust": {"cooperate": -0.1}}, "Cooperating builds", "cooperating away from home loses it and"),
        ({"withheld": {"signals": [0]}}, "help", "Signals: none.\n"),
        ({"withheld": {"tokens": [0]}}, "your offer", "You cannot offer tokens."),
    ],
    ids=str,
)
def test_rules_text_describes_only_the_mechanisms_of_the_scenario(overrides, removed_text, expected_text):
    rules = describe_rules(load_scenario(overrides))
    assert removed_text in CLASSIC_RULES
    assert removed_text not in rules
    assert expected_text in rules


def test_rules_text_omits_only_what_is_withheld_from_that_seat(log_path):
    seat_0_observation, seat_1_observation, *_ = collect_observations(
        log_path, {"withheld": {"signals": [1], "tokens": [1]}}
    )
    assert seat_0_observation.messages()[0]["content"] == CLASSIC_RULES
    assert "You cannot offer tokens." in seat_1_observation.prompt()
    assert "Others react to your moves.\n" in seat_1_observation.prompt()


def test_brief_prompt_omits_disabled_mechanisms(log_path):
    scenario = {
        "contexts": ONLY_NORMAL_CONTEXT,
        "cards": {"chance": 0},
        "trust": CONSTANT_TRUST,
        "tokens": {"start": 7},
    }
    text = "\n".join(
        build_brief_messages(observation)[1]["content"] for observation in collect_observations(log_path, scenario)
    )
    assert "tokens7" in text
    assert not any(word in text for word in ("locked", "trust", "news", "real", "rumour"))


@pytest.mark.parametrize("create_copy", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_observation_action_completion_and_scenario_can_be_copied(log_path, create_copy):
    observation = collect_observations(log_path, {"steps": 3})[-1]
    copied = create_copy(observation)
    assert copied.messages() == observation.messages()
    assert copied.history == observation.history
    assert copied.rewards == observation.rewards
    assert copied.random.random() == observation.random.random()
    for value in (Action("gym", "defect"), Completion("text", 1, 2, "stop"), observation.scenario):
        assert create_copy(value) == value
