"""The options of the OpenEnv server.

`speedrun serve --help` imports this module, so it must not import an optional dependency.
"""

import math
from dataclasses import dataclass
from pathlib import Path

from speedrun.config.scenario_loader import DEFAULT_SCENARIO
from speedrun.constants import Split
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import validate_integer, validate_seconds


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    """The options of `speedrun serve`. Each field is a flag, and its docstring is that flag's help text."""

    host: str = "127.0.0.1"
    """The address to listen on. 0.0.0.0 accepts clients from other machines; the server has no authentication."""
    port: int = 8000
    """The TCP port to listen on. 0 selects any free port."""
    scenario: str = DEFAULT_SCENARIO
    """The name of a built-in scenario, or the path of a TOML file of overrides."""
    pool: str | None = None
    """The opponent pool for a reset that does not specify one. The default is wild."""
    split: Split = "train"
    """The data split from which episodes are sampled. The same seed produces unrelated episodes in different splits."""
    log: Path | None = None
    """Append every episode to this log file. By default, nothing is logged."""
    max_sessions: int = 512
    """The maximum number of concurrent sessions. Further clients are rejected."""
    idle: float = 600.0
    """Close a session after this many seconds without a message from its client."""

    def __post_init__(self) -> None:
        if not self.host.strip():
            raise SpeedRunError("host is empty; pass an address, or 0.0.0.0 to listen on all interfaces")
        validate_integer("port", self.port, 0, 65535)
        validate_integer("max_sessions", self.max_sessions, 1, math.inf)
        validate_seconds("idle", self.idle)
