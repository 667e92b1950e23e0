"""Locates the logged state that a training row refers to, and replays the log up to it."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from replay.errors import LogError
from replay.log.reader import Batch
from replay.playback.decisions import compute_state_hash, read_logged_replies, validate_decision_steps
from replay.playback.replayer import ReplayedStep, Replayer
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.errors import SpeedRunError
from speedrun.observations.observation import ObservationHistory


class StateReference(NamedTuple):
    """The columns of a training row that identify a logged state."""

    run_id: str
    episode: int
    step: int
    talk_round: int
    seat: int
    state_hash: str | None


class LoggedState(NamedTuple):
    """A replayed state.

    Attributes:
        episode: A batch of one episode, in which the seat is about to talk or to move.
        step: The logged step that contains the state.
        histories: What each of the requested seats had observed by then.
        seed: A seed that depends only on what the seat observed, so that nothing that happened later affects it.
    """

    episode: EpisodeBatch
    step: ReplayedStep
    histories: dict[int, ObservationHistory]
    seed: int


def group_by_state(columns: Mapping[str, Any], completion_count: int) -> dict[StateReference, list[int]]:
    """Return the indices of the completions of each state, without the rows that have no `run_id`."""
    defaults = {"talk_round": 0, "seat": 0, "state_hash": None}
    columns = {name: [value] * completion_count for name, value in defaults.items()} | dict(columns)
    for name in StateReference._fields:
        value_count = len(columns.get(name, ()))
        if value_count != completion_count:
            raise SpeedRunError(
                f"the reward needs the column {name!r} with one value per completion ({completion_count}), but got "
                f"{value_count} values. Use the rows of training_rows."
            )
    indices_by_state: dict[StateReference, list[int]] = defaultdict(list)
    rows = zip(*(columns[name] for name in StateReference._fields), strict=True)
    for index, (run_id, episode, step, talk_round, seat, state_hash) in enumerate(rows):
        if _is_missing(run_id):
            continue
        try:
            episode, step, seat = map(_convert_index, (episode, step, seat))
        except TypeError:
            raise LogError(f"a row's episode, step and seat must be integers, not {[episode, step, seat]}") from None
        try:
            talk_round = 0 if _is_missing(talk_round) else _convert_index(talk_round)
        except TypeError:
            raise LogError(f"a row's talk_round must be an integer, not {talk_round!r}") from None
        indices_by_state[StateReference(run_id, episode, step, talk_round, seat, state_hash)].append(index)
    return indices_by_state


def _is_missing(value: object) -> bool:
    """Return whether `value` is None or NaN, with which `datasets` and pandas fill the columns of another task."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _convert_index(value: Any) -> int:
    """Return `value` as an integer. pandas converts an integer column with missing values to floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)


def replay_to_state(batch: Batch, reference: StateReference, observing_seats: Iterable[int]) -> LoggedState:
    """Replay one episode of `batch` up to the state `reference`, and record what `observing_seats` observe.

    Raises:
        LogError: The batch has no such state, or that state does not have the reference's `state_hash`.
    """
    validate_decision_steps(batch, reference.episode, reference.seat, [reference.step])
    round_count = batch.run.header.scenario.turns_per_step - 1
    if not 0 <= reference.talk_round <= round_count:
        raise LogError(
            f"a row's talk_round is {reference.talk_round}, but run {reference.run_id} has {round_count} talk rounds "
            "per step"
        )
    replayer = Replayer.from_batch(batch, batch.get_row_slice(reference.episode))
    histories = {seat: ObservationHistory(batch.run.public_scenario, reference.episode) for seat in observing_seats}
    episode: EpisodeBatch | None = None
    turn_count = (reference.step - 1) * (round_count + 1) + (reference.talk_round or round_count + 1)
    turn_numbers = itertools.count(1)
    for seat, history in histories.items():
        history.replies = read_logged_replies(batch, reference.episode, seat, turn_count - 1)

    def observe_state() -> None:
        nonlocal episode
        if episode is None:
            for seat, history in histories.items():
                history.append_view(replayer.episodes.get_view(seat))
            if next(turn_numbers) == turn_count:
                episode = replayer.episodes.repeat_episodes(1)

    for step in replayer.iter_steps(batch, before_round=observe_state):
        observe_state()
        if step.event.step == reference.step:
            break
    assert episode is not None
    state_hash = compute_state_hash(episode.get_view(reference.seat), 0)
    if reference.state_hash is not None and reference.state_hash != state_hash:
        raise LogError(
            f"the row does not match the log: its state_hash is {reference.state_hash}, but the state of seat "
            f"{reference.seat} in step {reference.step} of episode {reference.episode} of run {reference.run_id} has "
            f"{state_hash}"
        )
    return LoggedState(episode, step, histories, int(state_hash, 16))
