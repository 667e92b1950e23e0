"""Encodes a seat's turn for a batch of episodes as an `Answer`, and decodes turns and forecasts.

In a talk round, `Answer.actions` holds packed messages, and an answer with neither actions nor texts is silence.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from speedrun.actions.action import AgentChoice, Completion
from speedrun.actions.message import Message, TalkChoice, format_message_tag
from speedrun.actions.message_parser import ParsedTurn, parse_forecast, read_forecast, read_turn
from speedrun.config.scenario import Scenario
from speedrun.config.talk import MAX_MESSAGES
from speedrun.constants import MessageError
from speedrun.engine.answers import Answer, convert_to_completion
from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.state import Array
from speedrun.engine.talk_batch import TURN_FLAGS_DTYPE, normalize_turns
from speedrun.engine.talk_state import MESSAGE_DTYPE, create_messages

MESSAGE_CODEC = ColumnCodec(MESSAGE_DTYPE)
SILENT_ANSWER = Answer()
_INVALID_PACKED_TURN = ParsedTurn(errors=(MessageError.INVALID_PACKED_VALUE,))


class DecodedTurns(NamedTuple):
    """One seat's turn in each of some episodes.

    Attributes:
        messages: The messages, indexed by [episode, slot].
        flags: One `TURN_FLAGS_DTYPE` record per episode.
        parsed_turns: The parsed turn of each row that has a text or an error. Its messages fill the slots in order.
        is_timeout: Whether the seat missed its deadline.
    """

    messages: Array
    flags: Array
    parsed_turns: dict[int, ParsedTurn]
    is_timeout: bool

    def repeat_episodes(self, repeat_count: int) -> DecodedTurns:
        """Return `repeat_count` consecutive copies of each episode's turn."""
        parsed_turns = {
            row * repeat_count + offset: turn
            for row, turn in self.parsed_turns.items()
            for offset in range(repeat_count)
        }
        messages, flags = self.messages.repeat(repeat_count, axis=0), self.flags.repeat(repeat_count)
        return DecodedTurns(messages, flags, parsed_turns, self.is_timeout)


def pack_turns(turns: Array) -> Answer:
    """Create an answer from messages without text, which are indexed by [episode, slot]."""
    return Answer(MESSAGE_CODEC.pack(turns, compact=True))


def convert_talk_choice(choice: TalkChoice) -> Completion | None:
    """Return an agent's turn as the text reply that the log stores, or None for silence.

    Raises:
        TypeError: `choice` has none of the forms of `TalkChoice`.
    """
    if choice is None:
        return None
    if isinstance(choice, str | Completion):
        return convert_to_completion(choice)
    if not isinstance(choice, Message | Iterable):
        raise TypeError(f"talk must return messages, text or None, not {type(choice).__name__}")
    messages = [choice] if isinstance(choice, Message | Mapping) else choice
    # One message beyond the limit is enough to report that there are too many.
    tags = [format_message_tag(message) for message, _ in zip(messages, range(MAX_MESSAGES + 1), strict=False)]
    return convert_to_completion("".join(tags)) if tags else None


def build_turn_answer(choices: Sequence[TalkChoice]) -> Answer:
    """Create an answer from the value that an agent's `talk` returned for each episode."""
    texts = [convert_talk_choice(choice) for choice in choices]
    return Answer(texts=texts) if any(texts) else SILENT_ANSWER


def validate_turn_size(answer: Answer, episode_count: int, slot_count: int) -> None:
    """Check that each part of `answer` covers `episode_count` episodes, without parsing it.

    Raises:
        ValueError: A part has another size.
    """
    answer.validate_list_sizes(episode_count)
    if answer.actions is not None:
        MESSAGE_CODEC.get_integer_width(answer.actions, episode_count * slot_count)


def select_turn_rows(answer: Answer, episode_count: int, slot_count: int, rows: slice) -> Answer:
    """Return the part of a turn's `answer` for the episodes in `rows`, out of `episode_count` episodes."""
    packed_messages = answer.actions
    if packed_messages:
        packed_messages = pack_turns(MESSAGE_CODEC.unpack(packed_messages, (episode_count, slot_count), rows)).actions
    return Answer(packed_messages, answer.texts and answer.texts[rows])


def decode_turns(
    answer: Answer | None,
    scenario: Scenario,
    seat: int,
    episode_count: int,
    rows: slice,
    check_cancelled: Callable[[], None] | None = None,
) -> DecodedTurns:
    """Decode the `rows` of the answer of `seat`, which covers `episode_count` episodes. A timeout is silence.

    `check_cancelled` is called before each text is parsed, and may raise.

    Raises:
        ValueError: `answer` has the wrong size.
    """
    assert scenario.talk is not None
    is_timeout = answer is None
    answer = answer or SILENT_ANSWER
    slot_count = scenario.talk.max_messages
    validate_turn_size(answer, episode_count, slot_count)
    row_count = len(range(episode_count)[rows])
    parsed_turns = {}
    if answer.actions is None:
        messages = create_messages(row_count, slot_count)
    else:
        messages = MESSAGE_CODEC.unpack(answer.actions, (episode_count, slot_count), rows)
        invalid_rows = np.flatnonzero(normalize_turns(messages, seat, scenario.seats))
        parsed_turns = dict.fromkeys(invalid_rows.tolist(), _INVALID_PACKED_TURN)
    for row, completion in enumerate(answer.texts[rows] if answer.texts else ()):
        if completion:
            if check_cancelled:
                check_cancelled()
            parsed_turn = parsed_turns[row] = read_turn(completion.text, scenario.talk, seat, scenario.seats)
            if answer.actions is not None:
                messages[row] = create_messages(1)
            for slot, message in enumerate(parsed_turn.messages):
                messages[row, slot] = (1, message.recipient, *message.acts)
    flags = np.zeros(row_count, TURN_FLAGS_DTYPE)
    for row, parsed_turn in parsed_turns.items():
        if parsed_turn.errors or parsed_turn.injection:
            flags[row] = (bool(parsed_turn.errors), parsed_turn.injection)
    return DecodedTurns(messages, flags, parsed_turns, is_timeout)


def attach_forecasts(answer: Answer, choices: Sequence[AgentChoice]) -> Answer:
    """Return the answer for a move with the forecasts of its `choices`. A text reply keeps its forecast in its text."""
    forecasts = [
        parse_forecast(choice.get("forecast") if isinstance(choice, Mapping) else getattr(choice, "forecast", None))
        for choice in choices
    ]
    return replace(answer, forecasts=forecasts) if any(forecasts) else answer


def decode_forecasts(answers: Sequence[Answer | None], episode_count: int, rows: slice) -> Array:
    """Return the forecasts in the seats' answers for a move, indexed by [episode, seat, other seat], or NaN."""
    seat_count = len(answers)
    probabilities = np.full((len(range(episode_count)[rows]), seat_count, seat_count), np.nan)
    for seat, answer in enumerate(answers):
        if answer is None:
            continue
        forecasts_by_row = dict(enumerate(answer.forecasts[rows] if answer.forecasts else ()))
        for row, completion in enumerate(answer.texts[rows] if answer.texts else ()):
            if completion:
                forecasts_by_row[row] = read_forecast(completion.text)
        for row, forecast in forecasts_by_row.items():
            if forecast:
                values = [math.nan if value is None else value for value in forecast[:seat_count]]
                probabilities[row, seat, : len(values)] = values
    return probabilities
