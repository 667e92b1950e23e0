import contextlib
import json
import os
import shutil
import signal
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from actors.infra import source_bundle
from replay import verify
from tests.support.fake_hub import TOKEN, FakeHubServer, FakeRepository
from tests.support.fork_server import ADDRESS_VARIABLE, TRAINER_MODULES, run_fork_server
from tests.support.installation import UV, Installation
from tests.support.processes import ROOT, wait_until
from tests.support.training_runs import build_set_arguments
from trainers import load_recipe
from trainers.config.loader import STORED_RECIPE_HEADING
from trainers.hub import list_files
from trainers.jobs.environment import (
    CONSTRAINTS_FILE,
    PYTHON_VERSION,
    REQUIREMENTS_FILE,
    build_environment,
    build_uv_command,
)

DEFAULT_REPOSITORY_KEY = ("dataset", "user/speedrun-cpu")


@pytest.fixture
def hub(tmp_path):
    with FakeHubServer(tmp_path / "home") as server:
        yield server


@pytest.fixture
def start_launch(process_runner, hub):
    """A function that starts `speedrun launch` against the fake Hub. Further keywords are environment variables."""

    def start_command(*arguments, recipe="cpu", **env):
        return process_runner.start("launch", recipe, "--flavor", "h200", *arguments, env=hub.env | env)

    return start_command


def test_launch_sends_what_its_dry_run_shows_and_passes_the_token_only_as_a_secret(
    start_launch, hub, tmp_path, recorded_log_path
):
    recipe_text = f'extends = "h200"\nprompt = "custom.py:render"\nlog = "{recorded_log_path.name}"'
    (tmp_path / "custom.toml").write_text(recipe_text)
    (tmp_path / "custom.py").write_text("def render(observation):\n    return observation.prompt()")
    for unrelated_name in (".env", "python", "notes.py"):
        (tmp_path / unrelated_name).write_text("not to be sent")
    arguments = ["--timeout", "90m", "--repo", "user/runs", "--secret", "TRACKER_KEY", "--json"]

    dry_run = start_launch(*arguments, "--dry-run", recipe="custom.toml", TRACKER_KEY="key-1").assert_success()
    assert not hub.requests
    assert TOKEN not in dry_run.stdout_text + dry_run.stderr_text
    assert "key-1" not in dry_run.stdout_text + dry_run.stderr_text
    preview = dry_run.read_json_output()
    extra_files = [path for path in preview["files"] if path not in source_bundle.list_package_files()]
    assert extra_files == ["requirements.txt", "recipe/custom.py", "recipe/logs/00000.db", "recipe/recipe.toml"]
    assert str(tmp_path) not in preview["recipe"]

    hub.job_log_lines = ["step 1", "\x1b[2Jstep 2"]
    launch = start_launch(*arguments, recipe="custom.toml", TRACKER_KEY="key-1").assert_success()
    assert "step 1\n\\x1b[2Jstep 2" in launch.stderr_text
    assert launch.read_json_output()["stage"] == "COMPLETED"
    repository = hub.repositories["dataset", "user/runs"]
    assert repository.private
    uploaded_sizes = {path.removeprefix("source/"): len(content) for path, content in repository.files.items()}
    assert uploaded_sizes == preview["files"]

    (job,) = hub.jobs
    assert (job["command"], job["environment"]) == (preview["job"]["command"], preview["job"]["env"])
    assert (job["flavor"], job["timeoutSeconds"]) == ("h200", 5400)
    requirements = repository.files["source/requirements.txt"].decode().splitlines()
    constraints = repository.files[f"source/{requirements[0].removeprefix('--constraint ')}"].decode().splitlines()
    assert any(requirement.startswith("vllm") for requirement in requirements)
    assert job["dockerImage"].replace("vllm/vllm-openai:v", "vllm==") in constraints

    assert job.pop("secrets") == {"HF_TOKEN": TOKEN, "TRACKER_KEY": "key-1"}
    assert TOKEN not in json.dumps(job) + launch.stdout_text + launch.stderr_text
    assert not any(TOKEN.encode() in content for content in repository.files.values())


def test_job_command_installs_pinned_versions_on_the_project_python(process_runner, tmp_path):
    """This runs the real command, with one small requirement instead of several gigabytes."""
    environment = build_environment(load_recipe("cpu"), has_gpu=False)
    constraint_line, *requirements = environment.requirements.splitlines()
    assert environment.image == f"astral/uv:python{PYTHON_VERSION}-trixie"
    assert not any(requirement.startswith("vllm") for requirement in requirements)
    (tmp_path / CONSTRAINTS_FILE).parent.mkdir(parents=True)
    (tmp_path / CONSTRAINTS_FILE).write_text("tomli-w==1.1.0")
    (tmp_path / REQUIREMENTS_FILE).write_text(f"{constraint_line}\ntomli-w")
    script = "import idna, sysconfig, tomli_w; print(sysconfig.get_python_version(), tomli_w.__version__)"
    _, *uv_arguments = build_uv_command(str(tmp_path), ["idna"])
    process = process_runner.start(*uv_arguments, "python", "-c", script, program=UV).assert_success()
    assert process.stdout_text.split() == [PYTHON_VERSION, "1.1.0"]


