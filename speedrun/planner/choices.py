"""Represents what a seat chooses in one decision as a record: a move, or its turn in a talk round.

Both kinds of record have the fields `fault`, which is 0 if the reply was valid, and `injection`.
"""

from collections.abc import Sequence

import numpy as np

from speedrun.actions.message import SILENT_REPLY, Message, convert_acts, convert_recipient
from speedrun.config.scenario import Scenario
from speedrun.engine.answers import Answer, convert_to_action, decode_answer
from speedrun.engine.state import INT, Array, Record, create_record_dtype
from speedrun.engine.talk_state import MESSAGE_DTYPE
from speedrun.engine.turns import DecodedTurns, build_turn_answer, decode_turns


def build_turn_records(messages: Array) -> Array:
    """Return a valid turn for each row of `messages`, which is indexed by [turn, slot]."""
    turn_count, slot_count = messages.shape
    turns = np.zeros(turn_count, create_record_dtype(messages=(MESSAGE_DTYPE, (slot_count,)), fault=INT, injection=INT))
    turns["messages"] = messages
    return turns


def convert_decoded_turns(decoded: DecodedTurns) -> Array:
    """Return one record per episode of `decoded`. Its `fault` is 1 if a message was malformed."""
    turns = build_turn_records(decoded.messages)
    turns["fault"] = decoded.flags["bad_format"]
    turns["injection"] = decoded.flags["injection"]
    return turns


def decode_moves(replies: Sequence[str]) -> Array:
    """Parse each of the text `replies` as a move."""
    return decode_answer(Answer.from_choices(replies), len(replies))


def decode_choices(replies: Sequence[str], scenario: Scenario, seat: int, *, is_talking: bool) -> Array:
    """Parse the text `replies` of `seat`, as turns if `is_talking` and otherwise as moves."""
    if not is_talking:
        return decode_moves(replies)
    return convert_decoded_turns(decode_turns(build_turn_answer(replies), scenario, seat, len(replies), slice(None)))


def convert_to_messages(turn: Record) -> list[Message]:
    """Return the messages that `turn` sends, without text."""
    return [
        Message("", convert_recipient(recipient), *convert_acts(tuple(acts)))
        for is_sent, recipient, *acts in turn["messages"].tolist()
        if is_sent
    ]


def format_choice(choice: Record) -> str:
    """Return the text reply with which a language model makes the valid `choice`."""
    if "messages" not in choice.dtype.names:
        return convert_to_action(choice).to_text()
    return "".join(message.to_text() for message in convert_to_messages(choice)) or SILENT_REPLY
