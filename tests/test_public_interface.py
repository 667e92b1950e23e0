"""Compares the flags of every command and the keys of the JSON output with `public_interface.toml`.

Users' scripts depend on these names. Add a new name to that file; removing one needs an upgrade step in the changelog.
"""

import annotationlib
import inspect
import json
import tomllib
from pathlib import Path

import pytest

import actors
import replay
import speedrun
import trainers
from speedrun.cli import COMMANDS, create_app

EXPECTED_INTERFACE = tomllib.loads(Path(__file__).with_name("public_interface.toml").read_text())
JSON_COMMANDS = {
    "run": "run --episodes 2 --seed 1",
    "verify": "verify log.db",
    "show": "show log.db --episode 0",
    "export": "export log.db --out steps.jsonl",
    "regret": "regret log.db --episode 0 --step 20",
    "fork": "fork log.db --episode 0 --step 20 --action best",
    "eval": "eval --agent hermit --agent random --pool heldout --without note --episodes 2 --regret 1 --seed 1",
    "tournament": "tournament --agent hermit --agent random --episodes 2 --regret 0 --seed 1",
}
EXPORTED_FUNCTIONS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (speedrun, replay, actors, trainers)
    for name in package.__all__
    if inspect.isfunction(getattr(package, name))
}


def list_flags(command_app):
    arguments = command_app.assemble_argument_collection()
    return sorted(name for argument in arguments if argument.show for name in argument.names if name.startswith("--"))


def list_key_paths(value, prefix=""):
    """Return the dotted path of every key in the JSON `value`. The items of a list share the list's path."""
    if isinstance(value, list):
        return {path for item in value for path in list_key_paths(item, prefix)}
    if isinstance(value, dict):
        return {
            path for key, item in value.items() for path in (prefix + key, *list_key_paths(item, f"{prefix}{key}."))
        }
    return set()


@pytest.mark.parametrize("command", COMMANDS)
def test_command_has_the_expected_flags(command):
    assert list_flags(create_app()[command]) == EXPECTED_INTERFACE["flags"][command].split()


@pytest.mark.parametrize("command", JSON_COMMANDS)
def test_json_output_has_the_expected_keys(command, recorded_log_path, run_cli):
    output = json.loads(run_cli(*JSON_COMMANDS[command].split(), "--json").stdout_text)
    assert sorted(list_key_paths(output)) == EXPECTED_INTERFACE["json_keys"][command].split()


@pytest.mark.parametrize("name", EXPORTED_FUNCTIONS)
def test_exported_function_has_no_untyped_keywords(name):
    annotations = annotationlib.get_annotations(EXPORTED_FUNCTIONS[name], format=annotationlib.Format.STRING)
    assert "Any" not in annotations.values()


def test_help_of_a_command_starts_with_its_docstring(run_cli):
    assert "prints one invite" in " ".join(run_cli("host", "--help").stdout_text.split())
