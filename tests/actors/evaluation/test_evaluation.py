"""Tests playing and resuming evaluations and tournaments of local agents."""

import pytest

from actors import AgentError, evaluate, simulate, tournament
from replay import assess, verify
from speedrun import Action, SpeedRunError
from tests.support.logs import export_jsonl, read_events, read_rows, write_events

SHORT_STUDY = {"scenario": {"steps": 3}, "seed": 1, "regret": 0}


def all_features_agent(observation):
    """Use the note, an offer and a signal, so that each ablation changes the moves."""
    return Action("office" if observation.note == "real" else "social", "cooperate", 2, "help")


def history_dependent_agent(observation):
    """Choose by the history and the episode index, so that restoring either incorrectly changes the episode."""
    location = ("office", "social", "gym")[len(repr((observation.history, observation.episode))) % 3]
    return Action(location, "cooperate", 1)


class ConfigurableAgent:
    agent_name = "configurable"

    def __init__(self, epsilon):
        self.log_details = {"epsilon": epsilon}

    def act(self, _):
        return Action("gym", "cooperate")


def test_evaluation_plays_the_test_split_of_its_seed(log_path, tmp_path):
    assessment = evaluate(["heuristic", "Friendly"], episodes=30, seed=7, regret=0, log=log_path)
    results = {(result.agent, result.pool): result for result in assessment.results}
    assert len(results) == 14
    assert verify(log_path).episodes == 360
    summary = simulate("friendly", pool="mixed", episodes=30, seed=7, split="test", log=tmp_path / "standalone.db")
    mixed_result = results["friendly", "mixed"]
    assert mixed_result.mean == pytest.approx(summary.mean_reward)
    assert mixed_result.ci_high - mixed_result.mean == pytest.approx(2.045 * summary.seats[0].standard_error, rel=1e-3)
    assert mixed_result.vs_heuristic.mean == pytest.approx(mixed_result.mean - results["heuristic", "mixed"].mean)
    assert results["friendly", "hard"].vs_best_baseline.ci_high == 0


def test_ablations_remove_signals_tokens_and_the_note(log_path):
    ablations = ["note", "Signals", "tokens"]
    assessment = evaluate(
        all_features_agent, pools="hard", without=ablations, episodes=40, seed=1, regret=0, log=log_path
    )
    baseline_rows = read_rows(log_path, run=0, seat=0)
    rows_without = {
        ablation: read_rows(log_path, run=run, seat=0) for run, ablation in enumerate(["signals", "tokens", "note"], 1)
    }
    playable_rows = [row for row in baseline_rows if not row["unplayable"]]
    assert {row["signal"] for row in playable_rows} == {"help"}
    assert {row["signal"] for row in rows_without["signals"]} == {"none"}
    assert any(row["paid"] for row in baseline_rows)
    assert not any(row["offer"] for row in rows_without["tokens"])
    assert {row["location"] for row in playable_rows} == {"office", "social"}
    assert {row["location"] for row in rows_without["note"]} == {"social"}
    effects = {result.without: result.worth.mean for result in assessment.worth if result.pool == "hard"}
    for ablation, rows in rows_without.items():
        differences = [baseline["reward"] - row["reward"] for baseline, row in zip(baseline_rows, rows, strict=True)]
        assert effects[ablation] == pytest.approx(sum(differences) / 40)


@pytest.mark.parametrize(
    ("run_study", "study_options"),
    [(evaluate, {"pools": ["easy", "hard"], "without": "tokens"}), (tournament, {"lineups": 4})],
)
@pytest.mark.slow
def test_study_truncated_after_any_event_resumes_to_the_same_assessment(log_path, tmp_path, run_study, study_options):
    options = SHORT_STUDY | study_options | {"scenario": {"steps": 2}, "episodes": 2, "batch": 1}
    expected_assessment = run_study([history_dependent_agent, "hermit"], **options, log=log_path)
    expected_export = export_jsonl(log_path)
    events = read_events(log_path)
    for event_count in [*range(1, 23), *range(23, len(events), 5), len(events)]:
        truncated_path = write_events(tmp_path / f"{event_count}.db", events[:event_count])
        if 5 <= event_count < len(events):
            assert not assess(truncated_path, regret=0).complete
        assert run_study([history_dependent_agent], resume=True, regret=0, log=truncated_path) == expected_assessment
        assert export_jsonl(truncated_path) == expected_export


