"""Converts logged states to training rows. Each row's prompt is rendered from the replayed state that it refers to."""

import itertools
import math
import random
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from replay.errors import LogError
from replay.log.events import RunStarted
from replay.log.reader import Batch, LogPath, LogReader, Run
from replay.playback.decisions import (
    Turn,
    compute_state_hash,
    list_other_seat_kinds,
    sample_logged_states,
)
from replay.playback.logged_moves import get_completion
from replay.playback.replayer import Replayer
from speedrun.actions.action import Completion
from speedrun.actions.parser import read_reply
from speedrun.actions.reply_formats import extract_visible_text
from speedrun.config.scenario import Scenario
from speedrun.constants import ActionError, Split
from speedrun.engine.answers import convert_to_action
from speedrun.engine.state import Record, View
from speedrun.errors import SpeedRunError
from speedrun.infra.seeding import derive_seed
from speedrun.infra.validation import format_suggestion, validate_integer
from speedrun.observations.conversation import ConversationBatch
from speedrun.observations.observation import Observation, ObservationHistory, PromptFunction
from speedrun.planner.choices import convert_decoded_turns, format_choice
from speedrun.planner.teachers import TEACHERS, LabelRequest, PackedLabelView, TeacherName, label_states

type LabelFunction = Callable[[Iterable[LabelRequest]], Iterable[list[str]]]

_EPISODES_PER_CHUNK = 64


class TrainingRow(TypedDict):
    """One logged state of one seat. `ReplayReward` locates it by `run_id`, `episode`, `step`, `talk_round` and `seat`.

    Attributes:
        prompt: The result of the `prompt` function, by default a list of chat messages.
        run_id: The ID of the run.
        episode: The episode's index in that run.
        step: The step, counted from 1.
        talk_round: The talk round in which the seat speaks, counted from 1, or 0 if it moves.
        seat: The seat.
        state_hash: A fingerprint of what the seat observed.
        approximate: Whether another seat is unscripted, so that lookahead plays it with the fallback policy.
        pool: The name of the run's pool.
        context: The step's context.
        card: The name of the active card, or None.
        locked_out: Whether the seat was locked out of the office.
        others: The true kinds of the other seats. This is a label, so keep it out of prompts.
        reply: The teacher's choice as text or, without a teacher, the logged one. It is None if the logged choice was
            unplayable or malformed, or if the current parser reads its text as another move.
    """

    prompt: Any
    run_id: str
    episode: int
    step: int
    talk_round: int
    seat: int
    state_hash: str
    approximate: bool
    pool: str
    context: str
    card: str | None
    locked_out: bool
    others: list[str]
    reply: NotRequired[str | None]


class _Chunk(NamedTuple):
    """Some turns of some consecutive episodes of one batch, which are replayed together. None selects every turn."""

    batch: Batch
    episode_slice: slice
    turns: Container[Turn] | None


class _ReplayedChunk(NamedTuple):
    """The training rows of a chunk, ordered by turn, and the fields of their `LabelRequest`."""

    rows: list[TrainingRow]
    scenario: Scenario
    views: list[PackedLabelView]
    states: list[tuple[int, int, int]]


def _label_locally(requests: Iterable[LabelRequest]) -> Iterable[list[str]]:
    return map(label_states, requests)


