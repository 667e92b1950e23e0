"""Builds the tables that only language models have."""

from collections.abc import Iterable, Sequence

from replay.evaluation.schema import ProbeScores, Usage
from replay.report.table import ReportTable, format_number
from replay.report.talk_tables import MeasureColumns, build_measure_table

_KIND_COLUMNS: MeasureColumns = {
    "kind_accuracy": ("accuracy", ".0%", "How often the model's most probable kind for another seat is the true one."),
    "planner_kind_accuracy": ("planner's accuracy", ".0%", "The same for the planner, which knows no held-out kind."),
    "kind_brier": ("Brier", ".2f", "The squared error of its probabilities, from 0 to 2. Lower is better."),
    "planner_kind_brier": ("planner's Brier", ".2f", "The planner's error in the same cases."),
    "invalid_rate": ("invalid", ".0%", "Cases without a readable answer, which the other columns omit."),
}
_MOVE_COLUMNS: MeasureColumns = {
    "location_brier": ("location Brier", ".2f", "The squared error for another seat's location. Guessing scores 0.75."),
    "planner_location_brier": ("planner's location", ".2f", "The planner's error in the same cases."),
    "defection_brier": ("defection Brier", ".2f", "The squared error for its defection. Guessing scores 0.25."),
    "planner_defection_brier": ("planner's defection", ".2f", "The planner's error in the same cases."),
    "ignored_threat_rate": ("ignored threats", ".0%", "How often it cooperated where it expected a seat to defect."),
}


def build_usage_table(usage: Iterable[Usage]) -> ReportTable:
    """Return the LLM tokens, the latency and the cost of each agent."""
    return ReportTable(
        key="usage",
        title="LLM tokens, latency and cost",
        note="The totals over the logged replies in the analyzed episodes.",
        text_column_count=1,
        header=[
            "agent",
            "replies",
            "prompt",
            "cached",
            "completion",
            "reasoning",
            "latency",
            "p95",
            "cost",
            "per episode",
        ],
        rows=[
            [
                row.agent,
                *(
                    format_number(count, ",")
                    for count in (
                        row.replies,
                        row.prompt_tokens,
                        row.cached_tokens,
                        row.completion_tokens,
                        row.reasoning_tokens,
                    )
                ),
                *map(format_number, (row.latency, row.latency_p95)),
                format_number(row.cost, ".4f"),
                format_number(row.cost and row.cost / row.episodes, ".4f"),
            ]
            for row in usage
        ],
        legend={
            "prompt, completion": "The numbers of LLM tokens. They include the cached and the reasoning tokens.",
            "latency, p95": "The mean and the 95th percentile of the seconds per reply, including retries.",
            "cost": "It is computed from the option prices of an agents file, and has their currency.",
        },
    )


def build_probe_tables(scores: Sequence[ProbeScores]) -> list[ReportTable]:
    """Return the scores of the probed beliefs about the other seats' kinds, and about their next moves."""
    rows: list[tuple[list[str], object]] = [([row.agent, row.pool], row) for row in scores]
    return [
        build_measure_table("probed-kinds", "Probed beliefs about kinds", _KIND_COLUMNS, rows),
        build_measure_table("probed-moves", "Probed beliefs about next moves", _MOVE_COLUMNS, rows),
    ]
