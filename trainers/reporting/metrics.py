"""Reads the per-step metrics of a run, and defines the results that `summary.json` stores."""

from collections.abc import Iterable, Iterator
from statistics import fmean

import msgspec
from msgspec import Struct

from replay.evaluation.schema import Rating
from trainers.config.recipe import Recipe
from trainers.run_directory import RunDirectory, TrainingPhase

# The metrics of one optimizer step, by key.
type StepMetrics = dict[str, float | None]

# The fraction of valid actions among all completions that a GRPO step samples. In an all-action step, it is the
# model's probability of the replies and reply prefixes that are scored.
SAMPLE_VALIDITY = "samples/valid"
# The value of the best action minus that of the model's greedy choice, in the states of an all-action step.
ACTION_REGRET = "actions/regret"
# The fraction of valid actions among the greedy completions in the validation states.
VALIDATION_VALIDITY = "validation/valid"
# The mean regret of the greedy completions in the validation states.
VALIDATION_REGRET = "validation/regret"


class StageMetrics(Struct, frozen=True):
    """The results of one GRPO stage. A mean over no steps is None.

    Attributes:
        pool: The stage's opponent pool.
        first_step: The stage's first optimizer step, counted from 1 over all stages.
        steps: The number of steps that the stage has completed.
        first_half: The mean reward in the first half of those steps.
        second_half: The mean reward in the second half of those steps.
        no_variance: The fraction of the groups trained on whose completions all had the same reward.
    """

    pool: str
    first_step: int
    steps: int
    first_half: float | None
    second_half: float | None
    no_variance: float | None


class HeadAccuracy(Struct, frozen=True):
    """The accuracy of the opponent head in a range of game steps.

    Attributes:
        first_step: The first game step of the range.
        last_step: The last game step of the range.
        guesses: The number of predictions, one per sampled state and other seat.
        head: The fraction of predictions in which the head's most probable kind was correct.
        planner: The same fraction for the planner's belief in the same states.
    """

    first_step: int
    last_step: int
    guesses: int
    head: float
    planner: float


class GenerationMetrics(Struct, frozen=True):
    """The results of one league generation.

    Attributes:
        number: The generation, counted from 1.
        chances: The probability with which each member of the population was sampled for a seat.
        scores: For each member that played, the learner's mean return in those episodes minus the hermit's.
        steps: The number of GRPO steps that the generation has completed.
    """

    number: int
    chances: dict[str, float]
    scores: dict[str, float]
    steps: int


class LeagueMetrics(Struct, frozen=True):
    """The results of a league.

    Attributes:
        generations: The results of each generation, in order.
        ratings: The ratings from the final tournament, or an empty list if it was skipped.
    """

    generations: list[GenerationMetrics]
    ratings: list[Rating]


def read_metrics(directory: RunDirectory, phase: TrainingPhase) -> list[StepMetrics]:
    """Return the metrics of each completed step of `phase`. A line that was truncated by a kill is omitted."""
    path = directory.get_metrics_path(phase)
    if not path.exists():
        return []
    complete_lines, _, _ = path.read_bytes().rpartition(b"\n")
    return msgspec.json.Decoder(StepMetrics).decode_lines(complete_lines)


def get_series(steps: Iterable[StepMetrics], key: str) -> list[float]:
    """Return the values of the metric `key`, omitting the steps that have none."""
    return [value for step in steps if (value := step.get(key)) is not None]


def summarize_stages(recipe: Recipe, grpo_steps: list[StepMetrics]) -> Iterator[StageMetrics]:
    """Yield the results of each stage that has completed at least one step."""
    stage_start = 0
    for stage in recipe.grpo.stages:
        steps = grpo_steps[stage_start : stage_start + stage.steps]
        if steps:
            midpoint = len(steps) // 2
            yield StageMetrics(
                pool=stage.pool,
                first_step=stage_start + 1,
                steps=len(steps),
                first_half=_compute_mean(steps[:midpoint], "reward"),
                second_half=_compute_mean(steps[midpoint:], "reward"),
                no_variance=_compute_mean(steps, "frac_reward_zero_std"),
            )
        stage_start += stage.steps


def _compute_mean(steps: list[StepMetrics], key: str) -> float | None:
    values = get_series(steps, key)
    return fmean(values) if values else None
