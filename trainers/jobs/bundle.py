"""Collects what a job needs besides the package's source: the recipe and the files that it refers to."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from replay.log.reader import LogReader
from replay.log.storage import copy_log
from speedrun.config.scenario_loader import collect_scenario_files
from speedrun.errors import SpeedRunError
from speedrun.infra.user_files import add_user_file, split_file_reference
from trainers.config.recipe import Recipe

RECIPE_DIRECTORY = "recipe"
RECIPE_FILE = f"{RECIPE_DIRECTORY}/recipe.toml"


def collect_recipe_files(recipe: Recipe, temporary_directory: Path) -> dict[str, Path | bytes]:
    """Collect the recipe, its custom opponents, its prompt file, its reward terms and its log.

    Args:
        recipe: A resolved recipe.
        temporary_directory: The directory that receives consistent copies of the log files.

    Returns:
        The local path or the content of each file, by its path in the job's source. `RECIPE_FILE` refers to the other
        files by relative paths.

    Raises:
        SpeedRunError: A model is a local directory, a file is missing, or two files have the same name.
    """
    for model_name in (recipe.model, *recipe.grpo.players):
        if Path(model_name).is_absolute():
            raise SpeedRunError(
                f"a job cannot read the local model directory {model_name}. Upload the model to the Hub, and use its "
                "Hub name."
            )
    scenario, user_files = collect_scenario_files(recipe.scenario)

    def add_referenced_file(reference: str) -> str:
        if file_reference := split_file_reference(reference):
            return f"{add_user_file(user_files, Path(file_reference[0]), SpeedRunError)}:{file_reference[1]}"
        return reference

    grpo = replace(recipe.grpo, terms=tuple(map(add_referenced_file, recipe.grpo.terms)))
    recipe = replace(recipe, scenario=scenario, prompt=add_referenced_file(recipe.prompt), grpo=grpo)
    files: dict[str, Path | bytes] = {f"{RECIPE_DIRECTORY}/{name}": path for name, path in user_files.items()}

    if recipe.log:
        with LogReader(recipe.log) as log:
            for index, log_file in enumerate(log.list_files()):
                copy_path = copy_log(log_file.path, temporary_directory / f"{index}.db")
                files[f"{RECIPE_DIRECTORY}/logs/{index:05}.db"] = copy_path
        recipe = replace(recipe, log="logs")
    files[RECIPE_FILE] = msgspec.toml.encode(recipe)
    return files
