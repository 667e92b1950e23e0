"""Determines from a phase's metrics whether the model writes valid actions. This module does not import PyTorch."""

from statistics import fmean

from trainers.config.recipe import Recipe
from trainers.reporting.metrics import SAMPLE_VALIDITY, VALIDATION_VALIDITY, StepMetrics, get_series, read_metrics
from trainers.run_directory import TRAINING_PHASES, RunDirectory, TrainingPhase

# A collapse is a fall from the first fraction to the second. A model that never reached the first is still learning.
_MIN_ESTABLISHED_VALIDITY = 0.5
_MAX_COLLAPSED_VALIDITY = 0.1
# Sample validity is averaged over this many steps, because one step may have as few as two completions.
_WINDOW_STEPS = 5


def _compute_recent_mean(values: list[float]) -> float | None:
    return fmean(values[-_WINDOW_STEPS:]) if values else None


def _has_collapsed(validity: float | None) -> bool:
    return validity is not None and validity <= _MAX_COLLAPSED_VALIDITY


class CollapseDetector:
    """Detects that a model has stopped writing valid actions, in constant time per step."""

    def __init__(self, recipe: Recipe, phase: TrainingPhase) -> None:
        self._recipe = recipe
        self._phase = phase
        self._step_count = 0
        self._sample_validities: list[float] = []
        self._truncation_rates: list[float] = []
        self._peak_sample_validity = 0.0
        self._peak_validation_validity = 0.0
        # This is None unless the last step was a checkpoint.
        self._validation_validity: float | None = None

    def add_step(self, step: StepMetrics) -> None:
        """Record the metrics of the next optimizer step."""
        self._step_count += 1
        self._sample_validities += get_series([step], SAMPLE_VALIDITY)
        self._truncation_rates += get_series([step], "completions/clipped_ratio")
        self._validation_validity = step.get(VALIDATION_VALIDITY)
        sample_validity = _compute_recent_mean(self._sample_validities)
        self._peak_sample_validity = max(self._peak_sample_validity, sample_validity or 0)
        self._peak_validation_validity = max(self._peak_validation_validity, self._validation_validity or 0)

    def describe_collapse(self) -> str | None:
        """Return the error message if validity has collapsed at the last recorded step, and otherwise None."""
        sample_validity = _compute_recent_mean(self._sample_validities)
        # Greedy completions are valid at least as often as sampled ones, so the samples' peak also counts for them.
        greedy_peak = max(self._peak_validation_validity, self._peak_sample_validity)
        for subject, validity, peak in (
            (f"the completions sampled in the last {_WINDOW_STEPS} steps", sample_validity, self._peak_sample_validity),
            ("the validation completions", self._validation_validity, greedy_peak),
        ):
            if peak >= _MIN_ESTABLISHED_VALIDITY and _has_collapsed(validity):
                return (
                    f"{self._phase.upper()} stopped at step {self._step_count} without saving an adapter, because "
                    f"validity collapsed: {validity:.0%} of {subject} are valid actions, down from {peak:.0%}. "
                    f"{self._describe_correction()}, and train again with another --out."
                )
        return None

    def _describe_correction(self) -> str:
        recipe, phase = self._recipe, self._phase
        correction = f"Lower {phase}.learning_rate (it is {getattr(recipe, phase).learning_rate:g})"
        if phase == "grpo" and recipe.grpo.samples_completions:
            correction += f" or raise grpo.beta (it is {recipe.grpo.beta:g})"
        if (_compute_recent_mean(self._truncation_rates) or 0) > 0.5:
            return f"Most completions are truncated at max_tokens = {recipe.max_tokens}. {correction}"
        return correction


def describe_invalid_adapter(recipe: Recipe, directory: RunDirectory) -> str | None:
    """Return an error message if at most 10% of the completions of the run's latest finished adapter are valid.

    Returns:
        The message, or None if the adapter is usable or its validity was not measured.
    """
    phases = [(directory, phase) for phase in TRAINING_PHASES]
    if recipe.league.generations:
        phases.append((directory.get_generation_directory(recipe.league.generations), "grpo"))
    for phase_directory, phase in reversed(phases):
        steps = read_metrics(phase_directory, phase) if phase_directory.has_adapter(phase) else []
        if not steps:  # The phase is unfinished, or it has only copied the previous phase's adapter.
            continue
        validation_validities = get_series(steps, VALIDATION_VALIDITY)
        for subject, validity in (
            ("last sampled completions", _compute_recent_mean(get_series(steps, SAMPLE_VALIDITY))),
            ("validation completions", validation_validities[-1] if validation_validities else None),
        ):
            if _has_collapsed(validity):
                return (
                    f"the adapter {phase_directory.get_adapter_path(phase)} is unusable: {validity:.0%} of its "
                    f"{subject} are valid actions. Raise data.examples (it is {recipe.data.examples}) or max_tokens "
                    f"(it is {recipe.max_tokens}), or lower the learning rates, and train again with another --out."
                )
        break
    return None
