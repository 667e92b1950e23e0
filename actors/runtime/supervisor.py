"""Supervises one run: starts its actors, runs the clock, and logs how the run ended, even after an error."""

import itertools
import math
import secrets
from collections.abc import Mapping

import anyio
import anyio.abc
from msgspec.structs import replace

from actors.agents.loader import ModelCache, check_conditions, list_pool_agents
from actors.agents.spec import is_model_agent
from actors.config import ExecutionConfig, get_source
from actors.errors import build_run_ended, unwrap_exception_group
from actors.infra.async_bridge import run_in_thread
from actors.infra.diagnostics import diagnostics
from actors.protocol.agent_identity import record_code_change
from actors.protocol.messages import Stop, Welcome
from actors.protocol.view_codec import VIEW_LAYOUT
from actors.runtime.clock import Clock
from actors.runtime.dealer import DealerActorConfig
from actors.runtime.event_buffer import EventBuffer, EventWriter
from actors.runtime.launcher import (
    ActorConfig,
    SeatActorConfig,
    can_run_in_subprocess,
    run_actor_in_subprocess,
    run_actor_in_task,
)
from actors.runtime.run_plan import RunPlan
from actors.transport.clock_server import ClockServer
from actors.transport.peer_slot import PeerSlot
from replay.log.event_builder import build_run_completed, build_run_resumed
from replay.log.events import RunEnded, RunStarted, SeatAssignment, compute_max_batch_size
from speedrun.constants import PLANNER, Kind
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.user_code.working_directory import preserve_working_directory

_TOKEN_BYTES = 16