def training_rows(
    log: LogPath,
    count: int | None = None,
    *,
    seat: int = 0,
    split: Split = "train",
    seed: int = 0,
    prompt: PromptFunction = Observation.messages,
    teacher: TeacherName | None = None,
    labeler: LabelFunction = _label_locally,
) -> Iterator[TrainingRow]:
    """Yield the states of one seat in a log's finished episodes, as rows for supervised training or `ReplayReward`.

    In a scenario with talk, each talk turn is a row like a move.
    Runs with held-out opponents are skipped. The arguments are checked when the first row is requested.

    Args:
        log: A log file, or a directory of log files.
        count: The number of states to sample without replacement, in random order. The default is every state, in
            log order.
        seat: The seat whose states are used.
        split: The split whose runs are used, "train" or "validation". The test split is reserved for evaluation.
        seed: The seed of the sample.
        prompt: A function that renders a row's prompt from its observation. The default returns the chat messages
            of the full prompt.
        teacher: "planner" or "classic" to set each row's `reply` to that teacher's choice, or None for the logged
            one. The classic teacher cannot talk.
        labeler: A function that maps the teacher's label requests to their replies, in order, for example on a
            cluster. The default computes them in this process.

    Yields:
        One dictionary per state, with the keys of `TrainingRow`.

    Raises:
        SpeedRunError: `teacher` is unknown or cannot talk, or `count` or `seat` is not a nonnegative integer.
        LogError: The log cannot be read or replayed, or it has no usable run for `split` and `seat`.
    """
    if teacher is not None and teacher not in TEACHERS:
        raise SpeedRunError(f"unknown teacher {teacher!r}; {format_suggestion(str(teacher), TEACHERS)}")
    if count is not None:
        validate_integer("count", count, 0, math.inf)
        count = int(count)
    validate_integer("seat", seat, 0, math.inf)
    seat = int(seat)
    with LogReader(log) as reader:
        rng = random.Random(seed.item() if isinstance(seed, np.generic) else seed)
        runs = select_training_runs(reader, seat, split)
        if teacher == "classic" and any(run.header.scenario.talk for run in runs):
            raise SpeedRunError(f"the classic teacher cannot label {log}, whose scenario has talk; use the planner")
        chunks = _iter_all_chunks(runs) if count is None else _sample_chunks(runs, count, rng)
        replayed_chunks = (_replay_chunk(chunk, seat, prompt) for chunk in chunks)
        if teacher is not None:
            row_groups = _label_rows(replayed_chunks, teacher, labeler)
        else:
            row_groups = (chunk.rows for chunk in replayed_chunks)
        rows = (row for group in row_groups for row in sorted(group, key=lambda row: row["episode"]))
        if count is None:
            yield from rows
        else:
            sample = list(rows)
            rng.shuffle(sample)
            yield from sample


def select_training_runs(reader: LogReader, seat: int, split: Split = "train") -> list[Run]:
    """Return the runs of `split` that have finished episodes, a seat `seat` and no held-out opponents.

    Raises:
        LogError: `split` is "test", or there is no such run.
    """
    if split == "test":
        raise LogError(
            "the test split is reserved for evaluation. Use the train or validation split for training rows."
        )
    runs = [run for run in reader.read_runs() if run.header.split == split and run.finished_episode_count]
    if not runs:
        raise LogError(f"{reader.path} has no finished episode of the {split} split")
    runs = [run for run in runs if not run.header.has_held_out_opponent]
    if not runs:
        raise LogError(f"every run of {reader.path} has held-out opponents, which are reserved for evaluation")
    runs = [run for run in runs if 0 <= seat < len(run.header.seats)]
    if not runs:
        raise LogError(f"no run of {reader.path} has a seat {seat}. Seats are numbered from 0.")
    return runs


def build_training_row(
    header: RunStarted,
    observation: Observation,
    view: View,
    row_index: int,
    render_prompt: PromptFunction,
    other_kinds: list[str],
) -> TrainingRow:
    """Return the training row of `observation`, without `reply`. `row_index` is its episode's index in `view`."""
    return {
        "prompt": render_prompt(observation),
        "run_id": header.run_id,
        "episode": observation.episode,
        "step": observation.step,
        "talk_round": observation.talk_round or 0,
        "seat": observation.seat,
        "state_hash": compute_state_hash(view, row_index),
        "approximate": header.has_unscripted_opponent(observation.seat),
        "pool": header.pool,
        "context": observation.context,
        "card": observation.card,
        "locked_out": observation.locked_out,
        "others": other_kinds,
    }


def _iter_all_chunks(runs: Sequence[Run]) -> Iterator[_Chunk]:
    for run in runs:
        for batch in run.iter_finished_batches():
            for start in range(0, len(batch.episode_range), _EPISODES_PER_CHUNK):
                yield _Chunk(batch, slice(start, start + _EPISODES_PER_CHUNK), None)


