"""Tests users' scorers and reward terms."""

import copy
import json

import pytest

from actors import AgentError, evaluate, simulate, tournament
from replay import ReplayReward, data_frame, training_rows
from speedrun import Action, Message, Promise
from trainers.config.loader import load_recipe

SCORER_SOURCE = """
def gym_share(rows):
    own_rows = [row for row in rows if row["evaluated"]]
    return sum(row["location"] == "gym" for row in own_rows) / len(own_rows)

def first_defection(rows):
    return next((row["step"] for row in rows if row["evaluated"] and row["strategy"] == "defect"), None)
"""


def test_scorer_becomes_a_column_with_an_interval(tmp_path, log_path, run_cli):
    (tmp_path / "scores.py").write_text(SCORER_SOURCE)
    flags = ["--scorer", "scores.py:gym_share", "--scorer", "scores.py:first_defection", "--regret", "0"]
    study_flags = ["--agent", "random", "--agent", "hermit", "--pool", "easy", "--episodes", "9", "--log", log_path]
    results = json.loads(run_cli("eval", *study_flags, *flags, "--json").stdout_text)["results"]
    steps = data_frame(log_path).query("agent == 'random'")
    shares = (steps.location == "gym").groupby(steps.episode).mean()
    score = results[0]["scores"]["gym_share"]
    assert (score["mean"], score["count"]) == (pytest.approx(shares.mean()), 9)
    assert score["ci_high"] - score["mean"] == pytest.approx(2.306 * shares.sem(), rel=0.01)
    assert results[-1]["scores"]["first_defection"] == {"mean": None, "ci_low": None, "ci_high": None, "count": 0}
    assert "gym_share" in run_cli("eval", log_path, *flags).stdout_text


def test_scorer_scores_each_seat_of_a_tournament(log_path):
    scorers = {"total": lambda rows: sum(row["reward"] for row in rows if row["evaluated"])}
    table = data_frame(tournament(["random", "hermit"], episodes=2, regret=0, scorers=scorers, log=log_path))
    assert table.scores_total_mean.tolist() == pytest.approx(table["mean"].tolist())


@pytest.mark.parametrize(
    ("scorer", "expected_message"),
    [
        (lambda _: "high", "must return a finite number or None, not 'high'"),
        (lambda rows: rows[0]["missing"], "scorer lambda raised KeyError"),
        ("missing.py:score", "no file"),
    ],
)
def test_faulty_scorer_is_named(log_path, scorer, expected_message):
    with pytest.raises(AgentError, match=expected_message):
        evaluate("hermit", pools="easy", episodes=1, regret=0, scorers=scorer, log=log_path)


def test_reward_term_is_added_to_moves_and_turns(log_path):
    def compute_term(observation, reply):
        return observation.step + 10 * (reply.action == Action("gym", "defect")) + 100 * len(reply.messages)

    simulate("Honest", scenario={"extends": "negotiation", "steps": 2}, episodes=1, seed=1, log=log_path)
    replies = [Action("gym", "defect").to_text(), Message(promise=Promise("gym")).to_text()]
    plain, extended = ReplayReward(log_path), copy.deepcopy(ReplayReward(log_path, terms=compute_term))
    differences = []
    for row in training_rows(log_path):
        columns = {name: [value] * 2 for name, value in row.items()}
        differences += map(float.__sub__, extended(replies, **columns), plain(replies, **columns), strict=True)
    assert differences == pytest.approx([1, 101, 11, 1, 2, 102, 12, 2])


def test_recipe_resolves_a_term_beside_its_file(tmp_path):
    (tmp_path / "recipe.toml").write_text('grpo.terms = ["terms.py:bonus"]')
    assert load_recipe(tmp_path / "recipe.toml").grpo.terms == (f"{tmp_path}/terms.py:bonus",)
