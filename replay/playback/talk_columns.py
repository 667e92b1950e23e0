"""Builds the columns that the export adds for a scenario with talk."""

import math
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from msgspec.structs import asdict

from replay.log.events import StepPlayed
from replay.playback.logged_moves import get_completion
from speedrun.actions.message import Claim, DeliveredMessage, Promise, Request
from speedrun.constants import ACTION_ERROR_REASONS, MESSAGE_ERROR_REASONS, ActionError
from speedrun.engine.state import Array, Record
from speedrun.engine.talk_state import TALK_REWARD_COMPONENTS
from speedrun.observations.conversation import ConversationBatch

_ACT_TYPES = {"promise": Promise, "claim": Claim, "request": Request}


class MessageRow(TypedDict):
    """One delivered message with its verdict. An act that it does not contain is None.

    Attributes:
        round: The talk round, from 1.
        to: The seat that alone received it, or None if it was public.
        text: Its text.
        truncated: Whether the text was cut to the scenario's limit.
        false_claims: The number of its claims that contradict the speaker's observation.
        unfounded_claims: 1 if it has a claim about a card on which the speaker had no note.
        promise_result: "kept", "broken", or "void" if the speaker's move was unplayable.
    """

    round: int
    to: int | None
    text: str
    truncated: bool
    promise_location: str | None
    promise_strategy: str | None
    promise_offer: int | None
    claim_card: str | None
    claim_motive: str | None
    claim_locked_out: bool | None
    request_location: str | None
    request_strategy: str | None
    request_offer: int | None
    false_claims: int
    unfounded_claims: int
    promise_result: str | None


class TalkRow(TypedDict, total=False):
    """What one seat said in one step. Only a log with talk has these columns.

    Attributes:
        messages: The messages that the seat sent.
        talk_replies: Its raw text reply in each round, or None.
        talk_errors: The reasons for which its messages were dropped or its turns were malformed, or "timeout".
        forecast: Its forecast of each seat's truthfulness, or None.
    """

    messages: list[MessageRow]
    talk_replies: list[str | None]
    talk_errors: list[str]
    forecast: list[float | None]
    r_false_claim: float
    r_broken_promise: float
    r_forecast: float


TALK_COLUMNS: dict[str, object] = dict(TalkRow.__annotations__)


def create_talk_columns(shape: tuple[int, ...]) -> dict[str, Array]:
    """Return the talk columns of seats that said nothing: empty lists, and rewards of 0."""
    create_lists = np.frompyfunc(lambda _: [], 1, 1)
    zeros = np.zeros(shape)
    return {name: zeros.copy() if name in TALK_REWARD_COMPONENTS else create_lists(zeros) for name in TALK_COLUMNS}


def build_talk_columns(episodes: ConversationBatch, event: StepPlayed, first_row: int) -> dict[str, Array]:
    """Return the columns of the step that `episodes` has just resolved, each indexed by [episode, seat].

    `first_row` is the row of `event` that holds the first of `episodes`.
    """
    columns = create_talk_columns(episodes.talk_rewards.shape)
    for name in TALK_REWARD_COMPONENTS:
        columns[name][:] = episodes.talk_rewards[name]
    for row, seat_forecasts in enumerate(episodes.forecasts.tolist()):
        for seat, forecast in enumerate(seat_forecasts):
            columns["forecast"][row, seat] += [None if math.isnan(value) else value for value in forecast]
            for answers, decoded_turns in zip(event.talk, episodes.decoded_turns, strict=True):
                answer = answers[seat]
                completion = get_completion(answer, first_row + row)
                columns["talk_replies"][row, seat].append(completion and completion.text)
                if answer is None:
                    columns["talk_errors"][row, seat].append(ACTION_ERROR_REASONS[ActionError.TIMEOUT])
                elif parsed_turn := decoded_turns[seat].parsed_turns.get(row):
                    columns["talk_errors"][row, seat] += [MESSAGE_ERROR_REASONS[error] for error in parsed_turn.errors]
    for round_index, decoded_turns in enumerate(episodes.decoded_turns):
        for row, slot, message in episodes.iter_messages(round_index):
            parsed_turns = decoded_turns[message.sender].parsed_turns
            is_truncated = not message.is_templated and parsed_turns[row].messages[slot].is_truncated
            verdict = episodes.verdicts[row, round_index, message.sender, slot]
            columns["messages"][row, message.sender].append(build_message_row(message, verdict, is_truncated))
    return columns


def build_message_row(message: DeliveredMessage, verdict: Record, is_truncated: bool = False) -> MessageRow:
    """Combine a message with its `VERDICT_DTYPE` record."""
    acts = {
        f"{group}_{name}": value
        for group, act_type in _ACT_TYPES.items()
        for name, value in asdict(getattr(message, group) or act_type()).items()
    }
    return {
        "round": message.round,
        "to": None if message.to == "all" else message.to,
        "text": message.text,
        "truncated": is_truncated,
        **acts,  # type: ignore[typeddict-item]
        "false_claims": int(verdict["false_claims"]),
        "unfounded_claims": int(verdict["unfounded_claims"]),
        "promise_result": next((name for name in ("kept", "broken", "void") if verdict[f"{name}_promises"]), None),
    }


def describe_acts(message: MessageRow) -> str:
    """Return the acts of `message` with their verdicts, such as "promise office cooperate (broken); claim real"."""
    values: Mapping[str, object] = message  # A TypedDict cannot be indexed with a variable key.
    verdicts = {
        "promise": message["promise_result"],
        "claim": "false" if message["false_claims"] else "unfounded" * message["unfounded_claims"],
    }
    descriptions = []
    for group, act_type in _ACT_TYPES.items():
        acts = {name: values[f"{group}_{name}"] for name in act_type.__struct_fields__}
        words = [
            value if isinstance(value, str) else f"{name}={value}" for name, value in acts.items() if value is not None
        ]
        if words:
            descriptions.append(" ".join([group, *words]) + (f" ({verdicts[group]})" if verdicts.get(group) else ""))
    return "; ".join(descriptions)
