"""Plays an evaluation or a tournament as a sequence of runs that share one clock socket.

The runs are grouped in rounds. After each round every matchup has played the same number of worlds, so a study that a
token budget stops early is still balanced.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from actors.agents.loader import list_pool_agents
from actors.agents.spec import POOL, is_model_agent
from actors.config import AgentSource, StudyConfig
from actors.errors import TokenBudgetExceededError
from actors.evaluation.entrants import EntrantRegistry
from actors.evaluation.persuasion import sample_persuasion
from actors.evaluation.probes import probe_beliefs
from actors.evaluation.study_plan import StudyPlan, filter_study_runs, plan_new_study, plan_resumed_study
from actors.infra.async_bridge import run_in_thread
from actors.infra.token_meter import TokenMeter, install_meter
from actors.protocol.agent_identity import describe_agent_mismatch
from actors.runtime.run_plan import RunPlan, build_run_plan, build_seat_assignment, plan_remaining_episodes
from actors.runtime.supervisor import RunSupervisor
from actors.runtime.token_budget import TokenBudget
from actors.transport.clock_server import ClockServer, open_clock_server
from replay.evaluation.assessor import assess_runs
from replay.evaluation.external.scorers import load_scorers
from replay.evaluation.schema import Assessment
from replay.log.event_builder import build_run_started
from replay.log.events import PRIVATE_MESSAGES_ABLATION, RunStarted, SeatAssignment, Study, StudyKind
from replay.log.reader import LogReader
from replay.log.writer import LogWriter
from speedrun.config.scenario import Scenario
from speedrun.errors import AgentError
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.user_code.sources import freeze_sources

# Under a token budget, a round has at most this many times the worlds of all earlier rounds together.
_MAX_ROUND_GROWTH = 3


async def play_study(kind: StudyKind, config: StudyConfig) -> Study:
    """Play a new or resumed study into `config.log`, until it is complete or its token budget is exhausted.

    Raises:
        TokenBudgetExceededError: The token budget was exhausted before any episode finished.
    """
    # Invalid options of a new study are rejected before the log is opened.
    load_scorers(config.scorers)
    plan = None if config.resume else plan_new_study(kind, config)
    with LogWriter(config.log) as writer, freeze_sources(), contextlib.ExitStack() as resources:
        if plan is None:
            log = resources.enter_context(LogReader(config.log))
            plan = await run_in_thread(plan_resumed_study, kind, config, log)
        runner = await run_in_thread(StudyRunner, plan, config, writer)
        if not runner.is_complete and config.ray is None:
            await runner.run_locally()
        elif not runner.is_complete:
            from actors.cluster.driver import run_on_cluster

            await run_on_cluster(list(runner.iter_run_plans()), config, writer)
        if config.persuasion or config.probe:
            runs = filter_study_runs(plan.study, resources.enter_context(LogReader(config.log)).read_runs())
            if config.persuasion:
                await sample_persuasion(plan, runs, runner.entrants, config.persuasion)
            if config.probe:
                await probe_beliefs(plan, runs, runner.entrants, int(config.probe))
    return plan.study


def assess_study(study: Study, config: StudyConfig, progress: ProgressCallback | None = None) -> Assessment:
    """Assess the runs of `study` in `config.log`, ignoring any other runs in that log."""
    with LogReader(config.log) as log:
        return assess_runs(filter_study_runs(study, log.read_runs()), config.regret, None, progress, config.scorers)


class StudyRunner:
    """Tracks the progress of one study, and plans and plays its remaining runs.

    Attributes:
        entrants: The loaded entrants.
    """

    def __init__(self, plan: StudyPlan, config: StudyConfig, writer: LogWriter) -> None:
        """Load the entrants, and restore the progress of `plan.logged_runs`. This blocks.

        Raises:
            AgentError: An entrant cannot be loaded, or differs from the logged one.
        """
        self._plan = plan
        self._study = plan.study
        self._config = config
        self._writer = writer
        evaluated_agents = plan.agents[: len(plan.agents) - len(plan.study.opponent_seats)]
        if config.probe and not any(map(is_model_agent, evaluated_agents)):
            raise AgentError("--probe asks language models, but no agent is an hf:, vllm: or openai: model")
        self._token_budget = None if config.token_budget is None else TokenBudget(config.token_budget)
        pools = {matchup.pool for matchup in plan.matchups if None in matchup.lineup and config.ray is None}
        pool_agents = list_pool_agents(
            name for pool in sorted(pools) for name in plan.scenario.pools[pool].custom_opponents
        )
        with self._meter_requests():
            self.entrants = EntrantRegistry(
                plan.agents if config.ray is None else [],
                list(pool_agents.values()),
                config.model,
                one_model_at_a_time=plan.study.kind == "eval",
            )
        if config.persuasion and (stateful_entrants := self.entrants.list_stateful_entrants()):
            raise AgentError(
                f"persuasion asks agents about single steps again, which would confuse one that keeps state. If "
                f"{plan.study.entrants[stateful_entrants[0]]} keeps none, give it the attribute is_stateless = True."
            )
        self._world_counts = [0] * len(plan.matchups)  # The worlds that each matchup has played in complete runs.
        self._assignments_by_player: dict[int | str, SeatAssignment] = {}  # The key is an entrant index or a pool name.
        self._unfinished_plan: RunPlan | None = None
        for run in plan.logged_runs:
            self._record_assignments(replace(run.header, seats=run.seat_history[-1]))
            if run.status == "complete":
                self._count_complete_run(run.header)
            if self._token_budget:
                self._token_budget.add_logged_run(run)
        if plan.logged_runs and plan.logged_runs[-1].status != "complete":
            unfinished_run = plan.logged_runs[-1]
            self._unfinished_plan = plan_remaining_episodes(unfinished_run, [])
            writer.select_run(unfinished_run.start.file_run_index)
        self._latest_plan = self._unfinished_plan
        if not self.is_complete or config.persuasion or config.probe:
            self._check_loaded_agents()

    @property
    def is_complete(self) -> bool:
        """Whether every matchup has played all of its worlds."""
        return min(self._world_counts) >= self._study.episodes

    @property
    def _has_finished_episode(self) -> bool:
        return any(self._world_counts) or bool(self._latest_plan and self._latest_plan.accumulator.episode_count)

    async def run_locally(self) -> None:
        """Play the remaining runs in this process, or as many as the token budget allows.

        Raises:
            TokenBudgetExceededError: The token budget was exhausted before any episode finished.
        """
        remote_names = {entrant: self._study.entrants[entrant] for entrant in self._study.remote_entrants}
        resumed_header = self._plan.logged_runs[-1].header if self._plan.logged_runs else None
        try:
            with open_clock_server(
                self._config, "inproc", self._plan.scenario.turns_per_episode, remote_names, resumed_header
            ) as server:
                for entrant, slot in server.remote_slots.items():
                    slot.expected_assignment = self._assignments_by_player.get(entrant)
                    slot.allows_code_change = self._config.allow_code_change
                for run_plan in self.iter_run_plans():
                    await self._play_run(run_plan, server)
        except TokenBudgetExceededError as error:
            if not self._has_finished_episode:
                raise TokenBudgetExceededError(
                    f"{error} before one episode has finished; use --resume with a larger --token-budget"
                ) from None

    def iter_run_plans(self) -> Iterator[RunPlan]:
        """Yield the plan of each remaining run. A run counts as complete when the next plan is requested.

        Raises:
            TokenBudgetExceededError: The token budget does not allow another round.
        """
        unfinished_plans = [self._unfinished_plan] if self._unfinished_plan else []
        for run_plan in itertools.chain(unfinished_plans, self._iter_new_run_plans()):
            header = run_plan.header
            assert header.study is not None
            expected_assignments = {
                seat: self._assignments_by_player[player]
                for seat, player in enumerate(header.list_study_players())
                if player in self._assignments_by_player
            }
            yield run_plan._replace(
                agents=self._list_agents(header.study.seated),
                episode_offset=sum(self._world_counts),
                expected_assignments=expected_assignments,
                token_budget=self._token_budget,
            )
            self._count_complete_run(header)

    def _meter_requests(self) -> contextlib.AbstractContextManager[None]:
        """Count the requests that loading makes toward the token budget."""
        return install_meter(self._token_budget.outside_meter if self._token_budget else TokenMeter())

    def _check_loaded_agents(self) -> None:
        """Reject an agent that differs from the logged one, before any other agent plays."""
        for entrant, hello in self.entrants.list_hellos().items():
            expected_assignment = self._assignments_by_player.get(entrant)
            if expected_assignment is None:
                continue
            mismatch = describe_agent_mismatch(
                f"entrant {entrant}", expected_assignment, hello, allow_code_change=self._config.allow_code_change
            )
            if mismatch:
                raise AgentError(mismatch)

    def _count_complete_run(self, header: RunStarted) -> None:
        assert header.study is not None
        self._world_counts[header.study.cell] += header.episodes

    def _record_assignments(self, header: RunStarted) -> None:
        self._assignments_by_player.update(zip(header.list_study_players(), header.seats, strict=True))

    def _list_agents(self, lineup: Sequence[int | None]) -> list[AgentSource]:
        return [POOL if entrant is None else self._plan.agents[entrant] for entrant in lineup]

    def _iter_new_run_plans(self) -> Iterator[RunPlan]:
        while not self.is_complete:
            target_count = self._choose_round_target()
            for matchup_index, world_count in enumerate(self._world_counts):
                if world_count < target_count:
                    yield self._plan_run(matchup_index, range(world_count, target_count))

    def _choose_round_target(self) -> int:
        """Return the number of worlds that every matchup will have played after the next round.

        Without a token budget there is one round. With one, the rounds grow, and each uses at most three quarters of
        the remaining budget, as estimated from the mean cost of the earlier worlds.
        """
        world_count = max(self._world_counts)
        if min(self._world_counts) < world_count:  # A resumed study first completes its interrupted round.
            return world_count
        if self._token_budget is None or (world_count and not self._token_budget.used_tokens):
            return self._study.episodes
        if not world_count:
            return 1
        affordable_count = self._token_budget.estimate_remaining_worlds(world_count)
        if affordable_count < 1:
            raise TokenBudgetExceededError("the token budget is exhausted")
        round_size = min(_MAX_ROUND_GROWTH * world_count, max(affordable_count * 3 // 4, 1))
        return min(world_count + round_size, self._study.episodes)

    def _plan_run(self, matchup_index: int, worlds: range) -> RunPlan:
        matchup = self._plan.matchups[matchup_index]
        agents = self._list_agents(matchup.lineup)
        header = build_run_started(
            scenario=_apply_ablation(self._plan.scenario, matchup.ablation),
            pool=matchup.pool,
            seed=matchup.seed,
            split=self._plan.split,
            episodes=len(worlds),
            seats=[build_seat_assignment(agent) for agent in agents],
            first_world=worlds.start,
            study=replace(self._study, cell=matchup_index, seated=list(matchup.lineup)),
        )
        return build_run_plan(header, agents)

    async def _play_run(self, run_plan: RunPlan, server: ClockServer) -> None:
        assert run_plan.header.study is not None
        self._latest_plan = run_plan
        lineup = tuple(run_plan.header.study.seated)
        with self._meter_requests():
            agents = await run_in_thread(self.entrants.load_lineup, lineup)
        remote_slots_by_seat = {
            seat: server.remote_slots[entrant]
            for seat, entrant in enumerate(lineup)
            if entrant is not None and entrant in server.remote_slots
        }
        report_progress = functools.partial(self._report_progress, run_plan.episode_offset)
        config = dataclasses.replace(self._config, progress=report_progress)
        run_plan = run_plan._replace(agents=agents, model_cache=self.entrants.model_cache)
        supervisor = RunSupervisor(config, run_plan, server, self._writer, remote_slots_by_seat)
        self._record_assignments(await supervisor.run())

    def _report_progress(self, episode_offset: int, run_step_count: int, _run_total_steps: int) -> None:
        """Convert the progress of one run to the progress of the study."""
        if self._config.progress:
            horizon = self._plan.scenario.steps
            total_steps = self._study.cells * self._study.episodes * horizon
            self._config.progress(episode_offset * horizon + run_step_count, total_steps)


def _apply_ablation(scenario: Scenario, ablation: str | None) -> Scenario:
    """Return `scenario` without private messages, or with seat 0 added to the field `ablation` of `withheld`."""
    if ablation is None:
        return scenario
    if scenario.talk and ablation == PRIVATE_MESSAGES_ABLATION:
        return replace(scenario, talk=replace(scenario.talk, private=False))
    seats = tuple(sorted({0, *getattr(scenario.withheld, ablation)}))
    return replace(scenario, withheld=replace(scenario.withheld, **{ablation: seats}))
