"""Runs the pending phases of a recipe in a run directory.

Importing this module does not import PyTorch, so each phase imports its own module when it starts.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

import msgspec
from msgspec import Struct

from replay.evaluation.schema import Assessment
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_bytes_atomically, write_path_atomically
from speedrun.infra.validation import format_suggestion, require_extra
from trainers.config.launcher_environment import hide_launcher_variables, read_process_placement
from trainers.config.loader import Overrides, RecipeSource, get_recipe_name, load_recipe
from trainers.config.recipe import Recipe
from trainers.pipeline.worker_group import WorkerGroup, open_worker_group, serve_main_process
from trainers.reporting.code_history import record_code_version
from trainers.reporting.metrics import (
    VALIDATION_REGRET,
    HeadAccuracy,
    LeagueMetrics,
    StageMetrics,
    get_series,
    read_metrics,
    summarize_stages,
)
from trainers.reporting.validity import describe_invalid_adapter
from trainers.run_directory import TRAINING_PHASES, Phase, RunDirectory, TrainingPhase

PHASES: tuple[Phase, ...] = get_args(Phase)


class Training(Struct):
    """The results of a training run so far. The run's `summary.json` and the output of `--json` have these keys.

    Attributes:
        folder: The absolute path of the run directory.
        adapter: The directory of the latest finished adapter, or None if there is none.
        seconds: The wall-clock time of each phase, summed over all attempts.
        stages: The training reward of each GRPO stage that has started.
        validation_regret: The mean regret per decision at the last checkpoint of "sft" and of "grpo".
        league: The results of the league, or None if it has not run.
        evaluation: The comparison of the base model and the adapters, or None if it has not run.
        guesses: The accuracy of the opponent head by game step. It is empty if the adapter has no head.
        pushed: The URLs of the Hub repositories to which the run was uploaded.
        problem: An error message if at most 10% of the completions of `adapter` are valid, and otherwise None.
    """

    folder: str
    adapter: str | None = None
    seconds: dict[str, float] = {}
    stages: list[StageMetrics] = []
    validation_regret: dict[str, float] = {}
    league: LeagueMetrics | None = None
    evaluation: Assessment | None = None
    guesses: list[HeadAccuracy] = []
    pushed: list[str] = []
    problem: str | None = None


def train(
    recipe: RecipeSource,
    out: str | os.PathLike[str] | None = None,
    *,
    overrides: Overrides = (),
    phases: Iterable[Phase] = PHASES,
    ray: str | None = None,
    allow_code_change: bool = False,
) -> Training:
    """Train a LoRA adapter by a recipe, and evaluate it.

    Finished phases are skipped, and SFT and GRPO resume from their last checkpoint, so repeating a call resumes an
    interrupted run. Progress is printed to standard error. This function needs the `train` extra.

    Under torchrun or `accelerate launch`, every process makes the same call and receives the same result. All of them
    train, rank 0 runs the other phases, and the launcher's world size replaces the recipe's `processes`.

    Args:
        recipe: The name of a packaged recipe ("cpu", "h200", "gpu24", "league", "negotiation" or "classic"), the
            path of a TOML file, or a `Recipe`.
        out: The run directory. If `recipe` is the `recipe.toml` of an existing run, the default is that run's
            directory. Otherwise it is `runs/NAME`, where NAME is the recipe's name.
        overrides: Settings that replace the recipe's, as `["sft.epochs=2"]` or `{"sft.epochs": 2}`.
        phases: The phases to run, of "data", "sft", "grpo", "league", "eval" and "push". They always run in that
            order, and "sft" implies "data". The default is every phase that the recipe configures.
        ray: The address of a Ray cluster that plays and labels the SFT data. By default, this machine does.
        allow_code_change: Whether to keep finished phases and checkpoints although a prompt function or a custom
            opponent has been edited since.

    Returns:
        The results of all phases that have run in the directory. Check `problem` before using the adapter.

    Raises:
        RecipeError: The recipe or an override is invalid.
        SpeedRunError: A prerequisite such as the model, the log or enough memory is missing; the directory is in use or
            holds a run with different settings or code; or a phase fails.
    """
    directory = _select_run_directory(recipe, out)
    resolved_recipe = load_recipe(recipe, overrides)
    requested_phases = _validate_phases(phases)
    placement = read_process_placement()
    if placement:
        resolved_recipe = load_recipe(resolved_recipe, {"processes": placement.world_size})
    require_extra("train", "training", "torch", "transformers", "trl", "peft", "datasets", "matplotlib")
    if placement and placement.rank > 0:
        return msgspec.json.decode(serve_main_process(placement, directory), type=Training)

    with open_worker_group(placement, directory) as workers:
        from trainers.pipeline.preflight import adapt_recipe_to_model, check_run

        pending_phases = [phase for phase in requested_phases if _is_phase_pending(phase, resolved_recipe, directory)]
        if pending_phases != ["data"]:  # That phase needs no model.
            resolved_recipe = adapt_recipe_to_model(resolved_recipe)
        check_run(resolved_recipe, pending_phases)
        # The models that this process loads itself must not join the launcher's process group.
        with hide_launcher_variables(), directory.acquire_lock(resolved_recipe):
            record_code_version(resolved_recipe, directory, allow_code_change=allow_code_change)
            runner = _PhaseRunner(resolved_recipe, directory, workers, ray)
            for index, phase in enumerate(pending_phases):
                if index > 0:  # Each phase loads the user's code again, and it may have been edited in the meantime.
                    record_code_version(resolved_recipe, directory)
                runner.run_phase(phase)
            runner.write_summary()
        workers.finish(runner.training)
    return runner.training


def _select_run_directory(recipe: RecipeSource, output_path: str | os.PathLike[str] | None) -> RunDirectory:
    if output_path is None and not isinstance(recipe, Recipe):
        recipe_path = Path(recipe).expanduser().resolve()
        parent_directory = RunDirectory(recipe_path.parent)
        if parent_directory.recipe_path == recipe_path and parent_directory.contains_run():
            return parent_directory
    return RunDirectory(Path(output_path or Path("runs", get_recipe_name(recipe))).expanduser().resolve())


def _validate_phases(phases: Iterable[Phase]) -> list[Phase]:
    """Return `phases` in the order in which they run, with "data" added if "sft" is among them."""
    requested_phases = list(phases)
    for phase in requested_phases:
        if phase not in PHASES:
            raise SpeedRunError(f"unknown phase {phase!r}; {format_suggestion(phase, PHASES)}")
    if "sft" in requested_phases:
        requested_phases.append("data")
    return [phase for phase in PHASES if phase in requested_phases]


def _is_phase_pending(phase: Phase, recipe: Recipe, directory: RunDirectory) -> bool:
    """Return whether `phase` must run. The league and the evaluation themselves skip the work that is finished."""
    match phase:
        case "data":
            return recipe.data.examples > 0 and not directory.data_directory.exists()
        case "sft" | "grpo":
            return not directory.has_adapter(phase)
        case "league":
            return recipe.league.generations > 0
        case "eval":
            return recipe.eval.episodes > 0
        case "push":
            return bool(recipe.hub.adapter or recipe.hub.dataset)


class _PhaseRunner:
    """Runs phases in a locked run directory, and keeps its `summary.json` current.

    Attributes:
        training: The results so far, including those of earlier invocations.
    """

    def __init__(self, recipe: Recipe, directory: RunDirectory, workers: WorkerGroup, ray_address: str | None) -> None:
        self._recipe = recipe
        self._directory = directory
        self._workers = workers
        self._ray_address = ray_address
        self.training = Training(str(directory.path))
        if directory.summary_path.exists():
            self.training = msgspec.json.decode(directory.summary_path.read_bytes(), type=Training)

    def run_phase(self, phase: Phase) -> None:
        """Run `phase`, and update the summary even if it fails."""
        run_by_phase = {
            "data": self._run_data,
            "sft": self._run_sft,
            "grpo": self._run_grpo,
            "league": self._run_league,
            "eval": self._run_evaluation,
            "push": self._run_push,
        }
        print(f"{phase}: starting in {self._directory.path}", file=sys.stderr, flush=True)
        start_time = time.monotonic()
        try:
            run_by_phase[phase]()
        finally:
            elapsed_seconds = time.monotonic() - start_time
            self.training.seconds[phase] = round(self.training.seconds.get(phase, 0) + elapsed_seconds, 1)
            self.write_summary()

    def write_summary(self) -> None:
        """Update `training` from the files in the run directory, and store it."""
        recipe, directory, training = self._recipe, self._directory, self.training
        training.folder = str(directory.path)  # The directory may have been moved.
        steps_by_phase = {phase: read_metrics(directory, phase) for phase in TRAINING_PHASES}
        for phase, steps in steps_by_phase.items():
            if regrets := get_series(steps, VALIDATION_REGRET):
                training.validation_regret[phase] = regrets[-1]
        newest_first = [
            directory.get_final_adapter_path(recipe),
            directory.get_adapter_path("grpo"),
            directory.get_adapter_path("sft"),
        ]
        training.adapter = next((str(path) for path in newest_first if path.exists()), training.adapter)
        training.problem = describe_invalid_adapter(recipe, directory)
        training.stages = list(summarize_stages(recipe, steps_by_phase["grpo"]))
        write_bytes_atomically(directory.summary_path, msgspec.json.format(msgspec.json.encode(training)))

    def _run_data(self) -> None:
        from trainers.dataset import write_dataset

        write_dataset(self._recipe, self._directory, self._ray_address)

    def _run_sft(self) -> None:
        self._train_adapter("sft", self._recipe, self._directory)

    def _run_grpo(self) -> None:
        if self._recipe.data.examples:
            self._check_sft_finished()
        self._discard_evaluation()
        self._run_sft()  # Without SFT data, this only saves the initial adapter.
        self._train_adapter("grpo", self._recipe, self._directory)

    def _run_league(self) -> None:
        from trainers.league.runner import run_league
        from trainers.resources.inference_server import open_inference_server

        if not self._directory.has_adapter("grpo"):
            raise SpeedRunError(
                f"{self._directory.path} has no GRPO adapter from which the league can start. Run --phase grpo first."
            )
        is_finished = self._directory.get_final_adapter_path(self._recipe).exists()
        if not is_finished:
            self._discard_evaluation()
        with contextlib.nullcontext() if is_finished else open_inference_server(self._recipe):
            self.training.league = run_league(self._recipe, self._directory, self._train_generation)

    def _train_generation(self, generation_recipe: Recipe, generation_directory: RunDirectory) -> None:
        record_code_version(self._recipe, self._directory)
        self._train_adapter("grpo", generation_recipe, generation_directory)

    def _run_evaluation(self) -> None:
        self._check_sft_finished()
        from trainers.evaluation.adapters import evaluate_run

        self.training.evaluation, self.training.guesses = evaluate_run(self._recipe, self._directory)

    def _run_push(self) -> None:
        from trainers.hub import push_run

        self.training.pushed = push_run(self._recipe, self._directory)

    def _check_sft_finished(self) -> None:
        if not self._directory.has_adapter("sft"):
            raise SpeedRunError(f"{self._directory.path} has no SFT adapter yet. Run --phase sft first.")

    def _discard_evaluation(self) -> None:
        """Remove the evaluation's results, which lack the adapter that is about to be trained."""
        self.training.evaluation = None
        self.training.guesses = []
        self._directory.evaluation_report_path.unlink(missing_ok=True)

    def _train_adapter(self, phase: TrainingPhase, recipe: Recipe, directory: RunDirectory) -> None:
        """Produce the adapter of `phase` in the workers, unless it exists. GRPO without stages copies SFT's."""
        if directory.has_adapter(phase):
            return
        directory.log_directory.mkdir(exist_ok=True)
        if phase == "grpo" and not recipe.grpo.stages:
            with write_path_atomically(directory.get_adapter_path("grpo")) as temporary_directory:
                shutil.copytree(directory.get_adapter_path("sft"), temporary_directory)
            return
        from trainers.resources.inference_server import open_inference_server

        with open_inference_server(recipe) if phase == "grpo" else contextlib.nullcontext():
            self._workers.run_phase(phase, recipe, directory)
