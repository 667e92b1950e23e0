"""Builds the turn with which a fork withholds or replaces one logged message."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

from replay.errors import LogError
from replay.log.events import ForkPoint
from replay.log.reader import Batch
from replay.playback.replayer import Replayer
from speedrun.actions.message import Message, format_message_tag
from speedrun.actions.message_parser import read_turn
from speedrun.constants import MESSAGE_ERROR_REASONS
from speedrun.engine.answers import Answer
from speedrun.engine.turns import build_turn_answer, pack_turns
from speedrun.errors import SpeedRunError
from speedrun.observations.conversation import ConversationBatch

type ForkMessage = Message | Mapping[str, object] | str
# This keeps the format penalty of a turn whose valid messages are written anew.
_MALFORMED_TAG = "<message>malformed</message>"


class MessageEdit(NamedTuple):
    """A change to one message.

    Attributes:
        message_index: The index of the message among those that the seat sent in the step, from 0.
        replacement: The new message, or None to withhold it.
    """

    message_index: int
    replacement: ForkMessage | None


def build_edited_turn(batch: Batch, point: ForkPoint, edit: MessageEdit) -> tuple[int, Answer]:
    """Return the index of the round of the edited message, and the answer that replaces the seat's turn in it.

    Raises:
        LogError: The seat sent no such message in the step.
        SpeedRunError: The replacement is invalid.
    """
    replayer = Replayer.from_batch(batch, batch.get_row_slice(point.episode))
    episodes = replayer.episodes
    if not isinstance(episodes, ConversationBatch):
        raise LogError(f"run {batch.run.index} has no messages, because its scenario has no talk")
    next(itertools.islice(replayer.iter_steps(batch), point.step - 1, None))
    sent = [
        (round_index, slot, message)
        for round_index in range(episodes.round_count)
        for _, slot, message in episodes.iter_messages(round_index)
        if message.sender == point.seat
    ]
    if not 0 <= edit.message_index < len(sent):
        raise LogError(
            f"no message {edit.message_index}: seat {point.seat} sent {len(sent)} in step {point.step}, numbered from 0"
        )
    edited_round, edited_slot, edited_message = sent[edit.message_index]
    logged_turn = episodes.decoded_turns[edited_round][point.seat]
    if edited_message.is_templated and edit.replacement is None:
        turns = logged_turn.messages.copy()
        turns["is_sent"][0, edited_slot] = 0
        return edited_round, pack_turns(turns)
    tags_by_slot = {slot: message.to_text() for round_index, slot, message in sent if round_index == edited_round}
    tags_by_slot[edited_slot] = (
        "" if edit.replacement is None else _format_replacement(batch, point.seat, edit.replacement)
    )
    if edited_message.is_templated and len(tags_by_slot) > 1:  # Rewriting the others would show their acts to a model.
        raise SpeedRunError(
            f"seat {point.seat} is scripted and sent {len(tags_by_slot)} messages in that round, so one can be "
            "withheld but not replaced"
        )
    reply = "".join(tags_by_slot.values()) + _MALFORMED_TAG * int(logged_turn.flags["bad_format"][0])
    return edited_round, build_turn_answer([reply])


def _format_replacement(batch: Batch, seat: int, replacement: ForkMessage) -> str:
    scenario = batch.run.header.scenario
    assert scenario.talk is not None
    tag = f"<message>{replacement}</message>" if isinstance(replacement, str) else format_message_tag(replacement)
    parsed_turn = read_turn(tag, scenario.talk, seat, scenario.seats)
    if parsed_turn.errors or len(parsed_turn.messages) != 1:
        reason = MESSAGE_ERROR_REASONS[parsed_turn.errors[0]] if parsed_turn.errors else "it must have text or an act"
        raise SpeedRunError(
            f'invalid message: {reason}. Pass JSON such as {{"text": "Hi", "claim": {{"card": "real"}}}}.'
        )
    return tag
