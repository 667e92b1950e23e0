"""Submits and follows a Hugging Face job.

One private data set repository holds the job's source and the snapshots of its run, and remains after the job ends.
"""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict, cast

from huggingface_hub import HfApi, JobHardware, Volume
from msgspec import Struct

from actors.backends.config import PromptRenderer
from actors.infra.source_bundle import list_package_files
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import escape_control_characters
from speedrun.infra.validation import format_suggestion
from trainers.config.recipe import Recipe
from trainers.hub import FilesByPath, commit_files, open_repositories, open_repository, wrap_hub_errors
from trainers.jobs.access_token import get_job_token
from trainers.jobs.bundle import RECIPE_FILE, collect_recipe_files
from trainers.jobs.environment import REQUIREMENTS_FILE, build_environment, build_uv_command
from trainers.jobs.snapshots import check_snapshot_settings

ENTRYPOINT_MODULE = "trainers.jobs.entrypoint"
# The job mounts this directory of the repository at `_MOUNT_PATH`.
_SOURCE_DIRECTORY = "source"
_MOUNT_PATH = "/speedrun"
_DURATION_PATTERN = re.compile(r"(?P<number>\d{1,6}(?:\.\d+)?) *(?P<unit>[smhd])")
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class JobRequest(TypedDict):
    """The arguments of `HfApi.run_job`, in a form that is safe to print: `secrets` holds only names."""

    image: str
    command: list[str]
    env: dict[str, str]
    secrets: list[str]
    flavor: str
    timeout: int
    labels: dict[str, str]
    namespace: str | None
    volumes: list[dict[str, str]]


class Launch(Struct):
    """A job and its uploaded files. The output of `speedrun launch --json` has these keys.

    Attributes:
        repository: The data set repository that holds the source and the run.
        files: The size in bytes of each file of the source, by path.
        recipe: The recipe that the job trains by, as TOML.
        job: The request that starts the job.
        job_id: The job's id, or None in a dry run.
        url: The job's web page, or None in a dry run.
        stage: The job's last known status, such as "RUNNING" or "COMPLETED", or None in a dry run.
    """

    repository: str
    files: dict[str, int]
    recipe: str
    job: JobRequest
    job_id: str | None = None
    url: str | None = None
    stage: str | None = None


def parse_duration(option_name: str, duration: str) -> int:
    """Convert a duration such as "90s", "45m", "6h" or "2d" to seconds.

    Raises:
        SpeedRunError: The duration is shorter than a second or has no unit. A user may mean hours by a bare number,
            whereas the service would read it as seconds.
    """
    match = _DURATION_PATTERN.fullmatch(duration.strip().lower())
    seconds = round(float(match["number"]) * _SECONDS_BY_UNIT[match["unit"]]) if match else 0
    if seconds < 1:
        raise SpeedRunError(
            f"{option_name} is {duration!r}, but must be a positive duration with a unit, such as 90s, 45m, 6h or 2d"
        )
    return seconds