def test_source_bundle_contains_the_packages_and_no_unrelated_file(tmp_path, monkeypatch):
    for package in ("speedrun", "replay", "actors", "trainers"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    expected_paths = {path for path in list_files(tmp_path) if not path.endswith("py.typed")}
    for unrelated_path in ("actors/.env", "trainers/keys.toml", "replay/log.db", "speedrun/.old/cli.py"):
        (tmp_path / unrelated_path).parent.mkdir(exist_ok=True)
        (tmp_path / unrelated_path).touch()
    monkeypatch.setattr(source_bundle, "SOURCE_ROOT", tmp_path)
    assert set(source_bundle.list_package_files()) == expected_paths


def test_launch_without_token_or_duration_unit_or_private_repository_sends_nothing(start_launch, hub):
    assert "hf auth login" in start_launch(HF_TOKEN="").read_error_line()
    assert "such as 90s" in start_launch("--timeout", "6").read_error_line()
    hub.repositories[DEFAULT_REPOSITORY_KEY] = FakeRepository(private=False)
    assert "is public" in start_launch().read_error_line()
    assert not hub.jobs
    assert not hub.repositories[DEFAULT_REPOSITORY_KEY].files


def store_login(hub, token, remaining_hours, refresh_token=None):
    """Write the files that `hf auth login` leaves after a login in a browser."""
    home_directory = Path(hub.env["HF_HOME"])
    home_directory.mkdir(exist_ok=True)
    (home_directory / "token").write_text(token)
    lines = ["[oauth-user]", f"hf_token = {token}", f"expires_at = {int(time.time()) + remaining_hours * 3600}"]
    if refresh_token:
        lines.append(f"refresh_token = {refresh_token}")
    (home_directory / "stored_tokens").write_text("\n".join(lines))


def test_launch_refuses_a_token_that_may_expire_during_the_job(start_launch, hub):
    hub.token = "hf_oauth_current"
    store_login(hub, hub.token, remaining_hours=30)
    error_line = start_launch("--timeout", "2d", HF_TOKEN="").read_error_line()
    assert "expires in 30.0 h, but the job needs it for up to 49.0 h" in error_line
    assert hub.token not in error_line

    hub.token = "hf_oauth_fromAnotherMachine"
    assert "expiration time is unknown" in start_launch(HF_TOKEN=hub.token).read_error_line()
    hub.token_info = {"type": "oauth", "expiresAt": f"{datetime.now(UTC) + timedelta(hours=2):%FT%T.000Z}"}
    assert "expires in 2.0 h" in start_launch(HF_TOKEN=hub.token).read_error_line()
    assert (hub.jobs, hub.repositories) == ([], {})


def test_job_receives_the_refreshed_login_token_but_not_the_refresh_token(start_launch, hub):
    store_login(hub, "hf_oauth_expiring", remaining_hours=1, refresh_token="hf_oauth__refresh")
    hub.token = "hf_oauth_refreshed"
    start_launch("--timeout", "2d", "--detach", HF_TOKEN="").assert_success()
    assert hub.jobs[0]["secrets"] == {"HF_TOKEN": "hf_oauth_refreshed"}


def test_launch_reports_a_failed_job_and_does_not_duplicate_a_running_job(start_launch, hub):
    hub.repositories[DEFAULT_REPOSITORY_KEY] = FakeRepository(private=True)
    hub.job_stage = "ERROR"
    assert "ended with the status ERROR" in start_launch().read_error_line()
    hub.job_stage = "RUNNING"
    assert "still training" in start_launch().read_error_line()
    assert len(hub.jobs) == 1


def test_launch_rejects_settings_that_cannot_resume_the_stored_run(start_launch, hub, tmp_path):
    stored_text = STORED_RECIPE_HEADING + b'\nprompt = "brief"\ndata.examples = 300\ngrpo.prompts = 3'
    (tmp_path / "recipe.toml").write_bytes(stored_text)
    files = {"run/recipe.toml": stored_text, "run/sft/adapter_model.safetensors": b"weights"}
    hub.repositories[DEFAULT_REPOSITORY_KEY] = FakeRepository(private=True, files=files)
    error_line = start_launch().read_error_line()
    assert "data.examples is 10000, but the run used 300. To resume it, download its run/recipe.toml" in error_line
    assert not hub.jobs

    # GRPO has not started, so its settings may change.
    start_launch("--repo", "user/speedrun-cpu", "--set", "grpo.prompts=4", recipe="recipe.toml").assert_success()
    assert len(hub.jobs) == 1


def mount_volume(hub, machine_directory):
    """Write the files of the last job's volume under `machine_directory`, and return their directory."""
    mount_directory = machine_directory / "mount"
    (volume,) = hub.jobs[-1]["volumes"]
    files = hub.repositories[volume["type"], volume["source"]].history[int(volume["revision"], 16)]
    prefix = f"{volume['path']}/"
    for repository_path, content in files.items():
        if repository_path.startswith(prefix):
            path = mount_directory / repository_path.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return mount_directory


@contextlib.contextmanager
def open_job_service(process_runner, hub, machine_directory):
    """Yield a function that starts the last job as the service would, on a new disk.

    The job has its volume, its environment and its secrets. The libraries are installed, but SpeedRun is not.
    """
    first_job = hub.jobs[-1]
    mount_directory = mount_volume(hub, machine_directory)
    installation = Installation(process_runner.directory)
    installation.share_libraries()
    python = installation.python
    assert "No module named" in process_runner.start("-I", "-c", "import trainers", program=[python]).read_error_line()

    mount_path = first_job["volumes"][0]["mountPath"]
    env = {name: value.replace(mount_path, str(mount_directory)) for name, value in first_job["environment"].items()}
    env |= first_job["secrets"]
    env |= hub.endpoint_env
    env |= {"HOME": str(machine_directory), "TMPDIR": str(machine_directory)}
    env |= installation.share_numba_cache(mount_directory)
    env |= {name: os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS") if name in os.environ}

    def start_job():
        job = hub.jobs[-1]
        assert (job["environment"], job["secrets"]) == (first_job["environment"], first_job["secrets"])
        if job is not first_job:
            shutil.rmtree(machine_directory)
            mount_volume(hub, machine_directory)
        python_arguments = job["command"][job["command"].index("python") + 1 :]
        return process_runner.start_with_environment([python, *python_arguments], env | {ADDRESS_VARIABLE: address})

    with run_fork_server(*TRAINER_MODULES, python=python, env=env) as address:
        yield start_job


def test_second_job_resumes_a_killed_job_and_pushes_to_private_repositories(
    process_runner, start_launch, hub, action_model_path, tmp_path
):
    model_files = {name: path.read_bytes() for name, path in list_files(Path(action_model_path)).items()}
    hub.repositories["model", "user/tiny"] = FakeRepository(private=True, files=model_files)
    arguments = build_set_arguments(
        "model=user/tiny",
        "grpo.stages=[{pool='hard', steps=24}]",
        "grpo.checkpoint_every=4",
        "hub.adapter=player",
        "hub.dataset=moves",
    )
    start_launch(*arguments, "--upload-every", "1s", "--detach").assert_success()
    run_repository = hub.repositories[DEFAULT_REPOSITORY_KEY]

    def has_grpo_checkpoint():
        return any("checkpoints/grpo" in path for path in run_repository.files)

    with open_job_service(process_runner, hub, tmp_path / "machine") as start_job:
        killed_job = start_job()
        wait_until(lambda: killed_job.poll() is not None or has_grpo_checkpoint(), 200)
        killed_job.send_signal(signal.SIGKILL)
        assert killed_job.wait_for_exit().returncode == -signal.SIGKILL, killed_job.stderr_text

        start_launch(*arguments, "--detach").assert_success()
        second_job = start_job().assert_success()
    assert "grpo: resuming from step" in second_job.stderr_text
    assert "sft: starting" not in second_job.stderr_text
    metric_lines = run_repository.files["run/metrics/grpo.jsonl"].splitlines()
    assert [json.loads(line)["step"] for line in metric_lines] == list(range(1, 25))
    assert "run/adapter/adapter_model.safetensors" in run_repository.files
    assert not any("checkpoints" in path for path in run_repository.files)
    (tmp_path / "play.db").write_bytes(run_repository.files["run/logs/play.db"])
    assert verify(tmp_path / "play.db").episodes >= 12 * 3

    adapter_repository = hub.repositories["model", "user/player"]
    dataset_repository = hub.repositories["dataset", "user/moves"]
    assert adapter_repository.private
    assert dataset_repository.private
    assert set(dataset_repository.files) == {"README.md", "recipe.toml", "train.parquet"}
    model_card = adapter_repository.files["README.md"].decode()
    assert "base_model: user/tiny" in model_card
    assert "| grpo | hard |" in model_card
    assert "curves.png" in adapter_repository.files
    pushed_contents = [*adapter_repository.files.values(), *dataset_repository.files.values()]
    assert not any(str(tmp_path).encode() in content for content in pushed_contents)

    run_process = process_runner.start("run", "--agent", "hf:user/player", "--episodes", 1, "--json", env=hub.env)
    # The adapter's metadata selects the brief prompt, which has under 150 LLM tokens in each of the 20 steps.
    assert run_process.read_json_output()["seats"][0]["prompt_tokens"] < 20 * 150
