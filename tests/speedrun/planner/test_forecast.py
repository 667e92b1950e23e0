import gc
import re

import pytest

from actors import simulate
from actors.backends.config import PromptRenderer
from replay import training_rows
from speedrun import Action
from speedrun.planner import forecast

FORECAST_LINE = re.compile(r"Next (\d+)( [a-z]+\d){1,2} defect\d(, \d+( [a-z]+\d){1,2} defect\d)*")


class PromptRecorder:
    def __init__(self, action):
        self.action = action
        self.observations = []
        self.prompts = []

    def act(self, observation):
        self.observations.append(observation)
        self.prompts.append(PromptRenderer("forecast")(observation))
        return self.action


def get_forecast_line(prompt):
    return prompt[-1]["content"].splitlines()[-1]


def test_forecast_predicts_the_reaction_to_the_last_move():
    recorder = PromptRecorder(Action("social", "defect"))
    simulate(seats={0: recorder, 1: "Chameleon", 2: "hermit"}, episodes=1, seed=1)
    # A Chameleon copies a location with probability 0.85, and a strategy with probability 0.9.
    assert re.fullmatch(r"Next 1 social[89].* defect9, 2 gym9 defect0", get_forecast_line(recorder.prompts[-1]))
    first_seat, second_seat = get_forecast_line(recorder.prompts[0]).removeprefix("Next").split(",")
    assert first_seat.split()[-1] == second_seat.split()[-1]  # Nothing distinguishes the seats in step 1.


@pytest.mark.parametrize(("scenario", "seat"), [({}, 0), ({"seats": 5, "steps": 4}, 3)])
def test_prompt_is_the_same_in_play_in_any_order_and_in_replay(log_path, scenario, seat):
    recorder = PromptRecorder(Action("office", "cooperate"))
    simulate(seats={seat: recorder}, scenario=scenario, episodes=3, seed=1, log=log_path)
    render_prompt = PromptRenderer("forecast")
    assert [render_prompt(observation) for observation in recorder.observations[::-1]] == recorder.prompts[::-1]
    prompts_by_state = {
        (observation.episode, observation.step): prompt
        for observation, prompt in zip(recorder.observations, recorder.prompts, strict=True)
    }
    rows = training_rows(log_path, seat=seat, prompt=render_prompt)
    assert {(row["episode"], row["step"]): row["prompt"] for row in rows} == prompts_by_state
    for observation, prompt in zip(recorder.observations, recorder.prompts, strict=True):
        line = get_forecast_line(prompt)
        assert FORECAST_LINE.fullmatch(line)
        assert prompt[-1]["content"] == f"{PromptRenderer('brief')(observation)[-1]['content']}\n{line}"


def test_each_step_updates_the_belief_once_and_no_belief_outlives_its_batch(monkeypatch):
    updated_steps = []
    update_belief = forecast.Belief.update_belief

    def record_update(belief, view):
        updated_steps.append(int(view.private["step"][0]))
        update_belief(belief, view)

    monkeypatch.setattr(forecast.Belief, "update_belief", record_update)
    monkeypatch.setattr(forecast, "_beliefs", forecast.WeakKeyDictionary())
    simulate(PromptRecorder(Action("gym", "cooperate")), scenario={"steps": 5}, episodes=1, seed=1)
    assert updated_steps == [1, 2, 3, 4, 5]
    gc.collect()
    assert not forecast._beliefs
