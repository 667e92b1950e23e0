"""The `serve` and `space` commands. They import the `openenv` extra only when they run."""

import logging
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.infra.diagnostics import configure_diagnostics
from actors.server.config import ServerConfig
from speedrun.config.scenario_loader import DEFAULT_SCENARIO
from speedrun.infra.terminal import escape_control_characters
from speedrun.infra.validation import require_extra


def serve(*, config: Annotated[ServerConfig | None, Parameter(name="*")] = None) -> None:
    """Serve the game to OpenEnv clients.

    Each client plays seat 0 of its own episodes against a pool of opponents. The command prints the server's URL when
    it is ready, and runs until it is interrupted.
    """
    require_extra("openenv", "speedrun serve", "openenv")
    from actors.server.app import run_server

    configure_diagnostics(logging.INFO)
    run_server(config or ServerConfig(), lambda url: print(url, flush=True))


def space(directory: Path, /, *, scenario: str = DEFAULT_SCENARIO) -> None:
    """Write the OpenEnv server as a Hugging Face Space directory.

    The directory receives SpeedRun's source, a Dockerfile, the scenario and the files of its custom opponents. Publish
    it with `openenv push`.

    Args:
        directory: The output directory. It must be empty or not exist.
        scenario: The name of a built-in scenario, or the path of a TOML file of overrides.
    """
    require_extra("openenv", "speedrun space", "openenv")
    from actors.server.space_builder import write_space

    write_space(directory.expanduser(), scenario)
    print(escape_control_characters(f"Wrote the Space. Publish it with: openenv push {directory}"))
