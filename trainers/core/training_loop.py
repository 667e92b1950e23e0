"""Runs TRL's training loop with the arguments, optimizer, metrics and checkpoints that SFT and GRPO share."""

import math
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any, override

import msgspec
import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.integrations import TensorBoardCallback

from actors.backends.weights import has_fast_bf16
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_bytes_atomically
from trainers.config.recipe import Grpo, Recipe, Sft
from trainers.core.head_callback import OpponentHeadCallback
from trainers.core.muon import BatchedMuon
from trainers.core.policy_model import PolicyModel
from trainers.core.trl_internals import ACTIVATION_CHECKPOINTING_ARGUMENT, enter_generation_mode, prepend_callback
from trainers.core.validation import ValidationSet
from trainers.reporting.metrics import (
    ACTION_REGRET,
    SAMPLE_VALIDITY,
    VALIDATION_REGRET,
    VALIDATION_VALIDITY,
    StepMetrics,
)
from trainers.reporting.plots import draw_curves
from trainers.reporting.validity import CollapseDetector
from trainers.run_directory import CHECKPOINT_MARKER_FILE, RunDirectory, TrainingPhase

# The parts of a progress line, by metric key. A part is omitted if the step lacks its metric.
_COMMON_PROGRESS_FORMATS = {
    "head/accuracy": "opponent head accuracy {:.0%}",
    VALIDATION_REGRET: "validation regret {:.3f}",
    VALIDATION_VALIDITY: "valid in validation {:.0%}",
}
_PROGRESS_FORMATS_BY_PHASE = {
    "sft": {"loss": "loss {:.3f}", **_COMMON_PROGRESS_FORMATS},
    "grpo": {
        "reward": "reward {:.3f}",
        SAMPLE_VALIDITY: "valid completions {:.0%}",
        "frac_reward_zero_std": "zero-variance groups {:.0%}",
        ACTION_REGRET: "regret {:.3f}",
        "kl": "KL {:.3f}",
        **_COMMON_PROGRESS_FORMATS,
    },
}
_PROGRESS_INTERVAL_SECONDS = 10
_CURVES_INTERVAL_SECONDS = 30  # Drawing takes over a second, during which every process waits.


def build_training_arguments(
    recipe: Recipe, settings: Sft | Grpo, step_count: int, output_directory: str | os.PathLike[str]
) -> dict[str, Any]:
    """Return the keyword arguments that `SFTConfig` and `GRPOConfig` share.

    Args:
        recipe: The run's settings.
        settings: The recipe's table for the phase.
        step_count: The number of optimizer steps in the phase.
        output_directory: The parent directory of the checkpoints.
    """
    has_gpu = torch.cuda.is_available()
    return {
        "output_dir": str(output_directory),
        "seed": recipe.seed,
        "use_cpu": not has_gpu,
        "bf16": has_fast_bf16(),
        # This trades computation for memory. A GPU is limited by memory, and a CPU by computation.
        ACTIVATION_CHECKPOINTING_ARGUMENT: has_gpu,
        "dataloader_pin_memory": has_gpu,
        "ddp_find_unused_parameters": False,
        "gradient_accumulation_steps": settings.accumulation,
        "learning_rate": settings.learning_rate,
        "warmup_steps": min(step_count // 10, settings.warmup_steps),
        # With the default of 0.999, the large gradients of the first steps would shrink all later updates.
        "adam_beta2": 0.95,
        "logging_steps": 1,
        "save_steps": settings.checkpoint_every,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": list(recipe.report_to),
    }


def create_optimizer(policy: PolicyModel, settings: Sft | Grpo) -> torch.optim.Optimizer | None:
    """Return the Muon optimizer, or None for AdamW, which the trainer creates itself."""
    if settings.optimizer == "adamw":
        return None
    parameters = [parameter for parameter in policy.model.parameters() if parameter.requires_grad]
    return BatchedMuon(parameters, settings.learning_rate)


class _MetricsCallback(TrainerCallback):  # type: ignore[misc]
    """Validates, records and prints the metrics, and stops training if validity collapses.

    It runs in the main process only, before the experiment trackers, so that they receive the metrics that it adds.
    """

    def __init__(
        self, trainer: Trainer, policy: PolicyModel, recipe: Recipe, directory: RunDirectory, phase: TrainingPhase
    ) -> None:
        self._trainer = trainer
        self._recipe = recipe
        self._directory = directory
        self._phase = phase
        self._validation_set = ValidationSet(recipe, directory, policy) if recipe.validation.states else None
        self._collapse_detector = CollapseDetector(recipe, phase)
        self._start_time = time.monotonic()
        self._last_drawing_time = time.monotonic()
        self._seconds_at_last_progress = -math.inf

    @override
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        # A resumed run repeats the steps after its checkpoint, so their lines are removed from the metrics file.
        history = [step for step in state.log_history if "loss" in step]
        write_bytes_atomically(
            self._directory.get_metrics_path(self._phase), msgspec.json.Encoder().encode_lines(history)
        )
        for step in history:
            self._collapse_detector.add_step(step)
        self._start_time = self._last_drawing_time = time.monotonic()
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, TensorBoardCallback):
                # The callback creates a subdirectory per attempt, unless TENSORBOARD_LOGGING_DIR names a directory.
                log_directory = callback.logging_dir or os.path.join(args.output_dir, "runs")
                print(f"{self._phase}: TensorBoard's files are in {log_directory}", file=sys.stderr, flush=True)
        if history:
            self._start_time -= history[-1]["seconds"]
            print(f"{self._phase}: resuming from step {state.global_step}", file=sys.stderr, flush=True)

    @override
    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: StepMetrics,
        **kwargs: object,
    ) -> None:
        if "loss" not in logs:  # This is the summary at the end of training.
            return
        if control.should_save and self._validation_set:
            validation_start_time = time.monotonic()
            with enter_generation_mode(self._trainer):
                logs.update(self._validation_set.compute_metrics())
            logs["validation/seconds"] = round(time.monotonic() - validation_start_time, 2)
        elapsed_seconds = round(time.monotonic() - self._start_time, 2)
        logs["seconds"] = elapsed_seconds
        step = state.log_history[-1]
        step.update(logs)
        with self._directory.get_metrics_path(self._phase).open("ab") as metrics_file:
            metrics_file.write(msgspec.json.encode(step) + b"\n")

        self._collapse_detector.add_step(step)
        collapse_message = self._collapse_detector.describe_collapse()
        is_progress_due = elapsed_seconds - self._seconds_at_last_progress > _PROGRESS_INTERVAL_SECONDS
        if collapse_message or control.should_save or is_progress_due:
            self._print_progress(state, logs, elapsed_seconds)
        if collapse_message:  # This hook precedes the step's checkpoint, so a collapsed adapter is never saved.
            draw_curves(self._recipe, self._directory)
            raise SpeedRunError(collapse_message)

    def redraw_curves_if_due(self) -> None:
        """Redraw the training curves, unless they were drawn recently."""
        if time.monotonic() - self._last_drawing_time > _CURVES_INTERVAL_SECONDS:
            draw_curves(self._recipe, self._directory)
            self._last_drawing_time = time.monotonic()

    def _print_progress(self, state: TrainerState, metrics: StepMetrics, elapsed_seconds: float) -> None:
        self._seconds_at_last_progress = elapsed_seconds
        formats = _PROGRESS_FORMATS_BY_PHASE[self._phase]
        parts = [template.format(metrics[key]) for key, template in formats.items() if metrics.get(key) is not None]
        position = f"{self._phase} step {state.global_step}/{state.max_steps}"
        print(f"{position}: {', '.join(parts)} ({elapsed_seconds:.0f} s elapsed)", file=sys.stderr, flush=True)


