"""Replays logged episodes from the seed and the seats' answers. Any difference from the log raises `LogError`."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np

from replay.log.events import (
    DEAL_CODEC,
    OUTCOME_CODEC,
    SEAT_PROFILE_CODEC,
    EpisodesEnded,
    EpisodesStarted,
    Event,
    RunStarted,
    StepPlayed,
    compute_max_batch_size,
)
from replay.log.file_reader import EventRecord
from replay.log.reader import Batch
from replay.playback.logged_moves import restore_logged_moves
from replay.playback.talk_columns import build_talk_columns
from speedrun.actions.parser import PARSER_VERSION
from speedrun.engine.answers import decode_answer, stack_seat_moves
from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.state import Array
from speedrun.engine.turns import MESSAGE_CODEC, decode_forecasts
from speedrun.observations.conversation import ConversationBatch, create_episode_batch

_ALL_ROWS = slice(None)


def create_deal_generator(header: RunStarted, parameters_array: Array, episode_range: range) -> DealGenerator:
    """Create the generator of the seat profiles and deals of a run's episodes in `episode_range`."""
    pool = header.scenario.pools[header.pool]
    kinds = [assignment.kind for assignment in header.seats]
    worlds = header.get_world_range(episode_range)
    return DealGenerator(parameters_array, pool, kinds, int(header.seed), header.split, worlds)


class Replayer:
    """Replays some rows of one batch, and compares each result with the log.

    Use `iter_steps` for a batch that has been read. A reader that receives one event at a time calls `apply_deal` and
    `resolve_step` for each step, and then `check_batch_end`. Every method raises `LogError` on a difference.

    Attributes:
        episode_range: The indices, within the run, of the replayed episodes.
        seat_profiles: The seat profiles of those episodes, with shape [episode, seat].
        episodes: The current state of those episodes.
    """

    def __init__(
        self, header: RunStarted, parameters_array: Array, start: EventRecord[EpisodesStarted], rows: slice = _ALL_ROWS
    ) -> None:
        self._batch_range = start.event.episode_range
        self._rows = rows
        max_batch_size = compute_max_batch_size(header.scenario)
        if len(self._batch_range) > max_batch_size or self._batch_range.stop > header.episodes:
            raise start.create_error(
                f"the batch has episodes {self._batch_range.start} to {self._batch_range.stop - 1}, but the run allows "
                f"{header.episodes} episodes and {max_batch_size} per batch"
            )
        self.episode_range = self._batch_range[rows]
        self._round_count = header.scenario.turns_per_step - 1
        self._has_other_parser_version = header.parser_version != PARSER_VERSION
        self._deal_generator = create_deal_generator(header, parameters_array, self.episode_range)
        self.seat_profiles = self._deal_generator.seat_profiles
        self._check_equal(start, "the motives or opponents", SEAT_PROFILE_CODEC, start.event.cast, self.seat_profiles)
        self.episodes = create_episode_batch(parameters_array, self.seat_profiles, header.scenario, header.split)

    @classmethod
    def from_batch(cls, batch: Batch, rows: slice = _ALL_ROWS) -> Self:
        """Create a replayer for `rows` of `batch`, positioned before the first step."""
        return cls(batch.run.header, batch.run.parameters_array, batch.start, rows)

    def iter_steps(
        self, batch: Batch, *, check_end: bool = False, before_round: Callable[[], None] | None = None
    ) -> Iterator[ReplayedStep]:
        """Yield each step of `batch` after its deal and its talk, when `episodes` is the state in which the seats move.

        A step that the caller has not resolved is resolved when the iteration continues. After a `break`, `episodes`
        therefore remains in that state.

        Args:
            batch: The batch of this replayer. Its steps may be truncated, unless `check_end` is set.
            check_end: Whether to compare the total rewards with the log after the last step, if the batch has ended.
            before_round: Called when `episodes` is the state before each talk round.
        """
        for record in batch.steps:
            self.apply_deal(record, before_round)
            step = ReplayedStep(self, record)
            yield step
            step.resolve()
        if check_end and batch.end:
            self.check_batch_end(batch.end)

    def apply_deal(self, record: EventRecord[StepPlayed], before_round: Callable[[], None] | None = None) -> None:
        """Generate the next deal, compare it with `record`, apply it to `episodes`, and play the step's talk rounds."""
        next_step = self.episodes.steps_played + 1
        is_next_step = record.event.step == next_step and next_step <= self.episodes.horizon
        if not is_next_step or record.event.episode_range != self._batch_range:
            raise record.create_order_error()
        deals = self._deal_generator.generate_deals()
        self._check_equal(record, "the deal", DEAL_CODEC, record.event.deals, deals)
        self.episodes.apply_deal(deals)
        if len(record.event.talk) != self._round_count:
            raise record.create_error(f"expected {self._round_count} talk rounds, but found {len(record.event.talk)}")
        if isinstance(self.episodes, ConversationBatch):
            for answers in record.event.talk:
                if before_round:
                    before_round()
                try:
                    self.episodes.play_answers(answers, len(self._batch_range), self._rows)
                except ValueError as error:
                    raise record.create_error(str(error)) from None
            if record.event.acts is not None:
                self._check_equal(record, "the messages", MESSAGE_CODEC, record.event.acts, self.episodes.talk.messages)

    def decode_moves(self, record: EventRecord[StepPlayed]) -> Array:
        """Return the step's moves, with shape [episode, seat], as the run's parser version parsed them.

        Call this between `apply_deal` and `resolve_step`.
        """
        answers = record.event.answers
        batch_size = len(self._batch_range)
        seat_count = self.seat_profiles.shape[1]
        if len(answers) != seat_count:
            raise record.create_error(f"expected one answer per seat ({seat_count}), but found {len(answers)}")
        try:
            moves = stack_seat_moves([decode_answer(answer, batch_size, self._rows) for answer in answers])
            if self._has_other_parser_version and any(answer and answer.texts for answer in answers):
                logged_outcomes = OUTCOME_CODEC.unpack(record.event.outcomes, (batch_size, seat_count), self._rows)
                restore_logged_moves(moves, answers, self._rows, self.episodes, logged_outcomes)
        except ValueError as error:
            raise record.create_error(str(error)) from None
        return moves

    def resolve_step(self, record: EventRecord[StepPlayed], moves: Array | None = None) -> Array:
        """Play the logged moves, and compare the outcomes with `record`.

        Args:
            record: The step whose deal was applied last.
            moves: The result of `decode_moves`, if the caller already has it.

        Returns:
            The outcomes, with shape [episode, seat]. They are valid until the next call, because the buffer is reused.
        """
        moves = self.decode_moves(record) if moves is None else moves
        if isinstance(self.episodes, ConversationBatch):
            forecasts = decode_forecasts(record.event.answers, len(self._batch_range), self._rows)
            outcomes = self.episodes.resolve_step(moves, forecasts)
        else:
            outcomes = self.episodes.resolve_step(moves)
        self._check_equal(record, "the outcome", OUTCOME_CODEC, record.event.outcomes, outcomes)
        return outcomes

    def check_batch_end(self, record: EventRecord[EpisodesEnded]) -> None:
        """Check that every step has been replayed, and that the total rewards equal those in `record`."""
        if self.episodes.steps_played != self.episodes.horizon or record.event.episode_range != self._batch_range:
            raise record.create_order_error()
        total_rewards = self.episodes.total_rewards
        logged_bytes = record.event.total_rewards
        bytes_per_row = total_rewards[0].nbytes
        offset = (self.episode_range.start - self._batch_range.start) * bytes_per_row
        if (
            len(logged_bytes) != len(self._batch_range) * bytes_per_row
            or logged_bytes[offset : offset + total_rewards.nbytes] != total_rewards.tobytes()
        ):
            raise record.create_error("replay differs from the log in the total rewards")

    def _check_equal[EventType: Event](
        self, record: EventRecord[EventType], description: str, codec: ColumnCodec, logged_bytes: bytes, replayed: Array
    ) -> None:
        try:
            logged = codec.unpack(logged_bytes, (len(self._batch_range), *replayed.shape[1:]), self._rows)
        except ValueError as error:
            raise record.create_error(str(error)) from None
        row = codec.find_first_difference(logged, replayed)
        if row is not None:
            episode = self.episode_range[row]
            raise record.create_error(f"replay differs from the log in {description} of episode {episode}")


