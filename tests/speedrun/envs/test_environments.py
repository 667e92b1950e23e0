"""Tests that the environments conform to their APIs, agree with the actors and validate their arguments."""

import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from actors import simulate
from replay import LogError, Recorder, training_rows, verify
from speedrun import Action, SpeedRunError, parallel_env
from speedrun.constants import REWARD_COMPONENTS
from tests.support.action_scripts import ACTION_FIELDS, ActionScriptAgent, get_scripted_choice
from tests.support.environments import ENV_ID
from tests.support.logs import export_jsonl, read_rows
from tests.support.processes import ROOT

# PettingZoo's tests import its own games in a way that it has deprecated.
with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
    from pettingzoo.test import parallel_api_test, parallel_seed_test

CUSTOM_POOL_OPTIONS = {"scenario": ROOT / "examples/leeches.toml", "pool": "leeches"}
EXTREME_SCENARIO = {
    "seats": 16,
    "tokens": {"start": 0, "max_offer": 0},
    "cards": {"deck": {"X": {"location": "gym", "factor": 1e6}}},
}
parametrize_pools = pytest.mark.parametrize(
    "options", [{"pool": "hard"}, CUSTOM_POOL_OPTIONS], ids=["built-in", "custom"]
)


@pytest.fixture
def env_log_path(tmp_path):
    return tmp_path / "env.db"


@pytest.mark.parametrize("scenario", ["classic", EXTREME_SCENARIO])
def test_api_checks_of_gymnasium_and_pettingzoo_pass_without_a_warning(scenario):
    check_env(gymnasium.make(ENV_ID, scenario=scenario).unwrapped)
    parallel_api_test(parallel_env(scenario=scenario))
    parallel_seed_test(lambda: parallel_env(scenario=scenario))


@pytest.mark.parametrize("first_module", ["speedrun", "gymnasium"])
def test_environment_id_is_registered_in_either_import_order(process_runner, first_module):
    code = f"import {first_module}, gymnasium; print(gymnasium.make('{ENV_ID}').spec.id)"
    assert process_runner.start("-c", code, program=[sys.executable]).assert_success().stdout_text == "SpeedRun-v0\n"


@parametrize_pools
def test_gymnasium_env_has_the_same_prompts_rewards_and_log_as_the_actors(log_path, env_log_path, options):
    simulate(ActionScriptAgent(get_scripted_choice), episodes=3, seed=7, log=log_path, **options)
    prompts, step_results = [], []
    with gymnasium.make(ENV_ID, recorder=Recorder(env_log_path, "script"), **options) as env:
        for episode in range(3):
            env.reset(seed=7 if episode == 0 else None)
            for step in range(1, 21):
                prompts.append(env.unwrapped.observation().messages())
                _, reward, terminated, truncated, info = env.step(get_scripted_choice(episode, step, 0))
                step_results.append(info | {"reward": reward})
                assert (terminated, truncated) == (step == 20, False)
    columns = *REWARD_COMPONENTS, "unplayable", "reward"
    assert step_results == [{column: row[column] for column in columns} for row in read_rows(log_path, seat=0)]
    assert prompts == [row["prompt"] for row in training_rows(log_path)]
    assert export_jsonl(env_log_path) == export_jsonl(log_path)
    assert [run.status for run in verify(env_log_path).runs] == ["complete"]


@pytest.mark.parametrize("options", [{}, {"seats": [2, 0], **CUSTOM_POOL_OPTIONS}])
def test_pettingzoo_env_has_the_same_rewards_and_log_as_the_actors(log_path, env_log_path, options):
    seats = options.get("seats", range(3))
    agents_by_seat = {seat: ActionScriptAgent(get_scripted_choice) for seat in seats}
    simulate(episodes=2, seed=7, log=log_path, **options | {"seats": agents_by_seat})
    env = parallel_env(recorder=Recorder(env_log_path, "script"), **options)
    step_rewards = []
    for episode in range(2):
        env.reset(seed=7 if episode == 0 else None)
        for step in range(1, 21):
            actions = {f"seat_{seat}": get_scripted_choice(episode, step, seat) for seat in seats}
            observations, rewards_by_agent, *_ = env.step(actions)
            step_rewards.append(rewards_by_agent)
            assert env.state_space.contains(env.state())
            assert (env.state() == np.concatenate([*observations.values()])).all()
    assert env.observation("seat_2").rewards == [rewards["seat_2"] for rewards in step_rewards[-20:]]
    env.close()
    expected_rewards = [row["reward"] for row in read_rows(log_path) if row["seat"] in seats]
    assert [reward for rewards in step_rewards for reward in rewards.values()] == expected_rewards
    assert export_jsonl(env_log_path) == export_jsonl(log_path)