class _CheckpointMarkerCallback(TrainerCallback):  # type: ignore[misc]
    """Adds SpeedRun's files to each checkpoint, and marks it as complete once every process has written its part."""

    def __init__(
        self,
        trainer: Trainer,
        policy: PolicyModel,
        head_callback: OpponentHeadCallback | None,
        metrics_callback: _MetricsCallback | None,
    ) -> None:
        self._accelerator = trainer.accelerator
        self._policy = policy
        self._head_callback = head_callback
        self._metrics_callback = metrics_callback

    @override
    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object) -> None:
        self._accelerator.wait_for_everyone()
        if self._metrics_callback is None:  # This is not the main process.
            return
        checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}")
        self._policy.metadata.write(checkpoint)
        if self._head_callback:
            self._head_callback.save_checkpoint(checkpoint)
        (checkpoint / CHECKPOINT_MARKER_FILE).touch()
        self._metrics_callback.redraw_curves_if_due()


def run_training_loop(
    trainer: Trainer,
    policy: PolicyModel,
    head_callback: OpponentHeadCallback | None,
    recipe: Recipe,
    directory: RunDirectory,
    phase: TrainingPhase,
) -> None:
    """Train from the last complete checkpoint of `phase`, if any, and save the phase's adapter.

    Every training process must call this function.

    Raises:
        SpeedRunError: The model has stopped writing valid actions.
    """
    is_main_process = trainer.accelerator.is_main_process
    trainer.remove_callback(PrinterCallback)
    metrics_callback = None
    if is_main_process:
        metrics_callback = _MetricsCallback(trainer, policy, recipe, directory, phase)
        prepend_callback(trainer, metrics_callback)
        _remove_incomplete_checkpoints(directory.get_checkpoint_directory(phase))
    trainer.add_callback(_CheckpointMarkerCallback(trainer, policy, head_callback, metrics_callback))

    checkpoint = directory.find_last_checkpoint(phase)
    if checkpoint and head_callback:
        head_callback.load_checkpoint(checkpoint)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    if is_main_process:
        draw_curves(recipe, directory)
        policy.save(directory.get_adapter_path(phase))


def _remove_incomplete_checkpoints(checkpoint_directory: Path) -> None:
    for checkpoint in checkpoint_directory.glob("checkpoint-*"):
        if not (checkpoint / CHECKPOINT_MARKER_FILE).exists():
            shutil.rmtree(checkpoint)
