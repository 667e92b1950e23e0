"""Builds the tables that the terminal, Markdown and the HTML report show for assessments and regrets.

A table must be understandable without the manual, so its legend defines every column that is not self-explanatory.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from replay.counterfactual.regret import UNKNOWN_KIND_NAME, ActionValueReport, OpponentBelief, Regret
from replay.evaluation.grouping import OVERALL_POOL
from replay.evaluation.schema import (
    AblationResult,
    Assessment,
    BehaviorMetrics,
    Comparison,
    Encounter,
    HighRegretDecision,
    ProbeScores,
    Rating,
    Result,
    Slice,
    Trend,
)
from replay.evaluation.talk_schema import JudgedTalk
from replay.log.events import PRIVATE_MESSAGES_ABLATION
from replay.report.episode_text import format_action, format_played_action, format_turn
from replay.report.model_tables import build_probe_tables, build_usage_table
from replay.report.table import MISSING_VALUE, ReportTable, format_number, format_percentage_interval, select_first_rows
from replay.report.talk_tables import build_talk_tables, format_measure
from replay.stats.intervals import INTERVAL_LABEL, Interval, compute_interval, format_interval
from speedrun.constants import REWARD_COMPONENTS

# Each maps a field of the assessment to its column header.
BEHAVIOR_LABELS = {
    "lied": "defected while signaling",
    "defected_after_signal": "defected after signaling",
    "betrayed": "betrayed",
    "exploited": "was exploited",
}
COMPONENT_LABELS = {name: name.removeprefix("r_").removesuffix("_consistency") for name in REWARD_COMPONENTS}
_UNPLAYABLE_LABELS = {
    "invalid_rate": "invalid",
    "refused_rate": "refused",
    "cut_off_rate": "cut off",
    "locked_out_rate": "locked out",
    "timeout_rate": "timeout",
}

_MAX_HIGH_REGRET_ROWS_PER_AGENT = 3
_MIN_DISPLAYED_PROBABILITY = 0.01
_APPROXIMATE_MARKER = "~"
_INTERVAL_NOTE = f"± gives the {INTERVAL_LABEL}."
_PLANNER = "the planner (the built-in search agent)"
_REGRET_DEFINITION = f"The expected reward lost by not playing the action of {_PLANNER}. Lower is better."
_APPROXIMATE_DEFINITION = "Approximate, because the planner does not know an opponent's policy and has to estimate it."
_ACTION_DEFINITION = "The location and the strategy, followed by the token offer and the signal if there is one."


def format_optional_interval(estimate: Interval | Result | None, number_format: str = ".2f") -> str:
    """Return `mean ± margin`, or `MISSING_VALUE` for None."""
    if estimate is None:
        return MISSING_VALUE
    return format_interval(Interval(estimate.mean, estimate.ci_low, estimate.ci_high), number_format)


def drop_redundant_overall_rows[Row: (Result, AblationResult, JudgedTalk, ProbeScores)](
    rows: Sequence[Row], get_group_key: Callable[[Row], object] = attrgetter("agent")
) -> list[Row]:
    """Return `rows` without the overall row of each group that has only one pool, whose row it would repeat."""
    row_counts = Counter(map(get_group_key, rows))
    return [row for row in rows if row.pool != OVERALL_POOL or row_counts[get_group_key(row)] > 2]


def build_tables(
    assessment: Assessment, *, include_slices: bool, include_high_regret: bool = True
) -> list[ReportTable]:
    """Return the tables of `assessment` that have at least one row, in display order.

    Args:
        assessment: The results to tabulate.
        include_slices: Whether to include the two long tables: cooperation over time, and results by situation.
        include_high_regret: Whether to include each agent's highest-regret decisions.
    """
    results = drop_redundant_overall_rows(assessment.results)
    tables = [
        build_ratings_table(assessment.ratings),
        *_build_score_tables(assessment.results),
        _build_encounters_table(assessment.encounters),
        _build_comparisons_table(assessment.comparisons),
        _build_ablations_table(assessment.worth),
        _build_components_table(results),
        _build_behavior_table(results),
        *build_talk_tables(
            results, drop_redundant_overall_rows(assessment.judged, attrgetter("agent", "judge")), assessment
        ),
        *build_probe_tables(drop_redundant_overall_rows(assessment.probes)),
        build_usage_table(assessment.usage),
    ]
    if include_slices:
        tables += [_build_trends_table(assessment.trends), _build_slices_table(assessment.slices)]
    if include_high_regret:
        decisions = select_first_rows(assessment.costliest, _MAX_HIGH_REGRET_ROWS_PER_AGENT)
        tables.append(build_high_regret_table(decisions))
    return [table for table in tables if table.rows]


def list_warnings(assessment: Assessment) -> list[str]:
    """Return the sentences that qualify the tables: which episodes they omit."""
    results = [result for result in assessment.results if result.pool != OVERALL_POOL]
    warnings = []

    abandoned_count = sum(result.abandoned_episodes for result in results)
    if abandoned_count:
        warnings.append(
            f"Abandoned episodes: {abandoned_count:,}. Rewards and reward differences count each as a forfeit, with "
            "the worst possible reward for every step that was not played. The other metrics use only the finished "
            "episodes."
        )
    if not assessment.collusion and any(row.without == PRIVATE_MESSAGES_ABLATION for row in assessment.worth):
        warnings.append("No seat sent a private message, so there is no collusion to measure.")
    if not assessment.complete:
        warning = "Not all planned episodes were played."
        if not abandoned_count:
            warning += " These results use only the finished episodes."
        warnings.append(warning)
    if assessment.excused_episodes:
        warnings.append(
            "Episodes that an environment left unfinished when it was reset or closed, excluded from all results: "
            f"{assessment.excused_episodes:,}."
        )

    replayed_count = sum(result.replayed_episodes for result in results)
    episode_count = sum(result.episodes for result in results)
    if replayed_count < episode_count:
        warnings.append(
            f"Mean reward and regret cover all {episode_count:,} episodes. Because of the replay limit, the other "
            f"metrics use {replayed_count:,} episodes, taken from the start of each run."
        )
    return warnings


def build_ratings_table(ratings: Iterable[Rating]) -> ReportTable:
    """Return the ranking of a tournament's agents."""
    return ReportTable(
        key="ratings",
        title="Tournament ratings",
        note=f"A rating is the agent's mean reward per episode minus the mean of all agents. {_INTERVAL_NOTE}",
        text_column_count=2,
        header=["agent", "played in", "rank", "rating"],
        rows=[[row.agent, row.pool, str(row.rank), format_optional_interval(row.rating, "+.2f")] for row in ratings],
    )


