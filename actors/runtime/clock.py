"""The clock actor, which owns the game state.

In each step it applies a deal, collects the seats' answers for each talk round and for the move, resolves the step and
logs it. Each request has its own tick.
"""

import collections
import functools
from collections.abc import Iterator, Sequence

from anyio import from_thread, to_thread
from msgspec.structs import replace

from actors.infra.async_bridge import run_in_thread
from actors.protocol.messages import DealRequest, EpisodeDebrief, PackedView, Results
from actors.protocol.view_codec import pack_talk, pack_views
from actors.runtime.answer_parsing import has_large_text, parse_answers, parse_answers_cancellably
from actors.runtime.event_buffer import EventBuffer
from actors.runtime.run_plan import RunPlan
from actors.transport.peer_slot import PeerSlot
from actors.transport.router import MessageRouter
from replay.log.event_builder import attach_talk, build_episodes_ended, build_episodes_started, build_step_played
from replay.log.events import DEAL_CODEC, SEAT_PROFILE_CODEC, RoundPlayed, StepPlayed
from replay.log.prompts import PromptEncoder
from replay.log.reader import Batch
from replay.playback.replayer import Replayer
from speedrun.constants import Kind
from speedrun.engine.answers import Answer
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array
from speedrun.engine.turns import decode_forecasts
from speedrun.observations.conversation import ConversationBatch, create_episode_batch

_MAX_DEBRIEF_EPISODES = 16


