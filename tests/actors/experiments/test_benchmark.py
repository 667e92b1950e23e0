"""Tests that the suite is frozen, and that a result file is checked against its log."""

import json
import shutil

import pytest

from actors import AgentError, bench, check_bench, simulate
from actors.agents import players
from speedrun import Action, SpeedRunError
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import Kind


class FailingAgent:
    """Goes to the gym, and fails once after `failure_index` decisions if that is set."""

    episodes_at_once = 8
    failure_index = None
    decision_count = 0

    def act(self, _):
        FailingAgent.decision_count += 1
        if FailingAgent.decision_count == FailingAgent.failure_index:
            raise RuntimeError("outage")
        return Action("gym", "cooperate")


@pytest.fixture(scope="module")
def bench_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    bench("heuristic", out=directory / "bench.json", log=directory / "bench.db")
    return directory


def test_suite_1_is_frozen(bench_directory):
    result = check_bench(bench_directory / "bench.json", bench_directory / "bench.db")
    rewards = {row.scenario: round(row.reward.mean, 2) for row in result.scenarios}
    assert rewards == {"classic": 15.56, "cutthroat": 12.72, "negotiation": 15.37, "society": 81.77}
    assert (result.requests, round(result.score.mean, 3)) == (2880, 0.75)


def test_edited_result_is_rejected(bench_directory, tmp_path, run_cli):
    shutil.copy(bench_directory / "bench.db", tmp_path)
    result = json.loads((bench_directory / "bench.json").read_text())
    result["scenarios"][1]["episode_rewards"][3] += 0.01
    (tmp_path / "edited.json").write_text(json.dumps(result))
    assert "in scenarios.1.episode_rewards.3" in run_cli("bench", "--check", "edited.json").stderr_text


def test_log_with_weakened_opponents_is_rejected(tmp_path, log_path, monkeypatch):
    def sample_hermit_answer(parameters_array, view):
        view.private["kind"] = Kind.HERMIT
        return sample_answer(parameters_array, view)

    monkeypatch.setattr(players, "sample_answer", sample_hermit_answer)
    with pytest.raises(SpeedRunError, match=r"seat 1 of run 0 .* did not play its scripted policy"):
        bench("hermit", out=tmp_path / "bench.json", log=log_path)


def test_interrupted_suite_resumes_with_the_same_agent_only(tmp_path, log_path, monkeypatch):
    options = {"out": tmp_path / "bench.json", "log": log_path}
    monkeypatch.setattr(FailingAgent, "failure_index", 500)
    with pytest.raises(AgentError, match="outage"):
        bench(FailingAgent, **options)
    with pytest.raises(SpeedRunError, match="continue them with --resume"):
        bench(FailingAgent, **options)
    with pytest.raises(SpeedRunError, match="cannot be resumed with a different agent"):
        bench("hermit", resume=True, **options)
    announced_counts = []
    result = bench(FailingAgent, resume=True, on_start=announced_counts.append, **options)
    assert announced_counts == [2880 - 496]
    assert result.score == bench("hermit", out=tmp_path / "hermit.json", log=tmp_path / "hermit.db").score


def test_log_with_other_runs_is_not_continued(tmp_path, log_path):
    simulate("hermit", episodes=1, log=log_path)
    with pytest.raises(SpeedRunError, match="is not the suite's part classic"):
        bench("hermit", resume=True, out=tmp_path / "bench.json", log=log_path)
