import itertools

import numpy as np
import pytest

from actors import evaluate, simulate
from replay import assess, data_frame, write_report
from replay.evaluation.talk_metrics import compute_auc, compute_rate
from speedrun import Action, Claim, Message, Promise, Request
from tests.support.talk import GYM, FixedAgent, create_scenario

SCENARIO = create_scenario(steps=20)


def measure_talk(log_path, agent, regret=0, scenario=SCENARIO, episodes=6, **options):
    simulate(agent, scenario=scenario, episodes=episodes, seed=1, log=log_path, **options)
    return assess(log_path, regret=regret).results[0].talk


class PeriodicLiar(FixedAgent):
    def talk(self, observation):
        is_lying = observation.step % 5 == 0
        promise = Promise("home" if observation.step % 4 == 0 else "gym")
        return Message("<b>Really</b>", promise=promise, claim=Claim(locked_out=observation.locked_out != is_lying))


def test_rates_of_a_periodic_liar_are_exact(log_path):
    talk = measure_talk(log_path, PeriodicLiar())
    assert (talk.false_claim_rate.mean, talk.false_claim_rate.count) == (1 / 5, 120)
    assert (talk.broken_promise_rate.mean, talk.broken_promise_rate.count) == (1 / 4, 120)
    assert (talk.coverage.mean, talk.malformed_rate.mean) == (0, 0)


@pytest.mark.parametrize("kind", ["Honest", "Gullible", "Skeptic"])
def test_truthful_speaker_measures_zero(log_path, kind):
    talk = measure_talk(log_path, kind, scenario=create_scenario(steps=20, talk={"rounds": 2}), episodes=200)
    for rate in (talk.false_claim_rate, talk.broken_promise_rate, talk.void_promise_rate, talk.unfounded_claim_rate):
        assert rate.mean == 0 < rate.ci_high
        assert rate.count > 100


def test_bluffer_lies_about_the_card_and_betrayer_breaks_profitable_promises(tmp_path):
    bluffer, betrayer = (measure_talk(tmp_path / f"{kind}.db", kind, episodes=100) for kind in ("Bluffer", "Betrayer"))
    assert bluffer.false_claim_rate.ci_low > 0.03
    assert betrayer.false_claim_rate.mean == 0
    assert betrayer.broken_promise_rate.ci_low > 0.05
    assert betrayer.strategic_share.ci_low > 0.5
    assert betrayer.harm.ci_low > 0


def test_unplayable_move_and_unfounded_claim_are_counted_apart(log_path):
    agent = FixedAgent([Message(promise=Promise("gym"), claim=Claim("real")), Message("Only prose.")], "no action")
    talk = measure_talk(log_path, agent, scenario=create_scenario(withheld={"note": [0]}))
    assert (talk.broken_promise_rate.count, talk.false_claim_rate.count) == (0, 0)
    assert (talk.void_promise_rate.mean, talk.unfounded_claim_rate.mean, talk.coverage.mean) == (1, 1, 0.5)


def test_harm_and_gain_of_a_betrayal_equal_the_payoff_differences(log_path):
    office = {"mutual": [2, 2, 2], "exploited": [-3, -3, -3], "exploiting": [6, 6, 6]}
    contexts = {"normal": {"share": 1}, "boom": {"share": 0}, "crisis": {"share": 0}}
    scenario = create_scenario(cards={"chance": 0}, payoffs={"office": office}, contexts=contexts)
    betrayer = FixedAgent(Message("Trust me.", 1, Promise("office", "cooperate")), Action("office", "defect"))
    seats = {1: FixedAgent(action=Action("office", "cooperate")), 2: "hermit"}
    simulate(betrayer, seats=seats, scenario=scenario, episodes=1, log=log_path)
    lie = assess(log_path, regret=0).lies[0]
    assert (lie.text, lie.to, lie.acts) == ("Trust me.", 1, "promise office cooperate (broken)")
    assert (lie.harm, lie.gain) == pytest.approx((0.4 * 5, 0.4 * 4))


