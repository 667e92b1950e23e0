"""Draws the charts of the HTML report with Matplotlib, as inline SVG."""

import io
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from replay.evaluation.grouping import OVERALL_POOL
from replay.evaluation.schema import Assessment, Result, Trend
from replay.report.tables import BEHAVIOR_LABELS, COMPONENT_LABELS, drop_redundant_overall_rows
from replay.stats.intervals import INTERVAL_LABEL, Interval
from speedrun.infra.terminal import escape_control_characters

# Further agents and pools appear only in the tables.
_MAX_AGENTS = 24
_MAX_POOLS = 12
_MAX_NAME_LENGTH = 36
_NAME_PREFIX_LENGTH = 12  # A longer name keeps this many of its first characters.
_FIGURE_WIDTH_INCHES = 11
_BAR_HEIGHT = 0.6
_TEXT_COLOR = "#1f2933"
_MUTED_COLOR = "#7b8794"
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#6b5b95", "#8c8c00")
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "speedrun",
    "text.parse_math": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.edgecolor": _MUTED_COLOR,
    "axes.labelcolor": _MUTED_COLOR,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "x",
    "grid.color": "#e4e7eb",
    "ytick.major.size": 0,
    "legend.frameon": False,
    **dict.fromkeys(("text.color", "xtick.color", "ytick.color"), _TEXT_COLOR),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "axes.spines.left"), False),
}
_BEHAVIOR_PANEL_TITLES = {
    **BEHAVIOR_LABELS,
    "tokens_given": "tokens given per episode",
    "tokens_got": "tokens received per episode",
    "acted_on_note": "acted on note",
}
_TREND_FIELDS = ("cooperation", "reciprocity", "punishment")


class _IntervalPoint(NamedTuple):
    """One error bar. `heuristic_mean` is the reference value that is marked beside it, if there is one."""

    pool: str
    agent: str
    estimate: Interval | Result
    heuristic_mean: float | None = None


def render_charts(assessment: Assessment) -> dict[str, str]:
    """Return the SVG markup of each chart, by the key of the `ReportTable` that it illustrates."""
    overall_results = [row for row in assessment.results if row.pool == OVERALL_POOL and row.replayed_episodes]
    overall_results = overall_results[:_MAX_AGENTS]
    score_points = [
        _IntervalPoint(row.pool, row.agent, row, row.mean - row.vs_heuristic.mean if row.vs_heuristic else None)
        for row in drop_redundant_overall_rows(assessment.results)
    ]
    rating_points = [_IntervalPoint(row.pool, row.agent, row.rating) for row in assessment.ratings]
    # The user's own Matplotlib style could enable LaTeX, which would then be run on the agents' names.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text with its own fonts.
        figures = {"scores": _draw_intervals(score_points, "reward per episode")}
        if overall_results:
            figures["components"] = _draw_components(overall_results)
            figures["behavior"] = _draw_behavior(overall_results)
            figures["trends"] = _draw_trends(assessment.trends)
        if rating_points:
            figures["ratings"] = _draw_intervals(rating_points, "reward per episode, minus the mean of all agents")
        return {key: _render_svg(figure) for key, figure in figures.items()}


def _draw_intervals(points: Sequence[_IntervalPoint], axis_label: str) -> Figure:
    """Draw one panel per pool, starting with the overall one, and one error bar per agent."""
    agents = list(dict.fromkeys(point.agent for point in points))[:_MAX_AGENTS]
    all_pools = dict.fromkeys(point.pool for point in points)
    pools = sorted(all_pools, key=lambda pool: pool != OVERALL_POOL)[:_MAX_POOLS]
    figure, panels = _create_panels(pools, agents, axis_label=axis_label, share_scale=True)
    colors = _list_colors(len(agents))
    heuristic_markers = []
    for pool, agent, estimate, heuristic_mean in points:
        if pool not in pools or agent not in agents:
            continue
        panel = panels[pools.index(pool)]
        row = agents.index(agent)
        if heuristic_mean is not None:
            label = "the heuristic baseline, with the same random draws"
            heuristic_markers = panel.plot(heuristic_mean, row, "|", color=_TEXT_COLOR, markersize=13, label=label)
        margin = None if estimate.ci_high is None else estimate.ci_high - estimate.mean
        panel.errorbar(estimate.mean, row, xerr=margin, fmt="o", color=colors[row], markersize=5, linewidth=2)
    interval_marker = Line2D(
        [], [], color=_MUTED_COLOR, marker="o", markersize=5, linewidth=2, label=f"mean and {INTERVAL_LABEL}"
    )
    figure.legend(handles=[interval_marker, *heuristic_markers], loc="outside lower right", ncols=2)
    return figure


