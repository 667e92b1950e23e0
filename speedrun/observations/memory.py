"""Adds a model's memory of its episode to a prompt.

Each mode is a function of the observation, which has the seat's earlier views and replies. A model agent therefore
keeps no state, and has the same memory after a resume, a reconnection or a fork.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from speedrun.actions.action import Action
from speedrun.actions.message import SILENT_REPLY
from speedrun.actions.reply_formats import extract_visible_text
from speedrun.observations.observation import Observation
from speedrun.observations.talk_prompt import describe_conversation, sanitize_text

# Chat messages. A user's prompt may put any JSON value in them.
type Messages = list[dict[str, Any]]
MemoryMode = Literal["none", "history", "conversation", "scratchpad"]
MODES_WITH_REPLIES = ("conversation", "scratchpad")

# Increment this whenever the wording changes. The log records it for every model that has memory.
MEMORY_VERSION = 1
DEFAULT_HISTORY_STEPS = 20
MAX_NOTE_CHARACTERS = 2000

_NOTES_START = re.compile(r"<\s*+notes\s*+>", re.IGNORECASE)
_NOTES_END = re.compile(r"<\s*+/\s*+notes\s*+>", re.IGNORECASE)
_NOTES_INSTRUCTION = (
    "After the action tag, write <notes>...</notes> with up to 100 words that you want to remember. They replace "
    "your notes, and no other seat sees them."
)


def iter_prompts(
    observation: Observation, render: Callable[[Observation], Messages], mode: MemoryMode, max_steps: int | None
) -> Iterator[Messages]:
    """Yield the prompt with as much memory as `mode` allows, and then shorter ones for a context that is full.

    Args:
        observation: The observation to answer.
        render: The function that returns a prompt without memory.
        mode: What the model remembers.
        max_steps: The maximum number of earlier steps in `history` or `conversation`, or None for the default.
    """
    match mode:
        case "history":
            yield from _iter_history_prompts(observation, render(observation), max_steps or DEFAULT_HISTORY_STEPS)
        case "conversation":
            yield from _iter_conversation_prompts(observation, render, max_steps or observation.step)
        case "scratchpad":
            yield from _iter_scratchpad_prompts(observation, render(observation))
        case "none":
            yield render(observation)


def extend_last_message(messages: Messages, *, before: str = "", after: str = "") -> Messages:
    """Return a copy of `messages` whose last one has the paragraphs `before` and `after` around its content."""
    *earlier_messages, last_message = messages
    content = last_message.get("content") or ""
    if isinstance(content, str):
        content = "\n\n".join(filter(None, (before, content, after)))
    else:
        first_parts, last_parts = ([{"type": "text", "text": text}] if text else [] for text in (before, after))
        content = [*first_parts, *content, *last_parts]
    return [*earlier_messages, last_message | {"content": content}]


def _iter_history_prompts(observation: Observation, messages: Messages, max_steps: int) -> Iterator[Messages]:
    steps = range(max(observation.step - max_steps, 1), observation.step)
    descriptions = [_describe_earlier_step(observation, step) for step in steps]
    while descriptions:
        yield extend_last_message(messages, before="\n".join(["Earlier steps:", *descriptions]))
        descriptions = descriptions[(len(descriptions) + 1) // 2 :]
    yield messages


def _describe_earlier_step(observation: Observation, step: int) -> str:
    """Return the circumstances, the messages, the moves and the seat's own payoffs in `step`."""
    turn_count = observation.scenario.turns_per_step
    before_move = observation.rewind_to_turn(step * turn_count - 1)
    result = observation.rewind_to_turn(step * turn_count)
    heading = f"Step {step}, {before_move.context}"
    if before_move.card:
        heading += f", card {before_move.headline}" + (f", your note: {before_move.note}" if before_move.note else "")
    moves = [
        f"{'you' if seat == observation.seat else f'seat {seat}'} {action.location} {action.strategy} {action.signal}"
        + (f" offered {action.offer} paid {action.paid}" if action.offer else "")
        for seat, action in enumerate(result.last)
    ]
    payoffs = ",".join(f"{value:zg}" for value in result.payoff or ())
    lines = [f"{heading}: {'; '.join(moves)}. Your payoffs: {payoffs}."]
    if observation.scenario.talk:
        lines += [f"  {line}" for line in describe_conversation(before_move, earlier_step_count=0)]
    return "\n".join(lines)


def _iter_conversation_prompts(
    observation: Observation, render: Callable[[Observation], Messages], max_steps: int
) -> Iterator[Messages]:
    turn_count = observation.scenario.turns_per_step

    @functools.cache
    def get_exchange(turn_index: int) -> Messages:
        question = render(observation.rewind_to_turn(turn_index))[-1]
        return [question, {"role": "assistant", "content": _get_own_reply(observation, turn_index)}]

    *leading_messages, question = render(observation)
    for dropped_step_count in _iter_dropped_step_counts(observation.step - 1, max_steps):
        turn_indices = range(dropped_step_count * turn_count, observation.turn_index)
        yield [*leading_messages, *(message for index in turn_indices for message in get_exchange(index)), question]
    if observation.turn_index % turn_count:  # The last prompt still had the talk rounds of this step.
        yield [*leading_messages, question]


def _iter_dropped_step_counts(earlier_step_count: int, max_steps: int) -> Iterator[int]:
    """Yield increasing numbers of steps to drop from the start of a conversation, the last of which is all.

    Each is a multiple of a power of two. It stays the same for that many steps, and so does the cached prefix.
    """
    block_sizes = [2**exponent for exponent in range(earlier_step_count.bit_length())]
    counts = {earlier_step_count, *((earlier_step_count // size - 1) * size for size in block_sizes)}
    yield from sorted(count for count in counts if earlier_step_count - count <= max_steps)


def _get_own_reply(observation: Observation, turn_index: int) -> str:
    """Return the seat's reply without its reasoning or, if it has no text, the text of what the seat played."""
    if reply := extract_visible_text(observation.get_reply(turn_index) or "").strip():
        return reply
    result = observation.rewind_to_turn(turn_index + 1)
    talk_round = observation.rewind_to_turn(turn_index).talk_round
    if talk_round is None:
        action = result.last[observation.seat]
        return Action(action.location, action.strategy, action.offer, action.signal).to_text()
    sent = [item for item in result.list_recent_messages(0) if (item.sender, item.round) == (result.seat, talk_round)]
    return "".join(message.to_text() for message in sent) or SILENT_REPLY


def _iter_scratchpad_prompts(observation: Observation, messages: Messages) -> Iterator[Messages]:
    replies = map(observation.get_reply, reversed(range(observation.turn_index)))
    notes = next((notes for reply in replies if reply and (notes := _read_notes(reply)) is not None), "")
    # A talk turn has no place for notes, because any text beside `pass` is a format error.
    instruction = "" if observation.talk_round else _NOTES_INSTRUCTION
    while notes:
        yield extend_last_message(messages, before=f"Your notes: {notes}", after=instruction)
        notes = notes[: len(notes) // 2]
    yield extend_last_message(messages, before="You have no notes.", after=instruction)


def _read_notes(reply: str) -> str | None:
    """Return the content of the last `<notes>` tag outside reasoning, which the token limit may have cut off."""
    _, *sections = _NOTES_START.split(extract_visible_text(reply))
    if not sections:
        return None
    return sanitize_text(_NOTES_END.split(sections[-1])[0].strip()[:MAX_NOTE_CHARACTERS])
