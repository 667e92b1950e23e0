"""Uploads snapshots of a run directory while it is written, so that a later job can resume the run."""

import shutil
import tempfile
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from msgspec.structs import replace

from replay.log.storage import copy_log
from speedrun.errors import SpeedRunError
from trainers.config.loader import read_unvalidated_recipe
from trainers.config.recipe import Recipe
from trainers.hub import commit_files, list_files, wrap_hub_errors
from trainers.run_directory import TRAINING_PHASES, RunDirectory

# The directory of the repository that holds the snapshot.
_SNAPSHOT_DIRECTORY = "run"
# These patterns skip names that start with a dot, which are lock files and incomplete atomic writes.
_PLAIN_FILE_PATTERNS = ("data/[!.]*", "metrics/[!.]*", "[!.]*.*")
_LOG_PATTERN = "*/[!.]*.db"


def restore_snapshot(repository: str, directory: RunDirectory) -> None:
    """Download the snapshot in `repository` as `directory`. Without a snapshot, `directory` is not created."""
    with wrap_hub_errors(), tempfile.TemporaryDirectory(dir=directory.path.parent) as temporary_directory:
        for path in _list_snapshot_files(repository):
            hf_hub_download(repository, path, repo_type="dataset", local_dir=temporary_directory)
        snapshot_path = Path(temporary_directory, _SNAPSHOT_DIRECTORY)
        if snapshot_path.exists():
            snapshot_path.rename(directory.path)


def check_snapshot_settings(repository: str, recipe: Recipe) -> None:
    """Check that `recipe` can resume the snapshot in `repository`, if there is one. Only its recipe is downloaded.

    Raises:
        SpeedRunError: A request fails, or `recipe` changes a setting on which a result in the snapshot depends.
    """
    with wrap_hub_errors(), tempfile.TemporaryDirectory() as temporary_directory:
        snapshot = RunDirectory(Path(temporary_directory, _SNAPSHOT_DIRECTORY))
        recipe_file = snapshot.recipe_path.relative_to(temporary_directory).as_posix()
        paths = _list_snapshot_files(repository)
        if recipe_file not in paths:
            return
        hf_hub_download(repository, recipe_file, repo_type="dataset", local_dir=temporary_directory)
        for path in paths:  # Empty files suffice to tell which phases have started.
            Path(temporary_directory, path).parent.mkdir(parents=True, exist_ok=True)
            Path(temporary_directory, path).touch()
        stored_recipe = read_unvalidated_recipe(snapshot.recipe_path)
        # Only the job can compare these settings, which hold the paths of its own disk or depend on the model.
        grpo = replace(recipe.grpo, sampled_fraction=stored_recipe.grpo.sampled_fraction)
        recipe = replace(
            recipe, scenario=stored_recipe.scenario, prompt=stored_recipe.prompt, log=stored_recipe.log, grpo=grpo
        )
        if change := snapshot.describe_frozen_key_change(stored_recipe, recipe):
            raise SpeedRunError(
                f"cannot resume the run in {repository}: {change}. To resume it, download its {recipe_file} and "
                f"launch that file with --repo {repository}. For a new run, choose another repository with --repo."
            )


def _list_snapshot_files(repository: str) -> list[str]:
    paths = HfApi().list_repo_files(repository, repo_type="dataset")
    return [path for path in paths if path.startswith(f"{_SNAPSHOT_DIRECTORY}/")]


def upload_snapshot(repository: str, directory: RunDirectory) -> None:
    """Replace the snapshot in `repository` in one commit, so that it is always complete.

    Nothing is uploaded before the run has started.

    Raises:
        SpeedRunError: The copy or the upload fails.
    """
    if not directory.contains_run():
        return
    with wrap_hub_errors(), tempfile.TemporaryDirectory(dir=directory.path.parent) as temporary_directory:
        copy_snapshot(directory, Path(temporary_directory))
        files = list_files(Path(temporary_directory))
        commit_files(HfApi(), repository, "dataset", files, "Upload the run", replaced_directory=_SNAPSHOT_DIRECTORY)


def copy_snapshot(directory: RunDirectory, destination: Path) -> None:
    """Copy the files that are needed to resume a run, which may be in progress, to `destination`.

    The newest results are copied first, so that the copy also contains everything on which they depend.

    Raises:
        OSError: The trainer deleted a checkpoint while it was copied.
    """

    def prepare_destination(source_path: Path) -> Path:
        destination_path = destination / source_path.relative_to(directory.path)
        destination_path.parent.mkdir(parents=True, exist_ok=True)
        return destination_path

    generation_paths = directory.league_directory.glob("generation-*")
    for path in sorted(generation_paths, key=lambda path: int(path.name.removeprefix("generation-")), reverse=True):
        copy_snapshot(RunDirectory(path), destination / path.relative_to(directory.path))
    for phase in reversed(TRAINING_PHASES):
        is_finished = directory.has_adapter(phase)
        result_path = directory.get_adapter_path(phase) if is_finished else directory.find_last_checkpoint(phase)
        if result_path:
            shutil.copytree(result_path, prepare_destination(result_path))
            if not result_path.exists():
                raise OSError(f"{result_path} was replaced while it was copied")
    for pattern in _PLAIN_FILE_PATTERNS:
        for path in filter(Path.is_file, directory.path.glob(pattern)):
            shutil.copy(path, prepare_destination(path))
    for path in directory.path.glob(_LOG_PATTERN):
        copy_log(path, prepare_destination(path))
