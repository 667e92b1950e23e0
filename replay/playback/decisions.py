"""Samples logged decisions, and rebuilds the observation and the belief that the seat had for each."""

import bisect
import hashlib
import itertools
import operator
import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from replay.errors import LogError
from replay.log.reader import Batch, Run
from replay.playback.logged_moves import get_completion
from replay.playback.replayer import Replayer
from replay.playback.run_summary import is_refused
from speedrun.constants import KIND_NAMES, ActionError
from speedrun.engine.state import Array, View
from speedrun.engine.turns import decode_forecasts
from speedrun.observations.conversation import ConversationBatch
from speedrun.observations.observation import Observation, ObservationHistory
from speedrun.observations.opponent_prompt import OTHER_CLASS
from speedrun.planner.belief import Belief
from speedrun.planner.choices import convert_decoded_turns
from speedrun.planner.talk_belief import TalkBelief, create_belief

_HASHED_PRIVATE_FIELDS = (
    "step",
    "seat",
    "context",
    "card",
    "card_steps_left",
    "note",
    "locked_out",
    "weights",
    "total_reward",
)


def compute_state_hash(view: View, row: int) -> str:
    """Return a hash of what a seat observes in one episode of `view`. It excludes the key derived from the seed."""
    private_state = view.private[row]
    arrays = [*(private_state[name] for name in _HASHED_PRIVATE_FIELDS), view.public[row], view.trust[row]]
    if view.talk:
        arrays += [view.talk.relations[row], view.talk.messages[row]]
    return hashlib.blake2b(b"".join([array.tobytes() for array in arrays]), digest_size=8).hexdigest()


class Turn(NamedTuple):
    """One of the times at which a seat answers in an episode.

    Attributes:
        step: The step, from 1.
        talk_round: The talk round in that step, from 1, or 0 for the move.
    """

    step: int
    talk_round: int = 0


def sample_logged_states(
    runs: Sequence[Run], count: int, rng: random.Random, *, include_talk: bool = False
) -> Iterator[tuple[int, Batch, int, set[Turn]]]:
    """Sample up to `count` moves of finished episodes, uniformly and without replacement.

    With `include_talk`, talk turns are sampled like moves.

    Yields:
        For each episode with a sampled turn, in log order: the index of its run in `runs`, its batch truncated after
        the last sampled step, its index in the run, and the sampled turns.
    """
    turns_per_step = [run.header.scenario.turns_per_step if include_talk else 1 for run in runs]
    step_counts = (run.finished_episode_count * run.header.scenario.steps for run in runs)
    run_offsets = list(itertools.accumulate(map(operator.mul, step_counts, turns_per_step, strict=True), initial=0))
    total_state_count = run_offsets[-1]
    turns_by_episode: dict[tuple[int, int], set[Turn]] = defaultdict(set)
    for state_index in sorted(rng.sample(range(total_state_count), min(count, total_state_count))):
        run_index = bisect.bisect_right(run_offsets, state_index) - 1
        run_step_index, talk_round = divmod(state_index - run_offsets[run_index], turns_per_step[run_index])
        episode, step_index = divmod(run_step_index, runs[run_index].header.scenario.steps)
        turns_by_episode[run_index, episode].add(Turn(step_index + 1, talk_round))
    batch = None
    for (run_index, episode), turns in turns_by_episode.items():
        last_step = max(turns).step
        batch = runs[run_index].read_batch(episode, last_step, cached_batch=batch)
        yield run_index, batch._replace(steps=batch.steps[:last_step]), episode, turns


def list_other_seat_kinds(seat_profiles: Array, seat: int) -> list[str]:
    """Return the true kind of every seat but `seat` in one episode: a scripted policy's name, or "other"."""
    kinds = seat_profiles["kind"].tolist()
    return [KIND_NAMES.get(kind, OTHER_CLASS) for other_seat, kind in enumerate(kinds) if other_seat != seat]


class Decision(NamedTuple):
    """The state in which a seat chose a logged move, or its turn in a talk round.

    `belief`, `deal` and `move` are batches that contain only this episode.

    Attributes:
        run: The run that contains the decision.
        episode: The episode's index in the run.
        step: The step number, starting at 1.
        seat: The seat that decided.
        belief: The posterior over the other seats, given what this seat had observed.
        deal: The step's deal.
        move: The seat's logged choice, as a record of `speedrun.planner.choices`.
        reply: The seat's text reply, or None if it sent no text.
        has_timeout: Whether any seat timed out in this move or round.
        observation: The observation that the seat received.
        other_seat_kinds: The result of `list_other_seat_kinds`.
        is_refused: Whether the reply was a refusal without a valid action.
        talk_round: The talk round, from 1, or 0 for a move.
        turns: For a move in a scenario with talk, the decision in each round of its step.
        scored_forecasts: For such a move, the seat's forecast and the label for each speaker, or NaN.
    """

    run: Run
    episode: int
    step: int
    seat: int
    belief: Belief
    deal: Array
    move: Array
    reply: str | None
    has_timeout: bool
    observation: Observation
    other_seat_kinds: list[str]
    is_refused: bool
    talk_round: int = 0
    turns: Sequence[Decision] = ()
    scored_forecasts: Array | None = None


