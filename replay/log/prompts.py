"""Stores the prompts of a batch, each as its difference from the seat's previous prompt in the same episode.

Consecutive prompts share the rules, and with conversation memory also every earlier turn. The log therefore grows
with the new text of each decision, and not with the length of its prompt.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from replay.errors import LogError
from replay.log.events import PromptDeltas, StepPlayed
from speedrun.engine.answers import Answer

# The prompts of one step, by (turn index, seat) and then by row. The move has the last turn index.
type StepPrompts = dict[tuple[int, int], list[str | None]]


class PromptEncoder:
    """Encodes the prompts of one batch, one step after another."""

    def __init__(self) -> None:
        self._previous_prompts: dict[tuple[int, int], str] = defaultdict(str)  # The key is (seat, row).

    def encode_step(self, event: StepPlayed) -> StepPlayed:
        """Return `event` with the prompts of its completions moved into `StepPlayed.prompts`."""
        if not any(_has_prompts(answer) for answers in event.turns for answer in answers):
            return event
        turns = [list(answers) for answers in event.turns]
        all_deltas = []
        for turn_index, answers in enumerate(turns):
            for seat, answer in enumerate(answers):
                if answer and answer.texts and _has_prompts(answer):
                    deltas = [
                        self._encode(seat, row, item.prompt if item else None) for row, item in enumerate(answer.texts)
                    ]
                    all_deltas.append(PromptDeltas(turn_index, seat, deltas))
                    answers[seat] = answer.remove_prompts()
        return replace(event, talk=turns[:-1], answers=turns[-1], prompts=all_deltas)

    def _encode(self, seat: int, row: int, prompt: str | None) -> tuple[int, str] | None:
        if prompt is None:
            return None
        previous_prompt = self._previous_prompts[seat, row]
        self._previous_prompts[seat, row] = prompt
        lengths = range(1, len(prompt) + 1)
        shared_length = bisect.bisect(
            lengths, False, key=lambda length: not previous_prompt.startswith(prompt[:length])
        )
        return shared_length, prompt[shared_length:]


def _has_prompts(answer: Answer | None) -> bool:
    return bool(answer and answer.texts and any(item and item.prompt is not None for item in answer.texts))


def iter_step_prompts(steps: Iterable[StepPlayed], rows: slice) -> Iterator[StepPrompts]:
    """Yield the prompts of the episodes in `rows` for each of `steps`, which begin with the batch's first.

    Raises:
        LogError: A stored prompt does not match its batch.
    """
    previous_prompts: dict[tuple[int, int], str] = defaultdict(str)
    for step in steps:
        # An environment's recorder leaves the prompts in the completions.
        prompts: StepPrompts = {
            (turn_index, seat): [item.prompt if item else None for item in answer.texts[rows]]
            for turn_index, answers in enumerate(step.turns)
            for seat, answer in enumerate(answers)
            if answer and answer.texts
        }
        for column in step.prompts:
            if (column.turn, column.seat) not in prompts or len(column.deltas) != step.episodes:
                raise LogError(f"the prompts of seat {column.seat} in step {step.step} do not match its replies")
            for row, delta in enumerate(column.deltas[rows]):
                if delta:
                    shared_length, suffix = delta
                    prompt = previous_prompts[column.seat, row][:shared_length] + suffix
                    prompts[column.turn, column.seat][row] = previous_prompts[column.seat, row] = prompt
        yield prompts


def decode_prompt(prompt: str) -> list[dict[str, Any]]:
    """Return a logged prompt as chat messages. Any text that is not their JSON becomes one user message."""
    try:
        return msgspec.json.decode(prompt, type=list[dict[str, Any]])
    except msgspec.DecodeError, RecursionError:
        return [{"role": "user", "content": prompt}]