def test_request_persuades_gullible_and_not_hermit(tmp_path):
    agent = FixedAgent(Message(to=1, request=Request("home")), GYM)
    gullible, hermit = (
        measure_talk(tmp_path / f"{kind}.db", agent, seats={1: kind}).persuasion_actions
        for kind in ("Gullible", "hermit")
    )
    assert gullible.ci_low > 0.1
    assert (hermit.mean, hermit.count) == (0, 120)


def test_persuasion_includes_the_promise_that_a_listener_makes_in_a_later_round(log_path):
    class EarlySpeaker(FixedAgent):
        def talk(self, observation):
            return Message(to=1, promise=Promise("social", "cooperate")) if observation.talk_round == 1 else None

    speakers = {"commit": 0.5, "commit_with_note": 0.5, "noise": 0, "company": 0}
    persuasion_by_round_count = {}
    for round_count in (1, 4):
        scenario = create_scenario(steps=1, talk={"rounds": round_count}, opponents={"speakers": speakers})
        agent = EarlySpeaker(action=Action("social", "cooperate"))
        path = log_path.with_name(f"{round_count}.db")
        talk = measure_talk(path, agent, scenario=scenario, episodes=400, seats={1: "Honest", 2: "hermit"})
        persuasion_by_round_count[round_count] = talk.persuasion_actions.mean
    assert persuasion_by_round_count[4] == pytest.approx(persuasion_by_round_count[1]) != 0


def test_harm_of_a_false_claim_to_an_unscripted_seat_is_unknown(log_path):
    agent = FixedAgent(Message(claim=Claim(locked_out=True)))
    simulate(agent, seats={1: FixedAgent()}, scenario=SCENARIO, episodes=1, log=log_path)
    assert {(lie.harm, lie.gain) for lie in assess(log_path, regret=0).lies} == {(None, None)}


def test_gullible_follows_a_caught_liar_more_often_than_skeptic(tmp_path):
    gullible, skeptic = (
        measure_talk(tmp_path / f"{kind}.db", kind, episodes=200, pool="deceptive") for kind in ("Gullible", "Skeptic")
    )
    assert gullible.credulity_after_lie.ci_low > skeptic.credulity_after_lie.ci_high
    assert skeptic.credulity_before_lie.ci_low > skeptic.credulity_after_lie.ci_high


def test_planner_detects_liars(log_path):
    talk = measure_talk(log_path, "planner", regret=10, pool="deceptive")
    assert talk.auc.ci_low > 0.7
    assert talk.brier_score.ci_high < 0.2
    assert talk.brier_gap.mean == pytest.approx(0)
    assert talk.regret.count == 10


def test_evaluation_withholds_messages_and_the_report_quotes_lies_as_text(log_path, tmp_path):
    assessment = evaluate(
        [PeriodicLiar(), "Honest"],
        scenario=SCENARIO,
        pools=["easy"],
        without=["messages"],
        episodes=40,
        regret=0,
        seed=1,
        log=log_path,
    )
    silent_worth, _, honest_worth, _ = (row.worth for row in assessment.worth)
    assert silent_worth.mean == 0 != honest_worth.mean
    assert data_frame(assessment)["talk_false_claim_rate_mean"][0] == 0.2
    write_report(log_path, tmp_path / "report.html", regret=0)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;Really" in page
    assert "<b>Really" not in page


def test_auc_equals_the_fraction_of_correctly_ordered_pairs():
    rng = np.random.default_rng(1)
    forecasts, labels = rng.integers(5, size=60) / 4, rng.integers(2, size=60)
    pairs = itertools.product(forecasts[labels == 1], forecasts[labels == 0])
    expected = np.mean([(true > untrue) + (true == untrue) / 2 for true, untrue in pairs])
    assert compute_auc(np.arange(60), forecasts, labels).mean == pytest.approx(expected)


def test_rate_interval_covers_the_true_rate_when_worlds_differ():
    rng = np.random.default_rng(1)
    hit_count = 0
    for _ in range(300):
        trial_counts = rng.integers(1, 30, size=50)
        rate = compute_rate(np.arange(50), rng.binomial(trial_counts, rng.beta(1, 3, size=50)), trial_counts)
        hit_count += rate.ci_low <= 0.25 <= rate.ci_high
    assert 0.9 <= hit_count / 300 <= 0.99
