"""Parses the messages that a person types in a talk round."""

import re

from speedrun.actions.message import format_message_tag
from speedrun.actions.message_parser import read_turn
from speedrun.constants import LOCATIONS, MESSAGE_ERROR_REASONS, MOTIVES, STRATEGIES
from speedrun.observations.observation import Observation

TALK_HELP = (
    "In a talk round, type a message, or press Enter to end your turn. Start with @1 to send it only to seat 1.\n"
    "Scripted seats read only the acts that follow the text, as in:\n"
    "  Join me! /promise office cooperate 2 /request office /claim real\n"
    "A claim is real, rumour, money, health, social, locked or unlocked."
)
_RECIPIENT = re.compile(r"@(\S*)\s*")
_ACT_START = re.compile(r"(?:^|\s)/(promise|claim|request)\b", re.IGNORECASE)
_MOVE_WORDS: dict[str, tuple[str, object]] = {
    **{name: ("location", name) for name in LOCATIONS},
    **{name: ("strategy", name) for name in STRATEGIES},
}
_CLAIM_WORDS: dict[str, tuple[str, object]] = {
    **{name: ("card", name) for name in ("real", "rumour", "rumor")},
    **{name: ("motive", name) for name in MOTIVES},
    "locked": ("locked_out", True),
    "unlocked": ("locked_out", False),
}


def parse_typed_message(line: str, observation: Observation) -> str:
    """Return the `<message>` tag for a typed `line`. A word of an act may be abbreviated to any prefix.

    Raises:
        ValueError: The game would drop the message. The error's text is for the player.
    """
    fields: dict[str, object] = {}
    if recipient := _RECIPIENT.match(line):
        fields["to"] = recipient[1]
        line = line[recipient.end() :]
    fields["text"], *parts = _ACT_START.split(line)
    for group, words in zip(parts[::2], parts[1::2], strict=True):
        fields[group.lower()] = dict(
            _parse_word(group.lower(), word) for word in words.lower().replace(",", " ").split()
        )
    tag = format_message_tag(fields)
    scenario = observation.scenario
    assert scenario.talk is not None
    for error in read_turn(tag, scenario.talk, observation.seat, scenario.seats).errors:
        raise ValueError(MESSAGE_ERROR_REASONS[error])
    return tag


def _parse_word(group: str, word: str) -> tuple[str, object]:
    if group != "claim" and word.isdecimal():
        return "offer", word
    acts_by_word = _CLAIM_WORDS if group == "claim" else _MOVE_WORDS
    for name, act in acts_by_word.items():
        if name.startswith(word):
            return act
    raise ValueError(f"{word!r} is not part of a {group}; expected {', '.join(acts_by_word)}")
