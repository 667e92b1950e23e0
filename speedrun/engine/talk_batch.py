"""Defines `TalkEpisodeBatch`, in which each step of a batch of episodes has talk rounds before the move."""

import math
from collections.abc import Iterable
from typing import Self, override

import numpy as np

from speedrun.config.section import MAX_TOKENS
from speedrun.constants import ALL_SEATS, LOCATIONS, MOTIVES, NO_ACT, STRATEGIES
from speedrun.engine.episode_batch import EpisodeBatch, validate_shape
from speedrun.engine.state import INT, Array, Record, State, TalkView, View, create_record_dtype
from speedrun.engine.talk_delivery import clear_step_talk, copy_visible_messages, deliver_round, is_message_visible
from speedrun.engine.talk_state import (
    ACT_FIELDS,
    TALK_REWARD_DTYPE,
    VERDICT_DTYPE,
    TalkState,
    broadcast_unsent_message,
    clear_turn,
    create_talk_state,
)
from speedrun.engine.talk_verdicts import add_reward, resolve_talk_step
from speedrun.errors import SpeedRunError
from speedrun.infra.jit import jit_compile, jit_inline

# For one seat, the number of its talk turns that had a malformed message, and the number that attempted an injection.
TURN_FLAGS_DTYPE = create_record_dtype(bad_format=INT, injection=INT)

# The number of values of each of `ACT_FIELDS`. Compiled code uses most of them as indices, and checks no bounds.
_MOVE_VALUE_COUNTS = (len(LOCATIONS), len(STRATEGIES), MAX_TOKENS + 1)
_ACT_VALUE_COUNTS = np.array([*_MOVE_VALUE_COUNTS, 2, len(MOTIVES), 2, *_MOVE_VALUE_COUNTS])


