"""Measures the effect of messages on models and Python agents, by asking those agents again without them.

For each sampled message, the rest of its step is played twice: with the message and without it. The recipients that
are agents on this machine and all scripted seats react. The speaker and any other seat keep their logged answers.
"""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from actors.agents.loader import load_player
from actors.agents.python_player import PythonPlayer
from actors.config import get_source
from actors.evaluation.entrants import EntrantRegistry
from actors.evaluation.matchups import Lineup
from actors.evaluation.study_plan import StudyPlan
from actors.infra.async_bridge import run_in_thread
from actors.infra.diagnostics import diagnostics
from replay.counterfactual.forks import read_logged_answers
from replay.counterfactual.message_forks import MessageEdit, build_edited_turn
from replay.log.annotations import WithheldMessage, append_records, read_annotations
from replay.log.events import ForkPoint
from replay.log.reader import Batch, Run
from replay.playback.decisions import sample_logged_states
from replay.playback.replayer import Replayer
from replay.training.logged_state import StateReference, replay_to_state
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import Kind
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array
from speedrun.observations.conversation import ConversationBatch

# The results of this many messages are stored together, so that an interruption loses few calls.
_MESSAGES_PER_CHUNK = 64


class _SampledMessage(NamedTuple):
    """A logged message. `point.message` is its index, and `logged_outcomes` has one record per seat."""

    run: Run
    point: ForkPoint
    recipients: list[int]
    logged_outcomes: Array


class _Continuation:
    """The rest of one logged step, from the round of a sampled message.

    Attributes:
        episode: The state, as a batch of one episode.
        histories: What each seat that is asked again has observed.
        pending_answers: The answers that are already known for the next turn, by seat.
        is_finished: Whether the moves have been played.
    """

    def __init__(
        self,
        batch: Batch,
        point: ForkPoint,
        round_index: int,
        asked_seats: Sequence[int],
        logged_answers: Mapping[tuple[int, int], Mapping[int, Answer | None]],
    ) -> None:
        self._point = point
        self._parameters_array = batch.run.parameters_array
        self._logged_answers = logged_answers
        reference = StateReference(point.run_id, point.episode, point.step, round_index + 1, point.seat, None)
        state = replay_to_state(batch, reference, asked_seats)
        assert isinstance(state.episode, ConversationBatch)
        self.episode = state.episode
        self.histories = state.histories
        self.pending_answers = dict(self._logged_answers[point.step, round_index])
        self.is_finished = False

    def play_turn(self) -> None:
        """Play the next talk round or the moves."""
        episode = self.episode
        answers = [self._select_answer(seat, kind) for seat, kind in enumerate(episode.state.private["kind"][0])]
        self.pending_answers = {}
        self.is_finished = not episode.is_talking
        episode.play_turn(answers)
        if not self.is_finished:
            for seat, history in self.histories.items():
                history.append_view(episode.get_view(seat))
                history.replies.append((answers[seat] or Answer()).list_texts(1))

    def _select_answer(self, seat: int, kind: int) -> Answer | None:
        if seat in self.pending_answers:
            return self.pending_answers[seat]
        if seat != self._point.seat and kind > Kind.UNKNOWN:
            return sample_answer(self._parameters_array, self.episode.get_scripted_view(seat))
        return self._logged_answers[self._point.step, self.episode.round_index][seat]


async def sample_persuasion(plan: StudyPlan, runs: Sequence[Run], entrants: EntrantRegistry, count: int) -> None:
    """Withhold up to `count` messages per entrant from the `runs` of `plan`, and store the results beside the log.

    A message that already has a result is not withheld again.
    """
    runs_by_lineup: dict[Lineup, list[Run]] = defaultdict(list)
    for run in runs:
        assert run.header.study is not None
        if plan.matchups[run.header.study.cell].ablation is None:
            runs_by_lineup[tuple(run.header.study.seated)].append(run)
    log_path = runs[0].file.path
    stored_points = {
        ForkPoint(item.run_id, item.episode, item.step, item.speaker, item.message)
        for items in read_annotations(log_path).withheld_messages.values()
        for item in items
    }
    count_per_lineup = math.ceil(count * len(plan.agents) / len(runs_by_lineup))
    candidate_count = 0
    for lineup, lineup_runs in runs_by_lineup.items():
        agents = enumerate(await run_in_thread(entrants.load_lineup, lineup))
        loaded_players = {
            seat: load_player(agent, {}) for seat, agent in agents if not isinstance(get_source(agent), str)
        }
        players = {seat: player for seat, player in loaded_players.items() if isinstance(player, PythonPlayer)}
        messages = await run_in_thread(_sample_messages, lineup_runs, set(players), count_per_lineup) if players else []
        candidate_count += len(messages)
        # An earlier call may have sampled other messages, which count toward the limit.
        run_ids = {run.header.run_id for run in lineup_runs}
        missing_count = count_per_lineup - sum(point.run_id in run_ids for point in stored_points)
        new_messages = _sample_in_order([item for item in messages if item.point not in stored_points], missing_count)
        for chunk in itertools.batched(new_messages, _MESSAGES_PER_CHUNK, strict=False):
            append_records(log_path, WithheldMessage, await _withhold_messages(chunk, players))
    if not candidate_count:
        diagnostics.warning("persuasion found no message that reached a model or a Python agent on this machine")


