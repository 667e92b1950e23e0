"""Defines the commands that read a log, and the output flags of `eval` and `tournament`.

Cyclopts derives each command's flags from its parameter names, and its help from its docstring.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import asdict

from replay.counterfactual.regret import action_values, episode_regrets
from replay.evaluation.schema import DEFAULT_REGRET_DECISIONS, Assessment
from replay.playback import verification
from replay.report.episode_text import EPISODE_LEGEND, format_episode
from replay.report.html_report import DEFAULT_REPLAY_LIMIT, DEFAULT_SAMPLE_EPISODES, write_report
from replay.report.table_format import format_markdown_tables, format_text_tables
from replay.report.tables import (
    build_action_value_tables,
    build_episode_regret_table,
    build_tables,
    build_turn_regret_table,
    list_warnings,
)
from replay.tabular import file_export
from replay.tabular.step_table import read_episode
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import print_result, progress_bar
from speedrun.infra.validation import validate_integer


def verify(log: Path, /, *, json: bool = False) -> None:
    """Replay a log, and check that it reproduces every logged result.

    On any difference, name the first event that differs and exit with a nonzero status.

    Args:
        log: A log file, or a directory of log files.
        json: Print the result as one JSON object.
    """
    with progress_bar("verifying") as progress:
        result = verification.verify(log, progress=progress)
    lines = [line for summary in result.runs for line in summary.lines()]
    lines.append(f"ok: {result.events:,} events and {result.episodes:,} finished episodes replay exactly")
    if result.runs_without_end:
        lines.append(f"runs with no end (killed, or still running): {result.runs_without_end}")
    if result.abandoned_episodes:
        lines.append(f"abandoned episodes, scored as forfeits: {result.abandoned_episodes:,}")
    if unscored_count := result.unfinished_episodes - result.abandoned_episodes:
        lines.append(f"unfinished episodes, excluded from all results: {unscored_count:,}")
    print_result(result, lines, json)


def show(log: Path, /, *, episode: int = 0, run: int | None = None, prompts: bool = False, json: bool = False) -> None:
    """Print one episode, step by step.

    Args:
        log: A log file, or a directory of log files.
        episode: The episode's index among the log's finished episodes, starting at 0.
        run: The index of a run. With it, --episode is an index in that run, which may be unfinished.
        prompts: Also print the prompt of each model's reply. The messages that repeat its previous prompt are omitted.
        json: Print the result as one JSON object.
    """
    record = read_episode(log, episode, run, prompts=prompts)
    print_result(record, [*format_episode(record), "", *EPISODE_LEGEND], json)


def export(
    log: Path,
    /,
    *,
    out: Path,
    table: file_export.LogTableName = "steps",
    prompts: bool = False,
    usage: bool = False,
    json: bool = False,
) -> None:
    """Write one row for each seat and step of every finished episode.

    Args:
        log: A log file, or a directory of log files.
        out: The output path, which must end in .jsonl or .parquet.
        table: Write episodes for one row per seat and episode, or runs for one row per seat and run.
        prompts: Add the exact prompt of each model's reply to the steps.
        usage: Add each reply's LLM token counts, latency, cost, finish reason and reasoning to the steps.
        json: Print the result as one JSON object.
    """
    with progress_bar("exporting") as progress:
        row_count = file_export.export(log, out, table=table, prompts=prompts, usage=usage, progress=progress)
    print_result({"rows": row_count, "out": str(out)}, [f"wrote {row_count:,} rows to {out}"], json)


def regret(
    log: Path,
    /,
    *,
    episode: int = 0,
    step: int | None = None,
    seat: int = 0,
    run: int | None = None,
    top: int = 10,
    json: bool = False,
) -> None:
    """Print the regret of each decision in an episode: the expected reward lost against the planner's action.

    Args:
        log: A log file, or a directory of log files.
        episode: The episode's index among the log's finished episodes, starting at 0.
        step: Evaluate only this step, counted from 1, and also print the planner's belief and the action values.
        seat: The seat whose decisions are evaluated.
        run: The index of a run. With it, --episode is an index in that run.
        top: The number of actions to list with --step. The JSON output has all actions.
        json: Print the result as one JSON object.
    """
    validate_integer("top", top, 1, math.inf)
    decisions = episode_regrets(log, episode, step=step, seat=seat, run=run)
    result = {"decisions": decisions}
    tables = [build_episode_regret_table(decisions, episode, run)]
    if any(decision.turns for decision in decisions):
        tables.append(build_turn_regret_table(decisions))
    if step is not None:
        value_report = action_values(log, episode, step, seat=seat, run=run)
        result |= asdict(value_report)
        tables += build_action_value_tables(value_report, top)
    print_result(result, format_text_tables(tables), json)


def report(
    *logs: Path,
    out: Path = Path("report.html"),
    episode: list[int] | None = None,
    sample: int = DEFAULT_SAMPLE_EPISODES,
    regret: int = DEFAULT_REGRET_DECISIONS,
    replay_limit: int = DEFAULT_REPLAY_LIMIT,
    scorer: list[str] | None = None,
    json: bool = False,
) -> None:
    """Write one HTML file with charts, tables, the highest-regret decisions and an episode viewer.

    Args:
        logs: Log files, or directories of log files.
        out: The output path, which must end in .html.
        episode: An episode to include in the viewer, by its index among the finished episodes. May be repeated.
        sample: The maximum number of further episodes in the viewer. They are those with the highest-regret
            decisions, and each agent's median, worst, best and random episodes.
        regret: The number of decisions to sample per agent and pool to estimate regret. 0 skips regret.
        replay_limit: The approximate number of episodes to replay. The mean reward and the regret always cover all
            episodes.
        scorer: Your function from an episode's rows to a number, written file.py:name. May be repeated.
        json: Print the report's metrics as one JSON object.
    """
    if not logs:
        raise SpeedRunError("name a log to report on, as in: speedrun report eval.db")
    with progress_bar("percent of the metrics computed") as progress:
        assessment = write_report(
            logs,
            out,
            episodes=episode or (),
            sample=sample,
            regret=regret,
            replay_limit=replay_limit,
            scorers=scorer or (),
            progress=progress,
        )
    print_result(assessment, [f"wrote {out}"], json)


@Parameter(name="*", group="Output")
@dataclass(kw_only=True)
class OutputFlags:
    """The flags that select how an assessment is printed."""

    json: Annotated[bool, Parameter(help="Print all metrics as one JSON object.")] = False
    markdown: Annotated[bool, Parameter(help="Print the tables as Markdown.")] = False
    slices: Annotated[
        bool, Parameter(help="Also print cooperation over time, and the results by context, card and lock-out.")
    ] = False

    def __post_init__(self) -> None:
        if self.json and self.markdown:
            raise SpeedRunError("pass either --json or --markdown, not both")

    def print_assessment(self, assessment: Assessment) -> None:
        """Print `assessment` as JSON, or as tables followed by its warnings."""
        format_tables = format_markdown_tables if self.markdown else format_text_tables
        lines = list(format_tables(build_tables(assessment, include_slices=self.slices)))
        for warning in list_warnings(assessment):
            lines += ["", warning]
        print_result(assessment, lines, self.json)