def _sample_chunks(runs: Sequence[Run], state_count: int, rng: random.Random) -> Iterator[_Chunk]:
    for _, batch, episode, turns in sample_logged_states(runs, state_count, rng, include_talk=True):
        yield _Chunk(batch, batch.get_row_slice(episode), turns)


def _replay_chunk(chunk: _Chunk, seat: int, render_prompt: PromptFunction) -> _ReplayedChunk:
    run = chunk.batch.run
    replayer = Replayer.from_batch(chunk.batch, chunk.episode_slice)
    episodes = replayer.episodes
    history = ObservationHistory(run.public_scenario, replayer.episode_range.start)
    replayed = _ReplayedChunk([], run.public_scenario, [], [])
    # The rows of each turn of the current step. A turn that was not sampled has none.
    step_rows: list[list[TrainingRow]] = []

    def observe_view() -> None:
        view = episodes.get_view(seat)
        history.append_view(view)
        talk_round = len(step_rows) + 1 if view.is_talk_turn else 0
        step_rows.append([])
        if chunk.turns is None or Turn(episodes.steps_played + 1, talk_round) in chunk.turns:
            for index, observation in enumerate(history.build_observations()):
                other_kinds = list_other_seat_kinds(replayer.seat_profiles[index], seat)
                row = build_training_row(run.header, observation, view, index, render_prompt, other_kinds)
                step_rows[-1].append(row)
                replayed.states.append((len(replayed.views), index, derive_seed(row["state_hash"])))
        replayed.views.append(PackedLabelView.from_view(history.snapshots[-1], view))

    for step in replayer.iter_steps(chunk.batch, before_round=observe_view):
        observe_view()
        *round_rows, move_rows = step_rows
        for round_index, rows in enumerate(round_rows):
            assert isinstance(episodes, ConversationBatch)
            answer = step.event.talk[round_index][seat]
            turns = convert_decoded_turns(episodes.decoded_turns[round_index][seat])
            for index, row in enumerate(rows):
                completion = get_completion(answer, chunk.episode_slice.start + index)
                row["reply"] = _select_turn_reply(completion, turns[index]) if answer else None
        for index, row in enumerate(move_rows):
            completion = get_completion(step.event.answers[seat], chunk.episode_slice.start + index)
            row["reply"] = _select_reply(completion, step.decode_moves()[index, seat], step.resolve()[index, seat])
        replayed.rows.extend(itertools.chain.from_iterable(step_rows))
        step_rows.clear()
    return replayed


def _label_rows(
    chunks: Iterable[_ReplayedChunk], teacher: TeacherName, labeler: LabelFunction
) -> Iterator[list[TrainingRow]]:
    """Yield each chunk's rows with the teacher's replies. `labeler` may read ahead of the chunk being yielded."""
    chunks_to_request, chunks_to_label = itertools.tee(chunks)
    requests = (LabelRequest(teacher, chunk.scenario, chunk.views, chunk.states) for chunk in chunks_to_request)
    for replies, chunk in zip(labeler(requests), chunks_to_label, strict=True):
        for row, reply in zip(chunk.rows, replies, strict=True):
            row["reply"] = reply
        yield chunk.rows


def _select_turn_reply(completion: Completion | None, turn: Record) -> str | None:
    """Return the text of the logged `turn`, or None if it should not be imitated."""
    if turn["fault"] or turn["injection"]:
        return None
    return _remove_control_tokens(completion.text) if completion and completion.text.strip() else format_choice(turn)


def _select_reply(completion: Completion | None, move: Record, outcome: Record) -> str | None:
    """Return text that the current parser reads as the logged `move`, or None if that move should not be imitated."""
    if outcome.fault != ActionError.NONE or move.bad_format or move.injection:
        return None
    if completion is None:
        return convert_to_action(outcome).to_text()
    if read_reply(completion.text) != move.item():
        return None
    return _remove_control_tokens(completion.text)


def _remove_control_tokens(reply: str) -> str:
    # One model family's control tokens are noise in another's training data, and its own chat template adds them.
    return extract_visible_text(reply) if "<|" in reply else reply
