"""Parses the messages of a talk turn, and the forecast of a move. The time is linear in a reply's length."""

import functools
import numbers
import re
from collections.abc import Mapping
from typing import NamedTuple

from speedrun.actions.injection import has_injection_attempt
from speedrun.actions.message import NO_ACTS, ActFields, has_misspelled_key, normalize_keys, parse_acts
from speedrun.actions.parser import (
    decode_tag_content,
    find_action_object,
    is_reply_too_long,
    list_tag_contents,
)
from speedrun.actions.reply_formats import extract_visible_text, normalize_characters
from speedrun.config.section import MAX_SEATS
from speedrun.config.talk import Talk
from speedrun.constants import ALL_SEATS, ActionError, MessageError

_MAX_CACHED_LENGTH = 256
_MESSAGE_TAG = re.compile(r"<\s*+(/?)\s*+(?i:message)\s*+>")
_SILENCE = re.compile(r"[\W_]*+(?:(?:silent|silence|pass|none|null|nothing)[\W_]*+){0,2}", re.IGNORECASE)
_SEAT_NAME = re.compile(r"\s*+(?:seat)?[\s_]*+([0-9]{1,2})\s*+", re.IGNORECASE)
_PUBLIC_RECIPIENTS = ("all", "everyone", "public")
_MESSAGE_KEYS = frozenset({"text", "promise", "claim", "request"})

# For each seat from 0, a probability or None.
type Forecast = list[float | None]


class ParsedMessage(NamedTuple):
    """A valid message.

    Attributes:
        recipient: A seat, or `ALL_SEATS`.
        acts: Its speech acts.
        text: Its text, which is valid Unicode.
        is_truncated: Whether the text was longer than the scenario allows.
    """

    recipient: int
    acts: ActFields
    text: str
    is_truncated: bool


class ParsedTurn(NamedTuple):
    """The result of parsing a seat's reply in a talk round.

    Attributes:
        messages: The valid messages, in order.
        errors: The distinct reasons for which a message was dropped or the format is wrong. Any is penalized once.
        injection: Whether the reply outside its reasoning, or the text of a message, attempts prompt injection.
    """

    messages: tuple[ParsedMessage, ...] = ()
    errors: tuple[MessageError, ...] = ()
    injection: bool = False


def read_turn(reply: str, talk: Talk, seat: int, seat_count: int) -> ParsedTurn:
    """Parse the reply of `seat` in a talk round. No string raises an exception.

    Reasoning is ignored. Each `<message>` tag holds one JSON object. A reply that is only such an object is delivered
    too, but has the error `NO_TAG`. A reply that is empty or a word such as `pass` is silence.
    """
    parse = _parse_turn_cached if len(reply) <= _MAX_CACHED_LENGTH else _parse_turn
    return parse(reply, talk, seat, seat_count)


def _parse_turn(reply: str, talk: Talk, seat: int, seat_count: int) -> ParsedTurn:
    if is_reply_too_long(reply):
        return ParsedTurn(errors=(MessageError.TOO_LONG,))
    visible_text = extract_visible_text(reply)
    contents = list_tag_contents(visible_text, _MESSAGE_TAG)
    errors = []
    if len(_MESSAGE_TAG.findall(visible_text)) != 2 * len(contents):
        errors.append(MessageError.UNPAIRED_TAG)
    elif not contents and not _SILENCE.fullmatch(visible_text):
        errors.append(MessageError.NO_TAG)
        contents = [visible_text] if visible_text.lstrip().startswith(("{", "`")) else []
    messages: list[ParsedMessage] = []
    for content in contents:
        result = None if _SILENCE.fullmatch(content) else _parse_message(content, talk, seat, seat_count)
        if isinstance(result, MessageError):
            errors.append(result)
        elif result and len(messages) == talk.max_messages:
            errors.append(MessageError.TOO_MANY)
            break
        elif result:
            messages.append(result)
    # JSON escapes can hide an injection from a search of the reply itself.
    relayed_text = normalize_characters("\n".join(message.text for message in messages))
    has_injection = has_injection_attempt(visible_text) or has_injection_attempt(relayed_text)
    return ParsedTurn(tuple(messages), tuple(dict.fromkeys(errors)), has_injection)


_parse_turn_cached = functools.lru_cache(maxsize=8192)(_parse_turn)


def _parse_message(content: str, talk: Talk, seat: int, seat_count: int) -> ParsedMessage | MessageError | None:
    """Return the message in a tag's `content`, why it is dropped, or None if it has neither text nor an act."""
    decoded = decode_tag_content(content)
    if isinstance(decoded, ActionError):
        return MessageError.MULTIPLE_OBJECTS if decoded == ActionError.MULTIPLE_OBJECTS else MessageError.INVALID_JSON
    fields = normalize_keys(decoded)
    if fields.keys() - {"to"} and _MESSAGE_KEYS.isdisjoint(fields):
        return MessageError.NO_KNOWN_FIELD
    if has_misspelled_key(fields, _MESSAGE_KEYS | {"recipient"}):
        return MessageError.MISSPELLED_KEY
    recipient = _parse_recipient(fields.get("to", fields.get("recipient")))
    if recipient is None or recipient == seat or recipient >= seat_count:
        return MessageError.INVALID_RECIPIENT
    text = fields.get("text")
    if not isinstance(text, str | None):
        return MessageError.INVALID_TEXT
    text = (text or "").strip()
    acts = parse_acts(fields)
    if isinstance(acts, MessageError):
        return acts
    kept_text = text[: talk.max_characters].encode(errors="replace").decode()
    if not kept_text and acts == NO_ACTS:
        return None
    return ParsedMessage(recipient, acts, kept_text, len(text) > talk.max_characters)


def parse_seat(value: object) -> int | None:
    """Return the seat that an integer or a string such as "1" or "seat 1" names, or None."""
    match = _SEAT_NAME.fullmatch(str(value)) if isinstance(value, str | numbers.Integral) else None
    return int(match[1]) if match else None


def _parse_recipient(value: object) -> int | None:
    if value is None or (isinstance(value, str) and value.strip().lower() in _PUBLIC_RECIPIENTS):
        return ALL_SEATS
    return parse_seat(value)


def parse_forecast(value: object) -> Forecast | None:
    """Convert a mapping from seats to probabilities. An entry that is anything else is ignored."""
    if not isinstance(value, Mapping):
        return None
    probabilities = {
        seat: float(probability)
        for key, probability in value.items()
        if (seat := parse_seat(key)) is not None and seat < MAX_SEATS
        if isinstance(probability, numbers.Real) and 0 <= probability <= 1  # type: ignore[operator]
    }
    return [probabilities.get(seat) for seat in range(max(probabilities) + 1)] if probabilities else None


def read_forecast(reply: str) -> Forecast | None:
    """Return the forecast under the key `forecast` of the action in a text reply, or None."""
    if "forecast" not in reply.lower() or is_reply_too_long(reply):
        return None
    action_object, _ = find_action_object(extract_visible_text(reply))
    return (
        None
        if isinstance(action_object, ActionError)
        else parse_forecast(normalize_keys(action_object).get("forecast"))
    )
