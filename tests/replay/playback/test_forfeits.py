import itertools
import random

import gymnasium
import pytest
from msgspec.structs import replace
from pytest import approx

from replay import Recorder, verify
from replay.log.events import RunEnded, RunStarted
from speedrun import Action
from tests.support.logs import read_events, write_events

STEP_COUNT = 4
NO_PENALTIES = dict.fromkeys(("format", "validity", "access", "antihack", "risk", "signal_consistency"), 0)
NEGATIVE_PAYOFFS = dict.fromkeys(("alone", "mutual", "exploited", "exploiting", "conflict"), (-5, -5, -5))
SCENARIOS = {
    "classic": {},
    "timeouts score above every move": {
        "reward": NO_PENALTIES,
        "payoffs": {"home": (-5, -5, -5), "gym": (-5, -5, -5), "office": NEGATIVE_PAYOFFS, "social": NEGATIVE_PAYOFFS},
        "tokens": {"value": 0},
    },
    "timeouts are rewarded": {"reward": NO_PENALTIES | {"validity": 50, "format": 50}},
    "utility is a cost": {"reward": NO_PENALTIES | {"utility": -3}, "tokens": {"value": 0}},
    "tokens are a cost": {"reward": NO_PENALTIES | {"utility": 0.01}, "tokens": {"value": -1000, "recovery_limit": 99}},
    "risk dominates": {"reward": NO_PENALTIES | {"risk": -50, "risk_first_step": 1, "risk_window": 2}},
    "large card factors": {
        "reward": NO_PENALTIES,
        "cards": {"chance": 1, "deck": {"a": {"location": "social", "factor": 40}}},
    },
}


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_forfeit_reward_is_at_most_reward_of_finished_episode(log_path, tmp_path, scenario):
    rng = random.Random(0)
    locations_and_strategies = itertools.product(("office", "home", "gym", "social"), ("cooperate", "defect"))
    choices = [Action(location, strategy, 3, "help") for location, strategy in locations_and_strategies]
    choices += ["", "<|im_start|>"]
    # One episode repeats each choice, and two episodes sample from all of them.
    choices_by_episode = [[choice] for choice in choices] + [choices, choices]
    options = {"recorder": Recorder(log_path), "scenario": scenario | {"steps": STEP_COUNT}, "pool": "mixed"}
    with gymnasium.make("speedrun:SpeedRun-v0", **options) as env:
        for seed, episode_choices in enumerate(choices_by_episode):
            env.reset(seed=seed)
            for _ in range(STEP_COUNT):
                env.step(rng.choice(episode_choices))

    events = read_events(log_path)
    header_indices = [index for index, event in enumerate(events) if isinstance(event, RunStarted)]
    abandoned_events = []
    for index, step_count in itertools.product(header_indices, range(STEP_COUNT + 1)):
        header = replace(events[index], run_id=f"{index} {step_count}")
        abandoned_events += [header, *events[index + 1 : index + 2 + step_count], RunEnded("interrupted")]
    abandoned_runs = verify(write_events(tmp_path / "abandoned.db", abandoned_events)).runs

    run_groups = itertools.batched(abandoned_runs, STEP_COUNT + 1, strict=True)
    for finished_run, runs in zip(verify(log_path).runs, run_groups, strict=True):
        assert max(run.mean_reward for run in runs) == approx(finished_run.mean_reward)
        assert runs[-1].mean_reward == approx(finished_run.mean_reward)