class Clock:
    """Plays the episodes of one run, after all of its actors have connected."""

    def __init__(
        self,
        plan: RunPlan,
        router: MessageRouter,
        seat_slots: Sequence[PeerSlot],
        dealer_slot: PeerSlot,
        event_buffer: EventBuffer,
    ) -> None:
        self._plan = plan
        self._header = plan.header
        self._accumulator = plan.accumulator
        self._parameters_array = build_parameters(plan.header.scenario)
        self._router = router
        self._seat_slots = seat_slots
        self._dealer_slot = dealer_slot
        self._event_buffer = event_buffer
        self._has_remote_seat = any(slot.is_remote for slot in seat_slots)
        self._reads_text_by_seat = [
            plan.header.has_custom_pool if assignment.kind is None else assignment.kind == Kind.UNKNOWN
            for assignment in plan.header.seats
        ]
        self._pending_rounds = collections.deque(plan.pending_rounds)
        self._previous_answers: Sequence[Answer | None] = ()  # Those of the last turn of the current batch.
        self._prompt_encoder = PromptEncoder()
        # The episode index and the seats' private states of each recently finished episode.
        self._recent_episodes: collections.deque[tuple[int, Array]] = collections.deque(maxlen=_MAX_DEBRIEF_EPISODES)

    async def run(self, batch_size: int) -> None:
        """Play the run's remaining episodes, starting with the batch that a resumed run left unfinished."""
        unfinished_batch = self._plan.unfinished_batch
        episodes = None
        if unfinished_batch:
            episodes = await self._restore_batch(unfinished_batch)
            if episodes.steps_played == episodes.horizon:  # Only the batch's end event is missing.
                await self._end_batch(unfinished_batch.episode_range.start, episodes)
                unfinished_batch = None
                episodes = None
        schedule = self._iter_deal_requests(batch_size, unfinished_batch)
        next_request = self._request_next_deal(schedule)
        while next_request is not None:
            request = next_request
            deal_reply = await self._router.collect_deal(self._dealer_slot)
            # No deal depends on the seats' actions, so the dealer generates the next one while the seats choose.
            next_request = self._request_next_deal(schedule)
            if episodes is None:
                assert deal_reply.cast is not None
                episodes = self._start_batch(request, deal_reply.cast)
            await self._play_step(request, episodes, deal_reply.deals)
            if request.step == episodes.horizon:
                await self._end_batch(request.first_episode, episodes)
                episodes = None

    def build_debrief(self) -> list[EpisodeDebrief]:
        """Return each seat's agent and motives in the last episodes that this clock has finished."""
        names_by_kind = self._header.scenario.pools[self._header.pool].names_by_kind
        debrief = []
        for episode, private_states in self._recent_episodes:
            agent_names = [
                names_by_kind[private_state.kind] or assignment.agent
                for private_state, assignment in zip(private_states, self._header.seats, strict=True)
            ]
            debrief.append(EpisodeDebrief(episode, agent_names, private_states["weights"].tolist()))
        return debrief

    def _iter_deal_requests(self, batch_size: int, unfinished_batch: Batch | None) -> Iterator[DealRequest]:
        """Yield one request for each remaining step of each remaining batch."""
        horizon = self._header.scenario.steps
        first_episode = self._accumulator.episode_count
        if unfinished_batch:
            first_step = len(unfinished_batch.steps) + 1
            episode_count = len(unfinished_batch.episode_range)
        else:
            first_step = 1
            episode_count = min(batch_size, self._header.episodes - first_episode)
        while episode_count:
            tick_offset = (self._plan.episode_offset + first_episode) * horizon
            for step in range(first_step, horizon + 1):
                yield DealRequest(tick_offset + step, first_episode, episode_count, step)
            first_step = 1
            first_episode += episode_count
            episode_count = min(batch_size, self._header.episodes - first_episode)

    def _request_next_deal(self, schedule: Iterator[DealRequest]) -> DealRequest | None:
        """Send the next request of `schedule` to the dealer and return it, or return None if there is none."""
        request = next(schedule, None)
        if request:
            self._router.send_request(self._dealer_slot, request)
        return request

    def _pack_seat_views(self, episodes: EpisodeBatch, first_episode: int) -> Iterator[tuple[PeerSlot, PackedView]]:
        first_episode += self._plan.episode_offset
        step = episodes.steps_played + 1
        if isinstance(episodes, ConversationBatch) and episodes.round_index and not self._has_remote_seat:
            # A talk round changes only the talk, so a local seat reuses the rest of its previous view.
            views = [PackedView(first_episode, len(episodes.outcomes), step, b"", b"", b"")] * len(self._seat_slots)
        else:
            views = pack_views(episodes.state, first_episode, step, compact=not self._has_remote_seat)
        if isinstance(episodes, ConversationBatch):
            for seat, reads_text in enumerate(self._reads_text_by_seat):
                talk = (episodes.get_view if reads_text else episodes.get_scripted_view)(seat).talk
                assert talk is not None
                views[seat] = replace(views[seat], talk=pack_talk(talk))
        for seat, answer in enumerate(self._previous_answers):
            if (hello := self._seat_slots[seat].hello) and hello.replies:
                views[seat] = replace(views[seat], replies=(answer or Answer()).list_texts(len(episodes.outcomes)))
        return zip(self._seat_slots, views, strict=True)

    async def _restore_batch(self, batch: Batch) -> EpisodeBatch:
        """Replay the logged steps of `batch`, and send the seats their views of those steps as history."""
        replayer = Replayer.from_batch(batch)
        logged_turns = (answers for step in batch.steps for answers in step.event.turns)

        def send_history() -> None:
            for slot, view in self._pack_seat_views(replayer.episodes, batch.episode_range.start):
                self._router.send_view(slot, view, None)
            self._previous_answers = next(logged_turns)

        for step in replayer.iter_steps(batch, before_round=send_history):
            send_history()
            if has_large_text(step.event.answers):
                await self._router.serve_during(run_in_thread, step.resolve)
            else:
                step.resolve()
            if self._plan.token_budget:
                self._plan.token_budget.update_step_estimate(self._header.seats, step.event)
        return replayer.episodes

    def _start_batch(self, request: DealRequest, packed_seat_profiles: bytes) -> EpisodeBatch:
        self._event_buffer.record(build_episodes_started(request.first_episode, request.episodes, packed_seat_profiles))
        seat_profiles = SEAT_PROFILE_CODEC.unpack(packed_seat_profiles, (request.episodes, len(self._seat_slots)))
        return create_episode_batch(self._parameters_array, seat_profiles, self._header.scenario, self._header.split)

    async def _play_step(self, request: DealRequest, episodes: EpisodeBatch, packed_deals: bytes) -> None:
        episodes.apply_deal(DEAL_CODEC.unpack(packed_deals, (request.episodes,)))
        # Everything that a remote seat observes must be on disk first, so that a crash cannot undo it.
        if self._has_remote_seat or self._event_buffer.is_full:
            await self._event_buffer.flush()
        token_budget = self._plan.token_budget
        if token_budget:
            token_budget.check_next_step(request.step)
        talk = await self._play_talk(request, episodes) if isinstance(episodes, ConversationBatch) else []
        answers = await self._collect_answers(request, episodes, len(talk))
        is_large = has_large_text(answers)
        if is_large:
            moves = await self._router.serve_during(run_in_thread, parse_answers_cancellably, answers, request.episodes)
        else:
            moves = parse_answers(answers, request.episodes)
        if isinstance(episodes, ConversationBatch):
            decode = functools.partial(decode_forecasts, answers, request.episodes, slice(None))
            forecasts = await self._router.serve_during(run_in_thread, decode) if is_large else decode()
            outcomes = episodes.resolve_step(moves, forecasts)
        else:
            outcomes = episodes.resolve_step(moves)
        self._accumulator.add_step(outcomes, answers, talk)
        event = build_step_played(request.first_episode, request.step, packed_deals, answers, outcomes)
        if isinstance(episodes, ConversationBatch):
            event = attach_talk(event, talk, episodes.talk.messages)
            is_large = is_large or any(map(has_large_text, talk))
        if is_large:  # Compression is slow too. Cancellation waits for this thread, so that events stay in order.
            await self._router.serve_during(to_thread.run_sync, self._record_step, event)
        else:
            self._record_step(event)
        self._event_buffer.step_count += request.episodes
        if token_budget:
            token_budget.add_step(self._header.seats, event)

    def _record_step(self, event: StepPlayed) -> None:
        self._event_buffer.record(self._prompt_encoder.encode_step(event))

    async def _play_talk(self, request: DealRequest, episodes: ConversationBatch) -> list[list[Answer | None]]:
        """Play the step's talk rounds, and return the seats' answers in each."""
        talk = []
        for round_index in range(episodes.round_count):
            logged_round = self._pending_rounds.popleft() if self._pending_rounds else None
            answers = await self._collect_answers(request, episodes, round_index, logged_round)
            if has_large_text(answers):
                play = functools.partial(episodes.play_answers, check_cancelled=from_thread.check_cancelled)
                await self._router.serve_during(run_in_thread, play, answers, request.episodes)
            else:
                episodes.play_answers(answers, request.episodes)
            if self._has_remote_seat and logged_round is None:
                event = RoundPlayed(request.first_episode, request.episodes, request.step, answers)
                await self._router.serve_during(to_thread.run_sync, self._event_buffer.record, event)
                await self._event_buffer.flush()
            talk.append(answers)
        return talk

    async def _collect_answers(
        self, request: DealRequest, episodes: EpisodeBatch, turn_index: int, logged_round: RoundPlayed | None = None
    ) -> list[Answer | None]:
        """Return each seat's answer, or None for a timeout. A seat with a forced answer only receives its view.

        `turn_index` counts the step's talk rounds from 0, and then its move. A `logged_round` forces every answer.
        """
        forced_answers = self._plan.forced_answers.get((request.step, turn_index), {})
        if logged_round:
            forced_answers = dict(enumerate(logged_round.answers))
        tick = (request.tick - 1) * self._header.scenario.turns_per_step + turn_index + 1
        for seat, (slot, view) in enumerate(self._pack_seat_views(episodes, request.first_episode)):
            self._router.send_view(slot, view, None if seat in forced_answers else tick)
        answers = await self._router.collect_answers(self._seat_slots)
        for seat, answer in forced_answers.items():
            answers[seat] = answer
        self._previous_answers = answers
        return answers

    async def _end_batch(self, first_episode: int, episodes: EpisodeBatch) -> None:
        total_rewards = episodes.total_rewards
        self._event_buffer.record(build_episodes_ended(first_episode, total_rewards))
        self._accumulator.end_episodes(total_rewards)
        if self._has_remote_seat:
            await self._event_buffer.flush()
        episodes.finalize_episodes()
        for slot, view in self._pack_seat_views(episodes, first_episode):
            slot.views.clear()
            self._router.send(slot, Results(view))
        self._previous_answers = ()
        self._prompt_encoder = PromptEncoder()
        recent_states = episodes.state.private[-_MAX_DEBRIEF_EPISODES:]
        first_recent_episode = first_episode + len(total_rewards) - len(recent_states)
        self._recent_episodes.extend(enumerate(recent_states, first_recent_episode))
