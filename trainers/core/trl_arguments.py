"""Applies the further arguments for TRL that a recipe has in `sft.trl` and `grpo.trl`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from transformers import TrainingArguments
from trl import GRPOConfig, SFTConfig

from speedrun.infra.validation import format_suggestion
from trainers.config.loader import RecipeError
from trainers.config.recipe import Recipe
from trainers.run_directory import TRAINING_PHASES, TrainingPhase

_CONFIG_CLASSES: dict[TrainingPhase, type[TrainingArguments]] = {"sft": SFTConfig, "grpo": GRPOConfig}
# The arguments that have a recipe key, by their name in TRL. "{}" stands for the phase.
_RECIPE_KEYS = {
    "seed": "seed",
    "report_to": "report_to",
    "learning_rate": "{}.learning_rate",
    "warmup_steps": "{}.warmup_steps",
    "gradient_accumulation_steps": "{}.accumulation",
    "save_steps": "{}.checkpoint_every",
    "num_train_epochs": "sft.epochs",
    "per_device_train_batch_size": "sft.batch or grpo.prompts",
    "num_generations": "grpo.generations",
    "max_steps": "sft.epochs or grpo.stages",
    "max_completion_length": "max_tokens",
    "temperature": "grpo.temperature",
    "beta": "grpo.beta",
    "scale_rewards": "grpo.scale_rewards",
    "chat_template_kwargs": "thinking",
    "use_vllm": "engine",
    "push_to_hub": "hub.adapter",
}
# The run directory, the prompt supply, the prefix tree or the sampler depends on these arguments, or ignores them.
_RESERVED_ARGUMENTS = {
    *("output_dir", "resume_from_checkpoint", "save_strategy", "save_only_model", "load_best_model_at_end"),
    *("logging_steps", "logging_strategy", "eval_strategy", "use_cpu", "deepspeed", "fsdp", "model_init_kwargs"),
    *("remove_unused_columns", "packing", "padding_free", "max_length", "completion_only_loss"),
    *("generation_batch_size", "steps_per_generation", "num_iterations", "shuffle_dataset", "ignore_data_skip"),
    *("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs"),
}
_RESERVED_PREFIXES = ("hub_", "vllm_")
_CONFIGURABLE_VLLM_PREFIX = "vllm_importance_sampling_"


def check_trl_arguments(recipe: Recipe) -> None:
    """Check the names and the types in the recipe's `sft.trl` and `grpo.trl`.

    Raises:
        RecipeError: TRL has no such argument, or the recipe may not set it there.
    """
    for phase in TRAINING_PHASES:
        config_class = _CONFIG_CLASSES[phase]
        defaults = {field.name: field.default for field in dataclasses.fields(config_class) if field.init}
        for name, value in getattr(recipe, phase).trl.items():
            key = f"recipe: {phase}.trl.{name}"
            if name not in defaults:
                raise RecipeError(
                    f"{key} is not an argument of {config_class.__name__}; {format_suggestion(name, defaults)}"
                )
            if name in _RECIPE_KEYS:
                raise RecipeError(f"{key} cannot be set. Set {_RECIPE_KEYS[name].format(phase)} instead.")
            has_reserved_prefix = name.startswith(_RESERVED_PREFIXES) and not name.startswith(_CONFIGURABLE_VLLM_PREFIX)
            if name in _RESERVED_ARGUMENTS or has_reserved_prefix:
                raise RecipeError(f"{key} cannot be set, because SpeedRun's trainer controls that behavior")
            # TRL does not check types, so a string in place of a number would fail only in the first step.
            if isinstance(defaults[name], int | float) and not isinstance(value, int | float):
                raise RecipeError(f"{key} is {value!r}, but must have the type of its default, {defaults[name]!r}")


def create_trl_config(recipe: Recipe, phase: TrainingPhase, arguments: Mapping[str, Any]) -> Any:
    """Return the `SFTConfig` or the `GRPOConfig` in which the recipe's further arguments override `arguments`.

    Raises:
        RecipeError: TRL rejects one of the recipe's values.
    """
    overrides = getattr(recipe, phase).trl
    try:
        return _CONFIG_CLASSES[phase](**{**arguments, **overrides})
    except (TypeError, ValueError) as error:
        if not overrides:
            raise
        raise RecipeError(f"recipe: TRL rejects {phase}.trl = {overrides}: {error}") from None
