"""Tests the terminal and Markdown renderings of tables."""

import pytest
from markdown_it import MarkdownIt

from actors import evaluate
from replay.report.table import ReportTable
from replay.report.table_format import format_markdown_tables, format_text_tables
from replay.report.tables import build_tables

TABLE = ReportTable(
    key="example",
    title="Example",
    note="A note.",
    text_column_count=1,
    header=["agent", "reward"],
    rows=[["界", "1.00"], ["hermit", "-10.00"]],
    legend={"reward": "A definition."},
)


def test_text_table_aligns_columns_by_display_width_and_ends_with_legend():
    assert list(format_text_tables([TABLE])) == [
        "Example",
        "A note.",
        "",
        "  agent   reward",
        "  界        1.00",
        "  hermit  -10.00",
        "",
        "  reward: A definition.",
    ]


def test_markdown_table_right_aligns_numbers_and_ends_with_legend():
    assert list(format_markdown_tables([TABLE])) == [
        "## Example",
        "",
        "A note.",
        "",
        "| agent | reward |",
        "| --- | ---: |",
        "| `界` | 1.00 |",
        "| hermit | -10.00 |",
        "",
        "- `reward`: A definition.",
    ]


@pytest.mark.parametrize("name", ["<img src=x> | *a* [b](http://c) `d` @e \x1b[2J\nf", "`", "a\\|b", "www.example.com"])
def test_agent_name_with_markup_or_control_characters_is_rendered_literally(log_path, name):
    assessment = evaluate({name: "hermit"}, pools="easy", episodes=2, regret=0, log=log_path)
    tables = build_tables(assessment, include_slices=False)
    assert not any(character in line for line in format_text_tables(tables) for character in "\x1b\n")

    tokens = MarkdownIt("commonmark").enable("table").parse("\n".join(format_markdown_tables(tables)))
    cells = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "td_open"]
    escaped_name = name.replace("\x1b", "\\x1b").replace("\n", "\\n")
    assert [(child.type, child.content) for child in cells[0].children] == [("code_inline", escaped_name)]
    assert cells[1].content == "easy"
