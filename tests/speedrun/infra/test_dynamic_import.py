"""Each loaded agent has its own local modules, and a copy of it has its own variables."""

import copy
import importlib
import os
import pickle
import sys
import time
from pathlib import Path
from types import ModuleType

import pytest

from actors import evaluate, simulate, tournament
from speedrun.infra.dynamic_import import UserCode
from tests.support.logs import read_rows
from tests.support.user_code import (
    IMPORT_STYLES,
    SHORT_RUN_OPTIONS,
    list_agent_names,
    list_pool_results,
    read_locations,
    write_agent,
    write_file,
)


def test_evaluation_scores_each_agent_with_its_own_helper_module(log_path):
    agents = [write_agent("v1", "gym"), write_agent("v2", "home")]
    results = list_pool_results(evaluate(agents, pools="hard", seed=1, regret=0, log=log_path))
    assert [round(result.mean, 2) for result in results] == [14.81, 7.67]


@pytest.mark.parametrize(
    ("style", "transport"), [*((style, "inproc") for style in IMPORT_STYLES), ("in function", "ipc")]
)
def test_seats_of_one_run_import_their_own_modules(log_path, style, transport):
    seats = {0: write_agent("v1", "gym", style), 1: write_agent("v2", "home", style)}
    simulate(seats=seats, transport=transport, log=log_path, **SHORT_RUN_OPTIONS)
    assert (read_locations(log_path, seat=0), read_locations(log_path, seat=1)) == ({"gym"}, {"home"})
    assert not {"policy", "lib", "extra", "config"} & sys.modules.keys()


def test_agents_named_as_modules_import_their_own_modules(log_path):
    write_agent("v1", "gym", "added path")
    write_agent("v2", "home", "added path")
    simulate(seats={0: "v1.agent:act", 1: "v2.agent:act"}, log=log_path, **SHORT_RUN_OPTIONS)
    assert (read_locations(log_path, seat=0), read_locations(log_path, seat=1)) == ({"gym"}, {"home"})


def test_custom_opponents_import_their_own_modules(log_path):
    pools = {"mine": {"opponents": [write_agent("v1", "gym"), write_agent("v2", "home", "in function")]}}
    simulate(scenario={"steps": 2, "pools": pools}, pool="mine", episodes=8, seed=1, log=log_path)
    moves = {(row["agent"], row["location"]) for row in read_rows(log_path) if row["seat"]}
    assert moves == {("v1/agent.py:act", "gym"), ("v2/agent.py:act", "home")}


def test_host_program_keeps_its_own_module_of_the_same_name(log_path, monkeypatch):
    host_module = ModuleType("policy")
    host_module.__file__ = str(Path("policy.py").absolute())
    host_module.LOCATION = "social"
    monkeypatch.setitem(sys.modules, "policy", host_module)
    simulate(write_agent("v1", "gym"), log=log_path, **SHORT_RUN_OPTIONS)
    assert read_locations(log_path, seat=0) == {"gym"}
    assert sys.modules["policy"] is host_module


def test_concurrent_agents_pickle_and_unpickle_their_own_classes(log_path):
    for directory, location in (("v1", "gym"), ("v2", "home")):
        write_file(f"{directory}/network.py", f"class Network:\n location = {location!r}")
        write_file(
            f"{directory}/agent.py",
            """
            import inspect, pickle, time
            def act(_):
                time.sleep(0.002)
                inspect.getmodule(inspect.currentframe())
                network = pickle.loads(pickle.dumps(pickle.loads(b"cnetwork\\nNetwork\\n.")()))
                return {"location": network.location, "strategy": "cooperate"}
            """,
        )
    simulate(
        seats={0: "v1/agent.py:act", 1: "v2/agent.py:act", 2: "v1/agent.py:act"}, log=log_path, **SHORT_RUN_OPTIONS
    )
    assert [read_locations(log_path, seat=seat) for seat in range(3)] == [{"gym"}, {"home"}, {"gym"}]


def test_host_program_agent_and_file_agent_import_their_own_modules(log_path):
    write_file("policy.py", "LOCATION = 'social'")
    sys.path.insert(0, os.getcwd())

    def act(_):
        time.sleep(0.002)
        from policy import LOCATION

        return {"location": LOCATION, "strategy": "cooperate"}

    try:
        simulate(act, seats={1: write_agent("v1", "gym", "thread")}, log=log_path, **SHORT_RUN_OPTIONS)
        assert sys.modules["policy"].LOCATION == "social"
    finally:
        sys.modules.pop("policy", None)
    assert (read_locations(log_path, seat=0), read_locations(log_path, seat=1)) == ({"social"}, {"gym"})


def test_edit_during_a_study_does_not_change_the_loaded_agent(log_path):
    agents = [write_agent("v1", "gym", "in function"), "hermit"]
    tournament(
        agents,
        log=log_path,
        regret=0,
        progress=lambda *_: write_agent("v1", "home", "in function"),
        **SHORT_RUN_OPTIONS,
    )
    assert read_locations(log_path, agent=agents[0]) == {"gym"}


def test_study_uses_agent_name_attribute_of_a_class_in_a_file(log_path, tmp_path):
    write_file("named.py", "class Agent:\n def __init__(self): self.agent_name = 'Ada'\n def act(self, _): return 'x'")
    assessment = tournament(["named.py:Agent", "hermit"], regret=0, log=log_path, **SHORT_RUN_OPTIONS)
    assert set(list_agent_names(assessment)) == {rating.agent for rating in assessment.ratings} == {"Ada", "hermit"}
    assessment = evaluate(
        {"mine": "named.py:Agent"}, pools="easy", regret=0, log=tmp_path / "eval.db", **SHORT_RUN_OPTIONS
    )
    assert list_agent_names(assessment) == ["mine"]


def test_copy_of_loaded_code_has_its_own_globals():
    write_file(
        "counter.py",
        "import threading\nLOCK, calls = threading.Lock(), []\ndef act(_):\n calls.append(1)\n return len(calls)",
    )
    code = UserCode("counter.py:act")
    code.value(None)
    copies = [copy.deepcopy(code), pickle.loads(pickle.dumps(code))]
    assert [instance.value(None) for instance in (*copies, code)] == [2, 2, 2]


STATEFUL_MODULE = """
class Counter:
    count = 0
def create_counter():
    count = 0
    def increment():
        nonlocal count
        count += 1
        return count
    return increment
increment = create_counter()
def act(_, calls=[]):
    global late_count
    late_count = globals().get("late_count", 0) + 1
    Counter.count += 1
    calls.append(1)
    return Counter.count, increment(), len(calls), late_count
"""


@pytest.mark.parametrize("is_imported_by_host", [False, True])
def test_copy_of_loaded_code_has_its_own_class_attributes_closures_and_defaults(is_imported_by_host):
    write_file("stateful.py", STATEFUL_MODULE)
    sys.path.insert(0, os.getcwd())
    try:
        if is_imported_by_host:
            importlib.import_module("stateful")
        code = UserCode("stateful:act")
        code.value(None)
        assert copy.deepcopy(code).value(None) == code.value(None) == (2, 2, 2, 2)
    finally:
        sys.modules.pop("stateful", None)
