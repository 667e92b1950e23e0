import os
import subprocess
from pathlib import Path

import pytest

SCRIPT_PATH = Path(__file__).parents[3] / "examples" / "train.sbatch"


def run_script(directory, server_command, trainer_command, *options):
    """Run the script with mocks of Slurm's programs, whose `srun` runs one of the two shell commands."""
    programs = {
        "scontrol": "echo first; echo second",
        "python": "echo key",
        "srun": f'case "$*" in *serve-model*) {server_command};; *) {trainer_command};; esac',
    }
    for name, body in programs.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)
    environment = {"PATH": f"{directory}:{os.environ['PATH']}", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "nodes"}
    command = ["bash", SCRIPT_PATH, "cpu", *options]
    # The pipes close only when the other step has been terminated too.
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=False)


def test_server_receives_only_the_options_that_change_the_recipe(tmp_path):
    options = ["--log", "a.db", "--out", "run", "--set=data.teacher=log", "--model", "me/model"]
    result = run_script(tmp_path, 'echo "$@"', "exec sleep 600", *options)
    assert "serve-model cpu --log a.db --set=data.teacher=log --model me/model --host" in result.stdout


@pytest.mark.parametrize(
    ("server_command", "trainer_command", "expected_status"),
    [
        ("exec sleep 600", "exit 0", 0),
        ("exec sleep 600", "exit 3", 3),
        ("exit 4", "exec sleep 600", 4),
        ("exit 0", "exec sleep 600", 1),
    ],
)
def test_job_ends_when_the_trainers_or_the_server_stop(tmp_path, server_command, trainer_command, expected_status):
    result = run_script(tmp_path, server_command, trainer_command)
    assert result.returncode == expected_status
    assert ("the model server on second has stopped" in result.stderr) == server_command.startswith("exit")
