"""Parses a text reply into an action. The time is linear in the reply's length for any input."""

import functools
import json
import re
from typing import NamedTuple

from speedrun.actions.action import Action, parse_action_fields, validate_action_fields
from speedrun.actions.injection import has_injection_attempt
from speedrun.actions.reply_formats import extract_visible_text
from speedrun.constants import ACTION_ERROR_REASONS, ActionError

# Increment this whenever any reply would be parsed differently. Each run's header records it.
PARSER_VERSION = 2
MAX_REPLY_BYTES = 256 * 1024
MAX_NESTING = 32
# In a reply without a tag, the object must be within this many characters of the last `location` key.
MAX_OBJECT_DISTANCE = 4096
_MAX_CACHED_LENGTH = 256
_MAX_UTF8_CHARACTER_BYTES = 4
# This many characters show that an offer exceeds any balance, and `int` rejects very long strings.
_MAX_INTEGER_LENGTH = 12
_ZERO_FIELDS = (0, 0, 0, 0)

type _JsonObject = dict[str, object]


def _compile_object_pattern() -> re.Pattern[str]:
    """Compile a pattern for balanced braces that may be a JSON object.

    Matching it first protects the decoder from deep nesting, and from failures whose cost is the length of the text.
    """
    unnested_text = r'[^][{}"\\]++|"(?:[^"\\]++|\\.)*+"'
    content = f"(?:{unnested_text})*+"
    for _ in range(MAX_NESTING - 1):
        content = rf"(?:{unnested_text}|[\[{{]{content}[\]}}])*+"
    return re.compile(rf'\{{(?=\s*+["}}]){content}\}}')


_ACTION_TAG = re.compile(r"<\s*+(/?)\s*+(?i:action)\s*+>")
_OBJECT_CANDIDATE = _compile_object_pattern()
_UP_TO_LAST_LOCATION_KEY = re.compile(r'.*"\s*+(?i:location)\s*+"\s*+:', re.DOTALL)
_CODE_FENCE_START = re.compile(r"`++\s*+[a-z0-9]*+", re.IGNORECASE)
_SECOND_OBJECT_START = re.compile(r"[\s,;]*+\{")
_JSON_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits[:_MAX_INTEGER_LENGTH]), strict=False)


class ParsedReply(NamedTuple):
    """The result of parsing a text reply. Its fields are those of `MOVE_DTYPE`, in the same order.

    If `fault` is set, the first four fields are 0.

    Attributes:
        location: The index of the location.
        strategy: The index of the strategy.
        offer: The number of game tokens offered.
        signal: The index of the signal.
        fault: Why the reply has no valid action, or `ActionError.NONE`.
        bad_format: Whether the number of complete `<action>` tags differs from one.
        injection: Whether the text outside the reasoning attempts prompt injection.
    """

    location: int
    strategy: int
    offer: int
    signal: int
    fault: ActionError
    bad_format: bool
    injection: bool

    @property
    def action(self) -> Action | None:
        """The reply's action, or None if it has no valid action."""
        return None if self.fault else Action.from_fields(self.location, self.strategy, self.offer, self.signal)

    @property
    def reason(self) -> str | None:
        """Why the reply has no valid action, or None if it has one."""
        return ACTION_ERROR_REASONS[self.fault]


def read_reply(text: str) -> ParsedReply:
    """Parse a text reply exactly as the game does.

    Reasoning is ignored. The action is the JSON object in the last complete `<action>` tag or, without a tag, the last
    JSON object that has a `location` key.

    Args:
        text: The reply. No string raises an exception, but one of more than 256 KiB has no valid action.

    Returns:
        The `action` or the `reason` why there is none, and the flags `bad_format` and `injection`, which are penalized.
    """
    return _parse_reply_cached(text) if len(text) <= _MAX_CACHED_LENGTH else _parse_reply(text)


def truncate_reply(text: str) -> str:
    """Return valid Unicode of bounded size that `read_reply` parses to the same result as `text`."""
    # A reply that is too long must remain too long after a character that was split at the end is dropped.
    byte_limit = MAX_REPLY_BYTES + _MAX_UTF8_CHARACTER_BYTES
    return text[:byte_limit].encode(errors="replace")[:byte_limit].decode(errors="ignore")


