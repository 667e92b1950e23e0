"""Runs the `speedrun` command in subprocesses, and kills those that outlive a test."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from replay.log.reader import LogReader
from tests.support.fork_server import ADDRESS_VARIABLE, ForkingPopen
from tests.support.selection import NAMESPACES_SKIP_REASON

ROOT = Path(__file__).parents[2]
SPEEDRUN_COMMAND = (sys.executable, "-m", "speedrun")
EXAMPLE_AGENTS_PATH = ROOT / "examples" / "agents.py"


class Process(ForkingPopen):
    def wait_for_exit(self, stdin_text=None, timeout_seconds=200):
        if not hasattr(self, "stdout_text"):
            self.stdout_text, self.stderr_text = self.communicate(stdin_text, timeout=timeout_seconds)
        return self

    def assert_success(self):
        assert self.wait_for_exit().returncode == 0, self.stderr_text
        return self

    def read_json_output(self):
        return json.loads(self.assert_success().stdout_text)

    def read_error_line(self):
        """Assert that the command failed, and return the last line of its standard error."""
        assert self.wait_for_exit().returncode not in (0, None), self.stdout_text
        return self.stderr_text.splitlines()[-1]


def find_subprocesses(process):
    """Return the other processes that run in the directory of `process`. A forked one is not its child."""
    directory = psutil.Process(process.pid).cwd()
    return [
        other for other in psutil.process_iter(["cwd"]) if other.info["cwd"] == directory and other.pid != process.pid
    ]


class ProcessRunner:
    def __init__(self, directory):
        self.directory = directory
        self._processes = []

    def start(self, *arguments, program=SPEEDRUN_COMMAND, env=None):
        """Start `program`. With `env`, even an empty one, it is not forked, because imports may read the variables."""
        env = os.environ if env is None else os.environ | {ADDRESS_VARIABLE: ""} | env
        return self.start_with_environment([*program, *arguments], env)

    def start_with_environment(self, command, env):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [str(argument) for argument in command]
        self._processes.append(Process(command, cwd=self.directory, env=env, text=True, **pipes))
        return self._processes[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            with process:
                process.kill()


def require_programs(*names):
    for name in names:
        if not shutil.which(name):
            pytest.skip(f"needs {name}")


def require_namespaces(*probe_command):
    """Skip the test unless `probe_command`, which creates namespaces, succeeds."""
    require_programs("unshare", "nsenter", "ip", "mount")
    if subprocess.run(probe_command, capture_output=True).returncode:
        pytest.skip(NAMESPACES_SKIP_REASON)


def wait_until(condition, timeout_seconds=90):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def count_finished_episodes(log_path):
    if not log_path.exists():
        return 0
    with LogReader(log_path) as reader:
        return sum(run.finished_episode_count for run in reader.read_runs())