class RunSupervisor:
    """Plays one `RunPlan` in this process."""

    def __init__(
        self,
        config: ExecutionConfig,
        plan: RunPlan,
        server: ClockServer,
        writer: EventWriter,
        remote_slots_by_seat: Mapping[int, PeerSlot] | None = None,
    ) -> None:
        """Prepare the run without starting any actor.

        Args:
            config: The batch size, deadlines, model options, hosting options and progress callback.
            plan: The run to play.
            server: The clock's socket, which may outlive the run.
            writer: The destination of the run's events.
            remote_slots_by_seat: For each seat of a remote agent, that agent's slot in `server`.
        """
        self._config = config
        self._plan = plan
        self._server = server
        self._header = plan.header
        self._seat_slots = self._create_seat_slots(remote_slots_by_seat or {})
        self._dealer_slot = PeerSlot("the dealer", secrets.token_hex(_TOKEN_BYTES))
        self._all_slots = [*self._seat_slots, self._dealer_slot]
        self._event_buffer = EventBuffer(writer, self._report_progress)
        self._model_cache = plan.model_cache or ModelCache(config.model)
        self._is_run_open = False

    async def run(self) -> RunStarted:
        """Play the run to its end, and return its header with the agents that actually took the seats.

        On any error or cancellation, all actors are stopped and the run's end is logged before the error propagates.
        """
        is_complete = False
        try:
            with preserve_working_directory(), unwrap_exception_group():
                async with anyio.create_task_group() as actor_tasks:
                    await self._start_actors(actor_tasks)
                    await self._server.router.wait_for_peers(self._all_slots, self._server.remote_slots.values())
                    await self._play_episodes()
                    is_complete = True
                    # An agent may still be in its last hook, or in a call that has exceeded its deadline.
                    actor_tasks.cancel_scope.deadline = anyio.current_time() + (self._config.deadline or math.inf)
            if not is_complete:  # A task group exits without an error when one of its tasks is cancelled.
                raise AgentError("an agent cancelled one of the run's tasks")
        except BaseException as error:
            await self._log_abort(error)
            raise
        return self._header

    def _create_seat_slots(self, remote_slots_by_seat: Mapping[int, PeerSlot]) -> list[PeerSlot]:
        config = self._config
        public_scenario = self._header.scenario.copy_without_pools()
        slots = []
        for seat, (agent, assignment) in enumerate(zip(self._plan.agents, self._header.seats, strict=True)):
            slot = remote_slots_by_seat.get(seat)
            if slot is None:
                slot = PeerSlot(f"seat {seat}", secrets.token_hex(_TOKEN_BYTES), max_missed_deadlines=config.max_missed)
                if (
                    assignment.kind == Kind.UNKNOWN and get_source(agent) != PLANNER
                ):  # Built-in agents have no deadline.
                    slot.deadline_seconds = config.deadline or math.inf
            deadline_seconds = slot.deadline_seconds if slot.deadline_seconds < math.inf else None
            slot.welcome = Welcome(seat, public_scenario, self._header.episodes, deadline_seconds, VIEW_LAYOUT)
            slot.expected_assignment = self._plan.expected_assignments.get(seat)
            slot.allows_code_change = config.allow_code_change
            slots.append(slot)
        return slots

    def _report_progress(self, step_count: int) -> None:
        if self._config.progress:
            self._config.progress(step_count, self._header.episodes * self._header.scenario.steps)

    async def _start_actors(self, actor_tasks: anyio.abc.TaskGroup) -> None:
        endpoint = self._server.endpoint
        if not all(
            isinstance(agent, str) and ":" not in agent
            for agent in (*self._plan.agents, *self._list_custom_opponents())
        ):
            await run_in_thread(self._load_shared_models)
        budget = self._plan.token_budget
        meters = budget.start_run(len(self._seat_slots)) if budget else []
        for slot, actor_config, meter in itertools.zip_longest(self._all_slots, self._build_actor_configs(), meters):
            if slot.is_remote:
                continue
            if not endpoint.is_inproc and can_run_in_subprocess(actor_config):
                actor_tasks.start_soon(run_actor_in_subprocess, slot.name, endpoint, actor_config)
            else:
                arguments = (self._server.context, endpoint, actor_config, self._model_cache, meter)
                actor_tasks.start_soon(run_actor_in_task, *arguments)

    def _build_actor_configs(self) -> list[ActorConfig]:
        """Return one configuration for each slot of `_all_slots`."""
        header = self._header
        model_options = dict(self._config.model)
        seat_configs = [
            SeatActorConfig(slot.token, agent, model_options, self._list_custom_opponents())
            for slot, agent in zip(self._seat_slots, self._plan.agents, strict=True)
        ]
        dealer_config = DealerActorConfig(
            token=self._dealer_slot.token,
            scenario=header.scenario,
            pool=header.pool,
            kinds=[assignment.kind for assignment in header.seats],
            seed=header.seed,
            split=header.split,
            first_world=header.first_world,
        )
        return [*seat_configs, dealer_config]

    def _load_shared_models(self) -> None:
        """Check the run's conditions, and load the models that the seats in this process share."""
        agents = [*self._plan.agents, *list_pool_agents(self._list_custom_opponents()).values()]
        if self._plan.model_cache is None:  # The owner of a cache has checked the conditions of all its runs.
            check_conditions(agents, self._config.model)
        if self._server.endpoint.is_inproc:
            for agent in filter(is_model_agent, agents):
                self._model_cache.get_or_load(agent)

    def _list_custom_opponents(self) -> list[str]:
        # A fork's scenario comes from a log, and a name in a log is never imported.
        header = self._header
        return (
            header.scenario.pools[header.pool].custom_opponents
            if header.has_custom_pool and not header.forked_from
            else []
        )

    async def _play_episodes(self) -> None:
        requested_batch_size = self._config.batch or min(slot.hello.batch for slot in self._seat_slots if slot.hello)
        batch_size = min(requested_batch_size, compute_max_batch_size(self._header.scenario))
        self._open_run()
        diagnostics.debug("run started", run_id=self._header.run_id, batch=batch_size)
        plan = self._plan._replace(header=self._header)
        clock = Clock(plan, self._server.router, self._seat_slots, self._dealer_slot, self._event_buffer)
        await self._event_buffer.flush()
        async with anyio.create_task_group() as flush_tasks:
            flush_tasks.start_soon(self._event_buffer.flush_periodically)
            await clock.run(batch_size)
            flush_tasks.cancel_scope.cancel()
        await self._close_run(build_run_completed())
        self._stop_actors(clock)

    def _stop_actors(self, clock: Clock) -> None:
        """Send `Stop` after a complete run.

        In a study, remote agents stay connected for the next run, and no agent receives a debrief, because later runs
        play the same worlds.
        """
        is_in_study = self._header.study is not None
        for slot in self._all_slots:
            if is_in_study and slot.is_remote:
                continue
            is_debrief_allowed = not is_in_study and not (slot.is_remote and self._config.hosting.keep_secrets)
            debrief = clock.build_debrief() if is_debrief_allowed and slot.hello and slot.hello.debrief else []
            self._server.send_stop(slot, Stop("complete", debrief=debrief))

    def _open_run(self) -> None:
        """Record the event that starts or resumes the run, with the agents that have connected."""
        logged_seats = [slot.expected_assignment for slot in self._seat_slots]
        seats = [
            _confirm_assignment(slot, planned_assignment)
            for slot, planned_assignment in zip(self._seat_slots, self._header.seats, strict=True)
        ]
        self._header = replace(self._header, seats=seats)
        if self._plan.logged_status is not None:
            self._event_buffer.record(build_run_resumed(seats, logged_seats))
            self._event_buffer.step_count = self._plan.accumulator.episode_count * self._header.scenario.steps
            if batch := self._plan.unfinished_batch:
                self._event_buffer.step_count += len(batch.episode_range) * len(batch.steps)
        else:
            if listener := self._server.remote_listener:
                self._header = replace(self._header, invite_secret=listener.logged_secret, invite_port=listener.port)
            self._event_buffer.record(self._header)
        self._is_run_open = True

    async def _close_run(self, event: RunEnded) -> None:
        if self._is_run_open:
            self._is_run_open = False
            if budget := self._plan.token_budget:
                event = replace(event, unlogged_tokens=budget.take_unlogged_tokens())
            self._event_buffer.record(event)
            await self._event_buffer.flush()

    async def _log_abort(self, error: BaseException) -> None:
        try:
            await self._close_run(build_run_ended(error))
        except SpeedRunError as log_error:
            diagnostics.warning("the run's end could not be logged", error=str(log_error))


def _confirm_assignment(slot: PeerSlot, planned_assignment: SeatAssignment) -> SeatAssignment:
    """Return the assignment of the agent in `slot`. Afterwards only that agent, with that code, may reconnect to it."""
    assert slot.hello is not None
    if slot.expected_assignment is None:
        slot.expected_assignment = replace(planned_assignment, agent=slot.hello.agent, details=slot.hello.details)
    slot.expected_assignment = record_code_change(slot.expected_assignment, slot.hello)
    slot.allows_code_change = False
    return replace(slot.expected_assignment, remote=planned_assignment.remote)