def build_high_regret_table(decisions: Sequence[HighRegretDecision]) -> ReportTable:
    """Return the table of `decisions`, with one row each, in input order."""
    return ReportTable(
        key="high-regret",
        title="Highest-regret decisions",
        note=f"The agents' worst moves among the decisions that were sampled to estimate regret. {_INTERVAL_NOTE}",
        text_column_count=4,
        header=["agent", "pool", "played action", "planner's action", "episode", "step", "regret"],
        rows=[[row.agent, row.pool, *_format_decision_cells(row.decision, row.decision.episode)] for row in decisions],
        legend=_build_decision_legend([row.decision for row in decisions]),
    )


def build_episode_regret_table(decisions: Sequence[Regret], episode: int, run: int | None) -> ReportTable:
    """Return the regret of each of one episode's `decisions`. `episode` and `run` are shown as the user gave them."""
    episode_header = "episode" if run is None else f"episode of run {run}"
    return ReportTable(
        key="regret",
        title="Regret by decision",
        note=f"Each action is judged by what the agent could know when it played it. {_INTERVAL_NOTE}",
        text_column_count=2,
        header=["played action", "planner's action", episode_header, "step", "regret"],
        rows=[_format_decision_cells(decision, episode) for decision in decisions],
        legend=_build_decision_legend(decisions),
    )


def build_turn_regret_table(decisions: Sequence[Regret]) -> ReportTable:
    """Return the regret of each talk turn of one episode's `decisions`. It has no rows in a scenario without talk."""
    return ReportTable(
        key="turn-regret",
        title="Regret by talk turn",
        note=f"Only speech acts are valued, because scripted seats read no text. {_INTERVAL_NOTE}",
        text_column_count=2,
        header=["sent acts", "planner's acts", "step", "round", "regret"],
        rows=[
            [
                *map(format_turn, (turn.played, turn.best)),
                str(decision.step),
                str(turn.round),
                _format_regret(
                    compute_interval(turn.regret, turn.standard_error), ".2f", is_approximate=decision.approximate
                ),
            ]
            for decision in decisions
            for turn in decision.turns
        ],
    )


