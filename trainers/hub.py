"""Uploads a run's adapter and data set to the Hugging Face Hub. A repository is private unless `hub.public` is set."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

import httpx2
import msgspec
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, DatasetCardData, HfApi, ModelCardData
from huggingface_hub.errors import LocalTokenNotFoundError
from msgspec.structs import replace

from speedrun.config.scenario_loader import redact_opponents
from speedrun.errors import SpeedRunError
from trainers.config.recipe import Hub, Recipe
from trainers.reporting.validity import describe_invalid_adapter
from trainers.run_directory import RunDirectory

# The local path or the content of each file to upload, by its relative path in the repository.
type FilesByPath = Mapping[str, Path | bytes]
type RepositoryType = Literal["model", "dataset"]

_MAX_ERROR_LENGTH = 600
_MODEL_CARD = """---
{metadata}
---

# A LoRA adapter for SpeedRun

This adapter was trained to play SpeedRun, a multi-player game in which each player has hidden goals and chooses at
each step whether to cooperate or to defect. It is not intended for any other task. `recipe.toml` lists every setting
of the training run.

To evaluate it, install SpeedRun and run:

```sh
speedrun eval --agent hf:{repository}
```

![Training curves](curves.png)

# Evaluation

{evaluation}"""
_DATASET_CARD = """---
{metadata}
---

# SpeedRun demonstrations

This data set is for supervised fine-tuning on SpeedRun, a multi-player game in which each player has hidden goals and
chooses at each step whether to cooperate or to defect. It is in TRL's prompt-completion format: `prompt` describes a
game state as one player observes it, and `completion` is the move that {label_source} chose there.

