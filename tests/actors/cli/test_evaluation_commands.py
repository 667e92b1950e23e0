"""Tests the output of the commands `eval`, `tournament` and `fork`."""

import re

from tests.support.processes import EXAMPLE_AGENTS_PATH

POOLS = ["easy", "mixed", "hard", "deceptive", "wild", "heldout", "overall"]


def test_eval_prints_json_a_table_and_markdown(process_runner):
    agent_flags = ("--agent", "hermit", "--agent", f"{EXAMPLE_AGENTS_PATH}:wary")
    process = process_runner.start("eval", *agent_flags, "--episodes", 3, "--seed", 1, "--regret", 2, "--json")
    assessment = process.read_json_output()
    results = assessment["results"]
    assert [(result["agent"], result["pool"]) for result in results[:7]] == [("hermit", pool) for pool in POOLS]
    assert all(result["ci_low"] < result["mean"] < result["ci_high"] for result in results)
    assert process_runner.start("eval", "eval.db", "--regret", 2, "--json").read_json_output() == assessment

    table_process = process_runner.start("eval", "eval.db", "--regret", 0).assert_success()
    assert f"{results[0]['mean']:.2f} ±" in table_process.stdout_text
    markdown_process = process_runner.start("eval", "eval.db", "--regret", 0, "--markdown", "--slices").assert_success()
    assert "| hermit | context | BOOM |" in markdown_process.stdout_text


def test_tournament_prints_ratings_in_rank_order(process_runner):
    process = process_runner.start("tournament", "--agent", "hermit", "--agent", "random", "--regret", 0, "--json")
    assert [rating["agent"] for rating in process.read_json_output()["ratings"]] == ["hermit", "random"]


def test_fork_prints_the_steps_from_the_fork_and_logs_the_episode(process_runner, recorded_log_path):
    action = '{"location": "social", "strategy": "defect"}'
    process = process_runner.start("fork", recorded_log_path, "--episode", 1, "--step", 19, "--action", action)
    output = process.assert_success().stdout_text
    assert "* social defect" in output
    assert "step 19" in output
    assert "step 18" not in output
    assert process_runner.start("verify", "forks.db", "--json").read_json_output()["episodes"] == 1


def test_regret_lists_the_alternative_actions_of_a_step(process_runner, recorded_log_path):
    report = process_runner.start(
        "regret", recorded_log_path, "--episode", 1, "--step", 19, "--json"
    ).read_json_output()
    assert len(report["values"]) == 352
    assert report["decisions"][0]["step"] == 19


def test_regret_prints_one_row_per_step_of_the_episode(process_runner, recorded_log_path):
    output = process_runner.start("regret", recorded_log_path).assert_success().stdout_text
    steps = re.findall(r"(\d+) +-?\d+\.\d\d ± \d+\.\d\d$", output, re.MULTILINE)
    assert list(map(int, steps)) == list(range(1, 21))
