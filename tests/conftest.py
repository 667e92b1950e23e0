import contextlib
import importlib.util
import os
import signal
import subprocess
from typing import NamedTuple

import hypothesis
import pytest

from actors import simulate
from speedrun.cli import main
from tests.support.fork_server import (
    ADDRESS_VARIABLE,
    TRAINER_ADDRESS_VARIABLE,
    TRAINER_MODULES,
    ForkingPopen,
    run_fork_server,
)
from tests.support.processes import ProcessRunner

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("quick")
# A shell's background job ignores SIGINT and nohup ignores SIGHUP, which every subprocess would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
# Some tests build TRL's trainers in their own process.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# The tests run in parallel and assume a CPU's numerics, so they use a GPU only where this variable selects one.
if not os.environ.get("SPEEDRUN_TEST_VLLM"):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")


def pytest_configure(config):
    """Start the fork servers. All of pytest-xdist's workers inherit their addresses."""
    subprocess.Popen = ForkingPopen  # For the processes that SpeedRun starts when a test calls it.
    if hasattr(config, "workerinput"):
        return
    servers = contextlib.ExitStack()
    config.add_cleanup(servers.close)
    core_modules = (
        "tests.support.preload",
        "actors.runtime.worker",
        # OpenEnv cannot be installed together with vLLM.
        *(("actors.server.app", "openenv.cli") if importlib.util.find_spec("openenv") else ()),
        "replay.report.charts",
    )
    os.environ[ADDRESS_VARIABLE] = servers.enter_context(run_fork_server(*core_modules))
    # A process cannot use CUDA if its parent has initialized it.
    if not config.getoption("--without-models") and os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ[TRAINER_ADDRESS_VARIABLE] = servers.enter_context(
            run_fork_server("tests.support.preload", *TRAINER_MODULES)
        )


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log.db"


@pytest.fixture
def recorded_log_path(log_path):
    """Return the path of a log that holds six episodes in two batches."""
    simulate("heuristic", episodes=6, batch=3, seed=5, log=log_path)
    return log_path


@pytest.fixture
def process_runner(tmp_path):
    with ProcessRunner(tmp_path) as runner:
        yield runner


class CommandResult(NamedTuple):
    status: int
    stdout_text: str
    stderr_text: str


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    """Return a function that runs a `speedrun` command in this process, in `tmp_path`, and returns a CommandResult."""

    def run_command(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(signal, "signal", lambda *_: None)  # main() would replace pytest's SIGTERM handler.
        capfd.readouterr()
        status = main([str(argument) for argument in arguments])
        return CommandResult(status, *capfd.readouterr())

    return run_command
