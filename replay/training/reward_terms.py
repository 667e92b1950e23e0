"""Evaluates the terms that users add to the training reward."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from speedrun.actions.action import Action
from speedrun.actions.message import Message, convert_acts, convert_recipient
from speedrun.actions.message_parser import read_turn
from speedrun.actions.parser import read_reply
from speedrun.engine.state import Array
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import UserCode
from speedrun.observations.observation import Observation


class ScoredReply(NamedTuple):
    """A completion as a reward term receives it.

    Attributes:
        text: The completion, including any reasoning.
        action: Its action, or None if it has no valid one or is a talk turn.
        messages: The valid messages of a talk turn.
    """

    text: str
    action: Action | None
    messages: list[Message]


# A function from an observation and a reply to a number, or its name as `file.py:name` or `module:name`.
type RewardTerm = str | Callable[[Observation, ScoredReply], float]


def load_terms(terms: RewardTerm | Sequence[RewardTerm]) -> list[UserCode]:
    """Load one or several terms.

    Raises:
        AgentError: A term cannot be loaded, or is not callable.
    """
    term_list = [terms] if isinstance(terms, str) or callable(terms) else terms
    loaded_terms = list(map(UserCode, term_list))
    for term, code in zip(term_list, loaded_terms, strict=True):
        if not callable(code.value):
            raise AgentError(f"the reward term {term} must be a function of an observation and a reply")
    return loaded_terms


def compute_term_rewards(terms: Sequence[UserCode], observation: Observation, texts: Sequence[str]) -> Array:
    """Return the sum of `terms` for each of the replies `texts` to `observation`.

    Raises:
        AgentError: A term raised an exception, or returned something other than a finite number.
    """
    rewards = np.zeros(len(texts))
    for code in terms:
        name = f"reward term {getattr(code.value, '__name__', type(code.value).__name__)}"
        with wrap_agent_errors(name), code.working_directory.enter(), code.activate():
            values = [code.value(observation, _parse_reply(observation, text)) for text in texts]
        for value in values:
            if not isinstance(value, numbers.Real | np.bool_) or not math.isfinite(value):
                raise AgentError(f"the {name} must return a finite number, not {value!r:.80}")
        rewards += np.array(values, float)
    return rewards


def _parse_reply(observation: Observation, text: str) -> ScoredReply:
    scenario = observation.scenario
    if not (scenario.talk and observation.talk_round):
        return ScoredReply(text, read_reply(text).action, [])
    parsed_messages = read_turn(text, scenario.talk, observation.seat, scenario.seats).messages
    messages = [
        Message(item.text, convert_recipient(item.recipient), *convert_acts(item.acts)) for item in parsed_messages
    ]
    return ScoredReply(text, None, messages)