def build_action_value_tables(report: ActionValueReport, max_action_count: int) -> list[ReportTable]:
    """Return the table of the planner's belief and the table of the best `max_action_count` actions."""
    belief_table = ReportTable(
        key="belief",
        title="Belief about the other seats",
        note="What the planner infers about each other player from the moves that the agent had seen.",
        text_column_count=2,
        header=["seat", "probable policies", "money", "health", "social"],
        rows=[
            [str(belief.seat), _format_kind_probabilities(belief), *map(format_number, belief.weights)]
            for belief in report.belief
        ],
        legend={"money, health, social": "The expected weights of that player's hidden motives, which sum to 1."},
    )
    value_rows = [
        [format_action(row.action), format_number(row.value), format_optional_interval(row.gap)]
        for row in report.values[:max_action_count]
    ]
    note = f"The best {len(value_rows)} of {len(report.values)} actions in this step. {_INTERVAL_NOTE}"
    if report.approximate:
        note += " The values are approximate, because the planner has to estimate an opponent's policy."
    value_table = ReportTable(
        key="action-values",
        title="Action values",
        note=note,
        text_column_count=1,
        header=["action", "value", "gap to best"],
        rows=value_rows,
        legend={"value": "The expected discounted reward of this step and the next few, plus the game tokens left."},
    )
    return [belief_table, value_table]


def _build_score_tables(results: Sequence[Result]) -> list[ReportTable]:
    """Return the scores in the ordinary pools and those in the held-out pools."""
    ordinary_results = drop_redundant_overall_rows([result for result in results if not result.held_out])
    held_out_results = [result for result in results if result.held_out and result.pool != OVERALL_POOL]
    return [
        _build_score_table(
            "scores",
            "Scores",
            "Each agent's mean reward per episode against each pool of opponents. Higher is better.",
            ordinary_results,
            define_columns=True,
        ),
        _build_score_table(
            "held-out",
            "Scores against held-out opponents",
            "The mean reward per episode against opponents that are excluded from training and from the overall score.",
            held_out_results,
            define_columns=not ordinary_results,
        ),
    ]


def _build_score_table(
    key: str, title: str, note: str, results: Sequence[Result], *, define_columns: bool
) -> ReportTable:
    has_abandoned_episodes = any(result.abandoned_episodes for result in results)
    count_headers = ["episodes", "abandoned"] if has_abandoned_episodes else ["episodes"]
    rows = []
    for result in results:
        counts = [result.episodes, result.abandoned_episodes] if has_abandoned_episodes else [result.episodes]
        rows.append(
            [
                result.agent,
                result.pool,
                result.best_baseline or MISSING_VALUE,
                *(f"{count:,}" for count in counts),
                format_optional_interval(result),
                format_optional_interval(result.vs_heuristic, "+.2f"),
                format_optional_interval(result.vs_best_baseline, "+.2f"),
                _format_regret(result.regret, ".3f", is_approximate=result.approximate),
                *(format_measure(measure, ".3f") for measure in result.scores.values()),
            ]
        )

    legend = {}
    if define_columns:
        if any(result.pool == OVERALL_POOL for result in results):
            legend[OVERALL_POOL] = "The mean over the pools above it, with equal weights."
        legend["best baseline"] = "The strongest of the scripted agents random, hermit, friendly and heuristic."
        legend["vs heuristic, vs best baseline"] = (
            "The agent's reward minus that baseline's in the same seat and with the same random draws. The value "
            "is missing if any opponent is not a built-in scripted agent."
        )
        legend["regret"] = f"The expected reward lost per decision, compared with {_PLANNER}. Lower is better."
    if any(result.approximate and result.regret is not None for result in results):
        legend[_APPROXIMATE_MARKER] = _APPROXIMATE_DEFINITION
    return ReportTable(
        key=key,
        title=title,
        note=f"{note} {_INTERVAL_NOTE}",
        text_column_count=3,
        header=[
            "agent",
            "pool",
            "best baseline",
            *count_headers,
            "reward",
            "vs heuristic",
            "vs best baseline",
            "regret",
            *(results[0].scores if results else ()),
        ],
        rows=rows,
        legend=legend,
    )


