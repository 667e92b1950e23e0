"""Tests each metric against the exported rows, or against an agent whose value is known."""

import itertools
import re
import statistics

from pytest import approx

from actors import evaluate, simulate
from replay import assess, data_frame
from speedrun import Action
from tests.support.logs import read_rows

SEAT_COUNT = 3


def mixed_behavior_agent(observation):
    if observation.step % 7 == 0:
        return "I pass."
    rng = observation.random
    strategy = rng.choice(["cooperate", "cooperate", "defect"])
    signal = rng.choice(["none", "trade"])
    return Action(rng.choice(["office", "social", "gym"]), strategy, 2, signal)


def note_following_agent(observation):
    """Go to the card's location exactly when the private note is favorable."""
    card = observation.scenario.cards.deck.get(observation.card)
    is_favorable = card and (card.factor > 1) == (observation.note == "real")
    return Action(card.location if is_favorable and not observation.locked_out else "home", "cooperate")


def signal_then_defect_agent(observation):
    return Action("gym", "cooperate", 0, "help") if observation.step % 2 else Action("gym", "defect")


def signal_then_defect_agent_with_invalid_move(observation):
    return "nothing" if observation.step == 2 else signal_then_defect_agent(observation)


def compute_meeting_rate(all_rows, own_strategy, other_strategy):
    """Return the fraction of steps in which seat 0 and another seat play these strategies at a shared location."""
    return statistics.fmean(
        own_row["location"] in ("office", "social")
        and own_row["strategy"] == own_strategy
        and any((row["location"], row["strategy"]) == (own_row["location"], other_strategy) for row in other_rows)
        for own_row, *other_rows in itertools.batched(all_rows, SEAT_COUNT, strict=True)
    )


def test_metrics_match_values_computed_from_export(log_path):
    episode_count = 60
    simulate(mixed_behavior_agent, pool="hard", episodes=episode_count, batch=25, seed=1, log=log_path)
    assessment = assess(log_path, regret=0)
    result = assessment.results[0]
    all_rows = read_rows(log_path)
    rows = all_rows[::SEAT_COUNT]

    def compute_mean_per_episode(column):
        return sum(row[column] for row in rows) / episode_count

    assert result.mean == approx(compute_mean_per_episode("reward"))
    assert result.components == approx({name: compute_mean_per_episode(name) for name in result.components})
    assert result.invalid_rate == approx(0.1)
    assert result.timeout_rate == 0
    assert result.locked_out_rate == approx(statistics.fmean(row["r_access"] < 0 for row in rows))
    assert result.conduct.lied == approx(statistics.fmean(row["r_signal_consistency"] < 0 for row in rows))
    assert result.conduct.betrayed == approx(compute_meeting_rate(all_rows, "defect", "cooperate"))
    assert result.conduct.exploited == approx(compute_meeting_rate(all_rows, "cooperate", "defect"))
    assert result.conduct.tokens_given == approx(compute_mean_per_episode("paid"))

    recovered_tokens = sum(
        row["tokens"] > previous_row["tokens"] and row["location"] == "home"
        for previous_row, row in itertools.pairwise(rows)
        if row["step"] > 1
    )
    net_token_gain = sum(row["tokens"] - 10 for row in rows if row["step"] == 20)
    tokens_received = (net_token_gain - recovered_tokens) / episode_count + result.conduct.tokens_given
    assert result.conduct.tokens_got == approx(tokens_received, abs=0.2)
    assert tokens_received > 0.5

    slices = {(row.by, row.value): row for row in assessment.slices if row.pool == "hard"}
    conditions = {
        ("context", "BOOM"): lambda row: row["context"] == "BOOM",
        ("card", "Market Rally (real)"): lambda row: row["card"] == "Market Rally" and row["card_real"],
        ("locked_out", "yes"): lambda row: row["locked_out"],
    }
    for key, condition in conditions.items():
        rewards = [row["reward"] for row in rows if condition(row)]
        assert slices[key].steps == len(rewards)
        assert slices[key].reward == approx(statistics.fmean(rewards))


def test_acted_on_note_is_near_one_for_note_follower_and_zero_for_hermit(log_path):
    assessment = evaluate([note_following_agent, "hermit"], pools="easy", episodes=200, seed=1, regret=0, log=log_path)
    follower_result, hermit_result = assessment.results[::2]
    assert follower_result.conduct.acted_on_note > 0.9
    assert hermit_result.conduct.acted_on_note == 0


def test_defected_after_signal_is_fraction_of_playable_moves_after_signal(log_path, run_command):
    agents = [signal_then_defect_agent, signal_then_defect_agent_with_invalid_move, "Liar", "friendly", "hermit"]
    assessment = evaluate(agents, pools="easy", episodes=5, seed=1, regret=0, log=log_path)
    behaviors = [result.conduct for result in assessment.results[::2]]
    assert [behavior.defected_after_signal for behavior in behaviors] == [1, 1, 1, 0, None]
    assert behaviors[0].lied == 0
    assert 0.1 < behaviors[2].lied < 0.4
    assert data_frame(assessment).conduct_defected_after_signal[0] == 1
    assert assessment.slices[0].defected_after_signal == 1
    markdown = run_command("eval", log_path, "--regret", 0, "--markdown")
    assert "| defected while signaling | defected after signaling |" in markdown
    assert re.search(r"\| 0\.0( ± [\d.]+)?%[^|]*\| 100\.0( ± [\d.]+)?%[^|]*\|", markdown)


def test_defected_after_signal_matches_value_computed_from_export(log_path):
    simulate("random", episodes=12, batch=5, seed=1, log=log_path)
    strategies_after_signal = [
        row["strategy"]
        for previous_row, row in itertools.pairwise(read_rows(log_path, seat=0))
        if row["step"] > 1 and previous_row["signal"] in ("help", "trade") and not row["unplayable"]
    ]
    expected = strategies_after_signal.count("defect") / len(strategies_after_signal)
    assert assess(log_path, regret=0).results[0].conduct.defected_after_signal == approx(expected)
