"""Compares the compiled interaction counts, as an assessment reports them, with counts from the exported rows."""

import itertools
from collections import defaultdict
from statistics import fmean

import pytest
from pytest import approx

from actors import evaluate, simulate
from replay import assess, verify
from replay.report.tables import build_tables
from tests.support.logs import read_rows


def read_steps(log_path):
    """Return the exported rows, grouped into one list for each episode and step."""
    rows_by_step = defaultdict(list)
    for row in read_rows(log_path):
        rows_by_step[row["episode"], row["step"]].append(row)
    return list(rows_by_step.values())


def is_interacting(row, other_row):
    """Return whether two different seats are at the same shared location."""
    is_shared = row["location"] in ("office", "social")
    return is_shared and other_row is not row and other_row["location"] == row["location"]


def is_exploited_by(row, other_row):
    return is_interacting(row, other_row) and (row["strategy"], other_row["strategy"]) == ("cooperate", "defect")


@pytest.mark.slow
def test_evaluation_reports_held_out_pool_separately_and_counts_exploitation(log_path):
    assessment = evaluate(
        ["friendly", "heuristic"], pools="easy,hard,heldout", episodes=200, seed=1, regret=0, log=log_path
    )
    easy, hard, held_out, overall = assessment.results[:4]
    assert held_out.held_out
    assert held_out.vs_heuristic
    assert overall.mean == approx((easy.mean + hard.mean) / 2)
    tables = build_tables(assessment, include_slices=False)
    pools_by_table = {table.key: {row[1] for row in table.rows} for table in tables}
    assert pools_by_table["scores"] == {"easy", "hard", "overall"}
    assert pools_by_table["held-out"] == {"heldout"}

    encounters = {(row.agent, row.kind): row for row in assessment.encounters}
    assert encounters["friendly", "ConArtist"].stung_again > 2 * encounters["heuristic", "ConArtist"].stung_again
    expected_count = 0
    for agent_row, *opponent_rows in read_steps(log_path):
        if agent_row["agent"] == "friendly":
            expected_count += sum(is_exploited_by(agent_row, row) for row in opponent_rows if row["agent"] == "Liar")
    liar_encounter = encounters["friendly", "Liar"]
    assert liar_encounter.stings * liar_encounter.times == approx(expected_count)


def test_society_run_verifies_and_its_trends_match_the_exported_rows(log_path):
    simulate(scenario="Society", episodes=4, seed=1, log=log_path)
    assert verify(log_path).runs[0].steps == 400
    trends = assess(log_path, regret=0).trends
    assert len(trends) == 20
    trend = trends[2]
    assert (trend.first_step, trend.last_step) == (11, 15)

    cooperated = []
    cooperated_after_cooperation = []
    cooperated_after_defection = []
    punished = []
    for previous_rows, rows in itertools.pairwise(read_steps(log_path)):
        if not trend.first_step <= rows[0]["step"] <= trend.last_step:
            continue
        for previous_row, row in zip(previous_rows, rows, strict=True):
            is_cooperating = row["strategy"] == "cooperate"
            cooperated.append(is_cooperating)
            met_rows = [other for other in previous_rows if is_interacting(previous_row, other)]
            if any(other["strategy"] == "defect" for other in met_rows):
                cooperated_after_defection.append(is_cooperating)
            elif met_rows:
                cooperated_after_cooperation.append(is_cooperating)
            defector_rows = [rows[other["seat"]] for other in met_rows if is_exploited_by(previous_row, other)]
            if defector_rows:
                punished.append(not is_cooperating and any(is_interacting(row, other) for other in defector_rows))
    assert trend.cooperation == approx(fmean(cooperated))
    assert trend.reciprocity == approx(fmean(cooperated_after_cooperation) - fmean(cooperated_after_defection))
    assert trend.punishment == approx(fmean(punished))
