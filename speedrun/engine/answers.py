"""Encodes a seat's answer for a batch of episodes, and decodes it into moves.

The clock and replay decode answers with the same function, so the log stores each answer as the seat sent it. Replay
takes the moves of text replies from the logged outcomes only if the run used another parser version.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from speedrun.actions.action import (
    Action,
    ActionFields,
    AgentChoice,
    Completion,
    parse_action_fields,
    validate_action_fields,
)
from speedrun.actions.parser import read_reply, truncate_reply
from speedrun.config.section import MAX_SEATS, Probability
from speedrun.constants import ActionError
from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.state import INT, MOVE_DTYPE, Array, Record
from speedrun.infra.jit import jit_compile, jit_inline

MAX_BATCH_SIZE = 16_384
# Packs only the four action fields. The decoder recomputes the error flags.
MOVE_CODEC = ColumnCodec(MOVE_DTYPE, last_field="signal")

_Forecast = Annotated[list[Probability | None], Meta(max_length=MAX_SEATS)]

# A timeout is scored as an empty reply, but has its own error code.
_TIMEOUT_MOVE = tuple(read_reply("")._replace(fault=ActionError.TIMEOUT))
_PLACEHOLDER_FIELDS = (0, 0, 0, 0)
# `dict` precedes `Mapping` because its `isinstance` check is faster.
_STRUCTURED_CHOICE_TYPES = (Action, dict, Mapping)

# The module that defines this function must not import Numba.
jit_inline(validate_action_fields)


class Answer(Struct, frozen=True, omit_defaults=True):
    """One seat's choices for one step of a batch of episodes, as they are sent and logged.

    Attributes:
        actions: The four action columns packed by `MOVE_CODEC`, or None if every episode has a text.
        texts: A text reply or None for each episode. A text takes precedence over the episode's packed action.
        forecasts: In a scenario with talk, each episode's forecast: a probability or None for each seat from 0.
    """

    actions: bytes | None = None
    texts: Annotated[list[Completion | None], Meta(max_length=MAX_BATCH_SIZE)] | None = None
    forecasts: Annotated[list[_Forecast | None], Meta(max_length=MAX_BATCH_SIZE)] | None = None

    @classmethod
    def from_moves(cls, moves: Array) -> Answer:
        """Create an answer from one move per episode."""
        return cls(MOVE_CODEC.pack(moves, compact=True))

    @classmethod
    def from_choices(cls, choices: Sequence[AgentChoice]) -> Answer:
        """Create an answer from the value that an agent returned for each episode.

        Raises:
            TypeError: A choice is not an `Action`, a mapping, a string or a `Completion`.
            msgspec.ValidationError: A field of a `Completion` is invalid.
        """
        action_fields: list[ActionFields] = []
        texts: list[Completion | None] = []
        for choice in choices:
            if isinstance(choice, _STRUCTURED_CHOICE_TYPES):
                action_fields.append(parse_action_fields(choice))
                texts.append(None)
            else:
                action_fields.append(_PLACEHOLDER_FIELDS)
                texts.append(convert_to_completion(choice))
        if all(texts):
            return cls(texts=texts)
        return cls(MOVE_CODEC.pack(build_moves(action_fields), compact=True), texts if any(texts) else None)

    def validate_size(self, episode_count: int) -> None:
        """Check that the answer has a choice for each of `episode_count` episodes. This parses no text, so it is fast.

        Raises:
            ValueError: The answer has another size, or an episode has no choice.
        """
        self.validate_list_sizes(episode_count)
        if self.actions is not None:
            MOVE_CODEC.get_integer_width(self.actions, episode_count)
        elif self.texts is None or not all(self.texts):
            raise ValueError("an episode has neither an action nor a text; send actions, or a text for every episode")

    def validate_list_sizes(self, episode_count: int) -> None:
        """Raise ValueError if `texts` or `forecasts` is present with a length other than `episode_count`."""
        for name, values in (("texts", self.texts), ("forecasts", self.forecasts)):
            if values is not None and len(values) != episode_count:
                raise ValueError(f"{name} must have {episode_count} entries, one per episode, but has {len(values)}")

    def select_rows(self, episode_count: int, rows: slice) -> Answer:
        """Return the part of this answer for the episodes in `rows`, out of `episode_count` episodes."""
        actions = self.actions
        if actions:
            actions = MOVE_CODEC.pack(MOVE_CODEC.unpack(actions, (episode_count,), rows), compact=True)
        return Answer(actions, self.texts and self.texts[rows], self.forecasts and self.forecasts[rows])

    def remove_prompts(self) -> Answer:
        """Return a copy of this answer whose completions have no `prompt`."""
        texts = self.texts and [text and replace(text, prompt=None) for text in self.texts]
        return Answer(self.actions, texts, self.forecasts)

    def list_texts(self, episode_count: int, rows: slice = slice(None)) -> list[str | None]:
        """Return the text reply, or None, of each episode in `rows`, out of `episode_count` episodes."""
        return [completion.text if completion else None for completion in (self.texts or [None] * episode_count)[rows]]

    def truncate_texts(self) -> Answer:
        """Return an answer that decodes to the same moves, with each text truncated by `truncate_reply`."""
        if not self.texts:
            return self
        return Answer(self.actions, [text and convert_to_completion(text) for text in self.texts], self.forecasts)


class ReplayedAnswer(Answer, frozen=True, dict=True):
    """A logged answer that is played again, with the moves that the parser of its own run produced.

    `moves` is not a struct field, so it is never serialized and no peer can send it.
    """

    @classmethod
    def from_logged(cls, answer: Answer, moves: Array) -> ReplayedAnswer:
        """Create a copy of `answer` that decodes to `moves`."""
        replayed = cls(answer.actions, answer.texts, answer.forecasts)
        vars(replayed)["moves"] = moves.copy()
        return replayed

    @property
    def moves(self) -> Array:
        """The move of each episode."""
        return np.asarray(vars(self)["moves"])


def convert_to_completion(choice: object) -> Completion:
    """Return a text choice as the log stores it: validated, with built-in types and truncated strings."""
    if isinstance(choice, str):
        return Completion(truncate_reply(choice))
    if isinstance(choice, Completion):
        fields = {
            name: _normalize_completion_field(value) for name, value in asdict(choice).items() if name != "prompt"
        }
        prompt: object = choice.prompt
        fields["prompt"] = msgspec.json.encode(prompt).decode() if isinstance(prompt, list) else prompt
        return msgspec.convert(fields, Completion)  # Applies the same validation as the log reader.
    raise TypeError(f"an agent must return an Action, a dict or text, not {type(choice).__name__}")


def _normalize_completion_field(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    return truncate_reply(value) if isinstance(value, str) else value


def decode_answer(answer: Answer | None, episode_count: int, rows: slice = slice(None)) -> Array:
    """Decode an answer into one move per episode.

    Args:
        answer: The seat's answer, or None if the seat timed out.
        episode_count: The number of episodes that the answer covers.
        rows: The episodes to decode.

    Raises:
        ValueError: The answer is malformed.
    """
    if answer is None:
        return np.array([_TIMEOUT_MOVE] * len(range(episode_count)[rows]), MOVE_DTYPE)
    answer.validate_size(episode_count)
    if isinstance(answer, ReplayedAnswer):
        return answer.moves[rows].copy()
    completions = answer.texts[rows] if answer.texts else []
    if answer.actions is None:
        parsed_replies = [read_reply(completion.text) for completion in completions if completion]
        return np.array(parsed_replies, INT).view(MOVE_DTYPE)[:, 0]
    moves = MOVE_CODEC.unpack(answer.actions, (episode_count,), rows)
    _set_move_errors(moves)
    for row, completion in enumerate(completions):
        if completion:
            moves[row] = read_reply(completion.text)
    return moves


def decode_choice(choice: AgentChoice) -> tuple[tuple[int, ...], Completion | None]:
    """Decode a single choice without building an `Answer`.

    Returns:
        The fields of the move that `decode_answer` would return, and the text that the log would store, if any.

    Raises:
        TypeError: `choice` is not an `Action`, a mapping, a string or a `Completion`.
    """
    if isinstance(choice, _STRUCTURED_CHOICE_TYPES):
        fields = parse_action_fields(choice)
        # Only a text can have `bad_format` or `injection` set.
        return (*fields, validate_action_fields(*fields), 0, 0), None
    completion = convert_to_completion(choice)
    return read_reply(completion.text), completion


def build_moves(action_fields: Sequence[ActionFields] | Array) -> Array:
    """Build an array of moves from (location, strategy, offer, signal) tuples, without validating them."""
    moves = np.zeros(len(action_fields), MOVE_DTYPE)
    MOVE_CODEC.as_int64_view(moves)[:, :4] = action_fields
    return moves


def convert_to_action(move: Record) -> Action:
    """Convert a valid move, or an outcome, to an `Action`."""
    return Action.from_fields(move.location, move.strategy, int(move.offer), move.signal)


def stack_seat_moves(moves_by_seat: Sequence[Array]) -> Array:
    """Combine each seat's moves into one array indexed by [episode, seat]."""
    moves = np.empty((len(moves_by_seat[0]), len(moves_by_seat)), MOVE_DTYPE)
    words = MOVE_CODEC.as_int64_view(moves)
    for seat, seat_moves in enumerate(moves_by_seat):
        words[:, seat] = MOVE_CODEC.as_int64_view(seat_moves)
    return moves


@jit_inline
def set_move_error(move: Record) -> None:
    """Set `move.fault` to the `ActionError` of its first invalid field, or to `NONE`."""
    move.fault = validate_action_fields(move.location, move.strategy, move.offer, move.signal)


@jit_compile
def _set_move_errors(moves: Array) -> None:
    for move in moves:
        set_move_error(move)
