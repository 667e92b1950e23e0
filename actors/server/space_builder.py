"""Writes a Hugging Face Space that runs the OpenEnv server.

The Space contains the template in `space/`, SpeedRun's source, and a scenario with the files of its custom opponents.
No other file is copied, because the directory is meant to be published.
"""

import importlib.metadata
from pathlib import Path

import msgspec

from actors.infra.source_bundle import PACKAGES, list_package_files, list_requirements
from speedrun.config.scenario_loader import ScenarioSource, collect_scenario_files, load_scenario
from speedrun.errors import SpeedRunError

_TEMPLATE_PREFIX = "actors/server/space/"


def write_space(output_directory: Path, scenario: ScenarioSource) -> None:
    """Write a Space that serves `scenario` to `output_directory`.

    Raises:
        SpeedRunError: `scenario` is invalid, `output_directory` is not empty, or a file cannot be read or written.
    """
    scenario_table, opponent_paths = collect_scenario_files(msgspec.to_builtins(load_scenario(scenario)))
    if scenario_table["talk"] is None:  # TOML has no null.
        del scenario_table["talk"]
    package_paths = list_package_files()
    template_paths = {
        name.removeprefix(_TEMPLATE_PREFIX): path
        for name, path in package_paths.items()
        if name.startswith(_TEMPLATE_PREFIX)
    }
    source_paths = package_paths | template_paths | {f"scenario/{name}": path for name, path in opponent_paths.items()}
    try:
        if output_directory.exists() and any(output_directory.iterdir()):
            raise SpeedRunError(
                f"{output_directory} is not empty, and all of its files would be published. "
                "Pass a new or empty directory"
            )
        contents_by_name = {name: path.read_bytes() for name, path in source_paths.items()}
        contents_by_name["scenario/scenario.toml"] = msgspec.toml.encode(scenario_table)
        contents_by_name["pyproject.toml"] = _build_pyproject()
        for name, content in contents_by_name.items():
            output_path = output_directory / name
            output_path.parent.mkdir(parents=True, exist_ok=True)
            output_path.write_bytes(content)
    except OSError as error:
        raise SpeedRunError(f"{error.filename}: {error.strerror}") from None


def _build_pyproject() -> bytes:
    """Return a `pyproject.toml` that installs SpeedRun with the dependencies of the `openenv` extra."""
    package_metadata = importlib.metadata.metadata("speedrun")
    project_table = {
        "name": "speedrun",
        "version": package_metadata["Version"],
        "description": package_metadata["Summary"],
        "requires-python": package_metadata["Requires-Python"],
        "dependencies": list_requirements(["openenv"]),
        "scripts": {"speedrun": "speedrun.cli:main"},
    }
    return msgspec.toml.encode(
        {
            "build-system": {"requires": ["hatchling>=1.26"], "build-backend": "hatchling.build"},
            "project": project_table,
            "tool": {"hatch": {"build": {"targets": {"wheel": {"packages": PACKAGES}}}}},
        }
    )