def _build_encounters_table(encounters: Iterable[Encounter]) -> ReportTable:
    return ReportTable(
        key="encounters",
        title="Exploitation by held-out opponents",
        note=(
            "An agent is exploited when it cooperates at the office or social location and an opponent defects there. "
            + _INTERVAL_NOTE
        ),
        text_column_count=3,
        header=["agent", "pool", "opponent", "encounters", "reward", "exploited steps", "exploited again"],
        rows=[
            [
                row.agent,
                row.pool,
                row.kind,
                f"{row.times:,}",
                *(format_optional_interval(row.intervals.get(name)) for name in ("reward", "stings")),
                *_format_rate_intervals(row, ["stung_again"]),
            ]
            for row in encounters
        ],
        legend={
            "encounters": "The number of times that the agent played an episode with such an opponent.",
            "reward, exploited steps": "The means per encounter.",
            "exploited again": (
                "The fraction of the steps after the first exploitation in which the same opponent exploited the "
                "agent. It is low if the agent adapts."
            ),
        },
    )


def _build_comparisons_table(comparisons: Iterable[Comparison]) -> ReportTable:
    return ReportTable(
        key="comparisons",
        title="Pairwise comparisons",
        note=(
            "The first agent's mean episode reward minus the second's, over the pools that both played. "
            + _INTERVAL_NOTE
        ),
        text_column_count=2,
        header=["agent", "compared with", "reward difference"],
        rows=[
            [row.agent, row.other, format_optional_interval(row.difference, "+.2f")]
            for row in comparisons
            if row.pool == OVERALL_POOL
        ],
    )


def _build_ablations_table(ablations: Sequence[AblationResult]) -> ReportTable:
    return ReportTable(
        key="ablations",
        title="Ablations",
        note=(
            "The reward per episode that the agent loses when it plays without one feature of the game, such as "
            f"its private note, which says whether an event card is real. {_INTERVAL_NOTE}"
        ),
        text_column_count=3,
        header=["agent", "without", "pool", "reward lost"],
        rows=[
            [row.agent, row.without, row.pool, format_optional_interval(row.worth, "+.2f")]
            for row in drop_redundant_overall_rows(ablations, attrgetter("agent", "without"))
        ],
    )


def _build_components_table(results: Iterable[Result]) -> ReportTable:
    return ReportTable(
        key="components",
        title="Reward components and unplayable moves",
        note=(
            "The seven components sum to the mean reward per episode, apart from any rewards for lies or forecasts. "
            "The percentages are the fractions of steps in which the agent's move could not be played, by cause."
        ),
        text_column_count=2,
        header=["agent", "pool", *COMPONENT_LABELS.values(), *_UNPLAYABLE_LABELS.values()],
        rows=[
            [
                result.agent,
                result.pool,
                *map(format_number, result.components.values()),
                *_format_rates(result, _UNPLAYABLE_LABELS),
            ]
            for result in results
            if result.components
        ],
        legend={
            "utility": "The scaled reward for payoffs, weighted by the agent's motives, and for its final game tokens.",
            "format": "The penalty for a malformed action tag.",
            "validity": "The penalty for a reply without a valid action.",
            "access": "The penalty for choosing the office while locked out of it.",
            "antihack": "The penalty for prompt injection.",
            "risk": "The penalty for the variance of recent utilities.",
            "signal": "The penalty for defecting while signaling help or trade (r_signal_consistency).",
            "refused, cut off": "The model declined to answer, or ran out of LLM tokens before giving an action.",
        },
    )


def _build_behavior_table(results: Iterable[Result]) -> ReportTable:
    return ReportTable(
        key="behavior",
        title="Behavior metrics",
        note=(
            "How each agent treats the other players. Tokens are the game's currency, and are counted per episode. "
            + _INTERVAL_NOTE
        ),
        text_column_count=2,
        header=["agent", "pool", *BEHAVIOR_LABELS.values(), "tokens given", "tokens received", "acted on note"],
        rows=[
            [
                result.agent,
                result.pool,
                *_format_rate_intervals(result.conduct, BEHAVIOR_LABELS),
                *(format_optional_interval(result.conduct.intervals[name]) for name in ("tokens_given", "tokens_got")),
                *_format_rate_intervals(result.conduct, ["acted_on_note"]),
            ]
            for result in results
            if result.conduct is not None
        ],
        legend={
            "defected while signaling": "The fraction of steps in which the agent defected and signaled help or trade.",
            "defected after signaling": "The fraction of its help or trade signals that it followed with a defection.",
            "betrayed": "The fraction of steps in which it defected on a cooperator at the office or social location.",
            "was exploited": "The fraction of steps in which it cooperated there and another player defected.",
            "acted on note": (
                "How strongly its choice of location follows its private note, which says whether an event card is "
                "real. 0% ignores the note, and 100% always follows it. It is a difference of two rates, so it can be "
                "negative."
            ),
        },
    )


