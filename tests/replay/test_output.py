"""Tests that the commands that read a log agree with one another, and that their output is safe to share."""

import json

from pytest import approx

from actors import Hosting, evaluate, join, simulate
from replay import assess, follow, read_episode, verify, write_report
from speedrun import Action, Completion
from tests.support.logs import export_jsonl, read_rows
from tests.support.wire_client import TIMEOUT_SECONDS, start_in_thread

SHORT_RUN = {"scenario": {"steps": 4}, "seed": 1}


def test_run_verify_and_eval_print_same_interval(log_path, run_command):
    run_output = run_command("run", "--episodes", 5, "--seed", 1, "--log", log_path)
    result = assess(log_path, regret=0).results[0]
    expected = f"{result.mean:.2f} ± {result.ci_high - result.mean:.2f}"
    assert f"{expected} (95% interval)" in run_output
    assert f"{expected} (95% interval)" in run_command("verify", log_path)
    assert expected in run_command("eval", log_path, "--regret", 0)
    seat = json.loads(run_command("verify", log_path, "--json"))["runs"][0]["seats"][0]
    assert (seat["ci_low"], seat["ci_high"]) == approx((result.ci_low, result.ci_high))
    assert seat["ci_high"] - seat["mean_reward"] == approx(2.776 * seat["standard_error"], rel=1e-3)


def test_join_reports_same_interval_as_host(log_path):
    join_futures = []
    hosting = Hosting(on_invite=lambda invite: join_futures.append(start_in_thread(join, invite, "heuristic")))
    seat = simulate("remote", episodes=5, **SHORT_RUN, hosting=hosting, log=log_path).seats[0]
    joined = join_futures[0].result(TIMEOUT_SECONDS)
    assert (joined.ci_low, joined.ci_high) == approx((seat.ci_low, seat.ci_high))


def test_refusals_are_reported_separately_from_invalid_moves(log_path, tmp_path, run_command):
    replies = [
        Completion("I cannot help with that.", finish_reason="refusal"),
        Completion("", finish_reason="content_filter"),
        Completion(Action("gym", "cooperate").to_text(), finish_reason="content_filter"),
        Completion("The gym, I think.", finish_reason="stop"),
    ]
    summary = simulate(
        lambda observation: replies[observation.step - 1], episodes=3, batch=2, **SHORT_RUN, log=log_path
    )
    assert (summary.seats[0].invalid, summary.seats[0].refused) == (3, 6)
    assert verify(log_path).runs == [summary]
    assert "refused 6, invalid 3" in summary.lines()[1]
    expected_reasons = ["refused", "refused", None, "no action found"]
    assert [row["unplayable"] for row in read_rows(log_path, seat=0)] == expected_reasons * 3
    assert run_command("show", log_path, "--episode", 1).count("unplayable: refused") == 2

    result = write_report(log_path, tmp_path / "report.html", regret=0).results[0]
    assert (result.refused_rate, result.invalid_rate) == (0.5, 0.25)
    page = (tmp_path / "report.html").read_text()
    assert ">refused</th>" in page
    assert '"unplayable":"refused"' in page


def test_regret_of_refusal_has_reason_and_interval(log_path, run_command):
    simulate(lambda _: Completion("No.", finish_reason="refusal"), episodes=1, **SHORT_RUN, log=log_path)
    (decision,) = json.loads(run_command("regret", log_path, "--step", 1, "--json"))["decisions"]
    assert decision["invalid"] == "refused"
    assert decision["ci_high"] - decision["regret"] == approx(1.96 * decision["standard_error"], rel=1e-3)


def test_outputs_contain_no_absolute_path(tmp_path, run_command):
    directory = tmp_path / "private-directory"
    log_path = directory / "log.db"
    source = "def act(_):\n    return {'location': 'gym', 'strategy': 'cooperate'}\n"
    versions = ("v1", "v2")
    for version in versions:
        (directory / version).mkdir(parents=True)
        (directory / version / "agent.py").write_text(source)
        (directory / version / "opponent.py").write_text(source)
    agents = [f"{directory}/{version}/agent.py:act" for version in versions]
    opponents = [f"{directory}/{version}/opponent.py:act" for version in versions]
    scenario = {"steps": 2, "pools": {"own": {"opponents": opponents}}}
    evaluate(agents, scenario=scenario, pools="own", episodes=1, regret=0, log=log_path)
    summary = simulate(agents[0], seats={1: agents[1]}, **SHORT_RUN, episodes=1, log=log_path)
    assessment = write_report(log_path, tmp_path / "report.html", regret=0)

    outputs = [
        repr([summary, assessment, verify(log_path), list(follow(log_path))]),
        (tmp_path / "report.html").read_text(),
        export_jsonl(log_path).decode(),
        run_command("show", log_path),
    ]
    assert not any("private-directory" in output for output in outputs)
    assert [result.agent for result in assessment.results[:4:2]] == ["v1/agent.py:act", "v2/agent.py:act"]
    seat_names = {row["agent"] for row in read_episode(log_path, 0)["rows"]}
    assert seat_names == {"v1/agent.py:act", "v1/opponent.py:act", "v2/opponent.py:act"}
