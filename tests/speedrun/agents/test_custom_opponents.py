import shutil

import pytest

from actors import AgentError, evaluate, fork, simulate
from replay import training_rows, verify
from speedrun import SpeedRunError
from tests.support.logs import export_jsonl, read_events, read_rows, write_events
from tests.support.processes import ROOT
from trainers import load_recipe
from trainers.jobs.bundle import collect_recipe_files


@pytest.fixture
def run_options(tmp_path):
    for name in ("leeches.toml", "opponents.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    return {"scenario": tmp_path / "leeches.toml", "pool": "leeches", "episodes": 6, "seed": 1}


def test_custom_opponent_plays_identically_with_any_batch_size_and_transport(run_options, log_path, tmp_path):
    simulate(log=log_path, **run_options)
    simulate(log=tmp_path / "other.db", batch=4, transport="ipc", **run_options)
    assert export_jsonl(log_path) == export_jsonl(tmp_path / "other.db")
    assert verify(log_path).episodes == 6
    assert {row["seat"] for row in read_rows(log_path, agent="opponents.py:leech")} == {1, 2}
    assert len(read_rows(log_path, agent="opponents.py:leech", signal="help")) == 120
    assert len(read_rows(log_path, agent="TitForTat")) == 120
    assert all(row["approximate"] for row in training_rows(log_path, 5))


def test_custom_opponent_named_only_in_a_log_is_not_imported(run_options, log_path, tmp_path):
    simulate(log=log_path, **run_options)
    truncated_log_path = write_events(tmp_path / "truncated.db", read_events(log_path)[:9])
    with pytest.raises(SpeedRunError, match="name the scenario again"):
        simulate(resume=True, log=truncated_log_path)
    simulate(resume=True, log=truncated_log_path, scenario=run_options["scenario"])
    assert export_jsonl(truncated_log_path) == export_jsonl(log_path)

    (tmp_path / "opponents.py").write_text("raise SystemExit")
    fork_result = fork(log_path, 0, 3, "best", out=tmp_path / "forks.db")
    assert fork_result.kept == [read_rows(log_path, episode=0, agent="opponents.py:leech")[0]["seat"]]


def test_evaluation_runs_against_a_stateful_custom_opponent_class(tmp_path, log_path):
    scenario = {"pools": {"grim": {"opponents": f"{ROOT}/examples/agents.py:Grim, hermit"}}}
    (result, _) = evaluate(["random"], scenario=scenario, pools="grim", episodes=4, regret=2, log=log_path).results
    assert result.episodes == 4
    assert {row["location"] for row in read_rows(log_path, agent="agents.py:Grim")} == {
        "gym",
        "social",
    }


@pytest.mark.parametrize(
    ("name", "expected_message"), [("chatty", "is async"), ("wray", "did you mean 'wary'"), ("Action", "neither")]
)
def test_invalid_custom_opponent_is_rejected_before_the_log_is_created(log_path, name, expected_message):
    with pytest.raises(AgentError, match=expected_message):
        simulate(scenario={"pools": {"wild": {"opponents": [f"{ROOT}/examples/agents.py:{name}"]}}}, log=log_path)
    assert not log_path.exists()


def test_job_bundle_includes_the_custom_opponent_file(run_options, tmp_path):
    files = collect_recipe_files(load_recipe("cpu", {"scenario": run_options["scenario"]}), tmp_path)
    assert files["recipe/opponents.py"] == tmp_path / "opponents.py"
    assert b'"opponents.py:leech"' in files["recipe/recipe.toml"]