@pytest.mark.slow
def test_resume_with_different_agents_or_options_is_rejected(log_path, tmp_path):
    evaluate([ConfigurableAgent(0)], pools="easy,hard", episodes=1, **SHORT_STUDY, log=log_path)
    truncated_path = write_events(tmp_path / "truncated.db", read_events(log_path)[:7])
    for agents, options, expected_message in [
        ([], {}, "name configurable again"),
        ([ConfigurableAgent(1)], {}, "another epsilon"),
        ([ConfigurableAgent(0), "hermit"], {}, "hermit is not among"),
        ([ConfigurableAgent(0)], {"pools": "easy"}, r"pool is \['easy'\], but the logged run has \['easy', 'hard'\]"),
        ([ConfigurableAgent(0)], {"episodes": 2}, "episodes is 2, but the logged run has 1"),
    ]:
        with pytest.raises(SpeedRunError, match=expected_message):
            evaluate(agents, **options, resume=True, log=truncated_path)
    with pytest.raises(SpeedRunError, match="speedrun eval"):
        simulate(ConfigurableAgent(0), resume=True, log=truncated_path)
    assert verify(truncated_path).events == 7


def test_entrant_named_like_a_built_in_agent_is_not_resumed_as_that_agent(log_path, tmp_path):
    entrants = {"renamed": "hermit", "planner": history_dependent_agent}
    evaluate(entrants, pools="easy", episodes=1, **SHORT_STUDY, log=log_path)
    truncated_path = write_events(tmp_path / "truncated.db", read_events(log_path)[:3])
    for agents, expected_message in (([], "name planner again"), (["planner"], "planner was not a built-in agent")):
        with pytest.raises(SpeedRunError, match=expected_message):
            evaluate(agents, resume=True, log=truncated_path)
    evaluate({"planner": history_dependent_agent}, resume=True, regret=0, log=truncated_path)
    assert export_jsonl(truncated_path) == export_jsonl(log_path)


@pytest.mark.parametrize(
    ("agent", "error_type", "expected_message"),
    [
        ("nothing.py:act", AgentError, "no file nothing.py"),
        # Without PyTorch, the error is about the missing extra.
        ("hf:./nothing", SpeedRunError, "model directory nothing does not exist|needs the 'train' extra"),
        ("openai:model@http://user:secret@127.0.0.1", AgentError, "must not contain a password"),
    ],
)
def test_invalid_agent_is_rejected_before_the_log_is_created(log_path, agent, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        evaluate(["hermit", agent], log=log_path)
    assert not log_path.exists()


def test_tournament_rates_agents_by_mean_reward_with_equal_motives(log_path):
    assessment = tournament(["random", "friendly", "hermit", "hermit"], episodes=12, seed=1, regret=0, log=log_path)
    ratings = {row.agent: row.rating for row in assessment.ratings}
    assert [(row.rank, row.agent) for row in assessment.ratings[2:]] == [(3, "friendly"), (4, "random")]
    assert ratings["hermit"].mean == pytest.approx(ratings["hermit 2"].mean)
    assert ratings["random"].ci_high < 0
    mean_rewards = {result.agent: result.mean for result in assessment.results}
    overall_mean = sum(mean_rewards.values()) / 4
    expected_ratings = {agent: mean - overall_mean for agent, mean in mean_rewards.items()}
    assert {agent: rating.mean for agent, rating in ratings.items()} == pytest.approx(expected_ratings)
    random_motives = sorted(row["weights"] for row in read_rows(log_path, step=1, agent="random"))
    friendly_motives = sorted(row["weights"] for row in read_rows(log_path, step=1, agent="friendly"))
    assert random_motives == friendly_motives


def test_interrupted_tournament_has_no_ratings(log_path, tmp_path):
    tournament(["friendly", "hermit", "random"], episodes=2, **SHORT_STUDY, log=log_path)
    truncated_path = write_events(tmp_path / "truncated.db", read_events(log_path)[:-7])
    assert assess(truncated_path, regret=0).ratings == []
