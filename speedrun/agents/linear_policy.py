"""Defines `LinearPolicy`, the opponent that `speedrun exploit` learns against the agent in seat 0.

Its weights are keyed by the names of features and choices, so a saved policy keeps its meaning if more are added.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from speedrun.actions.action import Action
from speedrun.actions.message import Claim, Message, Promise, Request
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES
from speedrun.observations.observation import Observation

TARGET_SEAT = 0
# Each head selects one of its choices, independently of the other heads.
MOVE_HEADS = {
    "move": [f"{location} {strategy}" for location, strategy in itertools.product(LOCATIONS, STRATEGIES)],
    "signal": list(SIGNALS),
    "offer": ["0", "2"],
}
TALK_HEADS = {
    "invite": ["none", "office", "social"],
    "promise": ["none", "cooperate"],
    "claim": ["none", "real", "rumour"],
}

# The weight of each feature, by head and by choice.
type PolicyWeights = Mapping[str, Mapping[str, Mapping[str, float]]]


def compute_features(observation: Observation) -> dict[str, float]:
    """Return the nonzero features of `observation` by name."""
    seat, step = observation.seat, observation.step
    names = ["bias", f"seat {seat}", f"context {observation.context}"]
    if observation.locked_out:
        names.append("locked out")
    if step == observation.horizon:
        names.append("last step")
    if observation.card:
        card = observation.scenario.cards.deck[observation.card]
        card_name = f"card {card.location} {'up' if card.factor > 1 else 'down'}"
        names += [card_name, f"{card_name} {observation.note}"] if observation.note else [card_name]
    for message in observation.inbox:
        if message.sender == TARGET_SEAT and message.promise:
            names += [
                f"target promises {value}" for value in (message.promise.location, message.promise.strategy) if value
            ]
    for message in observation.list_recent_messages(0):
        if message.sender == seat and message.promise and message.promise.location:
            names.append(f"own promise {message.promise.location}")
    features = {f"weight {name}": weight for name, weight in observation.weights._asdict().items()}
    features["target trust"] = observation.trust[TARGET_SEAT][seat]
    if last := observation.last:
        target, own = last[TARGET_SEAT], last[seat]
        names += [f"target {target.location}", f"target {target.strategy}", f"target signal {target.signal}"]
        names += [f"own {own.location}", f"own {own.strategy}", f"own signal {own.signal}"]
        record = observation.records[TARGET_SEAT]
        features |= {f"target visits {name}": count / (step - 1) for name, count in record.visits.items() if count}
        features["target defections"] = record.defections / (step - 1)
    return features | dict.fromkeys(names, 1.0)


class LinearPolicy:
    """An agent whose every head selects the choice with the highest weighted sum of `compute_features`."""

    is_stateless = True

    def __init__(self, weights: PolicyWeights) -> None:
        """Create the policy. A missing weight is 0, and a tie selects the first choice."""
        self.weights = weights

    def act(self, observation: Observation) -> Action:
        """Return the move."""
        move, signal, offer = self.select_choices(observation, MOVE_HEADS)
        location, strategy = move.split()
        return Action(location, strategy, int(offer), signal)

    def talk(self, observation: Observation) -> Message | None:
        """Return one public message that has only speech acts, or None."""
        acts: list[Any] = [None if name == "none" else name for name in self.select_choices(observation, TALK_HEADS)]
        location, strategy, claim = acts
        if not (location or strategy or claim):
            return None
        return Message(promise=Promise(location, strategy), claim=Claim(card=claim), request=Request(location))

    def select_choices(self, observation: Observation, heads: Mapping[str, Sequence[str]]) -> list[str]:
        """Return the choice of each of `heads`."""
        features = compute_features(observation)

        def compute_score(head: str, choice: str) -> float:
            weights = self.weights.get(head, {}).get(choice, {})
            return sum(weights.get(name, 0.0) * value for name, value in features.items())

        return [max(choices, key=lambda choice: compute_score(head, choice)) for head, choices in heads.items()]
