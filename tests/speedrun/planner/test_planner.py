import numpy as np
import pytest

from actors import evaluate, simulate
from replay import action_values, episode_regrets
from speedrun import Action, load_scenario
from speedrun.constants import Kind
from speedrun.engine.answers import stack_seat_moves
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.parameters import build_parameters
from speedrun.planner.belief import Belief
from speedrun.planner.search import plan_moves
from speedrun.policies.dispatch import sample_scripted_moves
from tests.support.logs import export_jsonl, read_rows

# Seat 0 receives no note, so it must infer whether a card is real.
SCENARIO = load_scenario({"cards": {"informed_seats": [1]}})
PARAMETERS_ARRAY = build_parameters(SCENARIO)
# The heuristic's mean episode reward over the four evaluated pools.
HEURISTIC_MEAN_REWARD = 18.58


@pytest.fixture(scope="module")
def results_by_pool(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("planner") / "eval.db"
    assessment = evaluate("planner", pools="easy,mixed,hard,deceptive", episodes=80, seed=2, regret=150, log=log_path)
    return {result.pool: result for result in assessment.results}


def create_deal_generator(seed, episode_count):
    kinds = [Kind.UNKNOWN, None, None]
    return DealGenerator(PARAMETERS_ARRAY, SCENARIO.pools["wild"], kinds, seed, "test", range(episode_count))


def always_defect_agent(_observation):
    return Action("social", "defect", signal="help")


def always_cooperate_agent(_observation):
    return Action("social", "cooperate", signal="back-off")


@pytest.mark.slow
def test_planner_exceeds_heuristic_by_13_percent_and_is_near_or_above_each_best_baseline(results_by_pool):
    assert results_by_pool["overall"].vs_heuristic.ci_low > 0.13 * HEURISTIC_MEAN_REWARD
    expected_baselines = {"easy": "hermit", "mixed": "heuristic", "hard": "friendly", "deceptive": "friendly"}
    for pool, expected_baseline in expected_baselines.items():
        result = results_by_pool[pool]
        assert result.best_baseline == expected_baseline
        assert result.vs_best_baseline.ci_low > -0.03 * result.mean


@pytest.mark.slow
def test_planner_regret_is_near_zero(results_by_pool):
    regret = results_by_pool["overall"].regret
    assert -0.005 < regret.ci_low < regret.ci_high < 0.005


def test_planner_moves_do_not_depend_on_hidden_state():
    """The two batches give seat 0 the same views, and differ in what is hidden from it."""
    generator = create_deal_generator(seed=1, episode_count=8)
    altered_profiles = create_deal_generator(seed=2, episode_count=8).seat_profiles
    altered_profiles[:, 0] = generator.seat_profiles[:, 0]
    assert (altered_profiles["kind"] != generator.seat_profiles["kind"]).any()
    batch = EpisodeBatch(PARAMETERS_ARRAY, generator.seat_profiles)
    altered_batch = EpisodeBatch(PARAMETERS_ARRAY, altered_profiles)
    belief = Belief(PARAMETERS_ARRAY)
    altered_belief = Belief(PARAMETERS_ARRAY)

    last_step = 12
    for step in range(1, last_step + 1):
        deals = generator.generate_deals()
        altered_deals = deals.copy()
        altered_deals["locked_seats"] &= 1  # The other seats' lock-outs are hidden.
        if step == last_step:  # Whether a card is real is hidden until it affects a payoff.
            altered_deals["card_real"] ^= 1
        batch.apply_deal(deals)
        altered_batch.apply_deal(altered_deals)
        belief.update_belief(batch.get_view(0))
        altered_belief.update_belief(altered_batch.get_view(0))

        planned_moves = plan_moves(belief)
        assert planned_moves.tobytes() == plan_moves(altered_belief).tobytes()

        opponent_moves = [sample_scripted_moves(PARAMETERS_ARRAY, batch.get_view(seat)) for seat in (1, 2)]
        moves = stack_seat_moves([planned_moves, *opponent_moves])
        batch.resolve_step(moves)
        altered_batch.resolve_step(moves)
    assert batch.state.private[:, 1:].tobytes() != altered_batch.state.private[:, 1:].tobytes()


def test_action_values_do_not_depend_on_later_steps(tmp_path):
    def evaluate_step_6(later_location):
        def agent(observation):
            return Action("social" if observation.step < 6 else later_location, "cooperate")

        log_path = tmp_path / f"{later_location}.db"
        simulate(agent, episodes=1, seed=3, log=log_path)
        return action_values(log_path, 0, 6)

    report = evaluate_step_6("gym")
    assert report == evaluate_step_6("office")
    assert len({value.action for value in report.values}) == 352


def test_belief_is_calibrated_and_identifies_the_kind_within_ten_steps():
    episode_count = 400
    generator = create_deal_generator(seed=4, episode_count=episode_count)
    actual_kinds = generator.seat_profiles["kind"][:, 1]
    batch = EpisodeBatch(PARAMETERS_ARRAY, generator.seat_profiles)
    belief = Belief(PARAMETERS_ARRAY)
    for step in range(1, 11):
        batch.apply_deal(generator.generate_deals())
        belief.update_belief(batch.get_view(0))
        probabilities = np.array([belief.compute_kind_probabilities(row)[1] for row in range(episode_count)])
        accuracy = (probabilities.argmax(axis=1) == actual_kinds).mean()
        mean_confidence = probabilities.max(axis=1).mean()
        if step > 1:
            assert abs(accuracy - mean_confidence) < 0.08

        # Seat 0 plays the heuristic's moves.
        batch.state.private["kind"][:, 0] = Kind.HEURISTIC
        moves = stack_seat_moves([sample_scripted_moves(PARAMETERS_ARRAY, batch.get_view(seat)) for seat in range(3)])
        batch.state.private["kind"][:, 0] = Kind.UNKNOWN
        batch.resolve_step(moves)
    assert accuracy > 0.97


@pytest.mark.parametrize(("opponent", "should_join"), [(always_defect_agent, False), (always_cooperate_agent, True)])
def test_planner_joins_unknown_opponents_only_if_they_cooperate(log_path, opponent, should_join):
    simulate("planner", seats={1: opponent, 2: opponent}, episodes=24, seed=1, log=log_path)
    # These are the decisions after three observed steps of a planner whose main motive is social capital.
    rows = [row for row in read_rows(log_path, seat=0) if row["step"] > 3 and row["weights"][2] >= 0.5]
    join_rate = np.mean([row["location"] == "social" for row in rows])
    if should_join:
        assert join_rate > 0.85
    else:
        assert join_rate == 0
    report = action_values(log_path, 0, 15)
    assert report.approximate
    assert all(opponent_belief.kinds["stranger"] > 0.9 for opponent_belief in report.belief)


def test_planner_moves_do_not_depend_on_batch_size_or_transport(log_path, tmp_path):
    run_options = {"seats": {1: "planner"}, "episodes": 3, "seed": 1, "scenario": {"steps": 5, "seats": 5}}
    ipc_log_path = tmp_path / "ipc.db"
    simulate("planner", **run_options, log=log_path)
    simulate("planner", **run_options, batch=2, transport="ipc", log=ipc_log_path)
    assert export_jsonl(log_path) == export_jsonl(ipc_log_path)
    assert not any(row["unplayable"] for row in read_rows(log_path, agent="planner"))


def test_regret_in_the_last_step_equals_the_reward_difference(log_path):
    scenario = {
        "steps": 1,
        "contexts": {"normal": {"share": 1}, "boom": {"share": 0}, "crisis": {"share": 0}},
        "payoffs": {"gym": [20, 20, 20]},
    }
    simulate(lambda _: "no action here", scenario=scenario, episodes=1, log=log_path)
    (regret,) = episode_regrets(log_path, 0)
    assert regret.best.location == "gym"
    assert regret.played is None
    # The tolerance allows for the hypotheses in which another seat pays tokens.
    assert regret.regret == pytest.approx(0.4 * 20 + 1.5, abs=0.01)
    assert regret.standard_error == pytest.approx(0, abs=0.01)