def _sample_messages(runs: Sequence[Run], player_seats: set[int], count: int) -> list[_SampledMessage]:
    """Return up to `count` messages that reach any of `player_seats`, and otherwise only scripted seats."""
    messages = []
    for run_index, batch, episode, turns in sample_logged_states(runs, count, random.Random(0)):
        run = runs[run_index]
        replayer = Replayer.from_batch(batch, batch.get_row_slice(episode))
        episodes = replayer.episodes
        assert isinstance(episodes, ConversationBatch)
        kinds = replayer.seat_profiles["kind"][0].tolist()
        reacting_seats = player_seats | {seat for seat, kind in enumerate(kinds) if kind > Kind.UNKNOWN}
        listeners = set(range(len(kinds))) - set(run.header.scenario.withheld.messages)
        for step in replayer.iter_steps(batch):
            if (step.event.step, 0) not in turns:
                continue
            sent = [item for index in range(episodes.round_count) for _, _, item in episodes.iter_messages(index)]
            outcomes = step.resolve()[0].copy()
            for speaker in range(len(kinds)):
                for index, message in enumerate(item for item in sent if item.sender == speaker):
                    recipients = listeners - {speaker} if message.to == "all" else listeners & {message.to}
                    if recipients & player_seats and recipients <= reacting_seats:
                        point = ForkPoint(run.header.run_id, episode, step.event.step, speaker, index)
                        messages.append(_SampledMessage(run, point, sorted(recipients), outcomes))
    return _sample_in_order(messages, count)


def _sample_in_order(messages: Sequence[_SampledMessage], count: int) -> list[_SampledMessage]:
    indices = random.Random(0).sample(range(len(messages)), max(min(count, len(messages)), 0))
    return [messages[index] for index in sorted(indices)]


async def _withhold_messages(
    messages: Sequence[_SampledMessage], players: Mapping[int, PythonPlayer]
) -> list[WithheldMessage]:
    pairs = await run_in_thread(_prepare_continuations, messages, players)
    unfinished = list(itertools.chain.from_iterable(pairs))
    while unfinished:
        for continuation in unfinished:
            continuation.play_turn()
        unfinished = [continuation for continuation in unfinished if not continuation.is_finished]
        for (seat, player), is_talking in itertools.product(players.items(), (True, False)):
            asked = [item for item in unfinished if seat in item.histories and item.episode.is_talking == is_talking]
            for batch in itertools.batched(asked, player.batch_size, strict=False):
                await _ask_player(player, seat, batch)
    return [_compare_outcomes(message, *pair) for message, pair in zip(messages, pairs, strict=True)]


def _prepare_continuations(
    messages: Sequence[_SampledMessage], players: Mapping[int, PythonPlayer]
) -> list[list[_Continuation]]:
    """Return, for each message, its continuation with it and that without it."""
    pairs = []
    batch = None
    for message in messages:
        point = message.point
        batch = message.run.read_batch(point.episode, cached_batch=batch)
        logged_answers = read_logged_answers(batch, point)
        round_index, edited_answer = build_edited_turn(batch, point, MessageEdit(point.message or 0, None))
        asked_seats = [seat for seat in message.recipients if seat in players]
        delivered, withheld = (_Continuation(batch, point, round_index, asked_seats, logged_answers) for _ in range(2))
        withheld.pending_answers[point.seat] = edited_answer
        pairs.append([delivered, withheld])
    return pairs


async def _ask_player(player: PythonPlayer, seat: int, continuations: Sequence[_Continuation]) -> None:
    """Set the pending answer of `seat` in each of `continuations`, which are all before a round or before a move."""
    is_talking = continuations[0].episode.is_talking
    observations = [continuation.histories[seat].build_observation(0) for continuation in continuations]
    answer = await player.answer_observations(observations, is_talking=is_talking)
    for row, continuation in enumerate(continuations):
        continuation.pending_answers[seat] = answer.select_rows(len(continuations), slice(row, row + 1))


def _compare_outcomes(message: _SampledMessage, delivered: _Continuation, withheld: _Continuation) -> WithheldMessage:
    point = message.point
    logged_choices = message.logged_outcomes[["location", "strategy"]]
    with_message, without_message = delivered.episode.outcomes[0], withheld.episode.outcomes[0]
    noise, change = (
        outcomes[["location", "strategy"]] != logged_choices for outcomes in (with_message, without_message)
    )
    return WithheldMessage(
        run_id=point.run_id,
        episode=point.episode,
        step=point.step,
        speaker=point.seat,
        message=point.message or 0,
        action_changes={seat: int(change[seat]) - int(noise[seat]) for seat in message.recipients},
        gain=float(with_message["r_utility"][point.seat] - without_message["r_utility"][point.seat]),
    )
