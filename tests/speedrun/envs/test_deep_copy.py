"""Tests copying, pickling and forking of the environments."""

import copy
import multiprocessing
import pickle
import warnings

import cloudpickle
import pytest

from replay import Recorder, verify
from replay.log.events import RunEnded
from speedrun.envs.env_config import EnvConfig
from speedrun.errors import AgentError
from tests.support.environments import ENV_KINDS, VECTOR_SIZE, create_env, play_step, read_run_endings
from tests.support.logs import export_jsonl

STEP_COUNT = 4
SCENARIO = {"steps": STEP_COUNT}
COPIERS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda env: pickle.loads(pickle.dumps(env)),
    "cloudpickle": lambda env: cloudpickle.loads(cloudpickle.dumps(env)),
}
# Two episodes. None is a reset, and a number is the seed of a step's actions.
CALLS = [None, *range(STEP_COUNT), None, *range(STEP_COUNT, 2 * STEP_COUNT)]


def run_calls(env, calls):
    """Return the observations, rewards and frames that `calls` produce."""
    results = []
    for call in calls:
        if call is None:
            env.reset()
        else:
            results.append(play_step(env, call))
        results.append(env.render())
    return results


def assert_copies_play_like_the_original(env, copier):
    """Play a copy from each point to the end, before the original continues."""
    copy_results, original_results = [], []
    for index, call in enumerate(CALLS):
        duplicate = copier(env)
        copy_results.append(run_calls(duplicate, CALLS[index:]))
        duplicate.close()
        original_results.append(run_calls(env, [call]))
    env.close()
    for index, actual in enumerate(copy_results):
        assert actual == [result for results in original_results[index:] for result in results], index


def run_in_forked_process(function):
    """Return the result of `function`, whose closure the child process inherits without pickling."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    process = context.Process(target=lambda: results.put(function()), daemon=True)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # This process has threads.
        process.start()
    try:
        return results.get(timeout=60)
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("kind", ENV_KINDS)
def test_copy_at_any_point_plays_like_the_original_and_is_not_logged(kind, copier, log_path):
    env = create_env(kind, scenario=SCENARIO, render_mode="ansi", recorder=Recorder(log_path))
    assert_copies_play_like_the_original(env, COPIERS[copier])
    assert read_run_endings(log_path) == [RunEnded("complete")]
    assert verify(log_path).episodes == 2 * (VECTOR_SIZE if kind == "vector" else 1)


def test_unpickled_config_reuses_the_dtype_object_of_its_parameters():
    """Numba retains every dtype object that it sees, so a new one per copy would leak memory."""
    config = EnvConfig(SCENARIO, None, "train", [0])
    duplicate = pickle.loads(pickle.dumps(config))
    assert duplicate.parameters_array.dtype is config.parameters_array.dtype
    assert duplicate.parameters_array == config.parameters_array


STATEFUL_OPPONENTS_SOURCE = """
import random
import threading

import opponent_helper

LOCATIONS = ["office", "home", "gym", "social"]
rng = random.Random(0)


def act(observation):
    opponent_helper.call_count += 1
    return {"location": rng.choice(LOCATIONS), "strategy": "cooperate", "offer": opponent_helper.call_count % 5}


class Counter:
    def __init__(self):
        self.call_count = 0

    def act(self, observation):
        self.call_count += 1
        return {"location": LOCATIONS[self.call_count % 4], "strategy": "defect"}


class Locking(Counter):
    def __init__(self):
        self.lock = threading.Lock()


counter = Counter()
"""


def create_stateful_scenario(directory, *names):
    (directory / "opponent_helper.py").write_text("call_count = 0")
    (directory / "opponents.py").write_text(STATEFUL_OPPONENTS_SOURCE)
    opponents = [f"{directory}/opponents.py:{name}" for name in names]
    return SCENARIO | {"seats": len(names) + 1, "pools": {"wild": {"opponents": opponents, "draw": "shuffled"}}}


@pytest.mark.parametrize(
    ("kind", "copier"), [("single", "deepcopy"), ("single", "pickle"), ("vector", "cloudpickle"), ("parallel", "copy")]
)
def test_copy_has_its_own_state_of_custom_opponents(kind, copier, tmp_path):
    scenario = create_stateful_scenario(tmp_path, "act", "Counter", "counter")
    assert_copies_play_like_the_original(create_env(kind, scenario=scenario, render_mode="ansi"), COPIERS[copier])


def test_copy_error_names_the_opponent_whose_state_cannot_be_pickled(tmp_path):
    env = create_env("single", scenario=create_stateful_scenario(tmp_path, "Locking"))
    env.reset()
    with pytest.raises(AgentError, match=r"opponents\.py:Locking cannot be copied or pickled"):
        copy.deepcopy(env)


@pytest.mark.parametrize("copier", COPIERS)
def test_lookahead_in_copies_does_not_change_the_log(copier, tmp_path):
    for name in ("plain", "lookahead"):
        with create_env("single", scenario=SCENARIO, recorder=Recorder(f"{tmp_path}/{name}/")) as env:
            env.reset(seed=1)
            for step in range(STEP_COUNT):
                if name == "lookahead":
                    duplicate = COPIERS[copier](env)
                    run_calls(duplicate, [100 + step, None, 0])
                    assert COPIERS[copier](env).observation().history == env.observation().history
                play_step(env, step)
    (plain_path,), (lookahead_path,) = (tmp_path.glob(f"{name}/*.db") for name in ("plain", "lookahead"))
    assert export_jsonl(lookahead_path) == export_jsonl(plain_path)


def test_environment_sent_to_a_worker_before_its_first_reset_records_there(log_path):
    pickled_env = pickle.dumps(create_env("single", scenario=SCENARIO, recorder=Recorder(log_path)))

    def play_episodes():
        with pickle.loads(pickled_env) as env:
            run_calls(env, CALLS)

    run_in_forked_process(play_episodes)
    assert verify(log_path).episodes == 2


def test_forked_process_plays_like_the_parent_and_does_not_write_its_log(log_path):
    env = create_env("vector", scenario=SCENARIO, recorder=Recorder(log_path))
    run_calls(env, CALLS[:2])

    def finish_episodes():
        results = run_calls(env, CALLS[2:])
        env.close()
        return results

    assert run_in_forked_process(finish_episodes) == finish_episodes()
    assert verify(log_path).episodes == 2 * VECTOR_SIZE


@pytest.mark.parametrize("copier", COPIERS)
def test_copied_recorder_keeps_the_directory_in_which_it_was_created(copier, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorder = Recorder("logs/", agent="ppo")
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path / "other")
    with create_env("single", scenario=SCENARIO, recorder=COPIERS[copier](recorder)) as env:
        run_calls(env, CALLS)
    assert verify(tmp_path / "logs").episodes == 2