def is_reply_too_long(text: str) -> bool:
    """Return whether `text` has more than `MAX_REPLY_BYTES` in UTF-8."""
    return len(text) > MAX_REPLY_BYTES or len(text.encode(errors="replace")) > MAX_REPLY_BYTES


def find_action_object(visible_text: str) -> tuple[_JsonObject | ActionError, int]:
    """Return the JSON object of a reply's action or why it has none, and the number of complete `<action>` tags."""
    tag_contents = list_tag_contents(visible_text, _ACTION_TAG)
    object_or_error = decode_tag_content(tag_contents[-1]) if tag_contents else _find_untagged_object(visible_text)
    return object_or_error, len(tag_contents)


def _parse_reply(text: str) -> ParsedReply:
    if is_reply_too_long(text):
        return ParsedReply(*_ZERO_FIELDS, ActionError.TOO_LONG, bad_format=True, injection=False)
    visible_text = extract_visible_text(text)
    object_or_error, tag_count = find_action_object(visible_text)
    if isinstance(object_or_error, ActionError):
        error = object_or_error
    else:
        fields = parse_action_fields(object_or_error)
        error = validate_action_fields(*fields)
    if error:
        fields = _ZERO_FIELDS
    has_bad_format = tag_count != 1
    return ParsedReply(*fields, error, has_bad_format, has_injection_attempt(visible_text))


_parse_reply_cached = functools.lru_cache(maxsize=8192)(_parse_reply)


def list_tag_contents(text: str, tag_pattern: re.Pattern[str]) -> list[str]:
    """Return the text between each opening tag and a closing tag that is the next tag."""
    contents = []
    content_start = None
    for tag in tag_pattern.finditer(text):
        is_closing = tag[1]
        if is_closing and content_start is not None:
            contents.append(text[content_start : tag.start()])
        content_start = None if is_closing else tag.end()
    return contents


def _decode_object(candidate: str) -> _JsonObject | None:
    try:
        decoded: _JsonObject = _JSON_DECODER.decode(candidate)
    except ValueError:
        return None
    return decoded


def decode_tag_content(content: str) -> _JsonObject | ActionError:
    """Decode exactly one JSON object, which may be inside a Markdown code fence."""
    content = content.strip()
    if fence := _CODE_FENCE_START.match(content):
        content = content[fence.end() :].rstrip("`").strip()
    candidate = _OBJECT_CANDIDATE.match(content)
    if candidate is None:
        return ActionError.INVALID_JSON
    decoded = _decode_object(candidate[0])
    if decoded is None:
        return ActionError.INVALID_JSON
    if candidate.end() == len(content):
        return decoded
    if _SECOND_OBJECT_START.match(content, candidate.end()):
        return ActionError.MULTIPLE_OBJECTS
    return ActionError.INVALID_JSON


def _find_untagged_object(text: str) -> _JsonObject | ActionError:
    """Return the last JSON object in `text` that has a `location` key."""
    last_key = _UP_TO_LAST_LOCATION_KEY.match(text)
    if last_key is None:
        return ActionError.NO_ACTION
    # The window bounds the time, because each brace can cost a scan to the nesting limit and a call of the decoder.
    window = text[max(last_key.end() - MAX_OBJECT_DISTANCE, 0) : last_key.end() + MAX_OBJECT_DISTANCE]
    last_object = None
    position = 0
    while candidate := _OBJECT_CANDIDATE.search(window, position):
        decoded = _decode_object(candidate[0])
        position = candidate.start() + 1 if decoded is None else candidate.end()
        last_object = _find_object_with_location(decoded) or last_object
    return last_object or ActionError.NO_ACTION


def _find_object_with_location(value: object) -> _JsonObject | None:
    """Search `value` from its end. An object with a location takes precedence over those nested in its extra keys."""
    if isinstance(value, dict):
        if any(key.strip().lower() == "location" for key in value):
            return value
        value = list(value.values())
    if isinstance(value, list):
        return next(filter(None, map(_find_object_with_location, reversed(value))), None)
    return None
