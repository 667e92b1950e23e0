import json

import pytest
from datasets import Dataset
from pyarrow.parquet import read_table

from actors import simulate
from actors.backends.config import PromptRenderer
from replay import LogError, ReplayReward, training_rows
from replay.log.reader import LogReader
from speedrun import load_scenario
from tests.support.logs import read_rows
from trainers import train


def parse_move(row):
    return json.loads(row["reply"].removeprefix("<action>").removesuffix("</action>"))


def test_dataset_covers_all_training_pools_and_has_playable_labels(tmp_path):
    train("cpu", tmp_path, overrides=["data.examples=400"], phases=["data"])
    dataset = Dataset(read_table(tmp_path / "data"))
    assert len(dataset) == 400
    assert set(dataset["pool"]) == set(load_scenario().pools) - {"heldout"}
    assert len(set(dataset["context"])) == 3
    assert len(set(dataset["card"])) == 7
    assert set(dataset["locked_out"]) == {False, True}
    assert not any("office" in row["completion"][0]["content"] for row in dataset if row["locked_out"])
    with LogReader(tmp_path / "logs") as log:
        agents_by_run_id = {run.header.run_id: run.header.seats[0].agent for run in log.read_runs()}
    sampled_agents = {agents_by_run_id[run_id] for run_id in dataset["run_id"]}
    assert sampled_agents == {"planner", "heuristic", "friendly", "hermit", "random"}


def test_teacher_labels_score_higher_than_the_logged_moves(log_path):
    simulate("heuristic", episodes=60, seed=1, log=log_path)
    reward = ReplayReward(log_path)
    mean_rewards = {}
    for teacher in (None, "classic", "planner"):
        rows = list(training_rows(log_path, 300, teacher=teacher))
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        mean_rewards[teacher] = sum(reward(columns["reply"], **columns)) / len(rows)
        if teacher == "classic":
            moves = [parse_move(row) for row in rows]
            assert max(move["offer"] for move in moves) <= 3
            assert {move["signal"] for move in moves} == {"none"}
    assert mean_rewards["planner"] > mean_rewards["classic"] > mean_rewards[None] + 0.03


@pytest.mark.parametrize("teacher", ["planner", "classic"])
def test_first_step_labels_do_not_depend_on_the_hidden_pool(tmp_path, teacher):
    labels_by_pool = {}
    for pool in ("easy", "hard"):
        log_path = tmp_path / f"{pool}.db"
        simulate("hermit", pool=pool, episodes=12, seed=1, log=log_path)
        labels_by_pool[pool] = [row["reply"] for row in training_rows(log_path, teacher=teacher) if row["step"] == 1]
    assert labels_by_pool["easy"] == labels_by_pool["hard"]
    assert len(set(labels_by_pool["easy"])) > 1


def test_log_with_only_unplayable_moves_is_rejected_as_teacher(log_path, tmp_path):
    simulate(lambda _: "not an action", episodes=1, log=log_path)
    with pytest.raises(LogError, match="no playable move"):
        train("cpu", tmp_path / "run", overrides={"log": log_path, "data.teacher": "log"}, phases=["data"])


def test_brief_prompt_of_a_training_row_contains_the_cumulative_counts(log_path):
    simulate("hermit", pool="easy", episodes=1, seed=1, log=log_path)
    *_, last_row = training_rows(log_path, prompt=PromptRenderer("brief"))
    assert last_row["step"] == 20
    defection_count = sum(row["strategy"] == "defect" for row in read_rows(log_path, seat=2) if row["step"] < 20)
    lines = last_row["prompt"][1]["content"].splitlines()
    assert lines[-3] == "I gym cooperate none; gym19"
    assert lines[-1].endswith(f" defect{defection_count}")
