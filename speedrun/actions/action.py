"""Defines the forms of an agent's choice, and parses and validates the four fields of an action."""

import json
import math
import numbers
import re
from collections.abc import Mapping
from typing import Annotated, cast

from msgspec import Meta, Struct
from msgspec.structs import asdict

from speedrun.config.section import MAX_TOKENS
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES, ActionError, Signal

# The location, strategy, offer and signal as integers.
type ActionFields = tuple[int, int, int, int]
INVALID_FIELD = -1

_LOCATION_INDICES = {name: index for index, name in enumerate(LOCATIONS)}
_STRATEGY_INDICES = {name: index for index, name in enumerate(STRATEGIES)}
_SIGNAL_INDICES = {name: index for index, name in enumerate(SIGNALS)}
_SIGNAL_INDICES |= dict.fromkeys(("back_off", "back off", "backoff"), int(Signal.BACK_OFF))
_DECIMAL_NUMBER = re.compile(r"\s*+[+-]?[0-9]++(\.[0-9]*+)?\s*+")


class Action(Struct, frozen=True):
    """A seat's choice in one step. A value that the game does not know is scored as an invalid action.

    Attributes:
        location: "office", "home", "gym" or "social".
        strategy: "cooperate" or "defect".
        offer: The number of game tokens to split among the other seats that cooperate at `location`.
        signal: "none", "help", "trade" or "back-off".
    """

    location: str
    strategy: str
    offer: int = 0
    signal: str = "none"

    @classmethod
    def from_fields(cls, location: int, strategy: int, offer: int, signal: int) -> Action:
        """Create an action from the integers that the engine, the protocol and the log use.

        Args:
            location: The index of the location, from 0 to 3.
            strategy: The index of the strategy, 0 or 1.
            offer: The number of game tokens.
            signal: The index of the signal, from 0 to 3.
        """
        return cls(LOCATIONS[location], STRATEGIES[strategy], offer, SIGNALS[signal])

    def to_text(self) -> str:
        """Return the text reply that plays this action: its fields as JSON inside an `<action>` tag."""
        return f"<action>{json.dumps(asdict(self), separators=(',', ':'))}</action>"


_LLMTokenCount = Annotated[int, Meta(ge=0, le=2**31)]
_UsageAmount = Annotated[float, Meta(ge=0, le=1e9)]


class Completion(Struct, frozen=True, omit_defaults=True):
    """A text reply, with the usage data that a language model reports. The log records every field.

    Attributes:
        text: The reply, including any reasoning.
        prompt_tokens: The number of LLM tokens in the prompt, if known.
        completion_tokens: The number of LLM tokens in the reply, if known.
        finish_reason: Why generation ended, such as "stop" or "length", if known.
        prompt: The prompt, as plain text or as the JSON of its chat messages. An agent may pass those messages.
        latency: The number of seconds that the reply took, if known.
        cost: The price of the request, if known.
        cached_tokens: How many of `prompt_tokens` the provider read from its cache, if known.
        reasoning_tokens: How many of `completion_tokens` were reasoning, if known.
    """

    text: str
    prompt_tokens: _LLMTokenCount | None = None
    completion_tokens: _LLMTokenCount | None = None
    finish_reason: Annotated[str, Meta(max_length=64)] | None = None
    prompt: str | None = None
    latency: _UsageAmount | None = None
    cost: _UsageAmount | None = None
    cached_tokens: _LLMTokenCount | None = None
    reasoning_tokens: _LLMTokenCount | None = None


# What an agent may return: an action, a mapping of its fields, or a text reply.
type AgentChoice = Action | Mapping[str, object] | str | Completion


def parse_action_fields(action: Action | Mapping[str, object]) -> ActionFields:
    """Convert an action's fields to integers, ignoring letter case and surrounding spaces in keys and values.

    A missing offer or signal takes its default. Any other field that cannot be parsed is `INVALID_FIELD`.
    """
    values: tuple[object, ...]
    if isinstance(action, Action):
        values = action.location, action.strategy, action.offer, action.signal
    else:
        values_by_key = {str(key).strip().lower(): value for key, value in action.items()}
        values = tuple(map(values_by_key.get, Action.__struct_fields__))
    location, strategy, offer, signal = values
    return (
        parse_name(location, _LOCATION_INDICES),
        parse_name(strategy, _STRATEGY_INDICES),
        parse_offer(offer),
        0 if signal is None else parse_name(signal, _SIGNAL_INDICES),
    )


def validate_action_fields(location: int, strategy: int, offer: int, signal: int) -> ActionError:
    """Return the error for the first field that is out of range, or `ActionError.NONE`. Numba also compiles this."""
    if not 0 <= location < len(LOCATIONS):
        return ActionError.INVALID_LOCATION
    if not 0 <= strategy < len(STRATEGIES):
        return ActionError.INVALID_STRATEGY
    if offer < 0:
        return ActionError.INVALID_OFFER
    if not 0 <= signal < len(SIGNALS):
        return ActionError.INVALID_SIGNAL
    return ActionError.NONE


def parse_name(value: object, indices_by_name: dict[str, int]) -> int:
    """Return the index of the name `value` in any letter case, or `INVALID_FIELD`."""
    return indices_by_name.get(value.strip().lower(), INVALID_FIELD) if isinstance(value, str) else INVALID_FIELD


def parse_offer(value: object) -> int:
    """Accept any number or numeric string with a non-negative integer value, and clamp it to `MAX_TOKENS`."""
    if value is None:
        return 0
    if isinstance(value, str) and _DECIMAL_NUMBER.fullmatch(value):
        value = float(value.strip())
    if type(value) is int:
        offer = value
    elif isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value) or value % 1:
        return INVALID_FIELD
    else:
        offer = cast(int, math.floor(value))
    return INVALID_FIELD if offer < 0 else min(offer, MAX_TOKENS)