class TalkEpisodeBatch(EpisodeBatch):
    """A batch with talk. For each step, call `apply_deal`, `deliver_turns` once per round, and `resolve_step`.

    Attributes:
        round_count: The number of rounds per step.
        round_index: The number of rounds that have ended in the current step.
        talk: The current talk, which is updated in place.
        verdicts: The verdicts on `talk.messages` after `resolve_step`, with the same shape.
        talk_rewards: The talk's reward components in the last resolved step, indexed by [episode, seat].
        forecasts: The forecasts for that step, with the shape of `forecast_labels`.
        forecast_labels: For that step, 1 if all that a speaker told a listener was true and kept, 0 if not, and NaN if
            it made no claim and no promise. It is indexed by [episode, listener, speaker].
        forecast_scores: The sum of each seat's scores for its forecasts so far, indexed by [episode, seat].
    """

    def __init__(self, parameters_array: Array, seat_profiles: Array) -> None:
        super().__init__(parameters_array, seat_profiles)
        self.talk = create_talk_state(parameters_array[0], len(seat_profiles))
        self.round_count = self.talk.messages.shape[1]
        self.round_index = 0
        self.verdicts = np.zeros(self.talk.messages.shape, VERDICT_DTYPE)
        self.talk_rewards = np.zeros(seat_profiles.shape, TALK_REWARD_DTYPE)
        self.forecast_labels = np.full(self.talk.relations.shape, np.nan)
        self.forecasts = self.forecast_labels.copy()
        self.forecast_scores = np.zeros(seat_profiles.shape)
        self._turn_flags = np.zeros(seat_profiles.shape, TURN_FLAGS_DTYPE)

    @property
    def is_talking(self) -> bool:
        """Whether the current step has a talk round left."""
        return bool(self.round_index < self.round_count)

    @override
    def apply_deal(self, deals: Array) -> None:
        super().apply_deal(deals)
        self._clear_talk()

    @override
    def finalize_episodes(self) -> None:
        super().finalize_episodes()
        self._clear_talk()

    def _clear_talk(self) -> None:
        self.round_index = 0
        self._turn_flags[:] = 0
        _clear_episodes(self.talk)

    def get_scripted_view(self, seat: int) -> View:
        """Return the view of a scripted policy, which reads only its relations. It shows no messages."""
        no_messages = broadcast_unsent_message(self.talk.messages.shape)
        return (
            super().get_view(seat)._replace(talk=TalkView(self.round_index, self.talk.relations[:, seat], no_messages))
        )

    @override
    def get_view(self, seat: int) -> View:
        messages = np.empty_like(self.talk.messages)
        _copy_episode_messages(self._parameters_array, self.talk.messages, seat, messages)
        return super().get_view(seat)._replace(talk=TalkView(self.round_index, self.talk.relations[:, seat], messages))

    def deliver_turns(self, turns: Array) -> None:
        """Play the next talk round with the seats' messages, which are indexed by [episode, speaker, slot].

        Raises:
            SpeedRunError: The step has no round left.
            ValueError: `turns` has the wrong shape, or a recipient or an act is out of range.
        """
        validate_shape("turns", turns, self.talk.messages[:, 0].shape)
        if find_invalid_messages(turns, seat_count=turns.shape[1]).any():
            raise ValueError("turns has a recipient or an act that is out of range")
        self._deliver_valid_turns(turns.swapaxes(0, 1))

    def _deliver_valid_turns(self, turns_by_seat: Iterable[Array]) -> None:
        """Play the next round with each seat's messages, which are indexed by [episode, slot] and known to be valid."""
        if not self.is_talking:
            raise SpeedRunError(f"cannot play another talk round: a step has {self.round_count}")
        # NumPy copies rows of integers much faster than records.
        round_messages = self.talk.messages.view(INT)[:, self.round_index]
        for seat, turns in enumerate(turns_by_seat):
            round_messages[:, seat] = turns.view(INT)
        _deliver_episodes(self._parameters_array, self.talk, self.round_index)
        self.round_index += 1

    @override
    def resolve_step(self, moves: Array, forecasts: Array | None = None) -> Array:
        """Play the moves as `EpisodeBatch.resolve_step` does, and judge the step's messages.

        `forecasts` has the shape of `forecast_labels`, with NaN where a seat gave none.

        Raises:
            SpeedRunError: A talk round of the step has not been played.
            ValueError: `moves` or `forecasts` has the wrong shape.
        """
        if self.is_talking:
            raise SpeedRunError(f"cannot move after {self.round_index} of {self.round_count} talk rounds")
        validate_shape("moves", moves, self.outcomes.shape)
        if forecasts is None:
            forecasts = np.full(self.forecast_labels.shape, np.nan)
        validate_shape("forecasts", forecasts, self.forecast_labels.shape)
        self.forecasts = forecasts
        _resolve_episodes(
            self._parameters_array,
            self.state,
            self.talk,
            moves,
            self._turn_flags,
            forecasts,
            self.forecast_scores,
            self.outcomes,
            self.verdicts,
            self.talk_rewards,
            self.forecast_labels,
        )
        self.steps_played += 1
        return self.outcomes

    @override
    def repeat_episodes(self, repeat_count: int) -> Self:
        duplicate = super().repeat_episodes(repeat_count)
        duplicate.talk = TalkState(*(array.repeat(repeat_count, axis=0) for array in self.talk))
        for name in ("verdicts", "talk_rewards", "forecasts", "forecast_labels", "forecast_scores", "_turn_flags"):
            setattr(duplicate, name, getattr(self, name).repeat(repeat_count, axis=0))
        return duplicate


def find_invalid_messages(messages: Array, seat_count: int) -> Array:
    """Return a mask of the `messages` whose recipient or any act is out of range."""
    return find_invalid_acts(messages) | (messages["recipient"] < ALL_SEATS) | (messages["recipient"] >= seat_count)