`recipe.toml` lists the settings with which the states were played and sampled.
"""


@contextlib.contextmanager
def wrap_hub_errors() -> Iterator[None]:
    """Convert the errors of the Hub client and of local file access into a `SpeedRunError` of one line."""
    try:
        yield
    except LocalTokenNotFoundError:
        raise SpeedRunError(
            "no Hugging Face access token was found. Run `hf auth login` or set HF_TOKEN, with write permission."
        ) from None
    except (httpx2.HTTPError, OSError, ValueError) as error:
        message = " ".join(str(error).split())
        raise SpeedRunError(f"Hugging Face: {message[:_MAX_ERROR_LENGTH]}") from error


def open_repository(api: HfApi, name: str, repository_type: RepositoryType, *, public: bool = False) -> str:
    """Create a repository unless it exists, and return its name with the namespace.

    Raises:
        SpeedRunError: The repository is public, and `public` is false.
    """
    api.whoami(cache=True)  # This raises a specific error for a missing or invalid token.
    repository = str(api.create_repo(name, repo_type=repository_type, private=not public, exist_ok=True).repo_id)
    if not public and not api.repo_info(repository, repo_type=repository_type).private:
        raise SpeedRunError(
            f"the {repository_type} repository {repository} exists and is public. Make it private, or name another."
        )
    return repository


def open_repositories(settings: Hub) -> dict[RepositoryType, str]:
    """Open the repositories that `settings` names, and return their full names by type.

    This is also called before training, so that an invalid token or name is reported early.
    """
    names: dict[RepositoryType, str] = {"model": settings.adapter, "dataset": settings.dataset}
    with wrap_hub_errors():
        return {
            repository_type: open_repository(HfApi(), name, repository_type, public=settings.public)
            for repository_type, name in names.items()
            if name
        }


def commit_files(
    api: HfApi,
    repository: str,
    repository_type: RepositoryType,
    files: FilesByPath,
    message: str,
    *,
    replaced_directory: str = "",
) -> str:
    """Upload `files` in one commit, and return the commit's id.

    If `replaced_directory` is given, the files go into that directory of the repository, and its other files are
    deleted.
    """
    prefix = f"{replaced_directory}/" if replaced_directory else ""
    new_files = {prefix + path: content for path, content in files.items()}
    operations = [CommitOperationAdd(path, content) for path, content in new_files.items()]
    if replaced_directory:
        for path in api.list_repo_files(repository, repo_type=repository_type):
            if path.startswith(prefix) and path not in new_files:
                operations.append(CommitOperationDelete(path))
    return str(api.create_commit(repository, operations, commit_message=message, repo_type=repository_type).oid)


def list_files(directory: Path) -> dict[str, Path]:
    """Return every file under `directory`, by its relative POSIX path."""
    return {path.relative_to(directory).as_posix(): path for path in sorted(directory.rglob("*")) if path.is_file()}


def push_run(recipe: Recipe, directory: RunDirectory) -> list[str]:
    """Upload the adapter and the data set to the repositories in `recipe.hub`, and return their URLs.

    Raises:
        SpeedRunError: The adapter or the data set is missing, the adapter is unusable, or a request fails.
    """
    api = HfApi()
    urls = []
    for repository_type, repository in open_repositories(recipe.hub).items():
        if repository_type == "model":
            files = _collect_adapter_files(recipe, directory, repository)
            urls.append(f"{api.endpoint}/{repository}")
        else:
            files = _collect_dataset_files(recipe, directory)
            urls.append(f"{api.endpoint}/datasets/{repository}")
        with wrap_hub_errors():
            commit_files(api, repository, repository_type, files, "Upload from SpeedRun")
    return urls


def _redact_recipe(recipe: Recipe) -> Recipe:
    """Return `recipe` without the directories, addresses and repositories of this machine and user."""

    def redact_model_name(name: str) -> str:
        return Path(name).name if Path(name).is_absolute() else name

    return replace(
        recipe,
        model=redact_model_name(recipe.model),
        prompt=Path(recipe.prompt).name,
        log=Path(recipe.log).name,
        vllm_server="",
        scenario=redact_opponents(recipe.scenario),
        grpo=replace(
            recipe.grpo,
            players=tuple(map(redact_model_name, recipe.grpo.players)),
            terms=tuple(Path(term).name for term in recipe.grpo.terms),
        ),
        hub=Hub(),
    )


def _collect_adapter_files(recipe: Recipe, directory: RunDirectory, repository: str) -> FilesByPath:
    adapter_path = directory.get_final_adapter_path(recipe)
    if not adapter_path.exists():
        raise SpeedRunError(f"{directory.path} has no finished adapter to push. Run the training phases first.")
    if problem := describe_invalid_adapter(recipe, directory):
        raise SpeedRunError(f"cannot push: {problem}")
    base_model = msgspec.json.decode((adapter_path / "adapter_config.json").read_bytes())["base_model_name_or_path"]
    metadata = ModelCardData(
        base_model=None if Path(base_model).is_absolute() else base_model,
        library_name="peft",
        pipeline_tag="text-generation",
        tags=["speedrun", "lora", "trl"],
    )
    evaluation = "This adapter has not been evaluated.\n"
    if directory.evaluation_report_path.exists():
        evaluation = directory.evaluation_report_path.read_text()
    card = _MODEL_CARD.format(metadata=metadata.to_yaml(), repository=repository, evaluation=evaluation)
    curves_path = directory.curves_path
    if not curves_path.exists():  # Only the league has trained, so its last generation has the curves.
        curves_path = RunDirectory(adapter_path.parent).curves_path
    return {
        **list_files(adapter_path),
        "README.md": card.encode(),
        "recipe.toml": msgspec.toml.encode(_redact_recipe(recipe)),
        "curves.png": curves_path,
    }


def _collect_dataset_files(recipe: Recipe, directory: RunDirectory) -> FilesByPath:
    if not directory.data_directory.exists():
        raise SpeedRunError(f"{directory.path} has no data set to push. Run --phase data first.")
    metadata = DatasetCardData(task_categories=["text-generation"], tags=["speedrun", "synthetic"])
    teacher = recipe.data.teacher
    label_source = "the logged player" if teacher == "log" else f"the `{teacher}` search algorithm"
    card = _DATASET_CARD.format(metadata=metadata.to_yaml(), label_source=label_source)
    return {
        **list_files(directory.data_directory),
        "README.md": card.encode(),
        "recipe.toml": msgspec.toml.encode(_redact_recipe(recipe)),
    }
