"""Defines `ReportTable`, and how its cells show a number."""

from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, Protocol

from replay.stats.intervals import Interval

MISSING_VALUE = "-"


class ReportTable(NamedTuple):
    """A table of formatted cells that is independent of the output format.

    Attributes:
        key: A stable lowercase identifier. It is the HTML ID of the table's section and selects its chart.
        title: The heading.
        note: The sentences between the heading and the table.
        text_column_count: The number of leading columns that hold text. They are left-aligned and escaped, because
            names come from users. The other columns hold numbers that SpeedRun formatted.
        header: The column headers.
        rows: The cells, by row and column.
        legend: The definitions that follow the table, by column header or symbol.
    """

    key: str
    title: str
    note: str
    text_column_count: int
    header: list[str]
    rows: list[list[str]]
    legend: Mapping[str, str] = MappingProxyType({})


def format_number(value: float | None, number_format: str = ".2f") -> str:
    """Return `value` in `number_format` without a negative zero, or `MISSING_VALUE` for None."""
    return MISSING_VALUE if value is None else format(value, number_format.replace(".", "z."))


def format_percentage_interval(rate: Interval | None) -> str:
    """Return `mean ± margin` in percent, with the larger margin if a bound was clipped, or `MISSING_VALUE` for None."""
    if rate is None or rate.ci_low is None or rate.ci_high is None:
        return format_number(rate.mean if rate else None, ".1%")
    return f"{100 * rate.mean:z.1f} ± {max(rate.ci_high - rate.mean, rate.mean - rate.ci_low):.1%}"


class _AgentRow(Protocol):
    @property
    def agent(self) -> str: ...


def select_first_rows[Row: _AgentRow](rows: Iterable[Row], max_per_agent: int) -> list[Row]:
    """Return the first `max_per_agent` rows of each agent, in input order."""
    counts_by_agent: Counter[str] = Counter()
    selected = []
    for row in rows:
        counts_by_agent[row.agent] += 1
        if counts_by_agent[row.agent] <= max_per_agent:
            selected.append(row)
    return selected
