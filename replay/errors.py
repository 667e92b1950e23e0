"""Defines the exceptions of the `replay` package."""

from pathlib import Path

from speedrun.errors import SpeedRunError


class LogError(SpeedRunError):
    """A log is missing, damaged or locked by another writer, or does not contain the requested data."""


class NotALogError(LogError):
    """A file is not a SQLite database with SpeedRun's application ID."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is not a SpeedRun log")
