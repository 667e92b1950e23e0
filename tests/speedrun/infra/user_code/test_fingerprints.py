"""Logs attribute each result to the version of the code that produced it."""

import importlib
import os
import sys

import pytest

from actors import evaluate, simulate
from actors.backends.config import PromptRenderer, SamplingConfig
from replay import assess, verify
from replay.log.events import RunResumed
from speedrun import SpeedRunError
from speedrun.infra.dynamic_import import UserCode
from tests.support.logs import export_jsonl, read_events, write_events
from tests.support.user_code import (
    IMPORT_STYLES,
    SHORT_RUN_OPTIONS,
    list_agent_names,
    list_pool_results,
    read_locations,
    write_agent,
    write_file,
)


def truncate_log(log_path, event_count):
    return write_events(log_path.with_name("truncated.db"), read_events(log_path)[:event_count])


@pytest.mark.parametrize("style", IMPORT_STYLES)
def test_two_versions_of_an_agent_in_one_log_are_assessed_separately(log_path, style):
    # The versions have equal lengths and are written within one second, so a bytecode cache would miss the edit.
    for location in ("gym", "gym", "home"):
        simulate(write_agent("v1", f"{location:<4}", style), log=log_path, **SHORT_RUN_OPTIONS)
    results = list_pool_results(assess(log_path, regret=0))
    assert [(result.agent, result.episodes) for result in results] == [
        ("v1/agent.py:act", 4),
        ("v1/agent.py:act #2", 2),
    ]
    assert read_locations(log_path, agent="v1/agent.py:act #2") == {"home"}


def test_two_versions_of_a_custom_opponent_are_different_pools(log_path):
    for location in ("gym", "home"):
        scenario = {"steps": 2, "pools": {"mine": {"opponents": [write_agent("v1", location)]}}}
        simulate(scenario=scenario, pool="mine", episodes=2, log=log_path)
    assert {"mine", "mine #2"} <= {result.pool for result in assess(log_path, regret=0).results}


def test_script_fingerprint_changes_with_the_agent_but_not_with_other_lines(process_runner, log_path):
    for location, episode_count in (("gym", 1), ("gym", 2), ("home", 4)):
        write_file(
            "script.py",
            f"""
            from actors import simulate
            SETTINGS = {{"location": {location!r}}}
            def choose(): return SETTINGS["location"]
            def act(_): return {{"location": choose(), "strategy": "cooperate"}}
            simulate(act, episodes={episode_count}, log={str(log_path)!r})
            """,
        )
        process_runner.start(program=[sys.executable, "script.py"]).assert_success()
    results = list_pool_results(assess(log_path, regret=0))
    assert [(result.agent, result.episodes) for result in results] == [("__main__:act", 3), ("__main__:act #2", 4)]


NOTEBOOK_CELLS = {
    "constant": "LOCATION = {!r}\ncalls = 0\ndef agent(_):\n global calls\n calls += 1\n return LOCATION",
    "dict": "TABLE, MEMORY = dict(), []\nTABLE['key'] = {!r}\ndef agent(_):\n MEMORY.append(1)\n return TABLE['key']",
    "closure": "def create():\n table = dict(key={!r})\n return lambda _: table['key']\nagent = create()",
    "partial": "import functools\nagent = functools.partial(lambda _, location: location, location={!r})",
    "registry": "RULES = dict(rule=lambda: {!r})\ndef agent(_): return RULES['rule']()",
    "array": "import numpy\nCODES = numpy.array(list({!r}))\ndef agent(_): return CODES[0]",
    "arguments": "import argparse, uuid\noptions = argparse.Namespace(location={!r}, log=uuid.uuid4().hex)\n"
    "def agent(_): return options.location",
    "attribute": "class Agent:\n def __init__(self, rule): self.rule, self.memory = rule, dict()\n"
    " def __call__(self, _):\n  self.memory[len(self.memory)] = 1\n  return self.rule()\nagent = Agent(lambda: {!r})",
}


@pytest.mark.parametrize("name", NOTEBOOK_CELLS)
def test_notebook_fingerprint_includes_values_that_are_read_and_excludes_mutated_state(name):
    def define_agent(location):
        namespace = {"__name__": "__main__"}
        exec(NOTEBOOK_CELLS[name].format(location), namespace)
        return namespace["agent"]

    used_agent = define_agent("gym")
    used_agent(None)
    fingerprints = [UserCode(agent).fingerprint for agent in (define_agent("gym"), used_agent, define_agent("home"))]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@pytest.mark.parametrize("source", ["def act(_): return {!r}", "LOCATION = {!r}\ndef act(_): return LOCATION"])
