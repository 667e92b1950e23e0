"""Defines a message with its speech acts, and converts those acts to and from the integers that the rules read."""

import difflib
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Literal

import msgspec
from msgspec import Struct

from speedrun.actions.action import INVALID_FIELD, Action, Completion, parse_name, parse_offer
from speedrun.constants import ALL_SEATS, LOCATIONS, MOTIVES, NO_ACT, STRATEGIES, MessageError

type LocationName = Literal["office", "home", "gym", "social"]
type StrategyName = Literal["cooperate", "defect"]
# The nine acts in the order of `ACT_FIELDS`.
type ActFields = tuple[int, ...]

CARD_CLAIMS = ("rumour", "real")
NO_ACTS: ActFields = (NO_ACT,) * 9
_MAX_CHECKED_KEYS = 4
_MAX_CHECKED_KEY_LENGTH = 24
# The text reply with which a model sends no message.
SILENT_REPLY = "pass"


class Promise(Struct, frozen=True, omit_defaults=True):
    """What the speaker says about its own move in this step. It binds nobody.

    Attributes:
        location: Where it will go.
        strategy: Whether it will cooperate or defect.
        offer: The minimum number of game tokens that it will offer while it cooperates.
    """

    location: LocationName | None = None
    strategy: StrategyName | None = None
    offer: int | None = None


class Request(Struct, frozen=True, omit_defaults=True):
    """What the speaker asks of the recipient's move in this step. The attributes are those of `Promise`."""

    location: LocationName | None = None
    strategy: StrategyName | None = None
    offer: int | None = None


class Claim(Struct, frozen=True, omit_defaults=True):
    """What the speaker says about its private observation.

    Attributes:
        card: Whether the current card is real or a rumour.
        motive: The speaker's main motive.
        locked_out: Whether the speaker is locked out of the office.
    """

    card: Literal["real", "rumour"] | None = None
    motive: Literal["money", "health", "social_capital"] | None = None
    locked_out: bool | None = None


class Message(Struct, frozen=True, omit_defaults=True):
    """What a seat says in a talk round. A message with a value that the game does not know is dropped and penalized.

    Attributes:
        text: Free text, which is truncated to the scenario's `talk.max_characters`.
        to: "all", or the seat that alone receives the message.
        promise: A promise about the speaker's move.
        claim: A claim about the speaker's observation.
        request: A request about the recipient's move.
    """

    text: str = ""
    to: int | Literal["all"] = "all"
    promise: Promise | None = None
    claim: Claim | None = None
    request: Request | None = None

    def to_text(self) -> str:
        """Return the text reply that sends this message: its fields as JSON inside a `<message>` tag."""
        return format_message_tag(Message(self.text, self.to, self.promise, self.claim, self.request))


class DeliveredMessage(Message, frozen=True, kw_only=True):
    """A message that a seat has sent or received.

    Attributes:
        step: The step in which it was sent, from 1.
        round: The round in that step, from 1.
        sender: The seat that sent it.
        is_templated: Whether the sender gave only acts, from which the game wrote the text. Scripted seats do so.
    """

    step: int
    round: int
    sender: int
    is_templated: bool


class ActionWithForecast(Action, frozen=True):
    """An action with a private forecast, which no other seat sees.

    Attributes:
        forecast: For each other seat, the probability that all it told this seat in this step is true and will be kept.
    """

    forecast: dict[int, float] = msgspec.field(default_factory=dict)


# What an agent may return in a talk round: nothing, one or more messages, or a text reply with `<message>` tags.
type TalkChoice = Message | Mapping[str, object] | Iterable[Message | Mapping[str, object]] | str | Completion | None


def format_message_tag(message: object) -> str:
    """Return a `<message>` tag with the fields of a `Message` or a mapping. If they are not JSON, it is malformed."""
    try:
        content = json.dumps(msgspec.to_builtins(message, enc_hook=_convert_value), separators=(",", ":"))
    except TypeError, ValueError, RecursionError:
        content = "not JSON"
    # Escaping keeps the text from ending the tag, and from being removed as reasoning.
    return "<message>{}</message>".format(content.replace("<", "\\u003c").replace("THINK]", "THINK\\u005d"))


