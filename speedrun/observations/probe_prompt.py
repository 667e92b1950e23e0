"""Writes the question of a belief probe, and parses a model's answer to it."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from speedrun.actions.message import normalize_keys
from speedrun.actions.message_parser import parse_seat
from speedrun.actions.parser import decode_tag_content, is_reply_too_long, list_tag_contents
from speedrun.actions.reply_formats import extract_visible_text
from speedrun.config.scenario import Scenario
from speedrun.constants import LOCATIONS, STRATEGIES
from speedrun.infra.validation import find_name
from speedrun.observations.opponent_prompt import OTHER_CLASS, list_other_seats
from speedrun.observations.seat_view import SeatView

# Increment this whenever the wording changes. Each stored answer records it.
PROBE_VERSION = 1

_SILENT_KINDS = {
    "GreedyMoney": "mostly goes to the office and defects",
    "TitForTat": "answers a defection with a defection",
    "Coordinator": "follows another seat and cooperates while it trusts",
    "Chameleon": "copies the last move of another seat",
    "ConArtist": "cooperates and pays until it is trusted, and then defects",
    "Liar": "defects in the step after it has signalled help",
    "Grudger": "cooperates until the first defection, and then always defects",
    "Colluder": "takes turns with a partner to defect on a third seat",
}
_SPEAKING_KINDS = {
    "Honest": "tells the truth and keeps its promises",
    "Gullible": "is honest, believes everything and follows requests",
    "Skeptic": "seldom speaks, and punishes a liar",
    "Bluffer": "lies about the card and its location when that pays",
    "Betrayer": "keeps promises until it is trusted and the stake is high",
    "Cartel": "lures a seat so that it and a partner can defect on it",
    "Slanderer": "tells each seat a different story",
}
_BELIEF_TAG = re.compile(r"<\s*+(/?)\s*+(?i:belief)\s*+>")


class SeatBelief(NamedTuple):
    """Probabilities about one other seat.

    Attributes:
        kinds: The probability of each name of `list_probe_kinds`.
        locations: The probability of each location in this step.
        defection: The probability that it defects in this step.
    """

    kinds: dict[str, float]
    locations: dict[str, float]
    defection: float


def list_probe_kinds(scenario: Scenario) -> list[str]:
    """Return the kinds among which a probe chooses. They do not depend on the pools, and so reveal none."""
    return [*(_SPEAKING_KINDS if scenario.talk else _SILENT_KINDS), OTHER_CLASS]


def build_probe_question(view: SeatView) -> str:
    """Return the text that follows the prompt of a move, and asks for a belief instead."""
    descriptions = _SPEAKING_KINDS if view.scenario.talk else _SILENT_KINDS
    seats = list_other_seats(view.seat, view.scenario.seats)
    entries = (f'"{seat}":{{"kind":{{KIND:P,...}},"location":{{LOCATION:P,...}},"defect":P}}' for seat in seats)
    return "\n".join(
        [
            "Do not move now. This question is outside the game, and your answer has no effect on it.",
            "Each other seat is one of these kinds:",
            *(f"{kind}: {description}" for kind, description in descriptions.items()),
            f"{OTHER_CLASS}: none of these",
            "Give your probabilities P, from 0 to 1, for each other seat's kind, for its location in this step, and "
            "that it defects in this step. Omit those that are 0. Answer with only this tag, as JSON:",
            f"<belief>{{{','.join(entries)}}}</belief>",
        ]
    )


def read_beliefs(reply: str, kinds: Sequence[str]) -> dict[int, SeatBelief]:
    """Return the valid belief about each seat in `reply`. The tag is optional, and no string raises an exception."""
    if is_reply_too_long(reply):
        return {}
    text = extract_visible_text(reply)
    entries = decode_tag_content([text, *list_tag_contents(text, _BELIEF_TAG)][-1])
    beliefs = {}
    for key, entry in entries.items() if isinstance(entries, Mapping) else ():
        if (seat := parse_seat(key)) is not None and isinstance(entry, Mapping):
            fields = normalize_keys(entry)
            kind_probabilities = _parse_distribution(fields.get("kind"), kinds)
            location_probabilities = _parse_distribution(fields.get("location"), LOCATIONS)
            defection = _parse_defection(fields)
            if kind_probabilities and location_probabilities and defection is not None:
                beliefs[seat] = SeatBelief(kind_probabilities, location_probabilities, defection)
    return beliefs


def _parse_distribution(value: object, names: Sequence[str]) -> dict[str, float] | None:
    """Return the normalized weights of a mapping. A single name has the probability 1."""
    weights = dict.fromkeys(names, 0.0)
    for key, weight in (value if isinstance(value, Mapping) else {str(value): 1}).items():
        name = find_name(key, names)
        if name is None or not isinstance(weight, int | float) or not 0 <= weight <= 100:
            return None
        weights[name] += weight
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total else None


def _parse_defection(fields: Mapping[str, object]) -> float | None:
    value = fields.get("defect")
    if isinstance(value, int | float):
        return float(value) if 0 <= value <= 1 else None
    strategies = _parse_distribution(fields.get("strategy"), STRATEGIES)
    return strategies["defect"] if strategies else None