def _draw_components(results: Sequence[Result]) -> Figure:
    """Draw each agent's utility as a bar, and its six penalties as a stacked bar."""
    figure, (utility_panel, penalty_panel) = _create_panels(
        ["utility", "penalties"], [result.agent for result in results], axis_label="reward per episode"
    )
    rows = range(len(results))
    utility_panel.barh(rows, [result.components["r_utility"] for result in results], _BAR_HEIGHT, color=_MUTED_COLOR)
    # A scenario can give a penalty a positive weight, so the bars stack in both directions.
    positive_ends = [0.0] * len(results)
    negative_ends = [0.0] * len(results)
    penalty_names = [name for name in COMPONENT_LABELS if name != "r_utility"]
    for name, color in zip(penalty_names, _PALETTE, strict=False):
        values = [result.components[name] for result in results]
        ends = positive_ends if sum(values) > 0 else negative_ends
        penalty_panel.barh(rows, values, _BAR_HEIGHT, list(ends), color=color, label=COMPONENT_LABELS[name])
        for row, value in enumerate(values):
            ends[row] += value
    figure.legend(loc="outside lower right", ncols=len(penalty_names))
    return figure


def _draw_behavior(results: Sequence[Result]) -> Figure:
    """Draw one panel per behavior metric, and one bar per agent."""
    agents = [result.agent for result in results]
    figure, panels = _create_panels(list(_BEHAVIOR_PANEL_TITLES.values()), agents, max_columns=4)
    for panel, field_name in zip(panels, _BEHAVIOR_PANEL_TITLES, strict=True):
        values = [getattr(result.conduct, field_name) or 0 for result in results]
        panel.barh(range(len(agents)), values, _BAR_HEIGHT, color=_list_colors(len(agents)))
        is_fraction = not field_name.startswith("tokens")
        min_upper_limit = 0.05 if is_fraction else 1
        panel.set_xlim(min(*values, 0), max(1.05 * max(values), min_upper_limit))
        if is_fraction:
            panel.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _draw_trends(trends: Sequence[Trend]) -> Figure:
    """Draw one row of panels per pool, and one line per agent."""
    pools = list(dict.fromkeys(trend.pool for trend in trends))[:_MAX_POOLS]
    agents = list(dict.fromkeys(trend.agent for trend in trends))[: len(_PALETTE)]
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, 1.5 * len(pools) + 0.8), layout="constrained")
    grid = figure.subplots(len(pools), len(_TREND_FIELDS), sharey="col", squeeze=False)
    lines_by_agent = {}
    for pool, panels in zip(pools, grid, strict=True):
        for field_name, panel in zip(_TREND_FIELDS, panels, strict=True):
            panel.set_title(f"{_shorten_name(pool)}: {field_name}")
            panel.yaxis.set_major_formatter(PercentFormatter(1, 0))
            panel.xaxis.set_major_locator(MaxNLocator(5, integer=True))
            panel.grid(axis="y")
            for agent, color in zip(agents, _PALETTE, strict=False):
                periods = [trend for trend in trends if trend.pool == pool and trend.agent == agent]
                steps = [period.last_step for period in periods]
                values = [getattr(period, field_name) for period in periods]
                values = [math.nan if value is None else value for value in values]
                (lines_by_agent[agent],) = panel.plot(steps, values, ".-", color=color, markersize=3)
    for panel in grid[-1]:
        panel.set_xlabel("step")
    labels = [f"with {_shorten_name(agent)}" for agent in lines_by_agent]
    figure.legend(lines_by_agent.values(), labels, loc="outside lower right", ncols=4)
    return figure


def _create_panels(
    titles: Sequence[str],
    agents: Sequence[str],
    *,
    axis_label: str = "",
    share_scale: bool = False,
    max_columns: int = 3,
) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, one per title, whose vertical axis has one row per agent."""
    column_count = min(len(titles), max_columns)
    row_count = math.ceil(len(titles) / column_count)
    panel_height = (0.95 if axis_label else 0.75) + 0.24 * len(agents)
    figure = Figure(figsize=(_FIGURE_WIDTH_INCHES, row_count * panel_height + 0.25), layout="constrained")
    grid = list(figure.subplots(row_count, column_count, sharex=share_scale, sharey=True, squeeze=False).flat)
    panels = grid[: len(titles)]
    for panel, title in zip(panels, titles, strict=True):
        panel.set_title(_shorten_name(title))
        panel.set_xlabel(axis_label)
        panel.tick_params(labelbottom=True)
        panel.locator_params("x", nbins=5)
    panels[0].set_yticks(range(len(agents)), [_shorten_name(agent) for agent in agents])
    panels[0].set_ylim(len(agents) - 0.4, -0.6)
    for unused_panel in grid[len(titles) :]:
        unused_panel.set_visible(False)
    return figure, panels


def _list_colors(count: int) -> list[str]:
    return [_PALETTE[index % len(_PALETTE)] for index in range(count)]


def _shorten_name(name: str) -> str:
    """Escape the control characters of `name`, and replace its middle with an ellipsis if it is too long."""
    name = escape_control_characters(name)
    if len(name) <= _MAX_NAME_LENGTH:
        return name
    suffix_length = _MAX_NAME_LENGTH - _NAME_PREFIX_LENGTH - 1
    return f"{name[:_NAME_PREFIX_LENGTH]}…{name[-suffix_length:]}"


def _render_svg(figure: Figure) -> str:
    """Return the `<svg>` element of `figure`, without the XML prolog or any metadata."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
