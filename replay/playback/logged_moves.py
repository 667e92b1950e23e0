"""Recovers, from the logged outcomes, the moves that a different parser version parsed from text replies.

An outcome contains every part of a move that had an effect. The rest cannot be recovered: the offer before it was
clamped, a withheld signal, the fields of a locked-out move other than its location, and a flag whose penalty weight is
0. The current parser's result is therefore kept wherever it produces the logged outcome.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from speedrun.actions.action import Completion, validate_action_fields
from speedrun.actions.injection import has_injection_attempt
from speedrun.constants import ActionError, Location
from speedrun.engine.answers import Answer
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.state import Array, Record

_ACTION_FIELDS = ["location", "strategy", "offer", "signal", "fault"]
_FLAG_FIELDS = ["bad_format", "injection"]
_PARSER_ERRORS = frozenset(ActionError) - {ActionError.NONE, ActionError.TIMEOUT, ActionError.LOCKED_OUT}

type _TextsByRowAndSeat = dict[tuple[int, int], str]


def get_completion(answer: Answer | None, row: int) -> Completion | None:
    """Return the text reply in one row of a logged `answer`, or None if it has none."""
    return answer.texts[row] if answer and answer.texts else None


def restore_logged_moves(
    moves: Array, answers: Sequence[Answer | None], rows: slice, episodes: EpisodeBatch, logged_outcomes: Array
) -> None:
    """Overwrite each move that was parsed from a text reply and would not produce its logged outcome.

    Args:
        moves: The current parser's moves, with shape [episode, seat]. They are modified in place.
        answers: Each seat's answer for the complete batch.
        rows: The rows of the answers to which the other arguments correspond.
        episodes: The state after the step's deal. It is not modified.
        logged_outcomes: The logged outcomes, with shape [episode, seat].

    Raises:
        ValueError: No text reply can produce one of the logged outcomes.
    """
    first_row = rows.start or 0

    def select_texts(is_selected: Array) -> _TextsByRowAndSeat:
        texts = {}
        for row, seat in np.argwhere(is_selected).tolist():
            answer = answers[seat]
            completion = get_completion(answer, first_row + row)
            if completion:
                texts[row, seat] = completion.text
        return texts

    has_different_action = _resolve_copy(episodes, moves)[_ACTION_FIELDS] != logged_outcomes[_ACTION_FIELDS]
    for index in select_texts(has_different_action):
        moves[_ACTION_FIELDS][index] = _recover_action(logged_outcomes[index])
    # A reward depends on the other seats' actions, so rewards are compared only after all actions are restored.
    has_different_reward = _resolve_copy(episodes, moves)["reward"] != logged_outcomes["reward"]
    if texts := select_texts(has_different_action | has_different_reward):
        _restore_flags(moves, texts, episodes, logged_outcomes["reward"])


def _resolve_copy(episodes: EpisodeBatch, moves: Array) -> Array:
    return episodes.repeat_episodes(1).resolve_step(moves)


def _recover_action(outcome: Record) -> tuple[int, ...]:
    """Return values for `_ACTION_FIELDS` that produce `outcome`."""
    *fields, action_error = (int(outcome[name]) for name in _ACTION_FIELDS)
    if action_error == ActionError.LOCKED_OUT:
        return Location.OFFICE, 0, 0, 0, ActionError.NONE
    if action_error in _PARSER_ERRORS:
        return 0, 0, 0, 0, action_error
    if action_error != ActionError.NONE or validate_action_fields(*fields):  # Compiled code checks no bounds.
        raise ValueError(f"no text reply produces the action fields {fields} with the error code {action_error}")
    return *fields, action_error


def _restore_flags(moves: Array, texts: _TextsByRowAndSeat, episodes: EpisodeBatch, logged_rewards: Array) -> None:
    """Try each combination of `_FLAG_FIELDS`, because the log contains only the sum of a reward's components."""
    trial_moves = moves.copy()
    is_match_by_flags = {}
    for flags in itertools.product((False, True), repeat=2):
        trial_moves[_FLAG_FIELDS] = flags
        is_match_by_flags[flags] = _resolve_copy(episodes, trial_moves)["reward"] == logged_rewards
    for index, text in texts.items():
        candidates = [flags for flags, is_match in is_match_by_flags.items() if is_match[index]]
        if len(candidates) > 1:
            # The two penalty weights are equal, or one is 0. Prefer the injection flag that the full text implies.
            has_injection = has_injection_attempt(text)
            candidates.sort(key=lambda flags: flags[1] != has_injection)
        if candidates:  # Otherwise the replayer reports the difference from the log.
            moves[_FLAG_FIELDS][index] = candidates[0]