def launch_job(
    recipe: Recipe,
    repository: str,
    *,
    flavor: str,
    timeout_seconds: int,
    upload_interval_seconds: int,
    secret_names: Sequence[str] = (),
    packages: Sequence[str] = (),
    namespace: str | None = None,
    allow_code_change: bool = False,
    dry_run: bool = False,
) -> Launch:
    """Upload the source and the recipe, and submit a job that trains by that recipe.

    Args:
        recipe: A resolved recipe.
        repository: The private data set repository for the source and the run. It is created if necessary.
        flavor: The hardware type.
        timeout_seconds: The time after which the service stops the job.
        upload_interval_seconds: The time between two snapshots of the run.
        secret_names: The environment variables of this process to pass as secrets, besides the Hub token.
        packages: Additional requirements to install.
        namespace: The organization that runs the job, or None for the user's account.
        allow_code_change: Whether the job may resume a run whose user code has since been edited.
        dry_run: Whether to only describe the job, without using the network.

    Raises:
        SpeedRunError: An argument is invalid, the access token expires too early, the repository is public or in use
            by another job, `recipe` cannot resume the repository's run, or a request fails.
    """
    flavor = _validate_flavor(flavor)
    _check_secrets_are_set(secret_names)
    PromptRenderer(recipe.prompt)  # This raises if the prompt cannot be loaded.
    environment = build_environment(recipe, has_gpu=not flavor.startswith("cpu"))

    def describe_launch(repository: str, files: FilesByPath) -> Launch:
        command = [*build_uv_command(_MOUNT_PATH, packages), "python", "-m", ENTRYPOINT_MODULE]
        command += [repository, str(upload_interval_seconds)]
        if allow_code_change:
            command.append("--allow-code-change")
        request = JobRequest(
            image=environment.image,
            command=command,
            env={"PYTHONPATH": _MOUNT_PATH, "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            secrets=["HF_TOKEN", *secret_names],
            flavor=flavor,
            timeout=timeout_seconds,
            # The label identifies the jobs that write to this repository.
            labels={"speedrun": hashlib.sha256(repository.encode()).hexdigest()[:16]},
            namespace=namespace,
            volumes=[{"type": "dataset", "source": repository, "path": _SOURCE_DIRECTORY, "mount_path": _MOUNT_PATH}],
        )
        sizes = {path: file.stat().st_size if isinstance(file, Path) else len(file) for path, file in files.items()}
        return Launch(repository, sizes, cast(bytes, files[RECIPE_FILE]).decode(), request)

    with tempfile.TemporaryDirectory() as temporary_directory:
        files: FilesByPath = {
            **list_package_files(),
            REQUIREMENTS_FILE: environment.requirements.encode(),
            **collect_recipe_files(recipe, Path(temporary_directory)),
        }
        if dry_run:
            return describe_launch(repository, files)
        api = HfApi()
        with wrap_hub_errors():
            token = get_job_token(api, timeout_seconds)
            open_repositories(recipe.hub)
            launch = describe_launch(open_repository(api, repository, "dataset"), files)
            check_snapshot_settings(launch.repository, recipe)
            _submit_job(api, launch, files, {"HF_TOKEN": token} | {name: os.environ[name] for name in secret_names})
    return launch


def _validate_flavor(flavor: str) -> str:
    """Return `flavor` in lowercase, if the service offers it."""
    flavor = flavor.lower()
    known_flavors = [hardware.value for hardware in JobHardware]
    if flavor not in known_flavors:
        raise SpeedRunError(f"unknown flavor {flavor!r}; {format_suggestion(flavor, known_flavors)}")
    return flavor


def _check_secrets_are_set(secret_names: Sequence[str]) -> None:
    for secret_name in secret_names:
        if secret_name not in os.environ:
            # The user may have written NAME=VALUE, and the value must not be printed.
            variable_name, _, _ = secret_name.partition("=")
            raise SpeedRunError(
                f"--secret takes only the name of an environment variable that is set. Export {variable_name}, and "
                f"pass --secret {variable_name}."
            )


def _submit_job(api: HfApi, launch: Launch, files: FilesByPath, secrets: dict[str, str]) -> None:
    """Upload `files`, start the job, and store its id, URL and status in `launch`."""
    request = launch.job
    active_jobs = api.list_jobs(
        status=["RUNNING", "SCHEDULING"], labels=request["labels"], namespace=request["namespace"]
    )
    if active_job := next(iter(active_jobs), None):
        raise SpeedRunError(
            f"the job {active_job.url} is still training in the repository {launch.repository}. Cancel it, or choose "
            "another repository with --repo."
        )
    revision = commit_files(
        api, launch.repository, "dataset", files, "Upload the source", replaced_directory=_SOURCE_DIRECTORY
    )
    volumes = [Volume(**volume, revision=revision, read_only=True) for volume in request["volumes"]]
    job = api.run_job(**{**request, "secrets": secrets, "volumes": volumes})
    launch.job_id = job.id
    launch.url = job.url
    launch.stage = job.status.stage


def follow_job(launch: Launch) -> None:
    """Print the job's log to standard error until the job ends, and update `launch.stage`.

    Raises:
        SpeedRunError: The job has failed, timed out or been canceled.
    """
    api = HfApi()
    namespace = launch.job["namespace"]
    with wrap_hub_errors():
        for line in api.fetch_job_logs(job_id=launch.job_id, namespace=namespace, follow=True):
            print(escape_control_characters(line), file=sys.stderr, flush=True)
        status = api.wait_for_job(job_id=launch.job_id, namespace=namespace).status
    launch.stage = status.stage
    if status.stage != "COMPLETED":
        cause = f" ({status.message})" if status.message else ""
        raise SpeedRunError(
            f"the job ended with the status {status.stage}{cause}. Repeat the command to resume from its last upload."
        )
