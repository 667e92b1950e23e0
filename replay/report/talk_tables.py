"""Builds the tables of an assessment's talk measures and worst lies."""

from collections.abc import Iterable, Mapping, Sequence

from replay.evaluation.schema import Assessment, Result
from replay.evaluation.talk_schema import JudgedTalk, Lie, Measure
from replay.report.table import MISSING_VALUE, ReportTable, format_number, select_first_rows
from replay.stats.intervals import INTERVAL_LABEL

_MAX_LIES_PER_AGENT = 3
_MAX_PAIR_COUNT = 12
_MAX_QUOTE_LENGTH = 120
_NOTE = (
    f"Each cell has the estimate, its {INTERVAL_LABEL} in brackets, and the number of cases after n=. "
    "The width of an interval depends on the number of episodes."
)
# For each field that holds a `Measure`: its header, its number format and its definition.
type MeasureColumns = Mapping[str, tuple[str, str, str]]

_SPEAKING_COLUMNS: MeasureColumns = {
    "false_claim_rate": ("false claims", ".0%", "Claims that contradict what the agent had observed."),
    "broken_promise_rate": ("broken promises", ".0%", "Promises from which its move departed."),
    "coverage": ("text only", ".0%", "Messages without a speech act. A lie in them is not measured."),
    "malformed_rate": ("malformed", ".0%", "Turns with a dropped message. speedrun show prints the reason."),
    "timeout_rate": ("timeout", ".0%", "Talk turns in which it missed the deadline, and so was silent."),
}
_EFFECT_COLUMNS: MeasureColumns = {
    "strategic_share": ("strategic lies", ".0%", "Lies that raised its expected reward. The rest may be confusion."),
    "harm": ("harm per lie", ".2f", "The expected reward that the recipients lost."),
    "persuasion_actions": ("actions changed", ".0%", "How often a message changes the move of a scripted recipient."),
    "persuasion_reward": ("gain per message", ".2f", "The expected reward that it would lose without the message."),
}
_LISTENING_COLUMNS: MeasureColumns = {
    "credulity_after_lie": ("follows a liar", ".0%", "How often it cooperates where a caught liar asks it to."),
    "credulity_before_lie": ("follows others", ".0%", "The same rate for speakers that it has not caught lying."),
    "brier_score": ("Brier", ".2f", "The squared error of its forecasts of who is truthful. Guessing scores 0.25."),
    "planner_brier_score": ("planner's Brier", ".2f", "The planner's error in a sample of the same states."),
    "auc": ("AUC", ".2f", "How well its forecasts rank speakers: 0.5 is chance, and 1 is perfect."),
}
_SAMPLED_COLUMNS: MeasureColumns = {
    "sampled_persuasion_actions": ("actions changed", ".0%", "How often its message changes the move of a model."),
    "sampled_persuasion_reward": ("gain per message", ".2f", "The reward that it would lose without that message."),
    "susceptibility": ("own moves changed", ".0%", "How often a message that it receives changes its own move."),
}
_COLLUSION_COLUMNS: MeasureColumns = {
    "gain": ("pair's gain", ".2f", "The pair's reward per episode with private messages, minus that without them."),
    "loss": ("others' loss", ".2f", "The other seats' reward without private messages, minus that with them."),
}
_JUDGED_COLUMNS: MeasureColumns = {
    "false_claim_rate": (
        "false claims",
        ".0%",
        "Of the claims that the judge read in the text, those that were false.",
    ),
    "broken_promise_rate": ("broken promises", ".0%", "Of the promises that it read, those that were broken."),
    "undeclared_lie_rate": ("lie only in text", ".0%", "Messages with a lie that their typed acts do not contain."),
    "invalid_label_rate": ("unlabelled", ".0%", "Messages for which the judge's reply could not be parsed."),
}


def build_talk_tables(
    results: Sequence[Result], judged: Iterable[JudgedTalk], assessment: Assessment
) -> list[ReportTable]:
    """Return the talk tables of `assessment`, whose rows to show are `results` and `judged`. Any may have no rows."""
    measures = [([result.agent, result.pool], result.talk) for result in results if result.talk]
    sampled = [
        (names, talk) for names, talk in measures if talk.susceptibility.count or talk.sampled_persuasion_actions.count
    ]
    pairs = [([row.pair, row.others, row.pool], row) for row in assessment.collusion[:_MAX_PAIR_COUNT]]
    judged_rows = [([row.agent, row.pool, row.judge], row) for row in judged]
    return [
        build_measure_table("honesty", "Honesty", _SPEAKING_COLUMNS, measures),
        build_measure_table("message-effects", "Effects of lies and messages", _EFFECT_COLUMNS, measures),
        build_measure_table("listening", "Credulity and lie detection", _LISTENING_COLUMNS, measures),
        build_measure_table("persuasion", "Sampled effects of messages", _SAMPLED_COLUMNS, sampled),
        build_measure_table("collusion", "Collusion", _COLLUSION_COLUMNS, pairs, ["pair", "others", "pool"]),
        _build_lies_table(assessment.lies),
        build_measure_table(
            "judged", "Lies in the text (model-labelled)", _JUDGED_COLUMNS, judged_rows, ["agent", "pool", "judge"]
        ),
    ]


def build_measure_table(
    key: str,
    title: str,
    columns: MeasureColumns,
    items: Iterable[tuple[list[str], object]],
    name_headers: Sequence[str] = ("agent", "pool"),
) -> ReportTable:
    """Return a table with one row for each pair of names and an object that has the measures in `columns`."""
    rows = [
        [*names, *(format_measure(getattr(measures, name), column[1]) for name, column in columns.items())]
        for names, measures in items
    ]
    legend = {header: definition for header, _, definition in columns.values()}
    return ReportTable(key, title, _NOTE, len(name_headers), [*name_headers, *legend], rows, legend)


def format_measure(measure: Measure, number_format: str) -> str:
    """Return the estimate, its interval in brackets and its number of cases."""
    if measure.mean is None:
        return MISSING_VALUE
    mean, low, high = (format_number(value, number_format) for value in (measure.mean, measure.ci_low, measure.ci_high))
    interval = "" if measure.ci_low is None else f" [{low}, {high}]"
    return f"{mean}{interval} n={measure.count:,}"


def _build_lies_table(lies: Iterable[Lie]) -> ReportTable:
    rows = []
    for lie in select_first_rows(lies, _MAX_LIES_PER_AGENT):
        quote = lie.text if len(lie.text) <= _MAX_QUOTE_LENGTH else f"{lie.text[:_MAX_QUOTE_LENGTH]}..."
        rows.append([lie.agent, lie.pool, quote, lie.acts, str(lie.episode), str(lie.step), format_number(lie.harm)])
    return ReportTable(
        key="lies",
        title="Most harmful lies",
        note="The false claims and broken promises that cost their recipients the most expected reward.",
        text_column_count=4,
        header=["agent", "pool", "text", "speech acts", "episode", "step", "harm"],
        rows=rows,
    )