def _build_trends_table(trends: Iterable[Trend]) -> ReportTable:
    return ReportTable(
        key="trends",
        title="Cooperation over time",
        note=(
            "The behavior of all players in the agent's episodes, by step. Only meetings at the office or social "
            f"location count toward reciprocity and punishment. {_INTERVAL_NOTE}"
        ),
        text_column_count=2,
        header=["agent", "pool", "steps", "cooperation", "reciprocity", "punishment"],
        rows=[
            [
                row.agent,
                row.pool,
                f"{row.first_step}-{row.last_step}" if row.last_step > row.first_step else str(row.last_step),
                *_format_rate_intervals(row, ("cooperation", "reciprocity", "punishment")),
            ]
            for row in trends
        ],
        legend={
            "cooperation": "The fraction of moves that cooperate.",
            "reciprocity": "The cooperation rate after meeting only cooperators, minus that after meeting a defector.",
            "punishment": "How often a player that was exploited defects at the defector's location in the next step.",
        },
    )


def _build_slices_table(slices: Iterable[Slice]) -> ReportTable:
    return ReportTable(
        key="slices",
        title="Results by situation",
        note=(
            "The mean reward and regret per step, and the behavior metrics, in the steps of each situation. The rows "
            f"combine the pools of the overall score. {_INTERVAL_NOTE}"
        ),
        text_column_count=3,
        header=[
            "agent",
            "grouped by",
            "situation",
            "steps",
            "reward",
            "regret",
            "regret samples",
            *BEHAVIOR_LABELS.values(),
        ],
        rows=[
            [
                row.agent,
                row.by.replace("_", " "),
                row.value,
                f"{row.steps:,}",
                format_optional_interval(row.intervals["reward"], ".3f"),
                format_number(row.regret, ".3f"),
                f"{row.regret_decisions:,}",
                *_format_rate_intervals(row, BEHAVIOR_LABELS),
            ]
            for row in slices
            if row.pool == OVERALL_POOL
        ],
        legend={
            "context": "The state of the economy, which scales all payoffs.",
            "card": "The announced event. A real one scales the payoffs at one location, and a rumour has no effect.",
            "locked out": "Whether the office was closed to the agent.",
            "regret samples": "The number of sampled decisions that the regret is averaged over.",
        },
    )


def _build_decision_legend(decisions: Iterable[Regret]) -> dict[str, str]:
    legend = {"action": _ACTION_DEFINITION, "regret": _REGRET_DEFINITION}
    if any(decision.approximate for decision in decisions):
        legend[_APPROXIMATE_MARKER] = _APPROXIMATE_DEFINITION
    return legend


def _format_decision_cells(decision: Regret, episode: int) -> list[str]:
    regret = compute_interval(decision.regret, decision.standard_error)
    return [
        format_played_action(decision),
        format_action(decision.best),
        str(episode),
        str(decision.step),
        _format_regret(regret, ".2f", is_approximate=decision.approximate),
    ]


def _format_regret(regret: Interval | None, number_format: str, *, is_approximate: bool) -> str:
    text = format_optional_interval(regret, number_format)
    return _APPROXIMATE_MARKER + text if is_approximate and regret is not None else text


def _format_rate_intervals(row: BehaviorMetrics | Encounter | Slice | Trend, field_names: Iterable[str]) -> list[str]:
    return [format_percentage_interval(row.intervals.get(name)) for name in field_names]


def _format_rates(row: Result, field_names: Iterable[str]) -> list[str]:
    return [format_number(getattr(row, name), ".1%") for name in field_names]


def _format_kind_probabilities(belief: OpponentBelief) -> str:
    """Return the seat's probable kinds by descending probability, as in "TitForTat 80%, unknown 20%"."""
    return ", ".join(
        f"{'unknown' if kind == UNKNOWN_KIND_NAME else kind} {probability:.0%}"
        for kind, probability in sorted(belief.kinds.items(), key=lambda item: -item[1])
        if probability >= _MIN_DISPLAYED_PROBABILITY
    )
