"""The typed client of the Space. OpenEnv requires it at this path."""

from actors.server.client import SpeedRunAction, SpeedRunClient, SpeedRunObservation

__all__ = ["SpeedRunAction", "SpeedRunClient", "SpeedRunObservation"]
