"""Tests that the tables of an assessment have stable keys and explain their contents."""

import pytest

from actors import evaluate
from replay.report.tables import build_tables


def evaluate_to_tables(log_path, pools):
    assessment = evaluate(
        ["hermit", "random"],
        pools=pools,
        without="note",
        episodes=2,
        regret=2,
        scenario={"steps": 4},
        seed=1,
        log=log_path,
    )
    return {table.key: table for table in build_tables(assessment, include_slices=True)}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return evaluate_to_tables(tmp_path_factory.mktemp("tables") / "log.db", "easy,heldout")


def test_table_keys_are_distinct_and_in_display_order(tables):
    assert list(tables) == [
        "scores",
        "held-out",
        "encounters",
        "comparisons",
        "ablations",
        "components",
        "behavior",
        "trends",
        "slices",
        "high-regret",
    ]


def test_table_with_intervals_names_confidence_level_in_note(tables):
    tables_with_intervals = [table for table in tables.values() if "±" in str(table.rows)]
    assert len(tables_with_intervals) == 8
    assert all("95% interval" in table.note for table in tables_with_intervals)


def test_legend_defines_approximation_marker_exactly_where_it_appears(tables):
    assert "~" in tables["held-out"].legend
    for table in tables.values():
        assert ("~" in table.legend) == ("~" in str(table.rows)), table.key


def test_score_columns_are_defined_by_first_score_table(tables, log_path):
    assert "regret" in tables["scores"].legend
    assert "regret" not in tables["held-out"].legend
    assert "regret" in evaluate_to_tables(log_path, "heldout")["held-out"].legend
