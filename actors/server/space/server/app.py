"""The ASGI application of the Space, for `openenv serve` or any other ASGI server."""

from pathlib import Path

from actors.server.app import create_application
from actors.server.config import ServerConfig

_SCENARIO_PATH = Path(__file__).parents[1] / "scenario" / "scenario.toml"

app = create_application(ServerConfig(scenario=str(_SCENARIO_PATH)))
