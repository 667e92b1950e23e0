"""Parses the answers of one step. Large answers are parsed in a worker thread, which can be cancelled."""

from collections.abc import Iterator, Sequence

import anyio.from_thread
import numpy as np

from speedrun.engine.answers import Answer, decode_answer, stack_seat_moves
from speedrun.engine.state import Array

# Parsing this much text takes far longer than dispatching to a thread, and at most tens of milliseconds.
_MAX_INLINE_CHARACTERS = 64 * 1024


def has_large_text(answers: Sequence[Answer | None]) -> bool:
    """Return whether parsing or compressing `answers` could block the event loop noticeably."""
    character_count = 0  # A prompt counts for less, because it is only compressed.
    for answer in answers:
        if answer and answer.texts:
            character_count += sum([len(reply.text) + len(reply.prompt or "") // 16 for reply in answer.texts if reply])
    return character_count > _MAX_INLINE_CHARACTERS


def parse_answers(answers: Sequence[Answer | None], episode_count: int) -> Array:
    """Parse each seat's answer, and return the moves indexed by [episode, seat]."""
    return stack_seat_moves([decode_answer(answer, episode_count) for answer in answers])


def parse_answers_cancellably(answers: Sequence[Answer | None], episode_count: int) -> Array:
    """Parse as `parse_answers` does, in an anyio worker thread, and raise soon after the calling task is cancelled."""
    moves_by_seat = []
    for answer in answers:
        move_chunks = []
        for rows in _split_rows(answer):
            anyio.from_thread.check_cancelled()
            move_chunks.append(decode_answer(answer, episode_count, rows))
        moves_by_seat.append(np.concatenate(move_chunks, dtype=move_chunks[0].dtype))
    return stack_seat_moves(moves_by_seat)


def _split_rows(answer: Answer | None) -> Iterator[slice]:
    """Yield non-empty slices that cover all rows. Each ends once it holds `_MAX_INLINE_CHARACTERS` of text."""
    replies = answer.texts if answer and answer.texts else ()
    start_row = 0
    character_count = 0
    for row, reply in enumerate(replies):
        if character_count >= _MAX_INLINE_CHARACTERS:
            yield slice(start_row, row)
            start_row = row
            character_count = 0
        if reply:
            character_count += len(reply.text)
    yield slice(start_row, None)
