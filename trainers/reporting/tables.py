"""Builds the tables that present the results of a training run."""

from replay.evaluation.schema import Assessment
from replay.report.table import ReportTable, format_number
from replay.report.tables import build_ratings_table, build_tables
from trainers.reporting.metrics import HeadAccuracy, LeagueMetrics, StageMetrics


def build_stage_table(stages: list[StageMetrics]) -> ReportTable:
    """Return the table of GRPO's training reward by stage."""
    rows = [
        [
            stage.pool,
            str(stage.steps),
            format_number(stage.first_half),
            format_number(stage.second_half),
            format_number(stage.no_variance, ".0%"),
        ]
        for stage in stages
    ]
    return ReportTable(
        key="grpo",
        title="GRPO stages",
        note="Mean reward of the sampled completions in each half of a stage. The training states change from step "
        "to step, so judge progress by the validation regret.",
        text_column_count=1,
        header=["pool", "steps", "reward, first half", "reward, second half", "zero-variance groups"],
        rows=rows,
        legend={"zero-variance groups": "The fraction of prompts whose completions all had the same reward."},
    )


def build_league_tables(league: LeagueMetrics) -> list[ReportTable]:
    """Return the table of each generation's opponents, and the ratings table if a tournament was played."""
    rows = [
        [
            str(generation.number),
            member,
            format_number(probability, ".0%"),
            format_number(generation.scores.get(member), "+.2f"),
        ]
        for generation in league.generations
        for member, probability in generation.chances.items()
    ]
    opponent_table = ReportTable(
        key="league",
        title="League",
        note="The opponents against which the latest adapter played, to collect each generation's training episodes.",
        text_column_count=2,
        header=["generation", "opponent", "probability", "score"],
        rows=rows,
        legend={
            "probability": "The probability with which this opponent was sampled for a seat.",
            "score": "The adapter's mean episode reward against this opponent, minus the hermit baseline's.",
        },
    )
    return [opponent_table, build_ratings_table(league.ratings)] if league.ratings else [opponent_table]


def build_evaluation_tables(assessment: Assessment, head_accuracy: list[HeadAccuracy]) -> list[ReportTable]:
    """Return the tables of the final evaluation, with the opponent head's accuracy if it was measured."""
    tables = list(build_tables(assessment, include_slices=False, include_high_regret=False))
    if head_accuracy:
        tables.append(_build_head_accuracy_table(head_accuracy))
    return tables


def _build_head_accuracy_table(head_accuracy: list[HeadAccuracy]) -> ReportTable:
    rows = [
        [f"{row.first_step}-{row.last_step}", str(row.guesses), f"{row.head:.0%}", f"{row.planner:.0%}"]
        for row in head_accuracy
    ]
    return ReportTable(
        key="opponent-head",
        title="Opponent head",
        note="How often the most probable kind of another seat was its true kind, in states that the adapter played.",
        text_column_count=1,
        header=["game steps", "predictions", "head accuracy", "planner accuracy"],
        rows=rows,
        legend={"planner accuracy": "The accuracy of the planner's Bayesian belief in the same states."},
    )
