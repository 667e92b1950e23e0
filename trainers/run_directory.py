"""Defines the layout and the lock of a training run's directory.

Each phase publishes its result with one rename, so a phase is complete exactly when its result exists.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import filelock
import msgspec

from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_bytes_atomically
from trainers.config.loader import STORED_RECIPE_HEADING, is_stored_recipe, load_recipe
from trainers.config.recipe import Recipe

Phase = Literal["data", "sft", "grpo", "league", "eval", "push"]
TrainingPhase = Literal["sft", "grpo"]
TRAINING_PHASES: tuple[TrainingPhase, ...] = get_args(TrainingPhase)
CHECKPOINT_MARKER_FILE = "complete"

# The recipe keys on which each phase's result depends. They are frozen once the phase has a result or a checkpoint.
_FROZEN_KEYS_BY_PHASE: dict[Phase, tuple[str, ...]] = {
    "data": ("seed", "scenario", "prompt", "thinking", "log", "seat", "data"),
    "sft": ("model", "load_in_4bit", "lora", "sft", "validation", "head"),
    "grpo": ("max_tokens", "grpo", "value", "actors"),
    "league": ("league",),
}
# The keys within those tables that may change at any time.
_MUTABLE_KEYS = {
    "sft.checkpoint_every",
    "sft.accumulation",
    "grpo.checkpoint_every",
    "grpo.accumulation",
    "league.generations",
    "league.rating_episodes",
    "league.rating_rounds",
}


class RunDirectory(NamedTuple):
    """The directory of one training run. No path needs to exist.

    Attributes:
        path: The root of the directory.
    """

    path: Path

    @property
    def recipe_path(self) -> Path:
        """The file that holds the resolved recipe."""
        return self.path / "recipe.toml"

    @property
    def code_history_path(self) -> Path:
        """The file that holds the fingerprints of the user's code."""
        return self.path / "code.json"

    @property
    def data_directory(self) -> Path:
        """The directory of the SFT data set."""
        return self.path / "data"

    @property
    def log_directory(self) -> Path:
        """The directory of the event logs that training plays."""
        return self.path / "logs"

    @property
    def play_log_path(self) -> Path:
        """The event log that supplies GRPO's prompts."""
        return self.log_directory / "play.db"

    @property
    def published_directory(self) -> Path:
        """The directory of the intermediate adapters that the actors play."""
        return self.path / "published"

    @property
    def completions_path(self) -> Path:
        """The JSONL file that has one line per group of GRPO, with its completions and their rewards."""
        return self.path / "completions.jsonl"

    @property
    def value_function_path(self) -> Path:
        """The file that holds the learned value function."""
        return self.path / "value.safetensors"

    @property
    def evaluation_log_directory(self) -> Path:
        """The directory of the evaluation's event logs."""
        return self.path / "evaluation"

    @property
    def evaluation_report_path(self) -> Path:
        """The Markdown file that holds the evaluation's tables."""
        return self.path / "evaluation.md"

    @property
    def curves_path(self) -> Path:
        """The image of the training curves."""
        return self.path / "curves.png"

    @property
    def summary_path(self) -> Path:
        """The file that holds the run's `Training` summary."""
        return self.path / "summary.json"

    @property
    def league_directory(self) -> Path:
        """The directory of the league's generations and tournaments."""
        return self.path / "league"

    def get_generation_directory(self, generation_number: int) -> RunDirectory:
        """Return the directory of a league generation, counted from 1.

        A generation is a run of its own: GRPO on its log, starting from the previous generation's adapter.
        """
        return RunDirectory(self.league_directory / f"generation-{generation_number}")

    def get_final_adapter_path(self, recipe: Recipe) -> Path:
        """Return the adapter directory of the last league generation, or that of GRPO if there is no league."""
        if recipe.league.generations:
            return self.get_generation_directory(recipe.league.generations).get_adapter_path("grpo")
        return self.get_adapter_path("grpo")

    def get_adapter_path(self, phase: TrainingPhase) -> Path:
        """Return the directory of the adapter that `phase` produces."""
        return self.path / ("sft" if phase == "sft" else "adapter")

    def get_checkpoint_directory(self, phase: TrainingPhase) -> Path:
        """Return the parent directory of the checkpoints of `phase`."""
        return self.path / "checkpoints" / phase

    def get_metrics_path(self, phase: TrainingPhase) -> Path:
        """Return the JSONL file that has one line per optimizer step of `phase`."""
        return self.path / "metrics" / f"{phase}.jsonl"

    def find_last_checkpoint(self, phase: TrainingPhase) -> Path | None:
        """Return the complete checkpoint of `phase` with the highest step, or None if there is none."""
        markers = self.get_checkpoint_directory(phase).glob(f"checkpoint-*/{CHECKPOINT_MARKER_FILE}")
        checkpoints = [marker.parent for marker in markers]
        return max(checkpoints, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)

    def has_adapter(self, phase: TrainingPhase) -> bool:
        """Return whether `phase` has finished."""
        return self.get_adapter_path(phase).exists()

    def has_results(self) -> bool:
        """Return whether the directory holds a data set, an SFT checkpoint or an SFT adapter."""
        return self._has_started("data")

    def contains_run(self) -> bool:
        """Return whether `recipe.toml` was written by a training run.

        A user's own `recipe.toml` lacks the heading, and so is never overwritten.
        """
        return is_stored_recipe(self.recipe_path)

    def read_recipe(self) -> Recipe:
        """Load the recipe that the run has stored."""
        return load_recipe(self.recipe_path)

    def write_recipe(self, recipe: Recipe) -> None:
        """Store `recipe` with every setting."""
        write_bytes_atomically(self.recipe_path, STORED_RECIPE_HEADING + b"\n" + msgspec.toml.encode(recipe))

    @contextlib.contextmanager
    def acquire_lock(self, recipe: Recipe) -> Iterator[None]:
        """Lock the directory and store `recipe`, to start a run or to resume the existing one.

        Raises:
            SpeedRunError: The directory holds other files, is locked or cannot be created, or `recipe` changes a
                setting on which an existing result depends.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if not self.contains_run() and any(self.path.glob("[!.]*")):
                raise SpeedRunError(
                    f"{self.path} is not empty and contains no training run. Choose another directory with --out."
                )
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise SpeedRunError(
                f"another training run is using {self.path}. Wait for it, or choose another directory with --out."
            ) from None
        except OSError as error:
            raise SpeedRunError(f"cannot use {self.path} as the run directory: {error.strerror}") from None
        with lock:
            if self.contains_run():
                self._check_frozen_keys(self.read_recipe(), recipe)
            self.write_recipe(recipe)
            yield

    def describe_frozen_key_change(self, stored_recipe: Recipe, requested_recipe: Recipe) -> str | None:
        """Describe the first setting that differs although a stored result depends on it, or return None."""
        for phase, top_level_keys in _FROZEN_KEYS_BY_PHASE.items():
            if not self._has_started(phase):
                continue
            stored = _flatten_settings(stored_recipe, top_level_keys)
            requested = _flatten_settings(requested_recipe, top_level_keys)
            for key in sorted((stored.keys() | requested.keys()) - _MUTABLE_KEYS):
                if stored.get(key) != requested.get(key):
                    return f"{key} is {requested.get(key)!r}, but the run used {stored.get(key)!r}"
        return None

    def _has_started(self, phase: Phase) -> bool:
        """Return whether a stored result or checkpoint depends on the settings of `phase`."""
        if phase == "data":
            return self.data_directory.exists() or self._has_started("sft")
        if phase == "sft" or phase == "grpo":
            return self.has_adapter(phase) or self.find_last_checkpoint(phase) is not None
        return phase == "league" and self.get_generation_directory(1).play_log_path.exists()

    def _check_frozen_keys(self, stored_recipe: Recipe, requested_recipe: Recipe) -> None:
        if change := self.describe_frozen_key_change(stored_recipe, requested_recipe):
            raise SpeedRunError(
                f"cannot resume {self.path}: {change}. Resume with `speedrun train {self.recipe_path}`, or choose "
                "another directory with --out."
            )


def _flatten_settings(recipe: Recipe, top_level_keys: tuple[str, ...]) -> dict[str, object]:
    """Return the settings under `top_level_keys`, by their dotted keys."""
    table = msgspec.to_builtins({key: getattr(recipe, key) for key in top_level_keys})
    return dict(_iter_dotted_items(table, prefix=""))


def _iter_dotted_items(table: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _iter_dotted_items(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
