"""Tests that `token_budget` limits the LLM tokens of an evaluation."""

import pytest

from actors import evaluate
from replay import verify
from speedrun import Action, Completion, SpeedRunError
from tests.support.openai_mocks import build_completion, serve_on_loopback, skip_retry_delays  # noqa: F401

SHORT_STUDY = {"scenario": {"steps": 3}, "seed": 1, "regret": 0}
TOKENS_PER_WORLD = 1800  # 100 LLM tokens per reply, 3 steps and 6 pools


class TokenReportingAgent:
    agent_name = "token-reporting"

    def __init__(self):
        self.used_tokens = 0

    def act(self, _):
        self.used_tokens += 100
        return Completion(Action("gym", "cooperate").to_text(), 90, 10, "stop")


@pytest.mark.parametrize("token_budget", [1800, 4321, 10_000, 35_999])
@pytest.mark.slow
def test_token_budget_is_not_exceeded_and_is_divided_evenly_among_pools(log_path, tmp_path, token_budget):
    agent = TokenReportingAgent()
    partial_assessment = evaluate(
        [agent, "hermit"], episodes=20, token_budget=token_budget, **SHORT_STUDY, log=log_path
    )
    assert token_budget - TOKENS_PER_WORLD < agent.used_tokens <= token_budget
    assert not partial_assessment.complete
    episode_counts = {result.episodes for result in partial_assessment.results if result.pool != "overall"}
    assert episode_counts == {token_budget // TOKENS_PER_WORLD}
    assert evaluate([agent], resume=True, token_budget=token_budget, regret=0, log=log_path) == partial_assessment

    resumed_assessment = evaluate([agent], resume=True, token_budget=36_000, regret=0, log=log_path)
    unlimited_assessment = evaluate(
        [TokenReportingAgent(), "hermit"], episodes=20, **SHORT_STUDY, log=tmp_path / "unlimited.db"
    )
    assert agent.used_tokens == 36_000
    assert resumed_assessment.complete
    for actual, expected in zip(resumed_assessment.results, unlimited_assessment.results, strict=True):
        assert (actual.mean, actual.ci_low) == pytest.approx((expected.mean, expected.ci_low))


def test_token_budget_below_one_episode_stops_before_it_is_exceeded(log_path):
    agent = TokenReportingAgent()
    for resume in (False, True):
        with pytest.raises(SpeedRunError, match="before one episode"):
            evaluate([agent], token_budget=250, resume=resume, **SHORT_STUDY, log=log_path)
    assert agent.used_tokens == 200
    assert verify(log_path).runs[0].status == "interrupted"


def test_token_budget_counts_probes_and_failed_requests_also_after_a_resume(server, retry_delays, log_path):
    billed_failure = build_completion(finish_reason="error")
    server.respond = lambda request: billed_failure if len(server.requests) % 2 else build_completion()
    options = {"pools": "easy", "episodes": 10, "log": log_path, **SHORT_STUDY}
    for token_budget, resume in ((6000, False), (6000, True), (12_000, True)):
        evaluate(server.agent_name, token_budget=token_budget, resume=resume, **options)
        billed_tokens = 420 * len(server.requests + server.probes)
        assert token_budget - 6 * 420 < billed_tokens <= token_budget