def test_module_edited_after_its_import_differs_from_its_reloaded_version(source):
    write_file("edited.py", source.format("gym"))
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module("edited")
        write_file("edited.py", source.format("social"))
        stale_fingerprint = UserCode(module.act).fingerprint
        assert UserCode(importlib.reload(module).act).fingerprint == UserCode("edited.py:act").fingerprint
        assert UserCode(module.act).fingerprint != stale_fingerprint
    finally:
        sys.modules.pop("edited", None)


def test_resume_after_an_edit_requires_allow_code_change_and_logs_the_change(log_path):
    agent = write_agent("v1", "gym", "in function")
    simulate(agent, batch=1, log=log_path, **SHORT_RUN_OPTIONS)
    truncated_log = truncate_log(log_path, 5)
    write_agent("v1", "home", "in function")
    with pytest.raises(SpeedRunError, match=r"changed in policy\.py\..*--allow-code-change"):
        simulate(agent, resume=True, log=truncated_log)
    assert verify(truncated_log).events == 5

    simulate(agent, resume=True, allow_code_change=True, log=truncated_log)
    (resumed,) = (event for event in read_events(truncated_log) if isinstance(event, RunResumed))
    assert resumed.seats[0].changed_code["code:policy.py"] != resumed.seats[0].details["code:policy.py"]
    simulate(write_agent("v1", "gym", "in function"), log=truncated_log, **SHORT_RUN_OPTIONS)
    assert list_agent_names(assess(truncated_log, regret=0)) == [f"{agent} (code changed)", agent]


def test_second_resume_compares_with_the_code_that_was_allowed(log_path):
    agent = write_agent("v1", "gym")
    simulate(agent, batch=1, log=log_path, **SHORT_RUN_OPTIONS)
    write_agent("v1", "home")
    first_log = truncate_log(log_path, 2)
    simulate(agent, resume=True, allow_code_change=True, log=first_log)
    second_log = write_events(log_path.with_name("second.db"), read_events(first_log)[:5])
    simulate(agent, resume=True, log=second_log)
    assert export_jsonl(second_log) == export_jsonl(first_log)


@pytest.mark.parametrize("edited_directory", ["v1", "opponent"])
def test_resumed_evaluation_rejects_edited_code(log_path, edited_directory):
    scenario = {"steps": 2, "pools": {"mine": {"opponents": [write_agent("opponent", "gym")]}}}
    options = {"agents": [write_agent("v1", "gym"), "hermit"], "scenario": scenario, "pools": "mine", "regret": 0}
    evaluate(episodes=2, log=log_path, **options)
    truncated_log = truncate_log(log_path, 3)
    write_agent(edited_directory, "home")
    with pytest.raises(SpeedRunError, match=r"changed in policy\.py"):
        evaluate(resume=True, log=truncated_log, **options)
    assessment = evaluate(resume=True, allow_code_change=True, log=truncated_log, **options)
    assert assessment.complete
    assert [result.episodes for result in list_pool_results(assessment)] == [2, 2]


def test_run_without_fingerprint_resumes(log_path):
    write_file("named.py", "class Agent:\n agent_name = 'Ada'\n def act(self, _): return 'x'")
    simulate("named.py:Agent", log=log_path, **SHORT_RUN_OPTIONS)
    header, *events = read_events(log_path)[:3]
    assert header.seats[0].agent == "Ada"
    header.seats[0] = type(header.seats[0])("named.py:Agent", header.seats[0].kind)  # As in log format 1.
    assert (
        simulate(
            "named.py:Agent", resume=True, log=write_events(log_path.with_name("old.db"), [header, *events])
        ).episodes
        == 2
    )


def test_prompt_function_has_its_own_modules_and_a_fingerprint():
    details = []
    for directory in ("v1", "v2"):
        write_file(f"{directory}/wording.py", f"TEXT = {directory!r}")
        write_file(f"{directory}/prompt.py", "def render(_):\n from wording import TEXT\n return TEXT")
        prompt = PromptRenderer(f"{directory}/prompt.py:render")
        assert prompt(None)[0]["content"] == directory
        details.append(SamplingConfig().build_details(prompt))
    assert details[0]["code:prompt.py"] == details[1]["code:prompt.py"]
    assert details[0]["code:wording.py"] != details[1]["code:wording.py"]
