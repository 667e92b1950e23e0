"""Tests the parsing and normalization of agent strings."""

import pytest

from actors import AgentError
from actors.agents.conditions import normalize_agent
from actors.agents.spec import AgentSpec, is_local_model, is_model_agent, parse_agent_spec
from speedrun.constants import Backend


@pytest.mark.parametrize(
    ("name", "expected_parts"),
    [
        ("hermit", {}),
        ("package.module:act", {}),
        ("agents.py:Team.act", {"file_path": "agents.py"}),
        ("a:b/Agents.PY:act", {"file_path": "a:b/Agents.PY"}),
        ("HF:Owner/Model", {"backend": Backend.TRANSFORMERS, "model": "Owner/Model"}),
        ("vllm:models/x.py:y", {"backend": Backend.VLLM, "model": "models/x.py:y"}),
        ("openai:a:7b@http://127.0.0.1:1/v1", {"backend": Backend.OPENAI, "model": "a:7b@http://127.0.0.1:1/v1"}),
    ],
)
def test_parse_agent_spec_splits_each_form_and_keeps_the_name(name, expected_parts):
    assert parse_agent_spec(name) == AgentSpec(name, **expected_parts)


@pytest.mark.parametrize(
    ("agent", "is_model", "is_local"),
    [
        ("hf:x", True, True),
        ("vllm:x", True, True),
        ("openai:x@y", True, False),
        ("hf.py:x", False, False),
        (print, False, False),
    ],
)
def test_model_predicates_depend_on_the_backend(agent, is_model, is_local):
    assert (is_model_agent(agent), is_local_model(agent)) == (is_model, is_local)


@pytest.mark.parametrize(("name", "expected_name"), [("agents.py:act", "/copy/x:act"), ("HF:adapter", "HF:/copy/x")])
def test_replace_path_keeps_the_rest_of_the_name(name, expected_name):
    assert parse_agent_spec(name).replace_path("/copy/x") == expected_name


@pytest.mark.parametrize(
    ("agent", "expected_agent"),
    [(" tit-for-tat ", "TitForTat"), ("Remote", "remote"), (" HF:X ", "HF:X"), (print, print)],
)
def test_normalize_agent_respells_only_built_in_names(agent, expected_agent):
    assert normalize_agent(agent) == expected_agent


@pytest.mark.parametrize(
    ("name", "expected_message"), [("hermet", "did you mean 'hermit'"), ("agents.py", "as in agents.py:act")]
)
def test_normalize_agent_rejects_an_unknown_name_with_a_correction(name, expected_message):
    with pytest.raises(AgentError, match=expected_message):
        normalize_agent(name)
