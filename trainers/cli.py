"""Defines the commands `speedrun train`, `speedrun serve-model` and `speedrun launch`."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from cyclopts import Parameter, validators

from actors.cli.flags import JsonFlag
from replay.report.table_format import format_text_tables
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import print_result, redirect_stdout_to_stderr
from speedrun.infra.validation import require_extra
from trainers.config.launcher_environment import is_main_process
from trainers.config.loader import get_recipe_name, load_recipe
from trainers.pipeline import phases
from trainers.reporting.tables import build_evaluation_tables, build_league_tables, build_stage_table
from trainers.resources.allocator import keep_freed_memory
from trainers.run_directory import Phase

if TYPE_CHECKING:
    from trainers.jobs.launcher import Launch

RepeatableOption = Annotated[list[str] | None, Parameter(show_default=False)]


@Parameter(name="*", group="Overrides")
@dataclass(kw_only=True)
class RecipeFlags:
    """The options that override settings of the recipe."""

    set: Annotated[list[str], Parameter(show_default=False)] = field(default_factory=list)
    """Override any setting of the recipe with KEY=VALUE, such as sft.epochs=2. May be repeated."""
    model: str | None = None
    """The base model, or an adapter to continue training, as a Hugging Face Hub name or a directory."""
    log: Path | None = None
    """Train on the observations in this finished log instead of playing new episodes."""
    seed: int | None = None
    """The seed of the training worlds, the sampling and the initial weights."""

    def to_overrides(self) -> list[str]:
        """Return all of these options as KEY=VALUE strings. The named options take precedence over `--set`."""
        named_values = {"model": self.model, "log": str(self.log) if self.log else None, "seed": self.seed}
        named_overrides = [f"{key}={_format_json(value)}" for key, value in named_values.items() if value is not None]
        return [*self.set, *named_overrides]


def _format_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def train(
    recipe: str,
    /,
    *,
    out: Path | None = None,
    phase: list[Phase] | None = None,
    flags: RecipeFlags | None = None,
    ray: str | None = None,
    allow_code_change: bool = False,
    show: bool = False,
    json: JsonFlag = False,
) -> None:
    """Train a LoRA adapter with SFT and GRPO, and evaluate it. Repeat the command to resume an interrupted run.

    Args:
        recipe: The training settings, as the name of a packaged recipe (cpu, h200, gpu24, classic, league) or a file.
        out: The directory for the adapter, checkpoints, metrics and logs. The default is runs/RECIPE. An unfinished run
            in it is resumed.
        phase: Run only this phase instead of all unfinished phases. May be repeated.
        flags: The options that override settings of the recipe.
        ray: The address of a Ray cluster on which to play and label the SFT data.
        allow_code_change: Resume although a prompt function or a custom opponent has been edited. The change is
            recorded in the run's code.json.
        show: Print the recipe with every setting, and exit without training.
        json: Print the result as one JSON object.
    """
    overrides = (flags or RecipeFlags()).to_overrides()
    if show:
        resolved_recipe = load_recipe(recipe, overrides)
        print_result(resolved_recipe, msgspec.toml.encode(resolved_recipe).decode().splitlines(), json)
        return
    keep_freed_memory()  # The league and the evaluation run their models in this process.
    with redirect_stdout_to_stderr():
        training = phases.train(
            recipe,
            out,
            overrides=overrides,
            phases=phase or phases.PHASES,
            ray=ray,
            allow_code_change=allow_code_change,
        )
    if is_main_process():
        print_result(training, _format_training(training), json)
    if training.problem:
        raise SpeedRunError(training.problem)


def _format_training(training: phases.Training) -> Iterator[str]:
    tables = []
    if training.stages:
        tables.append(build_stage_table(training.stages))
    if training.league:
        tables += build_league_tables(training.league)
    if training.evaluation:
        tables += build_evaluation_tables(training.evaluation, training.guesses)
    if tables:
        yield from format_text_tables(tables)
        yield ""

    for phase, regret in training.validation_regret.items():
        yield f"Validation regret after {phase.upper()}: {regret:.3f} per decision, relative to the planner's move."
    if training.seconds:
        durations = ", ".join(f"{phase} {seconds / 60:.1f}" for phase, seconds in training.seconds.items())
        yield f"Minutes per phase: {durations}."
    yield f"Run directory: {training.folder}"
    if training.adapter and not training.problem:
        yield f"Use the adapter with --agent hf:{training.adapter}"
    for url in training.pushed:
        yield f"Pushed to {url}"


def serve_model(
    recipe: str,
    /,
    *,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=65535))] = 8000,
    flags: RecipeFlags | None = None,
) -> None:
    """Serve a recipe's model with vLLM to a training run on other nodes. The variable VLLM_API_KEY must be set.

    Args:
        recipe: The recipe of that run, as the name of a packaged recipe or a TOML file.
        host: The address to listen on. Other nodes need one of this node's network addresses, or 0.0.0.0 for all.
        port: The TCP port to listen on.
        flags: The options that override settings of the recipe.
    """
    resolved_recipe = load_recipe(recipe, (flags or RecipeFlags()).to_overrides())
    require_extra("train", "serving a model", "torch", "transformers", "peft")
    from trainers.resources.inference_server import run_inference_server

    run_inference_server(resolved_recipe, host, port)


def launch(
    recipe: str,
    /,
    *,
    flavor: str,
    timeout: str = "6h",
    repo: str | None = None,
    upload_every: str = "10m",
    secret: RepeatableOption = None,
    package: RepeatableOption = None,
    namespace: str | None = None,
    flags: RecipeFlags | None = None,
    allow_code_change: bool = False,
    dry_run: bool = False,
    detach: bool = False,
    json: JsonFlag = False,
) -> None:
    """Train on Hugging Face Jobs with this machine's copy of SpeedRun. Repeat the command to resume a stopped job.

    Args:
        recipe: The training settings, as the name of a packaged recipe (cpu, h200, gpu24, classic, league) or a file.
        flavor: The Hugging Face hardware type, such as h200.
        timeout: The time after which the service stops the job, such as 45m, 6h or 2d.
        repo: The private data set repository that stores the source code and the run directory. The default is
            speedrun-RECIPE. An unfinished run in it is resumed.
        upload_every: The interval at which the job uploads its latest checkpoint and its logs.
        secret: The name of an environment variable to pass to the job as a secret, such as WANDB_API_KEY. May be
            repeated.
        package: An additional Python requirement to install, such as wandb. May be repeated.
        namespace: The organization that runs the job. The default is your own account.
        flags: The options that override settings of the recipe.
        allow_code_change: Resume an earlier job's run although a prompt function or a custom opponent has been edited.
        dry_run: Print the files, the recipe and the job request, and send nothing.
        detach: Exit when the job has been submitted, instead of following its log.
        json: Print the result as one JSON object.
    """
    require_extra("train", "launching", "huggingface_hub")
    from trainers.jobs.launcher import follow_job, launch_job, parse_duration

    result = launch_job(
        load_recipe(recipe, (flags or RecipeFlags()).to_overrides()),
        repo or f"speedrun-{get_recipe_name(recipe)}",
        flavor=flavor,
        timeout_seconds=parse_duration("--timeout", timeout),
        upload_interval_seconds=parse_duration("--upload-every", upload_every),
        secret_names=secret or (),
        packages=package or (),
        namespace=namespace,
        allow_code_change=allow_code_change,
        dry_run=dry_run,
    )
    if dry_run:
        print_result(result, _format_dry_run(result), json)
        return
    print(
        f"Started {result.url}. It continues if this command exits; stop it with `hf jobs cancel {result.job_id}`.",
        file=sys.stderr,
    )
    if not detach:
        follow_job(result)
    lines = [
        f"The job's status is {result.stage}. Download the run directory with:",
        f"  hf download {result.repository} --repo-type dataset --include 'run/*' --local-dir {result.job_id}",
    ]
    print_result(result, lines, json)


def _format_dry_run(result: Launch) -> Iterator[str]:
    yield f"Files to upload to source/ in the private data set repository {result.repository}, with sizes in bytes:"
    for name, size in result.files.items():
        yield f"{size:>10,}  {name}"
    yield ""
    yield "Recipe:"
    yield from result.recipe.splitlines()
    yield ""
    yield "Job request:"
    for key, value in result.job.items():
        yield f"  {key}: {_format_json(value)}"