def _convert_value(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # This detects a NumPy scalar without importing NumPy.
        return value.tolist()
    raise TypeError(f"{type(value).__name__} is not a JSON value")


def _create_name_parser(names: Sequence[str], **synonyms: int) -> Callable[[object], int]:
    indices_by_name = {name: index for index, name in enumerate(names)} | synonyms
    return lambda value: parse_name(value, indices_by_name)


_parse_boolean_name = _create_name_parser(("false", "true"), no=0, yes=1)
_MOVE_PARSERS = {
    "location": _create_name_parser(LOCATIONS),
    "strategy": _create_name_parser(STRATEGIES),
    "offer": parse_offer,
}
_CLAIM_PARSERS: dict[str, Callable[[object], int]] = {
    "card": _create_name_parser(CARD_CLAIMS, rumor=0),
    "motive": _create_name_parser(MOTIVES, social=2, **{"social capital": 2}),
    "locked_out": lambda value: int(value) if isinstance(value, bool) else _parse_boolean_name(value),
}
_ACT_GROUPS = (
    ("promise", _MOVE_PARSERS, MessageError.INVALID_PROMISE),
    ("claim", _CLAIM_PARSERS, MessageError.INVALID_CLAIM),
    ("request", _MOVE_PARSERS, MessageError.INVALID_REQUEST),
)


def normalize_keys(fields: Mapping[str, object]) -> dict[str, object]:
    """Return `fields` with keys in lower case and without surrounding spaces."""
    return {key.strip().lower(): value for key, value in fields.items()}


def has_misspelled_key(fields: Mapping[str, object], known_keys: Collection[str]) -> bool:
    """Return whether one of the first unknown keys in `fields` resembles one of `known_keys` that `fields` lacks.

    Ignoring such a key would drop an act without notice, so that a lie would not be counted.
    """
    unknown_keys = itertools.islice((key for key in fields if key not in known_keys), _MAX_CHECKED_KEYS)
    missing_keys = [key for key in known_keys if key not in fields]
    return any(difflib.get_close_matches(key[:_MAX_CHECKED_KEY_LENGTH], missing_keys, 1, 0.8) for key in unknown_keys)


def parse_acts(fields: Mapping[str, object]) -> ActFields | MessageError:
    """Convert the acts in a message's `fields`, whose keys are normalized, or return the error of the first bad one.

    An unknown key within an act is ignored, unless the act has no known key or the key is a misspelling.
    """
    acts = []
    for group_name, parsers, error in _ACT_GROUPS:
        group = fields.get(group_name)
        if not isinstance(group, dict | None):
            return error
        values = normalize_keys(group or {})
        if values and parsers.keys().isdisjoint(values):
            return error
        if has_misspelled_key(values, parsers):
            return MessageError.MISSPELLED_KEY
        for name, parse_value in parsers.items():
            value = values.get(name)
            act = NO_ACT if value is None else parse_value(value)
            if value is not None and act == INVALID_FIELD:
                return error
            acts.append(act)
    return tuple(acts)


def convert_acts(acts: ActFields) -> tuple[Promise | None, Claim | None, Request | None]:
    """Convert valid acts to their public types."""
    card, motive, locked_out = acts[3:6]
    claim = Claim(
        None if card == NO_ACT else CARD_CLAIMS[card],  # type: ignore[arg-type]
        None if motive == NO_ACT else MOTIVES[motive],  # type: ignore[arg-type]
        None if locked_out == NO_ACT else bool(locked_out),
    )
    return _convert_move(Promise, *acts[:3]), claim if claim != Claim() else None, _convert_move(Request, *acts[6:])


def _convert_move[Act: (Promise, Request)](act_type: type[Act], location: int, strategy: int, offer: int) -> Act | None:
    if location == strategy == offer == NO_ACT:
        return None
    return act_type(
        None if location == NO_ACT else LOCATIONS[location],  # type: ignore[arg-type]
        None if strategy == NO_ACT else STRATEGIES[strategy],  # type: ignore[arg-type]
        None if offer == NO_ACT else offer,
    )


def convert_recipient(recipient: int) -> int | Literal["all"]:
    """Convert the recipient that the rules read to the value of `Message.to`."""
    return "all" if recipient == ALL_SEATS else recipient
