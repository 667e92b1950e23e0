"""Imported by the fork servers. It runs common commands once, which loads their modules and compiled rules."""

import contextlib
import io
import tempfile

from speedrun.cli import main

COMMANDS = (
    "run --agent heuristic --seat 1=planner --episodes 1",
    "verify speedrun.db",
    "eval speedrun.db --regret 1",
)

with (
    tempfile.TemporaryDirectory() as directory,
    contextlib.chdir(directory),
    contextlib.redirect_stdout(io.StringIO()),
):
    for command in COMMANDS:
        assert main(command.split()) == 0
