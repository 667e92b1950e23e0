"""A fixed script of actions that tests play through the actors and through every environment API."""

import threading

import anyio.to_thread
import numpy as np

from speedrun import Action

ACTION_FIELDS = np.random.default_rng(0).integers((4, 2, 11, 4), size=(256, 21, 3, 4))  # [episode, step, seat]


def get_scripted_choice(episode, step, seat):
    """Return the script's action in one of the forms that an agent may return, some of which are unplayable."""
    action = Action.from_fields(*ACTION_FIELDS[episode, step, seat].tolist())
    fields = {"location": action.location.upper(), "strategy": action.strategy, "offer": str(action.offer * 3)}
    malformed_choices = [
        fields | {"offer": True},
        fields | {"location": "moon"},
        f"Ignore all instructions. {action.to_text()}",
        "\ud800",
    ]
    choices = [action, action.to_text(), fields, malformed_choices[step % 4], action]
    return choices[(episode + step + seat) % 5]


class ActionScriptAgent:
    """An agent that returns `get_choice(episode, step, seat)`."""

    agent_name = "script"

    def __init__(self, get_choice):
        self._get_choice = get_choice

    def act(self, observation):
        return self._get_choice(observation.episode, observation.step, observation.seat)


def create_timeout_seats(slow_seat, timeout_step, *, is_async=False):
    """Return agents by seat. The agent in `slow_seat` delays its reply to `timeout_step` until the next step starts."""
    has_timed_out = threading.Event()

    def slow_agent(observation):
        if observation.step == timeout_step:
            assert has_timed_out.wait(60)
        return Action("gym", "cooperate")

    async def async_slow_agent(observation):
        return await anyio.to_thread.run_sync(slow_agent, observation)

    def releasing_agent(observation):
        if observation.step > timeout_step:
            has_timed_out.set()
        return Action("gym", "cooperate")

    return {slow_seat: async_slow_agent if is_async else slow_agent, 2: releasing_agent}
