"""Loads a scenario by merging a user's overrides into the defaults, and resolves its pool names and file paths."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from speedrun.config.scenario import Scenario
from speedrun.config.toml_loader import (
    TomlTable,
    convert_config,
    list_packaged_files,
    merge_overrides,
    read_toml,
    resolve_extends,
    wrap_config_errors,
)
from speedrun.constants import KINDS_BY_NAME, PLANNER, is_model_name
from speedrun.errors import ScenarioError, SpeedRunError
from speedrun.infra.user_files import add_user_file, resolve_user_path, split_file_reference, split_label_reference
from speedrun.infra.validation import find_name, format_suggestion

DEFAULT_SCENARIO = "classic"
DEFAULT_POOL = "wild"
# The default scenario has no file: it consists of the defaults of `Scenario`.
BUILT_IN_SCENARIOS = list_packaged_files("speedrun", "scenarios")
_SCENARIO_NAMES = (DEFAULT_SCENARIO, *BUILT_IN_SCENARIOS)

type ScenarioSource = str | os.PathLike[str] | Mapping[str, Any] | Scenario


def load_scenario(source: ScenarioSource = DEFAULT_SCENARIO) -> Scenario:
    """Load and validate a scenario.

    Args:
        source: A built-in name (`classic`, `cutthroat`, `negotiation` or `society`), the path of a TOML file, a mapping
            with the same keys as such a file, or a `Scenario`. A file or a mapping lists only the values that differ
            from `classic`, or from the built-in scenario that its `extends` key names.

    Returns:
        The complete scenario, in which the files of custom opponents have absolute paths. A relative path is resolved
        against the directory of the TOML file, or else against the working directory.

    Raises:
        ScenarioError: The file cannot be read, a key is unknown, or a value is invalid.
    """
    origin = "scenario" if isinstance(source, Scenario | Mapping) else source
    with wrap_config_errors(origin, ScenarioError):
        if isinstance(source, Scenario):
            return convert_config(resolve_paths(msgspec.to_builtins(source), Path()), Scenario)
        overrides = resolve_paths(source, Path()) if isinstance(source, Mapping) else read_overrides(source)
        return convert_config(_merge_with_defaults(overrides), Scenario)


def _merge_with_defaults(table: TomlTable) -> TomlTable:
    defaults, overrides = resolve_extends(Scenario, table, _SCENARIO_NAMES, _load_built_in_values)
    return merge_overrides(Scenario, defaults, overrides, [*KINDS_BY_NAME, PLANNER])


def _load_built_in_values(name: str) -> TomlTable:
    return _merge_with_defaults({} if name == DEFAULT_SCENARIO else read_toml(BUILT_IN_SCENARIOS[name]))


def read_overrides(source: str | os.PathLike[str], base_directory: Path = Path()) -> TomlTable:
    """Return the overrides that a built-in name or a TOML file stands for, without validating them.

    Args:
        source: The name of a built-in scenario, or the path of a file.
        base_directory: The directory against which a relative `source` is resolved.

    Raises:
        ScenarioError: The file does not exist, or is not valid TOML.
    """
    if isinstance(source, str) and source.lower() in _SCENARIO_NAMES:
        name = source.lower()
        return {} if name == DEFAULT_SCENARIO else {"extends": name}
    path = base_directory / Path(source).expanduser()
    try:
        with wrap_config_errors(path, ScenarioError):
            return resolve_paths(read_toml(path), path.parent)
    except FileNotFoundError:
        suggestion = format_suggestion(str(source), _SCENARIO_NAMES)
        raise ScenarioError(f"no scenario file {path}; for a built-in scenario, {suggestion}") from None


def resolve_pool_name(input_name: str | None, scenario: Scenario) -> str:
    """Return the scenario's spelling of a pool's name. None selects `DEFAULT_POOL`.

    Raises:
        SpeedRunError: The scenario has no such pool.
    """
    input_name = DEFAULT_POOL if input_name is None else str(input_name)
    pool_name = input_name if input_name in scenario.pools else find_name(input_name, scenario.pools)
    if pool_name is None:
        raise SpeedRunError(f"unknown pool {input_name!r}; {format_suggestion(input_name, scenario.pools)}")
    return pool_name


def resolve_paths(overrides: Mapping[str, Any], base_directory: Path) -> TomlTable:
    """Return a copy of `overrides` in which the files of custom opponents are resolved against `base_directory`."""
    return dict(_map_file_names(overrides, lambda file_name: str(resolve_user_path(file_name, base_directory))))


def collect_scenario_files(overrides: Mapping[str, Any]) -> tuple[TomlTable, dict[str, Path]]:
    """Prepare a scenario for another machine, where the files of its custom opponents are beside it.

    Args:
        overrides: A scenario's overrides, with absolute paths.

    Returns:
        The overrides with bare file names, and the path on this machine of each of those files.

    Raises:
        ScenarioError: A file does not exist or is an agents file, or two files have the same name.
    """
    paths_by_name: dict[str, Path] = {}

    def add_file(file_name: str) -> str:
        if file_name.lower().endswith(".toml"):  # It may hold credentials, and its tables may name further files.
            raise ScenarioError(f"the agents file {file_name} is never uploaded; name the pool's opponents directly")
        return add_user_file(paths_by_name, Path(file_name), ScenarioError)

    return dict(_map_file_names(overrides, add_file)), paths_by_name


def redact_opponents(value: Any) -> Any:
    """Return a scenario's overrides without the directories of its opponents' files and the URLs of their servers."""
    if isinstance(value, Mapping):
        return {key: redact_opponents(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(redact_opponents, value))
    if isinstance(value, str) and is_model_name(value):
        backend, _, model = value.partition(":")
        return f"{backend}:{Path(model).name if Path(model).is_absolute() else model.partition('@')[0]}"
    return Path(value).name if isinstance(value, str) and ":" in value else value


def _map_file_names(value: Any, transform: Callable[[str], str], is_list_item: bool = False) -> Any:
    """Apply `transform` to the file name of each `file.py:name` or `file.toml:label` in `value`, recursively."""
    if isinstance(value, Mapping):
        return {key: _map_file_names(entry, transform) for key, entry in value.items()}
    if isinstance(value, str) and ":" in value and not is_list_item:
        value = [item for item in value.split(",") if item.strip()]  # A list may be one comma-separated string.
    if isinstance(value, list | tuple):
        return [_map_file_names(item, transform, is_list_item=True) for item in value]
    if isinstance(value, str):
        value = value.strip()
        if reference := split_label_reference(value) or split_file_reference(value):
            return f"{transform(reference[0])}:{reference[1]}"
    return value
