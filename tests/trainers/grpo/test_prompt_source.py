from unittest import mock

import msgspec
import pytest

from actors import simulate
from replay import LogError
from replay.log.reader import LogReader
from tests.support.action_scripts import create_timeout_seats
from tests.support.logs import read_rows
from trainers import load_recipe, train
from trainers.grpo.actor_worker import PlayRequest
from trainers.grpo.curriculum import iter_rounds
from trainers.grpo.prompt_source import FinishedLogSource, LiveLogSource, PromptSampler
from trainers.run_directory import RunDirectory

EASY_STAGES = [{"pool": "easy", "steps": 2}]


def sample_candidates(log_path, candidates_per_prompt, prompt_count=10):
    stages = [{"pool": "wild", "steps": 1}]
    grpo = {"stages": stages, "prompts": prompt_count, "candidates": candidates_per_prompt, "shortlist": 1}
    recipe = load_recipe("cpu", {"log": log_path, "grpo": grpo})
    with LogReader(log_path) as log:
        return PromptSampler(recipe, FinishedLogSource(recipe, log)).get_candidates(0, save_adapter=None)


def test_ranking_selects_the_states_with_high_regret(log_path):
    simulate("heuristic", episodes=20, seed=1, log=log_path)
    ranked_candidates = sample_candidates(log_path, candidates_per_prompt=10)
    unranked_candidates = sample_candidates(log_path, candidates_per_prompt=1)
    assert all(candidate.has_high_regret for candidate in ranked_candidates)
    assert not all(candidate.has_high_regret for candidate in unranked_candidates)
    assert min(candidate.regret for candidate in ranked_candidates) > 0.3


def test_run_with_both_kinds_of_step_oversamples_only_for_sampled_steps(log_path):
    simulate("heuristic", episodes=20, seed=1, log=log_path)
    grpo = {"stages": [{"pool": "wild", "steps": 4}], "prompts": 3, "candidates": 8, "shortlist": 8}
    recipe = load_recipe("cpu", {"log": log_path, "grpo": grpo | {"sampled_fraction": 0.25}})
    with LogReader(log_path) as log:
        sampler = PromptSampler(recipe, FinishedLogSource(recipe, log))
        candidates_by_step = [sampler.get_candidates(step, save_adapter=None) for step in range(4)]
    assert list(map(len, candidates_by_step)) == [3, 3, 3, 24]
    candidates = [candidate for step_candidates in candidates_by_step for candidate in step_candidates]
    assert len({candidate.row["state_hash"] for candidate in candidates}) == len(candidates)
    assert all(candidate.has_high_regret for candidate in candidates)


def test_states_with_low_value_spread_are_ranked_last(log_path):
    # Only the gym pays, and it pays nothing in a crisis, so every location has the same value there.
    zero_payoffs = dict.fromkeys(("alone", "mutual", "exploited", "exploiting", "conflict"), (0, 0, 0))
    scenario = {
        "payoffs": {"office": zero_payoffs, "social": zero_payoffs, "home": (0, 0, 0)},
        "contexts": {"crisis": {"modifiers": (0, 0, 1)}},
    }
    simulate("hermit", scenario=scenario, episodes=10, seed=1, log=log_path)
    unranked_candidates = sample_candidates(log_path, candidates_per_prompt=1, prompt_count=40)
    ranked_candidates = sample_candidates(log_path, candidates_per_prompt=4, prompt_count=40)
    assert "CRISIS" in {candidate.row["context"] for candidate in unranked_candidates}
    assert "CRISIS" not in {candidate.row["context"] for candidate in ranked_candidates}


@pytest.mark.parametrize("slow_seat", [0, 1])
def test_step_with_a_timeout_is_never_sampled(log_path, slow_seat):
    seats = create_timeout_seats(slow_seat=slow_seat, timeout_step=2, is_async=True)
    simulate(seats=seats, scenario={"steps": 3}, episodes=4, deadline=0.5, seed=1, log=log_path)
    timeout_steps = {row["step"] for row in read_rows(log_path) if "time" in (row["unplayable"] or "")}
    assert 2 in timeout_steps
    candidates = sample_candidates(log_path, candidates_per_prompt=2, prompt_count=12)
    assert {candidate.row["step"] for candidate in candidates} == {1, 2, 3} - timeout_steps


def test_stage_whose_pool_is_not_in_the_log_is_rejected(recorded_log_path, tmp_path):
    with pytest.raises(LogError, match=r"grpo\.stages contains the pool easy, but .* has training episodes only of"):
        train("cpu", tmp_path / "run", overrides={"log": recorded_log_path, "grpo.stages": EASY_STAGES})


def test_log_of_several_scenarios_is_rejected_before_the_first_phase(log_path, tmp_path):
    for step_count in (2, 3):
        simulate("random", scenario={"steps": step_count}, episodes=1, seed=1, log=log_path)
    with pytest.raises(LogError, match="needs a log of one scenario"):
        train("cpu", tmp_path / "run", overrides={"log": log_path})
    assert not (tmp_path / "run").exists()


def test_seed_of_a_play_request_is_stable(tmp_path):
    """A resumed run recognizes its logged episodes by this seed, which hashes the repr of the `Actors` struct."""
    recipe = load_recipe("cpu", {"grpo": {"stages": EASY_STAGES, "candidates": 8, "scripted_fraction": 0}})
    actor_process = mock.Mock()
    with LogReader(tmp_path) as empty_log:
        source = LiveLogSource(recipe, RunDirectory(tmp_path), empty_log, actor_process)
        source.request_runs([next(iter_rounds(recipe.grpo))], step=0, save_adapter=None)
    actor_process.send.assert_called_once()
    request = msgspec.json.decode(actor_process.send.call_args.args[0], type=PlayRequest)
    assert request == PlayRequest(
        "easy", 7, 4891598402684814865, uses_heuristic=True, adapter_path=str(tmp_path / "sft")
    )
