from types import SimpleNamespace

import pytest

from speedrun.agents.interface import ActionMethod, collect_choices, find_action_method, get_agent_name
from speedrun.errors import AgentError


def act(observation):
    return f"single {observation}"


def act_batch(observations):
    return [f"batched {observation}" for observation in observations]


@pytest.mark.parametrize(
    ("agent", "expected_method"),
    [
        (act, ActionMethod(act, is_batched=False)),
        (SimpleNamespace(act=act), ActionMethod(act, is_batched=False)),
        (SimpleNamespace(act=act, act_batch=None), ActionMethod(act, is_batched=False)),
        (SimpleNamespace(act=act, act_batch=act_batch), ActionMethod(act_batch, is_batched=True)),
    ],
)
def test_action_method_is_act_batch_then_act_then_the_agent_itself(agent, expected_method):
    assert find_action_method(agent) == expected_method


@pytest.mark.parametrize("agent", [3, SimpleNamespace(act=3), SimpleNamespace(act=act, act_batch=3)])
def test_agent_without_a_callable_action_method_is_rejected(agent):
    with pytest.raises(AgentError, match="agent mine is neither a function nor an object with act or act_batch"):
        find_action_method(agent, "agent mine")


def test_collect_choices_returns_one_choice_per_observation():
    assert collect_choices(act, [1, 2]) == ["single 1", "single 2"]
    assert collect_choices(SimpleNamespace(act_batch=act_batch), [1, 2]) == ["batched 1", "batched 2"]


def test_collect_choices_does_not_call_the_agent_with_an_empty_batch():
    assert collect_choices(SimpleNamespace(act_batch=pytest.fail), []) == []


def test_collect_choices_propagates_stop_iteration():
    with pytest.raises(StopIteration):
        collect_choices(lambda _: next(iter(())), [1])


@pytest.mark.parametrize(
    ("agent", "expected_name"),
    [
        ("hermit", "hermit"),
        (SimpleNamespace(agent_name="Ada"), "Ada"),
        (SimpleNamespace(agent_name=3), "types:SimpleNamespace"),
        (get_agent_name, "speedrun.agents.interface:get_agent_name"),
    ],
)
def test_agent_name_is_its_string_attribute_or_else_its_qualified_name(agent, expected_name):
    assert get_agent_name(agent) == expected_name