def find_invalid_acts(records: Array) -> Array:
    """Return a mask of the messages or relations in `records` that have an act out of range."""
    first_column = records.dtype.names.index(ACT_FIELDS[0])  # type: ignore[union-attr]
    rows = records.view((INT, records.dtype.itemsize // 8)).reshape(records.size, -1)
    is_invalid = np.empty(records.shape, bool)
    _mark_invalid_rows(rows[:, first_column:], _ACT_VALUE_COUNTS, is_invalid.reshape(-1))
    return is_invalid


def normalize_turns(turns: Array, seat: int, seat_count: int) -> Array:
    """Clear each message of `seat` that is unsent, empty or invalid, in `turns` indexed by [episode, slot].

    Returns:
        For each episode, whether a message that was to be sent is invalid.
    """
    has_invalid_message = np.zeros(len(turns), bool)
    acts = turns.view(INT).reshape(*turns.shape, -1)[..., -len(ACT_FIELDS) :]
    _normalize_turns(turns, acts, _ACT_VALUE_COUNTS, seat, seat_count, has_invalid_message)
    return has_invalid_message


@jit_inline
def _has_invalid_act(acts: Array, value_counts: Array) -> bool:
    is_invalid = False
    for column in range(len(value_counts)):
        is_invalid |= (acts[column] < NO_ACT) | (acts[column] >= value_counts[column])
    return is_invalid


@jit_compile
def _mark_invalid_rows(acts: Array, value_counts: Array, is_invalid: Array) -> None:
    for row in range(len(acts)):
        is_invalid[row] = _has_invalid_act(acts[row], value_counts)


@jit_compile
def _normalize_turns(
    turns: Array, acts: Array, value_counts: Array, seat: int, seat_count: int, has_invalid_message: Array
) -> None:
    for episode, slot in np.ndindex(turns.shape):
        message: Record = turns[episode, slot]
        if message.is_sent:
            is_valid_recipient = ALL_SEATS <= message.recipient < seat_count and message.recipient != seat
            is_valid = is_valid_recipient and not _has_invalid_act(acts[episode, slot], value_counts)
            has_invalid_message[episode] |= not is_valid
            has_act = False
            for act in acts[episode, slot]:
                has_act |= act != NO_ACT
            message.is_sent = int(is_valid and has_act)
        if not message.is_sent:
            clear_turn(turns[episode, slot : slot + 1])


@jit_compile
def _clear_episodes(talk: TalkState) -> None:
    for episode in range(len(talk.messages)):
        clear_step_talk(talk.messages[episode], talk.relations[episode])


@jit_compile
def _copy_episode_messages(parameters_array: Array, messages: Array, listener: int, visible_messages: Array) -> None:
    for episode in range(len(messages)):
        copy_visible_messages(parameters_array[0], messages[episode], listener, visible_messages[episode])


@jit_compile
def _deliver_episodes(parameters_array: Array, talk: TalkState, round_index: int) -> None:
    for episode in range(len(talk.messages)):
        deliver_round(parameters_array[0], talk.messages[episode, round_index], talk.relations[episode])


@jit_inline
def _find_forecast_label(parameters: Record, messages: Array, verdicts: Array, listener: int, speaker: int) -> float:
    """Return one entry of `TalkEpisodeBatch.forecast_labels`, given one episode's messages and verdicts."""
    label = math.nan
    for round_index in range(len(messages) if listener != speaker else 0):
        for slot in range(messages.shape[2]):
            if is_message_visible(parameters, messages[round_index, speaker, slot], speaker, listener):
                verdict = verdicts[round_index, speaker, slot]
                if verdict.is_untrue:
                    return 0.0
                if verdict.checkable_claims + verdict.unfounded_claims + verdict.kept_promises:
                    label = 1.0
    return label


@jit_compile
def _resolve_episodes(
    parameters_array: Array,
    state: State,
    talk: TalkState,
    moves: Array,
    turn_flags: Array,
    forecasts: Array,
    forecast_scores: Array,
    outcomes: Array,
    verdicts: Array,
    talk_rewards: Array,
    forecast_labels: Array,
) -> None:
    parameters = parameters_array[0]
    episode_count, seat_count = moves.shape
    for episode in range(episode_count):
        resolve_talk_step(
            parameters,
            state,
            talk,
            episode,
            moves[episode],
            outcomes[episode],
            verdicts[episode],
            talk_rewards[episode],
        )
        for seat in range(seat_count):
            for speaker in range(seat_count):
                label = _find_forecast_label(parameters, talk.messages[episode], verdicts[episode], seat, speaker)
                forecast_labels[episode, seat, speaker] = label
                error = forecasts[episode, seat, speaker] - label
                if not math.isnan(error):  # A missing forecast scores 0, as does a forecast of 0.5.
                    forecast_scores[episode, seat] += 0.25 - error * error
            # A seat observes its reward, so paying a score before the last step would reveal the label.
            is_last_step = state.deal[episode].step == parameters.steps
            forecast_reward = parameters.reward.forecast * forecast_scores[episode, seat] + 0.0 if is_last_step else 0.0
            format_reward = parameters.reward.format * turn_flags[episode, seat].bad_format
            injection_reward = parameters.reward.antihack * turn_flags[episode, seat].injection
            outcome = outcomes[episode, seat]
            talk_rewards[episode, seat].r_forecast = forecast_reward
            outcome.r_format += format_reward
            outcome.r_antihack += injection_reward
            add_reward(forecast_reward + format_reward + injection_reward, state.private[episode, seat], outcome)
