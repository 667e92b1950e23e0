"""Renders `ReportTable`s as terminal text or as Markdown.

Names in a table come from users, so neither format lets them act as control sequences or markup.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len

from replay.report.table import ReportTable
from speedrun.infra.terminal import escape_control_characters

_PROSE_WIDTH = 120
_INDENT = "  "
_COLUMN_SEPARATOR = "  "
_MARKUP_FREE_PATTERN = re.compile(r"[A-Za-z0-9 ,()'#%-]*")


def format_text_tables(tables: Iterable[ReportTable]) -> Iterator[str]:
    """Yield the terminal lines of `tables`: for each, the title, the note, the aligned rows and the legend."""
    for index, table in enumerate(tables):
        if index:
            yield ""
        yield table.title
        yield from textwrap.wrap(table.note, _PROSE_WIDTH, break_on_hyphens=False)
        yield ""
        yield from _align_rows(table)
        if table.legend:
            yield ""
        for term, definition in table.legend.items():
            yield from textwrap.wrap(
                f"{term}: {definition}",
                _PROSE_WIDTH,
                initial_indent=_INDENT,
                subsequent_indent=2 * _INDENT,
                break_on_hyphens=False,
            )


def format_markdown_tables(tables: Iterable[ReportTable]) -> Iterator[str]:
    """Yield the Markdown lines of `tables`: for each, a heading, the note, the table and the legend as a list."""
    for index, table in enumerate(tables):
        if index:
            yield ""
        yield from (f"## {table.title}", "", table.note, "")
        text_count = table.text_column_count
        yield _format_markdown_row(table.header)
        yield _format_markdown_row(["---" if column < text_count else "---:" for column in range(len(table.header))])
        for row in table.rows:
            yield _format_markdown_row([*map(_escape_markdown, row[:text_count]), *row[text_count:]])
        if table.legend:
            yield ""
        for term, definition in table.legend.items():
            yield f"- `{term}`: {definition}"


def _align_rows(table: ReportTable) -> Iterator[str]:
    """Yield the header and the rows, padded by display width: text to the left and numbers to the right."""
    rows = [[escape_control_characters(cell) for cell in row] for row in [table.header, *table.rows]]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padded_cells = []
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            padded_cells.append(cell + padding if column < table.text_column_count else padding + cell)
        yield _INDENT + _COLUMN_SEPARATOR.join(padded_cells)


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _escape_markdown(text: str) -> str:
    """Return `text` as a table cell, in a code span if it could be read as markup, a link or a mention."""
    text = escape_control_characters(text)
    if _MARKUP_FREE_PATTERN.fullmatch(text):
        return text
    max_backtick_count = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (max_backtick_count + 1)
    padding = " " if max_backtick_count else ""
    return fence + padding + text.replace("|", "\\|") + padding + fence
