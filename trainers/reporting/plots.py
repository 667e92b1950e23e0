"""Draws the training curves of a run as one image."""

import math

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from numpy.typing import NDArray

from speedrun.constants import REWARD_COMPONENTS
from speedrun.infra.atomic_write import write_path_atomically
from speedrun.infra.terminal import escape_control_characters
from trainers.config.recipe import Recipe
from trainers.reporting.metrics import (
    ACTION_REGRET,
    SAMPLE_VALIDITY,
    VALIDATION_REGRET,
    StageMetrics,
    StepMetrics,
    read_metrics,
    summarize_stages,
)
from trainers.run_directory import RunDirectory

_STYLE = {"text.parse_math": False, "font.size": 9, "axes.titlelocation": "left", "legend.frameon": False}
# Each panel has a title and, by metric key, the legend label of each curve.
_GRPO_PANELS = {
    "GRPO: mean reward of the model's completions": {"reward": "reward"},
    "GRPO: regret in the training states": {ACTION_REGRET: "regret"},
    "GRPO: components of the immediate reward": {f"components/{name}": name for name in REWARD_COMPONENTS},
    "GRPO: validity and zero-variance groups": {
        SAMPLE_VALIDITY: "fraction of completions that are valid",
        "frac_reward_zero_std": "fraction of groups with equal rewards",
    },
    "GRPO: KL divergence from the SFT adapter": {"kl": "KL divergence"},
    "GRPO: gradient norm": {"grad_norm": "gradient norm"},
    "GRPO: mean completion length in LLM tokens": {"completions/mean_length": "length"},
}
# The window of a moving mean grows by one step for each of this many steps.
_STEPS_PER_WINDOW_STEP = 15
_MAX_COLUMN_COUNT = 3


def draw_curves(recipe: Recipe, directory: RunDirectory) -> None:
    """Write `curves.png` from the metrics that the run has recorded. GRPO's panels appear once it has started."""
    sft_steps = read_metrics(directory, "sft")
    grpo_steps = read_metrics(directory, "grpo")
    # Sampled steps and all-action steps record different metrics.
    recorded_keys = {key for step in grpo_steps for key in step}
    grpo_panel_labels = {title: labels for title, labels in _GRPO_PANELS.items() if recorded_keys & labels.keys()}
    with style.context(["default", _STYLE]), write_path_atomically(directory.curves_path) as temporary_path:
        panel_count = 3 + len(grpo_panel_labels) if grpo_steps else 2
        column_count = min(panel_count, _MAX_COLUMN_COUNT)
        row_count = math.ceil(panel_count / column_count)
        figure = Figure(figsize=(13, 3 * row_count), layout="constrained")
        loss_panel, regret_panel, *grpo_panels = (
            figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
        )
        _plot_sft_loss(loss_panel, sft_steps)
        _plot_validation_regret(regret_panel, sft_steps, grpo_steps)
        if grpo_steps:
            _plot_grpo(grpo_panels, grpo_panel_labels, grpo_steps, list(summarize_stages(recipe, grpo_steps)))
        figure.savefig(temporary_path, format="png", dpi=90)


def _extract_points(steps: list[StepMetrics], key: str) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the step numbers at which the metric `key` has a value, and those values."""
    measured_steps = [step for step in steps if step.get(key) is not None]
    step_numbers = np.array([step["step"] for step in measured_steps], dtype=np.float64)
    return step_numbers, np.array([step[key] for step in measured_steps], dtype=np.float64)


def _plot_metrics(panel: Axes, title: str, steps: list[StepMetrics], labels_by_key: dict[str, str]) -> None:
    """Plot each metric as faint points with a centered moving mean."""
    panel.set(title=title, xlabel="optimizer step")
    for key, label in labels_by_key.items():
        step_numbers, values = _extract_points(steps, key)
        if len(values):
            window = np.ones(1 + len(values) // _STEPS_PER_WINDOW_STEP)
            moving_means = np.convolve(values, window, "same") / np.convolve(np.ones_like(values), window, "same")
            (line,) = panel.plot(step_numbers, moving_means, label=label)
            panel.plot(step_numbers, values, ".", color=line.get_color(), markersize=2, alpha=0.3)
    if len(labels_by_key) > 1:
        panel.legend(ncols=2 if len(labels_by_key) > 2 else 1, fontsize=7)


def _plot_sft_loss(panel: Axes, steps: list[StepMetrics]) -> None:
    _plot_metrics(panel, "SFT: loss", steps, {"loss": "loss"})
    panel.set_yscale("log")
    panel.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    lowest_loss, highest_loss = panel.get_ylim()
    if highest_loss < 10 * lowest_loss:  # The range may contain no power of ten, and so no major tick.
        panel.set_yscale("linear")


def _plot_validation_regret(panel: Axes, sft_steps: list[StepMetrics], grpo_steps: list[StepMetrics]) -> None:
    panel.set(title="Validation regret per decision (lower is better)", xlabel="optimizer step (SFT, then GRPO)")
    for label, steps, step_offset in (("SFT", sft_steps, 0), ("GRPO", grpo_steps, len(sft_steps))):
        step_numbers, regrets = _extract_points(steps, VALIDATION_REGRET)
        panel.plot(step_numbers + step_offset, regrets, "o-", markersize=4, label=label)
    panel.legend()


def _plot_grpo(
    panels: list[Axes], labels_by_title: dict[str, dict[str, str]], steps: list[StepMetrics], stages: list[StageMetrics]
) -> None:
    stage_panel, *metric_panels = panels
    _plot_stage_rewards(stage_panel, stages)
    for panel, (title, labels_by_key) in zip(metric_panels, labels_by_title.items(), strict=True):
        _plot_metrics(panel, title, steps, labels_by_key)
        for stage in stages[1:]:
            panel.axvline(stage.first_step - 0.5, color="gray", linewidth=0.5)


def _plot_stage_rewards(panel: Axes, stages: list[StageMetrics]) -> None:
    positions = np.arange(len(stages))
    # The conversion to float turns None into NaN, which draws no bar.
    first_half_means = np.array([stage.first_half for stage in stages], dtype=float)
    second_half_means = np.array([stage.second_half for stage in stages], dtype=float)
    panel.bar(positions - 0.2, first_half_means, width=0.4, label="first half")
    panel.bar(positions + 0.2, second_half_means, width=0.4, label="second half")
    panel.set_xticks(positions, [escape_control_characters(stage.pool) for stage in stages])
    panel.set(title="GRPO: mean reward in each half of a stage", xlabel="opponent pool of the stage")
    panel.margins(y=0.2)
    panel.legend(ncols=2, loc="upper center")