@parametrize_pools
@pytest.mark.parametrize(("autoreset_mode", "thread_count"), [("NextStep", 1), ("SameStep", 3)])
def test_vector_env_has_the_same_rewards_and_log_as_the_actors(
    log_path, env_log_path, options, autoreset_mode, thread_count
):
    def get_action(episode, step, seat):
        return Action.from_fields(*ACTION_FIELDS[episode, step, seat].tolist())

    simulate(ActionScriptAgent(get_action), episodes=10, seed=7, log=log_path, **options)
    recorder = Recorder(env_log_path, "script")
    env = RecordEpisodeStatistics(
        gymnasium.make_vec(ENV_ID, 5, recorder=recorder, autoreset_mode=autoreset_mode, threads=thread_count, **options)
    )
    single_env = gymnasium.make(ENV_ID, **options)  # It plays the last episode of each batch.
    observations, _ = env.reset(seed=7)
    total_rewards = []
    for first_episode in (0, 5):
        single_observation, _ = single_env.reset(seed=7, options={"episode": first_episode + 4})
        for step in range(1, 21):
            assert env.observation_space.contains(observations)
            assert (observations[4] == single_observation).all()
            actions = ACTION_FIELDS[first_episode : first_episode + 5, step, 0]
            observations, rewards, terminations, _, info = env.step(actions)
            single_observation, *_ = single_env.step(actions[4])
            assert sum(info.get("final_info", info)[name] for name in REWARD_COMPONENTS) == pytest.approx(rewards)
        assert terminations.all()
        assert (info.get("final_obs", observations)[4] == single_observation).all()
        total_rewards += info["episode"]["r"].tolist()
        if autoreset_mode == "NextStep":
            observations, *_ = env.step(env.action_space.sample())
    env.close()
    expected_rewards = np.reshape([row["reward"] for row in read_rows(log_path, seat=0)], (10, 20))
    assert total_rewards == pytest.approx(expected_rewards.sum(axis=1))
    assert export_jsonl(env_log_path) == export_jsonl(log_path)


def test_invalid_call_raises_an_error_that_names_its_cause_and_changes_no_state():
    env = gymnasium.make(ENV_ID).unwrapped
    reference_env = gymnasium.make(ENV_ID).unwrapped
    with pytest.raises(SpeedRunError, match="call reset first"):
        env.step([0, 0, 0, 0])
    env.reset(seed=1)
    reference_env.reset(seed=1)
    for action, expected_message in [
        (3, "4 integers"),
        ([1.5, 0, 0, 0], "float64"),
        ([0, 0, 11, 0], r"below \[4, 2, 11, 4\]"),
        (None, "NoneType"),
    ]:
        with pytest.raises(SpeedRunError, match=expected_message):
            env.step(action)
    for arguments, expected_message in [
        ({"seed": -1}, "seed"),
        ({"options": {"pool": "herd"}}, "'hard'"),
        ({"options": {"x": 1}}, "'x'"),
    ]:
        with pytest.raises(SpeedRunError, match=expected_message):
            env.reset(**arguments)
    for _ in range(20):
        assert env.step([3, 0, 0, 1])[1] == reference_env.step([3, 0, 0, 1])[1]
    with pytest.raises(SpeedRunError, match="ended with step 20"):
        env.step([0, 0, 0, 0])


def test_pettingzoo_step_with_missing_agents_reports_them_or_the_end_of_the_episode():
    env = parallel_env(scenario={"steps": 1})
    env.reset()
    with pytest.raises(SpeedRunError, match="an action for each"):
        env.step({"seat_0": [0, 0, 0, 0]})
    env.step({agent: [0, 0, 0, 0] for agent in env.agents})
    with pytest.raises(SpeedRunError, match="ended with step 1"):
        env.step({agent: [0, 0, 0, 0] for agent in env.agents})


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"pool": "hard"}, "seats="), ({"seats": [1]}, "must include 0"), ({"seats": [0, 3]}, "seats must be .* not 3")],
)
def test_parallel_env_rejects_invalid_seats(options, expected_message):
    with pytest.raises(SpeedRunError, match=expected_message):
        parallel_env(**options)


def test_recorded_run_cannot_be_resumed(log_path):
    with gymnasium.make(ENV_ID, recorder=Recorder(log_path)) as env:
        env.reset()
    with pytest.raises(SpeedRunError, match="played through an environment"):
        simulate(resume=True, log=log_path)


def test_recorded_vector_env_rejects_a_batch_above_the_limit_of_the_log(log_path):
    with pytest.raises(LogError, match="at most 16,384"):
        gymnasium.make_vec(ENV_ID, 20_000, recorder=Recorder(log_path)).reset()
