"""Builds the optional columns of the step table that describe text replies: their prompts and their usage."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.log.events import StepPlayed
from replay.log.prompts import decode_prompt, iter_step_prompts
from speedrun.actions.action import Completion
from speedrun.actions.reply_formats import extract_reasoning
from speedrun.engine.state import Array


class ChatMessages(list[dict[str, Any]]):
    """The type of a prompt in a column. Arrow stores it as JSON text, because a message may have any keys."""


# Each is the sum of a field of `Completion` over the seat's talk turns and its move.
USAGE_TOTAL_COLUMNS: dict[str, object] = {
    "prompt_tokens": int | None,
    "cached_tokens": int | None,
    "completion_tokens": int | None,
    "reasoning_tokens": int | None,
    "latency": float | None,
    "cost": float | None,
}


class ReplyColumns(NamedTuple):
    """Selects the optional columns.

    Attributes:
        prompts: Whether to add `prompt` and, with talk, `talk_prompts`.
        usage: Whether to add `USAGE_TOTAL_COLUMNS`, and the move's `finish_reason` and `reasoning`.
        has_talk: Whether any run of the table has talk.
    """

    prompts: bool = False
    usage: bool = False
    has_talk: bool = False

    def list_types(self) -> dict[str, object]:
        """Return the type of each selected column, in order."""
        types: dict[str, object] = {}
        if self.prompts:
            types |= {"prompt": ChatMessages} | ({"talk_prompts": list[ChatMessages]} if self.has_talk else {})
        if self.usage:
            types |= USAGE_TOTAL_COLUMNS | {"finish_reason": str | None, "reasoning": str | None}
        return types

    def build_columns(self, steps: Sequence[StepPlayed], rows: slice, shape: tuple[int, int, int]) -> dict[str, Array]:
        """Return the selected columns for the `rows` of a batch, whose table has `shape` [episode, step, seat]."""
        columns = {name: np.full(shape, None, object) for name in self.list_types()}
        if self.prompts:
            _fill_prompts(columns, steps, rows)
        if self.usage:
            _fill_usage(columns, steps, rows)
        return {name: column.ravel() for name, column in columns.items()}


NO_REPLY_COLUMNS = ReplyColumns()


def _fill_prompts(columns: dict[str, Array], steps: Sequence[StepPlayed], rows: slice) -> None:
    for step_index, (step, prompts) in enumerate(zip(steps, iter_step_prompts(steps, rows), strict=True)):
        round_count = len(step.talk)
        for (turn_index, seat), seat_prompts in prompts.items():
            for row, prompt in enumerate(seat_prompts):
                if prompt is None:
                    continue
                index = row, step_index, seat
                if turn_index == round_count:
                    columns["prompt"][index] = decode_prompt(prompt)
                else:
                    talk_prompts = columns["talk_prompts"][index] or [None] * round_count
                    talk_prompts[turn_index] = decode_prompt(prompt)
                    columns["talk_prompts"][index] = talk_prompts


def _fill_usage(columns: dict[str, Array], steps: Sequence[StepPlayed], rows: slice) -> None:
    for step_index, step in enumerate(steps):
        for answers in step.turns:
            for seat, answer in enumerate(answers):
                for row, completion in enumerate(answer.texts[rows] if answer and answer.texts else ()):
                    if completion:
                        _add_completion(columns, (row, step_index, seat), completion, is_move=answers is step.answers)


def _add_completion(
    columns: dict[str, Array], index: tuple[int, int, int], completion: Completion, *, is_move: bool
) -> None:
    for name in USAGE_TOTAL_COLUMNS:
        columns[name][index] = sum_known_values([columns[name][index], getattr(completion, name)])
    if is_move:
        columns["finish_reason"][index] = completion.finish_reason
        columns["reasoning"][index] = extract_reasoning(completion.text) or None


def sum_known_values[Number: (int, float)](values: Iterable[Number | None]) -> Number | None:
    """Return the sum of those of `values` that are not None, or None if there are none."""
    known_values = [value for value in values if value is not None]
    return sum(known_values[1:], known_values[0]) if known_values else None