def iter_decisions(batch: Batch, episode: int, seat: int, steps: Collection[int]) -> Iterator[Decision]:
    """Yield the decisions of `seat` at `steps` of an episode, in order.

    Each decision is valid until the next one is requested, because its belief and deal are updated in place.

    Raises:
        LogError: The batch has no such step or seat, or its replay differs from the log.
    """
    validate_decision_steps(batch, episode, seat, steps)
    rows = batch.get_row_slice(episode)
    replayer = Replayer.from_batch(batch, rows)
    belief = create_belief(batch.run.parameters_array)
    history = ObservationHistory(batch.run.public_scenario, episode)
    other_seat_kinds = list_other_seat_kinds(replayer.seat_profiles[0], seat)
    truncated_batch = batch._replace(steps=batch.steps[: max(steps, default=0)])
    round_states: list[tuple[Belief, Observation]] = []

    def observe_view() -> None:
        view = replayer.episodes.get_view(seat)
        belief.update_belief(view)
        history.append_view(view)
        if view.is_talk_turn and replayer.episodes.steps_played + 1 in steps:
            assert isinstance(belief, TalkBelief)
            round_states.append((belief.copy(), history.build_observation(0)))

    for step in replayer.iter_steps(truncated_batch, before_round=observe_view):
        observe_view()
        if step.event.step not in steps:
            continue
        episodes = replayer.episodes
        moves = step.decode_moves()
        completion = get_completion(step.event.answers[seat], rows.start)
        decision = Decision(
            run=batch.run,
            episode=episode,
            step=step.event.step,
            seat=seat,
            belief=belief,
            deal=episodes.state.deal,
            move=moves[:, seat],
            reply=completion.text if completion else None,
            has_timeout=bool((moves["fault"] == ActionError.TIMEOUT).any()),
            observation=history.build_observation(0),
            other_seat_kinds=other_seat_kinds,
            is_refused=is_refused(completion, int(moves["fault"][0, seat])),
        )
        if isinstance(episodes, ConversationBatch):
            turns = []
            for round_index, (round_belief, observation) in enumerate(round_states):
                completion = get_completion(step.event.talk[round_index][seat], rows.start)
                turns.append(
                    decision._replace(
                        belief=round_belief,
                        move=convert_decoded_turns(episodes.decoded_turns[round_index][seat]),
                        reply=completion.text if completion else None,
                        has_timeout=None in step.event.talk[round_index],
                        observation=observation,
                        is_refused=False,
                        talk_round=round_index + 1,
                    )
                )
            round_states.clear()
            resolved = episodes.repeat_episodes(1)
            resolved.resolve_step(moves, decode_forecasts(step.event.answers, len(batch.episode_range), rows))
            scored_forecasts = np.column_stack([resolved.forecasts[0, seat], resolved.forecast_labels[0, seat]])
            decision = decision._replace(turns=turns, scored_forecasts=scored_forecasts)
        yield decision


def sample_decisions(
    runs: Sequence[Run], seat: int, count: int, rng: random.Random, *, include_talk: bool = False
) -> Iterator[Decision]:
    """Yield up to `count` random decisions of `seat`, in log order. Each is valid until the next is requested.

    With `include_talk`, talk turns are sampled like moves. No decision that is yielded has `turns`.
    """
    for _, batch, episode, turns in sample_logged_states(runs, count, rng, include_talk=include_talk):
        for move_decision in iter_decisions(batch, episode, seat, {turn.step for turn in turns}):
            for decision in (*move_decision.turns, move_decision._replace(turns=())):
                if (decision.step, decision.talk_round) in turns:
                    yield decision


def validate_decision_steps(batch: Batch, episode: int, seat: int, steps: Collection[int]) -> None:
    """Raise `LogError` unless `batch` contains a decision of `seat` at each of `steps`."""
    seat_count = len(batch.run.header.seats)
    for step in steps:
        if not 1 <= step <= len(batch.steps) or not 0 <= seat < seat_count:
            raise LogError(
                f"the episode with index {episode} in run {batch.run.index} has no step {step} for seat {seat}: "
                f"steps are numbered from 1, and its seats are 0 to {seat_count - 1}"
            )


def read_logged_replies(batch: Batch, episode: int, seat: int, turn_count: int) -> list[list[str | None]]:
    """Return `ViewHistory.replies` for the first `turn_count` turns of `seat` in one episode of `batch`."""
    rows = batch.get_row_slice(episode)
    answers = (answers[seat] for step in batch.steps for answers in step.event.turns)
    return [
        answer.list_texts(len(batch.episode_range), rows) if answer else [None]
        for answer in islice(answers, turn_count)
    ]
