"""Tests when models are loaded and unloaded. The back ends are replaced by test doubles, so PyTorch is not needed."""

import sys
from types import SimpleNamespace

import pytest

from actors import evaluate, simulate, tournament
from actors.agents import loader
from actors.agents.loader import ModelCache
from actors.evaluation import entrants
from speedrun import Action

SHORT_STUDY = {"scenario": {"steps": 1}, "episodes": 1, "regret": 0}


@pytest.fixture
def model_events(monkeypatch):
    """Return a list that receives ("load", name) and ("unload", name) for each local model."""
    events = []

    def load_local_model(name, options):
        events.append(("load", name))
        return SimpleNamespace(agent_name=name, options=options, act=lambda _: Action("gym", "cooperate"))

    def unload_agents(agents):
        events.extend(("unload", agent.agent_name) for agent in agents)

    monkeypatch.setattr(loader, "load_local_model", load_local_model)
    monkeypatch.setattr(entrants, "check_model_exists", lambda name: None)
    monkeypatch.setitem(sys.modules, "actors.backends.weights", SimpleNamespace(unload_agents=unload_agents))
    return events


def test_model_cache_loads_a_model_again_only_after_unloading_it(model_events):
    cache = ModelCache({"temperature": 1})
    first_model = cache.get_or_load("hf:a")
    cache.get_or_load("vllm:b")
    cache.unload_local_models(keep=["hf:a"])
    assert cache.get_or_load("hf:a") is first_model
    assert cache.get_or_load("vllm:b").options == {"temperature": 1}
    assert model_events == [("load", "hf:a"), ("load", "vllm:b"), ("unload", "vllm:b"), ("load", "vllm:b")]


def test_seats_that_name_the_same_model_share_it(model_events, log_path):
    simulate("hf:a", seats={1: "hf:b", 2: "hf:a"}, scenario={"steps": 1}, episodes=1, log=log_path)
    assert model_events == [("load", "hf:a"), ("load", "hf:b")]


def test_evaluation_unloads_a_model_only_before_it_loads_another(model_events, log_path):
    evaluate(["hf:a", "hf:b", "hermit"], pools="easy,hard", **SHORT_STUDY, log=log_path)
    assert model_events == [("load", "hf:a"), ("unload", "hf:a"), ("load", "hf:b")]


def test_tournament_keeps_all_models_loaded(model_events, log_path):
    tournament(["hf:a", "hf:b", "hermit", "random"], lineups=4, **SHORT_STUDY, log=log_path)
    assert sorted(model_events) == [("load", "hf:a"), ("load", "hf:b")]