class ReplayedStep:
    """A step from `Replayer.iter_steps`. Its methods are valid until the iteration continues.

    Attributes:
        event: The logged step, with its number and the seats' answers.
    """

    __slots__ = ("_moves", "_outcomes", "_record", "_replayer", "event")

    def __init__(self, replayer: Replayer, record: EventRecord[StepPlayed]) -> None:
        self.event = record.event
        self._replayer = replayer
        self._record = record
        self._moves: Array | None = None
        self._outcomes: Array | None = None

    def decode_moves(self) -> Array:
        """Return the logged moves, with shape [episode, seat]. They are decoded once, so do not modify them."""
        if self._moves is None:
            self._moves = self._replayer.decode_moves(self._record)
        return self._moves

    def resolve(self) -> Array:
        """Play the step unless that has been done, and return its outcomes, with shape [episode, seat]."""
        if self._outcomes is None:
            self._outcomes = self._replayer.resolve_step(self._record, self.decode_moves())
        return self._outcomes


class ReplayArrays(NamedTuple):
    """The complete history of some episodes.

    Attributes:
        seat_profiles: The seat profiles, with shape [episode, seat].
        deals: The deals, with shape [step, episode].
        outcomes: The outcomes, with shape [step, episode, seat].
        trust: The trust after each step, with shape [step, episode, seat, other seat].
        talk: For each step of a scenario with talk, the result of `build_talk_columns`.
    """

    seat_profiles: Array
    deals: Array
    outcomes: Array
    trust: Array
    talk: list[dict[str, Array]]


def replay_to_arrays(batch: Batch, rows: slice = _ALL_ROWS) -> ReplayArrays:
    """Replay `rows` of `batch`, and return the results of all logged steps."""
    replayer = Replayer.from_batch(batch, rows)
    state = replayer.episodes.state
    step_count = len(batch.steps)
    arrays = ReplayArrays(
        replayer.seat_profiles,
        np.empty((step_count, *state.deal.shape), DEAL_CODEC.dtype),
        np.empty((step_count, *state.private.shape), OUTCOME_CODEC.dtype),
        np.empty((step_count, *state.trust.shape), np.int8),
        [],
    )
    for index, step in enumerate(replayer.iter_steps(batch, check_end=True)):
        outcomes = step.resolve()
        DEAL_CODEC.as_int64_view(arrays.deals)[index] = DEAL_CODEC.as_int64_view(state.deal)
        OUTCOME_CODEC.as_int64_view(arrays.outcomes)[index] = OUTCOME_CODEC.as_int64_view(outcomes)
        arrays.trust[index] = state.trust
        if isinstance(replayer.episodes, ConversationBatch):
            arrays.talk.append(build_talk_columns(replayer.episodes, step.event, rows.start or 0))
    return arrays
