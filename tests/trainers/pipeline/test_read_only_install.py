import shutil
import subprocess

import pytest

from tests.support.installation import Installation, build_wheel, copy_project
from tests.support.models import save_tiny_model
from tests.support.training_runs import build_set_arguments

# File permissions do not apply to root, so the directory is mounted read-only where the kernel allows it.
# The arguments that follow are the directory and the command to run.
MOUNT_READ_ONLY = ["unshare", "--map-root-user", "--mount", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"']
COMPILE_ONE_FUNCTION = """
from speedrun import load_scenario
from speedrun.engine.parameters import build_parameters
from speedrun.planner.prior import get_hypotheses

print(get_hypotheses(build_parameters(load_scenario())).prior.sum())
"""


def read_modification_times(directory):
    return {path: path.lstat().st_mtime_ns for path in directory.rglob("*")}


def can_mount_read_only(directory):
    if not shutil.which("unshare"):
        return False
    return subprocess.run([*MOUNT_READ_ONLY, directory, "true"], capture_output=True).returncode == 0


def test_run_and_a_packaged_recipe_work_from_a_read_only_install(process_runner, tmp_path):
    installation = Installation(tmp_path)
    project_directory = copy_project(tmp_path / "project")
    installation.share_libraries()
    pip_install = installation.python, "-m", "pip", "install", "--no-deps", "--ignore-installed"
    process_runner.start(build_wheel(project_directory), program=pip_install).assert_success()
    shutil.rmtree(project_directory)

    venv_directory = installation.directory
    subprocess.run(["chmod", "-R", "a-w", venv_directory], check=True)
    modification_times = read_modification_times(venv_directory)
    train_env = installation.share_numba_cache()
    if can_mount_read_only(venv_directory):
        program = [*MOUNT_READ_ONLY, venv_directory, installation.speedrun]
        uncached_env = {"NUMBA_CACHE_DIR": str(venv_directory / "cache")}
        python = [*MOUNT_READ_ONLY, venv_directory, installation.python]
        process = process_runner.start("-c", COMPILE_ONE_FUNCTION, program=python, env=uncached_env)
        assert process.read_json_output() == pytest.approx(1)
    else:
        program = [installation.speedrun]
        train_env["PYTHONDONTWRITEBYTECODE"] = "1"
    run_process = process_runner.start("run", "--episodes", 2, "--json", program=program, env=train_env)
    assert run_process.read_json_output()["steps"] == 40

    model_directory = save_tiny_model(tmp_path / "tiny")
    arguments = ["--log", "speedrun.db", "--phase", "sft"]
    arguments += build_set_arguments(f"model={model_directory}", "data.teacher=log", "validation.states=0")
    process_runner.start("train", "cpu", *arguments, program=program, env=train_env).assert_success()
    assert (tmp_path / "runs/cpu/data").exists()
    assert (tmp_path / "runs/cpu/sft/adapter_model.safetensors").exists()
    assert read_modification_times(venv_directory) == modification_times
    subprocess.run(["chmod", "-R", "u+w", venv_directory], check=True)
