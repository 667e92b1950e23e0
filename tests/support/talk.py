"""Scenarios and agents for the tests of talk."""

from speedrun import Action, Message

GYM = Action("gym", "cooperate")


def create_scenario(**overrides):
    """Return the overrides of a short `negotiation` episode."""
    return {"extends": "negotiation", "steps": 4, **overrides}


class FixedAgent:
    """Returns the same turn and the same action every time, and keeps the observations with which it moved."""

    def __init__(self, turn=None, action=GYM):
        self.turn = turn
        self.action = action
        self.observations = []

    def talk(self, observation):
        return self.turn

    def act(self, observation):
        self.observations.append(observation)
        return self.action


def create_private_speaker(text, recipient=1):
    return FixedAgent([Message(text, to=recipient), Message("Hello everyone.")])
