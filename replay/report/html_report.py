"""Writes the HTML report: one file with charts, tables and an episode viewer, which works offline."""

import base64
import hashlib
import operator
import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from replay.evaluation.assessor import assess_runs
from replay.evaluation.external.scorers import Scorers
from replay.evaluation.grouping import iter_evaluated_seats
from replay.evaluation.schema import DEFAULT_REGRET_DECISIONS, Assessment, HighRegretDecision
from replay.log.abandonment import classify_unfinished_batches
from replay.log.agent_names import build_short_names
from replay.log.reader import LogPaths, Run, open_runs
from replay.report.table import select_first_rows
from replay.report.tables import build_high_regret_table, build_tables, list_warnings
from replay.report.viewer_data import (
    ViewerEpisode,
    find_requested_episodes,
    select_viewer_episodes,
    serialize_viewer_episodes,
)
from replay.tabular.file_export import write_output_atomically
from speedrun.errors import SpeedRunError
from speedrun.infra.terminal import ProgressCallback, escape_control_characters
from speedrun.infra.validation import require_extra, validate_integer

DEFAULT_SAMPLE_EPISODES = 24
DEFAULT_REPLAY_LIMIT = 50_000
_MAX_SAMPLE_EPISODES = 1000
# The agents share these rows equally, but each gets at least one.
_HIGH_REGRET_ROW_COUNT = 12


def write_report(
    logs: LogPaths,
    out: str | os.PathLike[str],
    *,
    episodes: Sequence[int] = (),
    sample: int = DEFAULT_SAMPLE_EPISODES,
    regret: int = DEFAULT_REGRET_DECISIONS,
    replay_limit: int | None = DEFAULT_REPLAY_LIMIT,
    scorers: Scorers = (),
    progress: ProgressCallback | None = None,
) -> Assessment:
    """Assess logs, and write the results as one HTML file with charts, tables and an episode viewer.

    The file contains no seed, key or absolute path, but its viewer shows the seats' hidden motives and replies.

    Args:
        logs: A log file, a directory of log files, or a sequence of these.
        out: The output path, which must end in `.html` or `.htm`. An existing file is replaced only on success.
        episodes: The episodes to include in the viewer, numbered as in the export.
        sample: The maximum number of further episodes in the viewer, up to 1,000: those with the highest-regret
            decisions, and then each agent's median, worst, best and random episodes.
        regret: The number of decisions to sample per agent and pool to estimate regret. 0 skips regret, in the
            viewer too.
        replay_limit: The approximate number of episodes to replay, taken from the start of each run, or None for
            all. The mean reward and the regret always cover all episodes.
        scorers: Functions from an episode's rows to a number, as `assess` takes them.
        progress: A function that is called with the percentage done and 100.

    Returns:
        The assessment that the report shows.

    Raises:
        LogError: A log cannot be read or replayed, has no finished episode, or lacks one of `episodes`.
        SpeedRunError: An argument is invalid, `out` cannot be written, or the `report` extra is not installed.
    """
    require_extra("report", "a report", "matplotlib", "jinja2")
    validate_integer("sample", sample, 0, _MAX_SAMPLE_EPISODES)
    output_path = Path(out).expanduser().absolute()
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise SpeedRunError(f"out must end in .html, but is {output_path}")
    episode_numbers = [operator.index(number) for number in episodes]
    with (
        open_runs(logs) as runs,
        write_output_atomically(output_path, [run.file.path for run in runs]) as temporary_path,
    ):
        evaluated_seats = list(iter_evaluated_seats(runs, classify_unfinished_batches(runs).abandoning_seats))
        # This rejects an unknown episode number before the slow assessment.
        requested_episodes = find_requested_episodes(evaluated_seats, episode_numbers)
        assessment = assess_runs(runs, regret, replay_limit, progress, scorers)
        decisions = _select_high_regret_decisions(assessment)
        viewer_episodes = select_viewer_episodes(evaluated_seats, requested_episodes, decisions, int(sample))
        page = _render_page(runs, assessment, decisions, viewer_episodes, with_regret=regret > 0)
        temporary_path.write_text(page, "utf-8")
    return assessment


def _select_high_regret_decisions(assessment: Assessment) -> list[HighRegretDecision]:
    """Return the decisions that the report lists, by descending regret."""
    agent_count = len({row.agent for row in assessment.costliest})
    max_per_agent = max(_HIGH_REGRET_ROW_COUNT // max(agent_count, 1), 1)
    return sorted(select_first_rows(assessment.costliest, max_per_agent), key=lambda row: -row.decision.regret)


def _list_viewer_links(
    decisions: Sequence[HighRegretDecision], viewer_episodes: Sequence[ViewerEpisode]
) -> list[tuple[int, int] | None]:
    """Return each decision's index in `viewer_episodes` and its step, or None if the viewer lacks its episode."""
    indices = {episode.key: index for index, episode in enumerate(viewer_episodes)}
    links = []
    for row in decisions:
        index = indices.get((row.decision.episode, row.decision.seat))
        links.append(None if index is None else (index, row.decision.step))
    return links


def _render_page(
    runs: Sequence[Run],
    assessment: Assessment,
    decisions: Sequence[HighRegretDecision],
    viewer_episodes: Sequence[ViewerEpisode],
    *,
    with_regret: bool,
) -> str:
    # Jinja and Matplotlib come with the optional `report` extra.
    import jinja2

    from replay.report.charts import render_charts

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["escape_control_characters"] = escape_control_characters
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    script = _read_resource("viewer.js")
    short_names = build_short_names(run.header for run in runs)
    return environment.from_string(_read_resource("page.html")).render(
        log_names=list(dict.fromkeys(run.file.path.name for run in runs)),
        episode_count=sum(run.finished_episode_count for run in runs),
        warnings=list_warnings(assessment),
        tables=build_tables(assessment, include_slices=True, include_high_regret=False),
        charts=render_charts(assessment),
        high_regret_table=build_high_regret_table(decisions),
        viewer_links=_list_viewer_links(decisions, viewer_episodes),
        viewer_episodes=serialize_viewer_episodes(viewer_episodes, decisions, short_names, with_regret=with_regret),
        style=_read_resource("page.css"),
        script=script,
        # The page's Content Security Policy allows only the script with this hash.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _read_resource(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")
